"""Whether a skill is true to its episode."""

import re

from agent_rl.data.skills import Skill
from agent_rl.episode import Episode

_QUOTED = re.compile(r'"(?:\\.|[^"\\])*"?')
_NAME = re.compile(r"([A-Za-z_](?:[\w.-]*\w)?)(\()?")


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
