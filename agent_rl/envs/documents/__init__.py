"""An agent converts a scientific PDF to JATS XML. Needs the extra `documents`."""

import importlib
from typing import TYPE_CHECKING, Any

from agent_rl.errors import missing_extra

if TYPE_CHECKING:
    from agent_rl.envs.documents.env import Documents
    from agent_rl.envs.documents.scoring import score

__all__ = ["Documents", "score"]

_MODULES = {"Documents": "env", "score": "scoring"}
_OPTIONAL = ("lxml", "pypdfium2", "rapidfuzz", "reportlab")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing not in _OPTIONAL:
            raise
        raise missing_extra(f"The documents environment lacks {missing}, and", "documents") from error
