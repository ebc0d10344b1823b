"""Environments: the optional protocols, a helper that builds one from functions, and a check."""

import importlib
from typing import Any

from agent_rl.envs.contract import check
from agent_rl.envs.functions import ToolError, tool_env
from agent_rl.envs.mcp_tools import mcp_env
from agent_rl.envs.protocol import DecisionState, Expert, Gold, TaskGenerator

__all__ = [
    "DecisionState",
    "Expert",
    "Gold",
    "TaskGenerator",
    "ToolError",
    "check",
    "mcp_env",
    "mix",
    "tool_env",
]

_BUILT_IN = ("appworld", "desk", "documents", "sokoban")


def __getattr__(name: str) -> Any:
    """So that `agent_rl.envs.documents.score` needs no import of its own."""
    if name == "mix":  # It needs NumPy, which an environment's process may do without.
        return importlib.import_module(f"{__name__}.mixes").mix
    if name not in _BUILT_IN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
