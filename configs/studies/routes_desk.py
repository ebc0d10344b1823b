"""Does reusing solved episodes beat GRPO where an action is many tokens? SmolLM2-135M on the desk."""

import agent_rl

PAPER = {"method": "skill_sd", "skills.per_group": 2, "skills.pick": "episode"}
WRITER = {
    "skills.writer": "local",
    "skills.writer_model": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "skills.deadline": 1200,
}


def get_config() -> dict:
    base = agent_rl.load_config("quickstart")
    base.steps = 4  # With eight, GRPO solves nearly every easy task and leaves nothing to compare.
    base.rollout.tasks, base.optimizer.learning_rate, base.grpo.step_weight = 4, 2e-5, None
    base.sft.route_share = 0.5
    base.eval.update(every=100, max_validation_tasks=0, max_test_tasks=64, temperatures=(0.0,))
    base.records.update(checkpoint_every=1000)
    arms = {
        "grpo": {},
        "route_sd": {"method": "route_sd", "teacher.term": "exact_forward_kl"},
        "route_labels": {"method": "route_labels"},
        "replay": {"method": "replay"},
        "skill_sd": PAPER,
        "skill_sd_written": PAPER | WRITER,
    }
    return {"base": base, "arms": arms, "seeds": [0, 1, 2, 3, 4], "baseline": "grpo"}
