"""Does reusing solved episodes at the student's own states beat GRPO? Sokoban, a model from scratch."""

import agent_rl

ON_POLICY = {"model.name": "@warm_start", "warm_start.steps": 0, "steps": 128}
DECAYED = {"optimizer.learning_rate": 1e-3, "optimizer.schedule": "linear"}
CONSTANT = {"optimizer.learning_rate": 1e-3}
"""Each arm has its best of three rates, on validation levels. `benchmarks/tune_study.py` tries them."""
TEACHER = {
    "teacher.term": "exact_forward_kl",
    "routes.teacher_sees": "observation",
    "teacher.probe_every": 16,
}
PAPER = {"skills.solved_only": False, "skills.per_group": 4, "skills.pick": "episode"}


def get_config() -> dict:
    base = agent_rl.load_config("sokoban_tiny", ["method=grpo", "steps=0"])
    base.eval.update(every=16, temperatures=(0.0,))
    base.records.update(checkpoint_every=1000, keep_checkpoints=1, keep_episodes=1)
    arms = {
        "grpo": DECAYED,
        "route_sd": CONSTANT | TEACHER,
        "route_labels": CONSTANT,
        "replay": {"optimizer.learning_rate": 4e-4},
        "skill_sd": DECAYED | PAPER,
    }
    arms = {"warm_start": {}} | {name: ON_POLICY | keys | {"method": name} for name, keys in arms.items()}
    return {"base": base, "arms": arms, "seeds": list(range(12)), "baseline": "grpo"}
