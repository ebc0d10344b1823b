"""Environments: the protocol, a helper that builds one from functions, and a check of the contract."""

from agent_rl.envs.contract import check
from agent_rl.envs.functions import ToolError, tool_env
from agent_rl.envs.protocol import DecisionState, Env, Expert, Gold, Start, Step, TaskGenerator

__all__ = [
    "DecisionState",
    "Env",
    "Expert",
    "Gold",
    "Start",
    "Step",
    "TaskGenerator",
    "ToolError",
    "check",
    "tool_env",
]
