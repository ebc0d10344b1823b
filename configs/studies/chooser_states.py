"""Do visited states help a pretrained chooser? Do a large teacher's probabilities, and does the RL stage?

`start` learns from so few demonstrations that it often errs. The other arms continue from it, each with as
many decisions and as many supervised steps.
"""

import agent_rl


def get_config() -> dict:
    base = agent_rl.load_config("decisions_smollm2")
    # A gate would hide the chooser's errors behind the executor, so it is tested apart.
    base.env.test_tasks = "split:shifted"
    base.decision.update(threshold=0.0, gate_sweep=(0.9,))
    base.decision.update(states=256, rounds=2, round_steps=1)
    base.warm_start.steps = 32
    base.eval.max_test_tasks = 96

    start = {"decision": {"collect": "demonstrations", "states": 768, "rounds": 1}, "warm_start.steps": 48}
    # The untrained model would wander through its test for minutes. A trained one is rarely this unsure.
    start["decision.threshold"] = 0.25
    visited = {"model.name": "@start", "decision.mistakes": ["@start"]}
    return {
        "base": base,
        "arms": {
            "start": start,
            "demonstrations": {"model.name": "@start", "decision.collect": "demonstrations"},
            "visited": visited,
            "visited_rl": visited | {"steps": 6},
            "visited_mixed": visited | {"decision.teacher": "HuggingFaceTB/SmolLM2-1.7B-Instruct"},
        },
        "seeds": [0, 1, 2, 3],
        "baseline": "demonstrations",
    }
