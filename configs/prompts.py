"""GRPO on your own prompts and reward functions, with SmolLM2-135M-Instruct. It is sized for a CPU."""

from ml_collections import ConfigDict

import agent_rl


def get_config() -> ConfigDict:
    config = agent_rl.default_config()
    config.steps = 12
    config.model.remat = "products"
    config.env.update(name="prompts", held_out=0.1)
    config.rollout.update(tasks=4, max_turns=1, max_tokens=1024, max_reply_tokens=128, cut_is_capped=True)
    config.optimizer.update(learning_rate=1e-5, pack_tokens=512)
    config.records.keep_checkpoints = 1
    return config
