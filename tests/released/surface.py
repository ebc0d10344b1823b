"""Lists the public surface: names, parameters, fields, flags and config keys."""

import dataclasses
import enum
import importlib
import inspect

from absl import flags as absl_flags

import agent_rl
from agent_rl.commands import COMMANDS

_MODULES = ("", ".losses", ".advantages", ".envs") + tuple(
    f".envs.{name}" for name in ("desk", "sokoban", "appworld", "documents")
)


def _parameters(value):
    """Each one's name, kind, and whether it must be given."""
    if inspect.isclass(value) and issubclass(value, enum.Enum):
        return [[member.value, "member", False] for member in value]
    if inspect.isclass(value) and not (dataclasses.is_dataclass(value) or hasattr(value, "_fields")):
        value = vars(value).get("__init__") if not getattr(value, "_is_protocol", False) else None
    if not callable(value):
        return []
    return [[p.name, p.kind.name, p.default is p.empty] for p in inspect.signature(value).parameters.values()]


def _keys(values, prefix=""):
    for name, value in values.items():
        yield from _keys(value, f"{prefix}{name}.") if isinstance(value, dict) and value else [prefix + name]


def describe():
    modules = [importlib.import_module(f"agent_rl{name}") for name in _MODULES]
    names = {f"{m.__name__}.{name}": _parameters(getattr(m, name)) for m in modules for name in m.__all__}
    flags = []
    for command in COMMANDS:
        importlib.import_module(f"agent_rl.commands.{command}").define(values := absl_flags.FlagValues())
        flags += [f"{command} --{name}" for name in values]
    return {"names": names, "flags": flags, "keys": list(_keys(agent_rl.default_config().to_dict()))}
