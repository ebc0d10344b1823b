"""The ways in which an environment fails, and how they are told."""

import os
import sysconfig
import traceback

from agent_rl.text import printable, storable

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_PACKAGE, "<frozen", *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib")))
_MAX_MESSAGE_CHARS = 2000


class EnvError(Exception):
    """An environment raised, broke the contract or crashed. Its episode has no outcome."""

    def __str__(self) -> str:
        return printable(super().__str__())


class EnvTimeout(EnvError):
    """An environment did not answer in time."""


class ContractError(EnvError):
    """An environment lacks a method, or returned something that the protocol does not allow."""


def describe(error: BaseException) -> str:
    """The exception's type and text, and the deepest line of the user's own code that led to it."""
    frames = traceback.extract_tb(error.__traceback__)[1:]  # The first is the frame that caught it.
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)] or frames
    place = f" ({own[-1].filename}:{own[-1].lineno})" if own else ""
    notes = "".join(f". {note}" for note in getattr(error, "__notes__", ()))
    return storable(f"{type(error).__name__}: {str(error)[:_MAX_MESSAGE_CHARS]}{place}{notes}")
