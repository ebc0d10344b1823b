"""Qwen3-0.6B chooses on the hard desk, and Qwen3-4B executes. It is for a GPU or TPU, and has not been run.

"Published" values are from arXiv 2610.21412. "Ours" are our choices, as is every key not set here.
"""

from ml_collections import ConfigDict

import agent_rl


def get_config() -> ConfigDict:
    config = agent_rl.default_config()
    config.method = "decision_grpo"  # Published.
    config.steps = 100  # Ours.
    config.model.update(name="Qwen/Qwen3-0.6B", dtype="bfloat16")  # Ours.
    config.model.lora_rank = 32  # Published for the supervised stage.
    config.env.name = "desk"  # Ours.
    config.env.kwargs.level = "hard"

    large = "Qwen/Qwen3-4B-Instruct-2507"
    config.decision.update(executor=large, teacher=large, finish_reply="Done.")  # Ours.
    config.decision.update(gold_weight=0.3, brier_weight=0.5)  # Published.
    config.decision.update(call_penalty=0.5, call_cap=10, error_penalty=0.2)  # Published.
    # 15,694 states and two passes are published. Here the second half of the states comes halfway.
    config.decision.update(states=7847, rounds=2, round_steps=245, batch_size=64)
    config.warm_start.update(steps=490, learning_rate=1e-4)  # The rate is published.

    config.rollout.group_size = 8  # Published.
    config.rollout.update(tasks=16, max_turns=24, max_reply_tokens=128, concurrency=128)  # Ours.
    config.grpo.update(step_weight=1.0, kl=0.02)  # Published.
    config.optimizer.learning_rate = 1e-5  # Published.
    config.optimizer.pack_tokens = 8192  # Ours.
    config.eval.update(max_validation_tasks=128, max_test_tasks=256, temperatures=(0.0,))  # Ours.
    config.records.checkpoint_every = 50
    return config
