"""The ways in which an environment fails."""

from agent_rl.text import printable


class EnvError(Exception):
    """An environment raised, broke the contract or crashed. Its episode has no outcome."""

    def __str__(self) -> str:
        return printable(super().__str__())


class EnvTimeout(EnvError):
    """An environment did not answer in time."""


class ContractError(EnvError):
    """An environment lacks a method, or returned something that the protocol does not allow."""
