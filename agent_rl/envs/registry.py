"""Turns an environment's name and keyword arguments into a function that makes one."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from agent_rl import plugins
from agent_rl.envs.protocol import Env
from agent_rl.errors import UsageError, unknown

BUILT_IN = {
    "appworld": "agent_rl.envs.appworld:AppWorld",
    "desk": "agent_rl.envs.desk:Desk",
    "documents": "agent_rl.envs.documents:Documents",
    "gym": "agent_rl.envs.gym:GymEnv",
    "mix": "agent_rl.envs.mixes:mix",
    "openenv": "agent_rl.envs.openenv:OpenEnv",
    "prompts": "agent_rl.envs.prompts:Prompts",
    "reasoning_gym": "agent_rl.envs.reasoning:ReasoningGym",
    "sokoban": "agent_rl.envs.sokoban:Sokoban",
    "textarena": "agent_rl.envs.arena:TextArena",
}


def _check_kwargs(make: Callable[..., Env], kwargs: Mapping[str, Any]) -> None:
    name = getattr(make, "__name__", "the environment")
    signature = inspect.signature(make)
    if isinstance(make, type):
        # A class without a constructor inherits that of `Protocol`, which seems to take anything.
        inits = (vars(base).get("__init__") for base in make.__mro__[:-1])
        if all(init is None or getattr(init, "__module__", None) == "typing" for init in inits):
            signature = inspect.Signature()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        for key in kwargs:
            if key not in signature.parameters:
                raise unknown(f"{name} argument", key, signature.parameters)
    try:
        signature.bind(**kwargs)
    except TypeError as error:
        raise UsageError(f"Cannot make {name}: {error}. Give it in the environment's kwargs.") from error


def factory(env: str | Callable[..., Env], kwargs: Mapping[str, Any] | None = None) -> Callable[[], Env]:
    """`env` is a built-in name, `package.module:Name`, or a class or function that returns an `Env`."""
    if env == "mix":  # Its arguments make the class.
        env, kwargs = plugins.load(BUILT_IN[env], "environment")(**kwargs or {}), {}
    if isinstance(env, str):
        if ":" not in env and env not in BUILT_IN:
            raise UsageError(
                f"{unknown('environment', env, BUILT_IN)} Name your own as package.module:Class."
            )
        env = plugins.load(BUILT_IN.get(env, env), "environment")
    if not callable(env):
        raise UsageError(f"Pass the class {type(env).__name__}, not an instance: each episode makes its own.")
    kwargs = dict(kwargs or {})
    _check_kwargs(env, kwargs)
    return functools.partial(env, **kwargs)
