"""Tunix: its default sampler, and its trainer with its GRPO loss.

Its agentic learner sends the whole history to the sampler each turn, as `roll_out` does. The engine with a
prefix cache, `vanilla_v2`, needs paged attention, which its Llama model lacks.
"""

import argparse
import itertools
import json
import pathlib
import time

import jax
import numpy as np
import optax
import transformers
from flax import nnx
from tunix.generate import sampler
from tunix.models.llama3 import model as llama
from tunix.models.llama3 import params
from tunix.rl import algo_core, common
from tunix.rl.agentic.agentic_grpo_learner import GRPOConfig
from tunix.sft import peft_trainer

from benchmarks.speed import workload

NO_TOKEN = -1
"""Serves as the end id, so that every reply has its full length."""


def load(work: workload.Workload, mesh: jax.sharding.Mesh) -> llama.Llama3:
    config = json.loads((pathlib.Path(work.model) / "config.json").read_text())
    if config["model_type"] != "llama":
        raise SystemExit("this benchmark loads only Llama models into Tunix")
    shape = llama.ModelConfig(
        num_layers=config["num_hidden_layers"],
        vocab_size=config["vocab_size"],
        embed_dim=config["hidden_size"],
        hidden_dim=config["intermediate_size"],
        num_heads=config["num_attention_heads"],
        head_dim=config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        num_kv_heads=config["num_key_value_heads"],
        rope_theta=config.get("rope_parameters", config)["rope_theta"],
        norm_eps=config["rms_norm_eps"],
        weight_tying=config["tie_word_embeddings"],
    )
    return params.create_model_from_safe_tensors(work.model, shape, mesh, np.dtype(work.dtype))


def roll_out(sample: sampler.Sampler, work: workload.Workload, step: int) -> tuple[np.ndarray, int]:
    """The ids of all episodes, and how many of them were sampled."""
    histories = [workload.ordinary_ids(work.prompt, step, i // work.group_size) for i in range(work.episodes)]
    sampled = 0
    for turn in range(work.turns):
        for index, history in enumerate(histories if turn else ()):
            history += workload.ordinary_ids(work.observation, step, index, turn)
        replies = sample(
            prompt_token_ids=histories,
            max_prompt_length=len(histories[0]),
            max_generation_steps=work.reply,
            eos_tokens=[NO_TOKEN],
            temperature=1.0,
            top_p=1.0,
            seed=step * work.turns + turn,
        ).tokens
        histories = [history + reply.tolist() for history, reply in zip(histories, replies, strict=True)]
        sampled += sum(map(len, replies))
    return np.array(histories, np.int32), sampled


def examples(ids: np.ndarray, work: workload.Workload, size: int) -> list[common.TrainExample]:
    rewards = np.array([workload.reward(sibling) for sibling in range(work.group_size)], np.float32)
    advantages = np.tile((rewards - rewards.mean()) / rewards.std(), work.tasks)
    return [
        common.TrainExample(
            prompt_ids=ids[start : start + size, : work.prompt],
            prompt_mask=np.ones((size, work.prompt), np.int32),
            completion_ids=ids[start : start + size, work.prompt :],
            completion_mask=np.tile(work.action_mask, (size, 1)),
            advantages=advantages[start : start + size],
            ref_per_token_logps=None,
            old_per_token_logps=None,
        )
        for start in range(0, work.episodes, size)
    ]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--micro-batch", type=int, required=True)
    work, flags = workload.parse(parser)
    mesh = jax.make_mesh((jax.device_count(), 1), ("fsdp", "tp"), (jax.sharding.AxisType.Auto,) * 2)
    tokenizer, reporter = transformers.AutoTokenizer.from_pretrained(work.model), workload.Reporter(work)
    with mesh:
        model = load(work, mesh)
        shape = model.config
        cache = sampler.CacheConfig(work.length, shape.num_layers, shape.num_kv_heads, shape.head_dim)
        sample = sampler.Sampler(model, tokenizer, cache)
        algorithm = GRPOConfig(num_generations=work.group_size, beta=0.0, loss_agg_mode="token-mean")
        algorithm.temperature = 1.0
        config = peft_trainer.TrainingConfig(
            eval_every_n_steps=2**30, gradient_accumulation_steps=work.episodes // flags.micro_batch
        )
        trainer = peft_trainer.PeftTrainer(model, optax.adam(workload.LEARNING_RATE), config)
        trainer.is_managed_externally = True
        trainer.with_gen_model_input_fn(lambda example: {"example": example})
        trainer.with_loss_fn(
            lambda model, example: algo_core.grpo_loss_fn(model, example, algorithm, NO_TOKEN, NO_TOKEN),
            has_aux=True,
        )
        for step in itertools.count():
            start = time.perf_counter()
            ids, sampled = roll_out(sample, work, step)
            rolled = time.perf_counter()
            trainer.train(examples(ids, work, flags.micro_batch))
            assert trainer.train_steps == step + 1
            sample.update_params(jax.block_until_ready(nnx.state(model)))
            if reporter.step(
                rollout=rolled - start,
                update=time.perf_counter() - rolled,
                tokens=ids.size,
                sampled=sampled,
                memory=(jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
            ):
                return


if __name__ == "__main__":
    main()
