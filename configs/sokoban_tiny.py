"""Small Sokoban levels for a model from scratch: a warm start from the solver, then GRPO."""

from ml_collections import ConfigDict

import agent_rl


def get_config() -> ConfigDict:
    config = agent_rl.load_config("tiny")
    config.env.name = "sokoban"
    # Rooms this small hold little more than 112 test levels.
    levels = {"train_levels": 128, "validation_levels": 128, "test_levels": 112}
    config.env.kwargs = {"size": 5, "boxes": 1, "rules": False, "max_moves": 5, **levels}
    config.rollout.update(tasks=16, group_size=4, max_turns=6, max_tokens=320, max_reply_tokens=3)
    config.warm_start.update(steps=150, learning_rate=2e-3)
    # For the methods with a teacher: the model then follows a hint well, and plays badly without one.
    config.sft.skill_share = 0.8
    config.steps = 32
    config.optimizer.update(learning_rate=4e-4, warmup_steps=6)
    config.skills.update(per="task", solved_only=True)
    config.eval.update(every=8, max_validation_tasks=128, max_test_tasks=128)
    return config
