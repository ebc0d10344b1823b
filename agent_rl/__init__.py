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
    "load_config": "presets",
    "train": "runs.training",
    "Model": "model",
    "make_mesh": "runs.models",
    "new_model": "runs.scratch",
    "load_model": "runs.models",
    "export": "runs.models",
    "load_chooser": "methods.decisions.chooser",
    "token_logprobs": "learning.scoring",
    "State": "learning.state",
    "init": "learning.state",
    "save": "runs.store.states",
    "restore": "runs.store.states",
    "Environments": "rollout.environments",
    "Sampler": "rollout.sampler",
    "roll_out": "rollout.sampler",
    "tokenize": "rollout.sampler",
    "Batch": "learning.batch",
    "make_batch": "learning.batch",
    "score": "learning.contexts",
    "teach": "learning.contexts",
    "update": "learning.update",
    "Method": "runs.method",
    "Run": "runs.run",
}
_MODULES = ("advantages", "envs", "losses", "methods")

__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
