"""Small Sokoban levels for a model from scratch: a warm start from the solver, then Skill-SD."""

from ml_collections import ConfigDict

import agent_rl


def get_config() -> ConfigDict:
    config = agent_rl.load_config("tiny")
    config.env.name = "sokoban"
    config.env.kwargs = {"size": 5, "boxes": 1, "rules": False, "max_moves": 4, "train_levels": 256}
    config.rollout.update(tasks=16, max_turns=6, max_tokens=320, max_reply_tokens=3)
    config.warm_start.update(steps=200, learning_rate=2e-3)
    config.steps = 40
    config.skills.per = "task"
    config.eval.every = 10
    return config
