"""The quickstart's pipeline with a small model from scratch. It needs no download."""

from ml_collections import ConfigDict

import agent_rl


def get_config() -> ConfigDict:
    config = agent_rl.load_config("quickstart")
    config.model.name = "scratch"
    config.model.scratch.update(width=64, mlp_width=192, layers=3)
    config.model.remat = "none"
    config.warm_start.update(steps=200, learning_rate=3e-3)
    config.sft.batch_size = 16
    config.steps = 20
    config.rollout.tasks = 8
    config.optimizer.update(learning_rate=2e-4, pack_tokens=1024)
    config.records.checkpoint_every = 50
    return config
