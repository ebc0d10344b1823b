"""Do visited states matter to a chooser? Do a teacher's probabilities, and does the RL stage?

    agent-rl compare --config=visited_states --workdir=studies/visited_states

Every arm records as many decisions and takes as many supervised steps. The teacher is the first seed of the
arm `visited`, so another workdir needs its path in --config.decision.teacher.
"""

import agent_rl


def get_config() -> dict:
    base = agent_rl.load_config("decisions")
    base.decision.teacher = "studies/visited_states/visited/seed_0"
    gold, without_rl = {"decision.teacher": None}, {"steps": 0}
    return {
        "base": base,
        "arms": {
            "visited": gold | without_rl,
            "demonstrations": gold | without_rl | {"decision.collect": "demonstrations"},
            "visited_mixed": without_rl,
            "visited_rl": gold,
        },
        "seeds": [0, 1, 2],
        "baseline": "visited",
    }
