"""Does the skill-conditioned teacher help? The quickstart as it is, and with Skill-SD."""


def get_config() -> dict:
    return {
        "base": "quickstart",
        "arms": {"grpo": {}, "skill_sd": {"method": "skill_sd"}},
        "seeds": [0, 1, 2],
        "baseline": "grpo",
    }
