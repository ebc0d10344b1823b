"""Turns a preset or file and `--config.*` overrides into a checked `Config`. ConfigDict stops here."""

import ast
import dataclasses
import json
import math
import operator
import os
import pathlib
import re
import runpy
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from ml_collections import config_dict

from agent_rl import files
from agent_rl.config import SCRATCH, Config
from agent_rl.errors import UsageError, unknown

_LIMITS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}
_TYPE_NAMES = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}
T = typing.TypeVar("T")
_OPEN = "env.kwargs"


def key_fields(cls: type = Config, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field]]:
    """Every key's dotted name and field."""
    for field in dataclasses.fields(cls):
        if dataclasses.is_dataclass(field.type):
            yield from key_fields(typing.cast(type, field.type), f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested config values under their dotted names."""
    flat = {}
    for name, value in values.items():
        if isinstance(value, Mapping) and prefix + name != _OPEN:
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def default_config() -> config_dict.ConfigDict:
    """Every key at its default. Unknown keys are refused, except under `env.kwargs`."""
    return _to_config_dict(Config())


def load_config(name_or_file: str | os.PathLike, overrides: Sequence[str] = ()) -> config_dict.ConfigDict:
    """A preset, a Python file with `get_config()` or a run's `config.json`, with overrides like `seed=1`."""
    return _to_config_dict(resolve(name_or_file, overrides))


def resolve(source: Any, overrides: Sequence[str] = ()) -> Config:
    """The checked config for a preset name, a file, a ConfigDict or a mapping."""
    if isinstance(source, str | os.PathLike):
        source = read(os.fspath(source))
    if isinstance(source, Config):
        source = dataclasses.asdict(source)
    if isinstance(source, config_dict.ConfigDict):
        source = source.to_dict()
    if not isinstance(source, Mapping):
        raise UsageError(f"A config is a preset's name, a file or a ConfigDict, not {type(source).__name__}.")
    values = flatten(source)
    fields = dict(key_fields())
    texts = dict(map(_split, overrides))
    # A preset's arguments belong to its own environment.
    if any(texts.get(key, values.get(key)) != values.get(key) for key in ("env.name", "env.harness")):
        values[_OPEN] = {}
    for name, text in sorted(texts.items()):
        if name.startswith(_OPEN + "."):
            values[_OPEN] = {**values.get(_OPEN, {}), name.removeprefix(_OPEN + "."): _literal(text)}
        else:
            values[name] = _parse(text, fields[name].type) if name in fields else text
    for name in sorted(values.keys() - fields.keys()):
        if (leaf := name.rpartition(".")[2]) in ("top_p", "top_k", "min_p"):
            raise UsageError(
                f"{name} is not supported: a cut distribution would bias the probability ratios. "
                f"Lower rollout.temperature instead, or set eval.{leaf} for evaluation."
            )
        same_leaf = [known for known in fields if known.endswith("." + name.rpartition(".")[2])]
        raise unknown("config key", name, same_leaf or fields)
    config = _build(Config, values, "")
    _check_together(config)
    return config


def section(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """A dataclass of keys from plain arguments, checked as a config's are."""
    known = [name for name, _ in key_fields(cls)]
    for name in sorted(values.keys() - set(known)):
        raise unknown("key", prefix + name, [prefix + name for name in known])
    return _build(cls, {prefix + name: value for name, value in values.items()}, prefix)


def preset_files() -> dict[str, pathlib.Path]:
    """The files of `configs/`: inside the package once installed, beside it in a checkout."""
    package = pathlib.Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def read(name: str) -> Any:
    """What a preset or a config file holds, unchecked."""
    path = epath.Path(preset_files().get(name, os.path.expanduser(name)))
    if not path.exists() or path.is_dir():
        if path.suffix or "/" in name:
            raise UsageError(f"There is no config file {name}.")
        raise unknown("preset", name, preset_files())
    files.check_size(path, files.MAX_SETTINGS_BYTES)
    if path.suffix.lower() in (".yaml", ".yml", ".toml"):
        raise UsageError(f"A config file is Python or JSON, unlike {name}. Convert it to JSON.")
    try:
        if path.suffix.lower() == ".json":
            values = json.loads(path.read_bytes())
            return values.get("config", values)
        namespace = runpy.run_path(os.fspath(path))
        if "get_config" not in namespace:
            raise UsageError(f"The config file {name} must define get_config().")
        return namespace["get_config"]()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"The config file {name} failed: {type(error).__name__}: {error}") from error


def _split(override: str) -> tuple[str, str]:
    name, equals, text = override.removeprefix("--config.").partition("=")
    if not equals:
        raise UsageError(f"Unexpected argument {override!r}. Write an override as --config.key=value.")
    return name, text


def _literal(text: str) -> Any:
    for read in (json.loads, ast.literal_eval):
        try:
            return read(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return text


def _required(kind: Any) -> Any:
    """`kind` without its `| None`."""
    return typing.get_args(kind)[0] if isinstance(kind, types.UnionType) else kind


def _parse(text: str, kind: Any) -> Any:
    """A flag's text as a value. What does not fit stays as it is, for `_checked` to refuse."""
    if _required(kind) is not kind and text.lower() in ("none", "null", ""):
        return None
    kind = _required(kind)
    if kind is str or typing.get_origin(kind) is typing.Literal:
        return text
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
    value = _literal(text)
    if typing.get_origin(kind) is tuple and not isinstance(value, list | tuple):
        return [_parse(part, typing.get_args(kind)[0]) for part in text.split(",") if part]
    return value


def _checked(name: str, value: Any, kind: Any, limits: Mapping[str, Any]) -> Any:
    if value is None and _required(kind) is not kind:
        return None
    kind = _required(kind)
    origin = typing.get_origin(kind)
    if origin is typing.Literal:
        if value not in typing.get_args(kind):
            raise unknown(name, str(value), typing.get_args(kind))
        return value
    if origin is tuple:
        if not isinstance(value, list | tuple):
            raise UsageError(f"{name} must be a list, not {value!r}.")
        return tuple(_checked(name, item, typing.get_args(kind)[0], limits) for item in value)
    if origin is dict:
        try:
            return json.loads(json.dumps({**value}, default=os.fspath))
        except TypeError:
            raise UsageError(f"{name} must map names to JSON values, not {value!r}.") from None
    if isinstance(value, np.generic):  # As a sweep over np.logspace gives.
        value = value.item()
    if kind is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if kind in (int, float) and type(value) in (int, float) and abs(value) < 1e308 and kind(value) == value:
        value = kind(value)
    if type(value) is not kind or (kind is float and not math.isfinite(value)):
        raise UsageError(f"{name} must be {_TYPE_NAMES[kind]}, not {value!r}.")
    for limit, (holds, words) in _LIMITS.items():
        if limit in limits and not holds(value, limits[limit]):
            raise UsageError(f"{name} must be {words} {limits[limit]}, not {value}.")
    return value


def _build(cls: Any, values: Mapping[str, Any], prefix: str) -> Any:
    arguments = {}
    for field in dataclasses.fields(cls):
        name = prefix + field.name
        if dataclasses.is_dataclass(field.type):
            arguments[field.name] = _build(field.type, values, name + ".")
        elif name in values:
            arguments[field.name] = _checked(name, values[name], field.type, field.metadata)
    return cls(**arguments)


def _check_together(config: Config) -> None:
    """Refuses keys that are each fine but cannot work together."""
    scratch, rollout, skills = config.model.scratch, config.rollout, config.skills
    refusals = {
        "rollout.max_reply_tokens must be below rollout.max_tokens, which also holds the prompt.": (
            rollout.max_reply_tokens >= rollout.max_tokens
        ),
        "rollout.stop must not hold an empty string.": "" in rollout.stop,
        "rollout.group_size must be at least 2: an episode's advantage is relative to its siblings.": (
            config.policy_weight > 0 and rollout.group_size < 2 and ":" not in config.grpo.advantage
        ),
        "rollout.refills needs a rollout.group_size of at least 2: a group of one is always flat.": (
            not config.is_supervised and rollout.refills > 0 and rollout.group_size < 2
        ),
        "optimizer.minibatches must not exceed the episodes of a step (rollout.tasks × group_size).": (
            config.optimizer.minibatches > rollout.tasks * rollout.group_size
        ),
        "The method opd needs a teacher: set teacher.model.": config.method == "opd"
        and not config.teacher.model,
        "teacher.model is for the method opd; in opsd and skill_sd the student teaches itself.": (
            config.method in ("opsd", "skill_sd") and config.teacher.model is not None
        ),
        "teacher.acts needs a teacher: the method opd, opsd, or skill_sd without skills.in_student_prompt.": (
            config.teacher.acts and not config.has_teacher
        ),
        "The endpoint skill writer needs endpoint.url and endpoint.model.": (
            config.method == "skill_sd"
            and skills.writer == "endpoint"
            and not (config.endpoint.url and config.endpoint.model)
        ),
        "A decision method has a harness of its own. Use env.name, and load_chooser in your agent.": (
            config.decides and config.env.harness is not None
        ),
        "The gate needs validation tasks. Raise eval.max_validation_tasks, or set decision.threshold.": (
            config.decides and not config.eval.max_validation_tasks and config.decision.threshold is None
        ),
        "A decision model draws from all of its options. Unset eval.top_k, eval.top_p and eval.min_p.": (
            config.decides and (config.eval.top_k, config.eval.top_p, config.eval.min_p) != (0, 1, 0)
        ),
        "A decision method reads decisions from decision.data, and no episodes from sft.data.": (
            config.decides and config.sft.data is not None
        ),
        "model.scratch.width must be a multiple of 2 × heads, and heads a multiple of kv_heads.": (
            config.model.name == SCRATCH
            and bool(scratch.width % (2 * scratch.heads) or scratch.heads % scratch.kv_heads)
        ),
        "model.lora_rank needs pretrained weights; a model from scratch must train all of its own.": (
            config.model.name == SCRATCH and config.model.lora_rank > 0
        ),
    }
    for message, applies in refusals.items():
        if applies:
            raise UsageError(message)
    try:
        re.compile(config.decision.spans or "")
    except re.error as error:
        raise UsageError(f"decision.spans is no regular expression: {error}.") from None


def _to_config_dict(section: Any) -> config_dict.ConfigDict:
    result = config_dict.ConfigDict(type_safe=False)
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            value = _to_config_dict(value)
        elif value is None:
            value = config_dict.placeholder(_required(field.type))
        result[field.name] = value
    result.lock()
    if isinstance(section, Config):
        result.env.kwargs.unlock()
    return result
