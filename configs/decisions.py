"""A small chooser from scratch takes the desk's decisions from a scripted executor. It is sized for a CPU."""

from ml_collections import ConfigDict

import agent_rl


def get_config() -> ConfigDict:
    config = agent_rl.default_config()
    config.method = "decision_grpo"
    config.steps = 20
    config.model.update(name="scratch", dtype="float32", remat="none")
    config.model.scratch.update(width=64, mlp_width=128, layers=3, heads=4, kv_heads=4, vocab_size=768)
    config.env.name = "desk"
    # The desk reads no final text, so finishing needs no executor.
    config.decision.update(executor="scripted", error_rate=0.02, finish_reply="Done.", call_price=0.001)
    config.decision.update(states=6144, rounds=3, round_steps=1800, batch_size=32)
    # Shuffled from the start, a model that knows no words is slow to tell the three writes apart.
    config.decision.shuffle_steps = 1500
    config.warm_start.update(steps=5000, learning_rate=1.5e-3)
    config.rollout.update(tasks=8, group_size=8, max_turns=10, max_tokens=512, concurrency=128)
    config.optimizer.update(learning_rate=5e-5, warmup_steps=10, schedule="cosine", pack_tokens=1024)
    config.eval.update(every=10, max_validation_tasks=128, max_test_tasks=256, temperatures=(0.0,))
    config.records.checkpoint_every = 500
    return config
