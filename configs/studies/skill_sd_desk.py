"""Does Skill-SD beat GRPO with a pretrained model? Both, and the best variant on Sokoban, on the desk."""

import agent_rl


def get_config() -> dict:
    base = agent_rl.load_config("quickstart")
    base.steps = 4  # After eight, every arm solves nearly every task.
    base.eval.update(max_test_tasks=128, temperatures=(0.0,))
    return {
        "base": base,
        "arms": {
            "grpo": {"method": "grpo"},
            "skill_sd": {},
            "gated": {"skills.solved_only": True, "teacher.term": "gated", "teacher.weight": 1},
        },
        "seeds": [0, 1, 2],
        "baseline": "grpo",
    }
