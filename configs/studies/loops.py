"""Does on-policy training cure loops? SmolLM2-135M-Instruct on the desk, with 320 episodes for every arm."""

import agent_rl


def get_config() -> dict:
    base = agent_rl.load_config("quickstart")
    base.method = "grpo"
    base.steps, base.warm_start.steps = 8, 8
    base.sft.update(batch_size=8, skill_share=0.0)
    base.eval.update(max_validation_tasks=64, max_test_tasks=128)
    cold = {"warm_start.steps": 0, "steps": 10, "eval.every": 5}
    return {
        "base": base,
        "arms": {
            "sft": {"method": "sft", "steps": 32, "eval.every": 16},
            "rl": cold,
            "sft_rl": {},
            "opd": cold | {"method": "opd", "teacher.model": "@sft_rl"},
        },
        "seeds": [0, 1, 2],
        "baseline": "sft",
    }
