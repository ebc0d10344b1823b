"""Finds a user's class or function from its `module:name`."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from agent_rl.errors import UsageError, unknown


def load(spec: str, kind: str) -> Callable[..., Any]:
    """Imports `package.module:name`. The working directory is searched last. `kind` is for messages."""
    module_name, _, name = spec.partition(":")
    if not module_name or not name or module_name.startswith("."):
        raise UsageError(f"The {kind} {spec!r} must be written as package.module:name.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"Cannot import {module_name!r} for the {kind} {spec!r}: {type(error).__name__}: {error}"
        ) from error
    if not hasattr(module, name):
        raise unknown(f"name in {module_name}", name, (key for key in vars(module) if key[0] != "_"))
    found = getattr(module, name)
    if not callable(found):
        raise UsageError(f"The {kind} {spec!r} is not a class or a function.")
    return found
