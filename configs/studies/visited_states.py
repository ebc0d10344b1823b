"""Do visited states matter to a chooser? Do a teacher's probabilities, and does the RL stage?

`start` stands in for a pretrained model. It learns from clean demonstrations, so it has seen no state after
a mistake. The other arms continue from it, each with as many decisions and as many supervised steps.
"""

import agent_rl


def get_config() -> dict:
    base = agent_rl.load_config("decisions")
    # Familiar wordings leave almost no errors, and a gate would hide the chooser's behind the executor.
    base.env.test_tasks = "split:shifted"
    base.decision.update(threshold=0.0, gate_sweep=(0.8,))
    base.decision.update(states=2048, rounds=3, round_steps=100, replay_rate=0.2, shuffle_steps=0)
    base.warm_start.update(steps=800, learning_rate=1e-3)
    base.optimizer.learning_rate = 2e-4
    base.steps = 0
    base.eval.every = 30  # Only at the end, so that no arm has more checkpoints to choose from.

    start = {
        "decision": {"collect": "demonstrations", "states": 6144, "rounds": 1, "shuffle_steps": 1000},
        "warm_start.steps": 4000,  # Some seeds need over 2,000 to tell the three writes apart.
    }
    visited = {"model.name": "@start"}
    demonstrations = visited | {"decision.collect": "demonstrations"}
    rl = {"steps": 30}
    return {
        "base": base,
        "arms": {
            "start": start,
            "demonstrations": demonstrations,
            "demonstrations_rl": demonstrations | rl,
            "visited": visited,
            "visited_mixed": visited | {"decision.teacher": "@visited"},
            "visited_rl": visited | rl,
        },
        "seeds": [0, 1, 2, 3],
        "baseline": "visited",
    }
