"""The error for mistakes that a user can mend."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad input. The message names the cause and the cure, and commands print it without a traceback."""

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
