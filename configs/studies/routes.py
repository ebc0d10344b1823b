"""Does reusing solved episodes at the student's own states beat GRPO? Sokoban, a model from scratch."""

import agent_rl

CONSTANT = {"optimizer.learning_rate": 1e-3, "optimizer.schedule": "constant"}


def get_config() -> dict:
    base = agent_rl.load_config("sokoban_tiny", ["steps=128", "optimizer.schedule=linear"])
    base.eval.update(every=16, temperatures=(0.0,))
    base.records.update(checkpoint_every=1000, keep_checkpoints=1, keep_episodes=1)
    teacher = {"teacher.term": "exact_forward_kl", "teacher.probe_every": 16}
    arms = {
        "grpo": {},
        "route_sd": CONSTANT | teacher | {"method": "route_sd", "routes.teacher_sees": "observation"},
        "route_labels": CONSTANT | {"method": "route_labels"},
        "replay": CONSTANT | {"method": "replay"},
        "skill_sd": {
            "method": "skill_sd",
            "skills.solved_only": False,
            "skills.per_group": 4,
            "skills.pick": "episode",
        },
    }
    return {"base": base, "arms": arms, "seeds": list(range(12))}
