"""The version that every stored format carries."""

from typing import Any

from agent_rl.errors import UsageError

FORMAT_VERSION = 1


def stamped(record: dict[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **record}


def check_version(version: Any, what: object) -> None:
    """Refuses what a later release wrote. A file that a person wrote needs no version, so None passes."""
    text = str(FORMAT_VERSION if version is None else version).removesuffix(".0")
    if not text.isdecimal() or len(text) > 9:
        raise UsageError(f"{what} has format version {version!r:.80}. Write it as a whole number.")
    if int(text) > FORMAT_VERSION:
        raise UsageError(
            f"{what} has format version {text}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade agent_rl."
        )
