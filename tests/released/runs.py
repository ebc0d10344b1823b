"""The configs that were run with the released version. Their paths are relative to the stored folder."""

import json
import pathlib

SMALL = {
    "steps": 2,
    "model.name": "scratch",
    "model.dtype": "float32",
    "model.remat": "none",
    "model.scratch.width": 16,
    "model.scratch.mlp_width": 16,
    "model.scratch.layers": 2,
    "model.scratch.vocab_size": 384,
    "env.name": "tests.released.envs:Vowels",
    "rollout.tasks": 2,
    "rollout.group_size": 4,
    "rollout.max_turns": 3,
    "rollout.max_tokens": 128,
    "rollout.max_reply_tokens": 6,
    "rollout.concurrency": 8,
    "optimizer.learning_rate": 1e-3,
    "optimizer.pack_tokens": 64,
    "warm_start.learning_rate": 1e-2,
    "sft.batch_size": 4,
    "teacher.max_hint_tokens": 32,
    "skills.per": "family",
    "eval.max_validation_tasks": 2,
    "eval.max_test_tasks": 3,
    "eval.temperatures": [0.7, 0.0],
    "records.keep_checkpoints": 1,
}
_DECIDING = {
    "env.name": "tests.released.envs:Doors",
    "rollout.max_turns": 4,
    "rollout.max_tokens": 256,
    "optimizer.pack_tokens": 256,
    "decision.states": 24,
    "decision.round_steps": 2,
    "decision.batch_size": 8,
    "decision.error_rate": 0.2,
    "decision.gate_sweep": [0],
    "eval.temperatures": [0.0],
}
_UNTESTED = {"steps": 3, "eval.max_validation_tasks": 0, "eval.max_test_tasks": 0}

RUNS = {
    "plain": SMALL | {"method": "grpo", "warm_start.steps": 2},
    "lora": SMALL | {"method": "grpo", "model.name": "export", "model.lora_rank": 2, "grpo.kl": 0.1},
    "skill_sd": SMALL | {"method": "skill_sd", "teacher.weight": 0.1, "teacher.sync_every": 2},
    "decisions": SMALL | _DECIDING | {"method": "decision_grpo", "warm_start.steps": 3},
}
"""Stored whole, in float32."""

AUTO = SMALL | {"method": "sft", "model.name": "export", "model.dtype": "auto"}
AUTO_RUNS = {
    "auto_float32": AUTO,
    "auto_bfloat16": AUTO,
    "auto_bfloat16_lora": AUTO | {"model.lora_rank": 2},
}
"""Stored whole. Each name says what `auto` meant where it ran, which the released version did not record."""

STUDY = {
    "base": SMALL | {"warm_start.steps": 1, "steps": 1, "eval.temperatures": [0.0]},
    "arms": {"grpo": {}, "sft": {"method": "sft"}},
    "seeds": [0],
}

METHODS = {
    "sft": SMALL | _UNTESTED | {"method": "sft", "sft.skill_share": 0.5},
    "grpo": SMALL | _UNTESTED | {"method": "grpo", "grpo.kl": 0.1, "optimizer.minibatches": 2},
    "opd": SMALL | _UNTESTED | {"method": "opd", "teacher.model": "export"},
    "opsd": SMALL | _UNTESTED | {"method": "opsd"},
    "skill_sd": SMALL | _UNTESTED | {"method": "skill_sd", "teacher.weight": 0.1, "warm_start.steps": 2},
    "decision_sft": SMALL | _DECIDING | _UNTESTED | {"method": "decision_sft", "decision.threshold": 0.5},
    "decision_grpo": SMALL | _DECIDING | _UNTESTED | {"method": "decision_grpo", "decision.threshold": 0.5},
}
"""Only their losses are stored."""

COLLECT = ["collect", "--model=plain", "--out=collected.jsonl", "--keep=all"]
MORE_STEPS = 4
IDS = list(range(5, 300, 13))


def losses(workdir):
    """The loss and the gradient's norm at each step. A policy gradient's loss says little without that."""
    rows = map(json.loads, (pathlib.Path(workdir) / "metrics.jsonl").read_text().splitlines())
    return [[row["loss"], row["grad_norm"]] for row in rows]
