"""Does Skill-SD beat GRPO? Their variants and neighbours, on Sokoban with a model from scratch."""

import agent_rl

SOLVED = {"skills.solved_only": True, "teacher.weight": 0.3}
"""A lost episode's skill makes a worse teacher than none."""
RATES = {
    1.5e-4: "skill_sd_0.3 solved_0.3 solved_1 gated fixed_skills student_prompt teacher_frozen teacher_acts",
    4e-4: "grpo sft opd opsd no_skills skill_sd_0.03 solved_0.03 teacher_acts_frozen",
    1e-3: "skill_sd_0.001",
}
"""Each arm's best of the same four rates, on validation levels. `benchmarks/tune_study.py` tries them."""


def get_config() -> dict:
    base = agent_rl.load_config("sokoban_tiny", ["steps=32", "optimizer.learning_rate=4e-4"])
    base.method, base.skills.solved_only = "skill_sd", False  # As in the paper.
    base.eval.every = base.steps  # The last weights are tested, so that a collapse shows.
    base.records.update(checkpoint_every=1000, keep_checkpoints=1)
    episodes = base.steps * base.rollout.tasks * base.rollout.group_size
    arms = {
        "grpo": {"method": "grpo"},
        "warm_start": {"steps": 0},
        "sft": {
            "method": "sft",
            "model.name": "@warm_start",
            "warm_start.steps": 0,
            "steps": episodes // base.sft.batch_size,
            "sft.skill_share": 0,
            "eval.every": episodes // base.sft.batch_size,
        },
        "opd": {"method": "opd", "teacher.model": "@sft", "teacher.weight": 1},
        "opsd": {"method": "opsd", "teacher.sync_every": 0, "teacher.weight": 1},
        "no_skills": SOLVED | {"skills.writer": "none"},
        "skill_sd_0.001": {"teacher.weight": 0.001},
        "skill_sd_0.03": {"teacher.weight": 0.03},
        "skill_sd_0.3": {"teacher.weight": 0.3},
        "solved_0.03": SOLVED | {"teacher.weight": 0.03},
        "solved_0.3": SOLVED,
        "solved_1": SOLVED | {"teacher.weight": 1},
        "gated": SOLVED | {"teacher.term": "gated", "teacher.weight": 1},
        "fixed_skills": SOLVED | {"skills.file": "@solved_0.3/skills.json", "skills.writer": "none"},
        "student_prompt": SOLVED | {"skills.in_student_prompt": True},
        "teacher_frozen": SOLVED | {"teacher.sync_every": 0},
        "teacher_acts_frozen": SOLVED | {"teacher.acts": True, "teacher.sync_every": 0},
        "teacher_acts": SOLVED | {"teacher.acts": True},
    }
    for rate, names in RATES.items():
        for name in names.split():
            arms[name] = arms[name] | {"optimizer.learning_rate": rate}
    return {"base": base, "arms": arms, "seeds": [0, 1, 2, 3, 4, 5], "baseline": "grpo"}
