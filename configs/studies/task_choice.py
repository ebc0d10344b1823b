"""Does passing over flat tasks help, at equal episodes? GRPO on Sokoban with a model from scratch."""

import agent_rl


def get_config() -> dict:
    base = agent_rl.load_config(
        "sokoban_tiny", ["steps=64", "optimizer.schedule=linear", "model.dtype=float32"]
    )
    base.eval.update(every=base.steps, temperatures=(0.0,))
    base.records.update(checkpoint_every=1000, keep_checkpoints=1, keep_episodes=1)
    arms = {"grpo": {}, "skip_flat": {"rollout.skip_flat": 0.9}}
    return {"base": base, "arms": arms, "seeds": [0, 1, 2, 3, 4, 5]}
