"""Does GRPO help in a game that others wrote? SmolLM2-135M-Instruct in GEM's GuessTheNumber, as it comes."""

import agent_rl


def get_config() -> dict:
    base = agent_rl.default_config()
    base.steps = 10
    base.model.update(name="HuggingFaceTB/SmolLM2-135M-Instruct", remat="products")
    base.env.update(name="gym", kwargs={"id": "game:GuessTheNumber-v0-easy"})
    base.rollout.update(tasks=4, group_size=8, max_turns=4, max_tokens=384, max_reply_tokens=8)
    base.optimizer.update(learning_rate=1e-5, pack_tokens=1024)
    base.eval.update(every=100, max_validation_tasks=0, max_test_tasks=128, temperatures=(1.0, 0.0))
    base.records.update(checkpoint_every=5, keep_checkpoints=1)
    return {
        "base": base,
        "arms": {"start": {"steps": 0}, "grpo": {}},
        "seeds": [0, 1, 2],
        "baseline": "start",
    }
