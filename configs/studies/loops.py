"""Does on-policy training cure loops? SmolLM2-135M-Instruct on the desk, with 256 episodes for every arm."""

import agent_rl


def get_config() -> dict:
    base = agent_rl.load_config("quickstart")
    base.steps, base.warm_start.steps, base.rollout.tasks = 6, 8, 4
    base.grpo.step_weight = None
    base.sft.update(batch_size=8, skill_share=0.0)
    base.eval.update(every=100, max_validation_tasks=64, max_test_tasks=100)
    return {
        "base": base,
        "arms": {
            "sft": {"method": "sft", "steps": 24},
            "rl": {"warm_start.steps": 0, "steps": 8},
            "sft_rl": {},
            "opd": {"method": "opd", "teacher.model": "@sft_rl"},
        },
        "seeds": [0, 1, 2],
        "baseline": "sft",
    }
