"""Describes a small model from scratch, with a vocabulary trained on the environment's text."""

import json
from collections.abc import Iterable, Iterator, Sequence

from etils import epath

from agent_rl.chat import compact_texts, train_tokenizer
from agent_rl.config import Config
from agent_rl.methods.decisions.menu import WHICH_TOOL
from agent_rl.methods.decisions.prompts import option_text, vocabulary_texts
from agent_rl.episode import Decision, Episode
from agent_rl.rollout.policies import ExpertPolicy, Job
from agent_rl.methods.skill_sd import builtin
from agent_rl.methods.skill_sd.skill import Skill
from agent_rl.rollout.environments import Environments

_TASKS = 128
_CONTEXT = 32768


def describe_scratch(config: Config, envs: Environments, recorded: Sequence[Episode], folder: epath.Path) -> None:
    """Writes a model's description, with a vocabulary for its episodes."""
    _describe(config, _texts(config, envs, recorded), (), folder)


def describe_scratch_chooser(config: Config, decisions: Sequence[Decision], folder: epath.Path) -> None:
    """The same for a chooser. A tool is one token, so that the commonest prompts are short."""
    tools = dict.fromkeys(option for d in decisions if d.question == WHICH_TOOL for option in d.options)
    words = [word for tool in tools for word in (option_text(tool), f" {tool}")]
    _describe(config, vocabulary_texts(decisions), words[: config.model.scratch.vocab_size // 8], folder)


def _describe(config: Config, texts: Iterable[str], words: Sequence[str], folder: epath.Path) -> None:
    """Writes a tokenizer and a `config.json`, as a Llama checkpoint without weights would have them."""
    shape = config.model.scratch
    settings = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": train_tokenizer(texts, shape.vocab_size, folder, words),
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


def _texts(config: Config, envs: Environments, recorded: Sequence[Episode]) -> Iterator[str]:
    """Training tasks only. Bytes cover whatever these do not show."""
    tasks, episodes = envs.tasks["train"], list(recorded[:_TASKS])
    tasks = tasks[:: -(-len(tasks) // _TASKS)]
    if envs.has_expert():
        episodes += envs.play([Job(task, group=n) for n, task in enumerate(tasks)], ExpertPolicy())
    else:
        for _, start in envs.openings(tasks[: _TASKS // 8]):
            yield from compact_texts(start.messages, start.tools)
    for episode in episodes:
        yield from compact_texts(episode.messages, episode.tools)
        yield Skill.from_fields("", builtin.write(episode)).text
