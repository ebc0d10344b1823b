"""Qwen3-4B converts PDFs to JATS: a warm start from the expert, then Skill-SD. It has not been run.

All values are ours. It trains on generated articles unless `env.kwargs.pairs` names a folder of real ones.
"""

from ml_collections import ConfigDict

import agent_rl


def get_config() -> ConfigDict:
    config = agent_rl.load_config("sokoban_qwen3_4b", ["env.name=documents"])
    config.steps = 40
    # The expert writes its whole script in one reply of about 4,200 tokens.
    config.rollout.update(max_turns=30, max_reply_tokens=6144, max_observation_chars=8000, capped="zero")
    config.warm_start.update(steps=10, learning_rate=1e-5)
    config.skills.per = "family"
    config.eval.update(max_validation_tasks=32, max_test_tasks=100)
    return config
