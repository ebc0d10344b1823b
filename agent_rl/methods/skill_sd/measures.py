"""Whether a skill is true to its episode, and whether a teacher is better than its student."""

import re
from collections.abc import Sequence

import numpy as np

from agent_rl.episode import Episode
from agent_rl.methods.skill_sd.skill import Skill

_QUOTED = re.compile(r'"(?:\\.|[^"\\])*"?')
_NAME = re.compile(r"([A-Za-z_](?:[\w.-]*\w)?)(\()?")
_MAX_EXPONENT = 20.0


def fidelity(skill: Skill, episode: Episode) -> tuple[float, float] | None:
    """The shares of the workflow's calls that the environment offers, and that the episode made.

    A call is a tool's name, a name with an underscore, or one followed by a bracket.
    """
    offered = {tool["function"]["name"] for tool in episode.tools}
    made = {call.name for action, _ in episode.exchanges() for call in action.calls}
    words = _NAME.findall(re.sub(r"\([^()]*\)?", "(", _QUOTED.sub("", skill.golden_workflow)))
    named = {name for name, bracket in words if bracket or name in offered or "_" in name}
    if not named or not offered:
        return None
    return len(named & offered) / len(named), len(named & made) / len(named)


def lift(rewards: Sequence[float], gaps: Sequence[np.ndarray]) -> float:
    """A group's covariance of reward with Σ(exp(q − o) − 1), from each episode's q − o.

    It estimates the slope of the expected reward as a little of the teacher is mixed into the student.
    """
    scores = np.array([np.expm1(np.minimum(gap, _MAX_EXPONENT), dtype=np.float64).sum() for gap in gaps])
    return float(np.cov(rewards, scores)[0, 1])
