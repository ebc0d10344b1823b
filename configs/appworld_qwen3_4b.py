"""Skill-SD on AppWorld with Qwen3-4B. It has been compiled, and not run.

The model, the method and the 40 turns are those of `sokoban_qwen3_4b`, which marks each as published or ours.
AppWorld needs setting up first: see docs/environments.md.
"""

from ml_collections import ConfigDict

import agent_rl


def get_config() -> ConfigDict:
    config = agent_rl.load_config("sokoban_qwen3_4b", ["env.name=appworld"])  # Published: 90 training tasks.
    config.eval.max_validation_tasks = 57  # Published: all of `dev`, on which the paper reports.
    config.eval.max_test_tasks = 168  # Ours: all of `test_normal`, since `dev` chooses the checkpoint here.
    config.rollout.max_reply_tokens = 1024  # Ours.
    config.rollout.concurrency = 32  # Ours. Each episode has a server of 260 MB: 8.3 GB on each host.
    config.env.timeout = 300.0  # Ours: time for that many servers to start at once.
    return config
