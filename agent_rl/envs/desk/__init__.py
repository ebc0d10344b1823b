"""An order desk driven by tool calls, small enough for a 135M model."""

from agent_rl.envs.desk.env import Desk

__all__ = ["Desk"]
