"""Sokoban: push every box onto a target."""

from agent_rl.envs.sokoban.env import Sokoban

__all__ = ["Sokoban"]
