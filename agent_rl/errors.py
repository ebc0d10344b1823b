"""The error for mistakes that a user can mend."""

import difflib
import os
import sysconfig
import traceback
from collections.abc import Iterable

from agent_rl.text import storable

_PACKAGE = os.path.dirname(__file__) + os.sep
_LIBRARIES = (_PACKAGE, "<frozen", *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib")))
_MAX_MESSAGE_CHARS = 2000


class UsageError(ValueError):
    """Bad input. The message says what is wrong and how to fix it. Commands print it without a traceback."""

    status = 2
    """What the program exits with."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`, with the nearest match."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = f" Choose from: {', '.join(names)}." if 0 < len(names) <= 16 else ""
    return UsageError(f"Unknown {kind} {name!r}.{hint}{listing}")


def missing_extra(what: str, extra: str) -> UsageError:
    """The error for `what`, which cannot work without an optional part of the package."""
    return UsageError(
        f"{what} needs the {extra} extra. In a clone, run pip install '.[{extra}]'; without one, "
        f"pip install 'agent_rl[{extra}] @ git+ADDRESS_OF_THE_REPOSITORY'."
    )


def describe(error: BaseException) -> str:
    """The exception's type and text, and the deepest line of the user's own code that led to it."""
    frames = traceback.extract_tb(error.__traceback__)[1:]  # The first is the frame that caught it.
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)] or frames
    place = f" ({own[-1].filename}:{own[-1].lineno})" if own else ""
    notes = "".join(f". {note}" for note in getattr(error, "__notes__", ()) if "JAX_TRACEBACK" not in note)
    return storable(f"{type(error).__name__}: {str(error)[:_MAX_MESSAGE_CHARS]}{place}{notes}")
