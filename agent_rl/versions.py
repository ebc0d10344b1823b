"""The version that every stored format carries."""

from typing import Any

from agent_rl.errors import UsageError

FORMAT_VERSION = 1
RUN_VERSION = 2
"""Of a run's `config.json` and its checkpoints. docs/formats.md says how version 1 is read."""
EPISODE_VERSION = 2
"""Version 1 lacks fields whose defaults stand for not known."""


def stamped(record: dict[str, Any], version: int = FORMAT_VERSION) -> dict[str, Any]:
    return {"format_version": version, **record}


def check_version(version: Any, what: object, latest: int = FORMAT_VERSION) -> None:
    """Refuses what a later release wrote. A file that a person wrote needs no version, so None passes."""
    text = str(FORMAT_VERSION if version is None else version).removesuffix(".0")
    if not text.isdecimal() or len(text) > 9:
        raise UsageError(f"{what} has format version {version!r:.80}. Write it as a whole number.")
    if int(text) > latest:
        raise UsageError(
            f"{what} has format version {text}, and this release reads up to {latest}. Upgrade agent_rl."
        )
