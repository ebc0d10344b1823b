"""Train multi-turn LLM agents on the states they reach themselves.

Names load on first use, so that commands which need no model never import JAX.
"""

import importlib
from typing import Any

_HOMES = {
    "Action": "episode",
    "Decision": "episode",
    "End": "episode",
    "Episode": "episode",
    "Task": "episode",
    "ToolCall": "episode",
    "Turn": "episode",
    "Env": "envs.protocol",
    "Start": "envs.protocol",
    "Step": "envs.protocol",
    "Judge": "rollout.judge",
    "UsageError": "errors",
    "default_config": "presets",
    "load_chooser": "methods.decisions.chooser",
    "load_config": "presets",
    "load_model": "runs.models",
    "token_logprobs": "learning.scoring",
    "train": "runs.run",
}
_MODULES = ("advantages", "envs", "losses")

__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
