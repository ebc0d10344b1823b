"""Loads a method, and finds its mistakes before any model loads."""

import dataclasses
import difflib
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from agent_rl import plugins
from agent_rl.config import METHODS, Config
from agent_rl.errors import UsageError, describe
from agent_rl.learning import programs
from agent_rl.runs.method import Method

_HOOKS = {name: hook for name, hook in vars(Method).items() if inspect.isfunction(hook) and name[0] != "_"}
_TAKEN = ("trainable", "optimizer", "frozen")


def load_method(config: Config) -> Method:
    """The config's method, with its keys, hooks, declarations and loss checked."""
    name = config.method
    cls = plugins.load(METHODS.get(name, name), "method")
    if not (isinstance(cls, type) and issubclass(cls, Method)):
        raise UsageError(f"The method {name} must be a class that inherits from agent_rl.Method.")
    _refuse(name, _class_fault(cls))
    method = _called(name, "__init__(config)", cls, config)
    _refuse(name, _declaration_fault(method))
    values: Any = jax.ShapeDtypeStruct((2, 3), jnp.float32)
    tokens = programs.signals_like(values, values.update(dtype=bool), tuple(method.signals))
    tokens = tokens._replace(logp=values, divergence=values)
    terms = {f"loss {spec}": plugins.load(spec, "loss") for spec in config.losses}
    for what, loss in (terms | {f"loss of the method {name}": method.loss}).items():
        try:
            result = jax.eval_shape(lambda tokens, loss=loss: loss(tokens), tokens)
        except Exception as error:
            cure = ". Name each extra signal in the method's signals." * isinstance(error, KeyError)
            raise UsageError(f"The {what} raised {describe(error)}{cure}") from error
        if getattr(result, "shape", None) != values.shape:
            raise UsageError(f"The {what} must return one value for each token, shaped like its logp.")
    return method


def check_state(method: Method) -> None:
    """Of a method that has started."""
    name = method.config.method
    state = _called(name, "state()", method.state)
    try:
        same = isinstance(state, dict) and json.loads(json.dumps(state)).keys() == state.keys()
    except (TypeError, ValueError) as error:
        _refuse(name, f"has a state() that is not JSON: {error}")
    _refuse(name, None if same else "must return a dict with text keys from state()")


def _refuse(name: str, fault: str | None) -> None:
    if fault:
        raise UsageError(f"The method {name} {fault}.")


def _called(name: str, what: str, function: Callable, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"The method {name} failed in {what}: {describe(error)}") from error


def _class_fault(cls: type[Method]) -> str | None:
    own = {name for name, value in vars(cls).items() if callable(value) and name[0] != "_"}
    for name in sorted(own - {name for base in cls.__mro__[1:] for name in dir(base)}):
        missing = [hook for hook in _HOOKS if hook not in own]
        if near := difflib.get_close_matches(name, missing, 1, 0.8):
            return f"has {name}, which nothing calls. Name it {near[0]}, or start its name with _"
    for name, hook in _HOOKS.items():
        found, parameters = getattr(cls, name), list(inspect.signature(hook).parameters)
        if found is hook and name in ("label", "loss"):
            return f"has no {name}({', '.join(parameters)}). Add it, or inherit from agent_rl.methods.Grpo"
        if inspect.isfunction(inspect.getattr_static(cls, name)):
            try:
                inspect.signature(found).bind(*parameters)
            except TypeError:
                return f"must have {name}({', '.join(parameters)}), not {name}{inspect.signature(found)}"
    if ("state" in vars(cls)) != ("restore" in vars(cls)):
        return "must have both state() and restore(state), or it could not resume"
    if "__dataclass_fields__" not in vars(cls.Keys):
        return "must make its Keys a dataclass"
    if loose := [key for key in vars(cls.Keys) if key[0] != "_" and key not in cls.Keys.__dataclass_fields__]:
        return f"must give its key {loose[0]} a type"
    unset = [f.name for f in dataclasses.fields(cls.Keys) if f.default is f.default_factory]
    return f"must give its key {unset[0]} a default" if unset else None


def _declaration_fault(method: Method) -> str | None:
    if not hasattr(method, "keys"):
        return "must call super().__init__(config)"
    if not isinstance(method.models, Mapping) or not all(isinstance(n, str) for n in method.models.values()):
        return f"must map each role in models to a model's name or folder, unlike {method.models!r:.200}"
    for what, names in (("snapshots", method.snapshots), ("signals", method.signals)):
        if not isinstance(names, list | tuple) or not all(str(name).isidentifier() for name in names):
            return f"must have a list of plain names in {what}, unlike {names!r:.200}"
    taken = [name for name in method.snapshots if name in _TAKEN or name in method.models]
    return f"cannot call a snapshot {taken[0]}, since that name is taken" if taken else None
