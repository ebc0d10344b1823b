"""AppWorld: everyday tasks solved by writing code against simulated apps."""

from agent_rl.envs.appworld.env import AppWorld

__all__ = ["AppWorld"]
