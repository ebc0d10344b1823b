"""Describes a small model from scratch, with a vocabulary trained on the environment's text."""

import json
from collections.abc import Iterator, Sequence

from etils import epath

from agent_rl.chat import compact_texts, train_tokenizer
from agent_rl.config import Config
from agent_rl.episode import Episode
from agent_rl.rollout.policies import ExpertPolicy, Job
from agent_rl.skills import builtin
from agent_rl.skills.skill import Skill
from agent_rl.training.world import World

_TASKS = 128
_CONTEXT = 32768


def describe_scratch(config: Config, world: World, recorded: Sequence[Episode], folder: epath.Path) -> None:
    """Writes a tokenizer and a `config.json`, as a Llama checkpoint without weights would have them."""
    shape = config.model.scratch
    settings = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": train_tokenizer(_texts(config, world, recorded), shape.vocab_size, folder),
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "max_position_embeddings": _CONTEXT,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    (folder / "config.json").write_text(json.dumps(settings, indent=2))


def _texts(config: Config, world: World, recorded: Sequence[Episode]) -> Iterator[str]:
    """Training tasks only. Bytes cover whatever these do not show."""
    tasks, episodes = world.tasks["train"], list(recorded[:_TASKS])
    tasks = tasks[:: -(-len(tasks) // _TASKS)]
    if world.arena.has_expert():
        episodes += world.arena.play([Job(task, group=n) for n, task in enumerate(tasks)], ExpertPolicy())
    else:
        for _, start in world.openings(tasks[: _TASKS // 8]):
            yield from compact_texts(start.messages, start.tools)
    for episode in episodes:
        yield from compact_texts(episode.messages, episode.tools)
        yield Skill.from_fields("", builtin.write(episode)).text
