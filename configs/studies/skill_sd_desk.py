"""Does Skill-SD beat GRPO with a pretrained model? Both, and the best variant on Sokoban, on the desk."""

import agent_rl


def get_config() -> dict:
    base = agent_rl.load_config("quickstart")
    base.method = "skill_sd"
    base.steps = 4  # Eight solve nearly every task, and would leave nothing to compare.
    base.rollout.tasks, base.optimizer.learning_rate, base.grpo.step_weight = 4, 2e-5, None
    base.sft.skill_share = 0.5
    base.skills.per, base.teacher.max_hint_tokens = "family", 64
    base.eval.update(every=100, max_validation_tasks=64, max_test_tasks=128, temperatures=(0.0,))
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
