"""Does the skill-conditioned teacher help? The quickstart with and without its term."""


def get_config() -> dict:
    return {
        "base": "quickstart",
        "arms": {"skill_sd": {}, "lambda_0": {"teacher.weight": 0}},
        "seeds": [0, 1, 2],
        "baseline": "lambda_0",
    }
