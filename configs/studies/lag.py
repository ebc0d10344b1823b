"""What does it cost to learn from older weights' episodes? GRPO on Sokoban with a model from scratch."""

import agent_rl


def get_config() -> dict:
    base = agent_rl.load_config("sokoban_tiny", ["method=grpo", "steps=64", "model.dtype=float32"])
    base.optimizer.update(learning_rate=4e-4, schedule="linear")
    base.eval.update(every=base.steps, temperatures=(0.0,))
    base.records.update(checkpoint_every=1000, keep_checkpoints=1, keep_episodes=1)
    arms = {
        "grpo": {},
        "lag_1": {"rollout.lag": 1},
        "lag_4": {"rollout.lag": 4},
        "lag_4_truncated": {"rollout.lag": 4, "grpo.objective": "cispo", "grpo.clip_high": 1.0},
        "lag_4_mask": {"rollout.lag": 4, "grpo.objective": "mask"},
    }
    return {"base": base, "arms": arms, "seeds": [0, 1, 2, 3, 4, 5]}
