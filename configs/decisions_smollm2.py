"""SmolLM2-135M-Instruct takes the desk's decisions from a scripted executor. It is sized for a CPU."""

from ml_collections import ConfigDict

import agent_rl


def get_config() -> ConfigDict:
    config = agent_rl.default_config()
    config.method = "decision_grpo"
    config.steps = 0  # Steps of RL. Six of them made the validation worse.
    config.model.update(name="HuggingFaceTB/SmolLM2-135M-Instruct", lora_rank=32, remat="none")
    config.env.name = "desk"
    # The desk reads no final text, so finishing needs no executor.
    config.decision.update(executor="scripted", error_rate=0.02, finish_reply="Done.", call_price=0.001)
    config.decision.update(states=512, rounds=3, round_steps=32, batch_size=16, replay_rate=0.2)
    # The threshold is set and not fitted, because the validation tasks have no new wordings.
    config.decision.update(threshold=0.9, gate_sweep=(0.0, 0.8, 0.95, 0.99))
    config.warm_start.update(steps=96, learning_rate=1e-3)
    config.rollout.update(tasks=4, group_size=8, max_turns=8, max_tokens=512, concurrency=32)
    config.optimizer.update(learning_rate=1e-4, warmup_steps=3, schedule="cosine", pack_tokens=512)
    config.eval.update(every=100, max_validation_tasks=48, max_test_tasks=128, temperatures=(0.0,))
    config.records.update(checkpoint_every=48, keep_checkpoints=1)
    return config
