"""GRPO on Sokoban with Qwen3.5-4B and LoRA, for one H100. Its model has run only with random weights."""

from ml_collections import ConfigDict

import agent_rl


def get_config() -> ConfigDict:
    config = agent_rl.load_config("sokoban_qwen3_4b")
    config.method = "grpo"
    config.model.update(name="Qwen/Qwen3.5-4B", lora_rank=32)
    config.mesh.tensor = 1
    config.rollout.update(max_tokens=8192, concurrency=64)
    config.optimizer.update(learning_rate=1e-5, pack_tokens=8192)
    return config
