"""The built-in methods, written as a user writes one. Each loads on first use."""

from typing import Any

from agent_rl import plugins
from agent_rl.config import METHODS

_HOMES = {spec.partition(":")[2]: spec for spec in METHODS.values() if "Decision" not in spec}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return plugins.load(_HOMES[name], "method")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
