"""Does the skill-conditioned teacher help? The quickstart on 256 episodes, with plain GRPO or Skill-SD."""

import agent_rl


def get_config() -> dict:
    base = agent_rl.load_config("quickstart")
    base.steps, base.rollout.tasks, base.optimizer.learning_rate = 8, 4, 2e-5
    base.grpo.step_weight = None
    return {
        "base": base,
        "arms": {"grpo": {}, "skill_sd": {"method": "skill_sd"}},
        "seeds": [0, 1, 2],
        "baseline": "grpo",
    }
