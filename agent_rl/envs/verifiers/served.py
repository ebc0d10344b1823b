"""Holds an environment of verifiers, with its shared tool servers, for all episodes of this process."""

import contextlib
import copy
import itertools
import json
import logging
import os
import sys
import threading
from collections.abc import Mapping
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils import loaders

from agent_rl.awaiting import Awaiter
from agent_rl.data.task_files import MAX_TASKS
from agent_rl.envs.verifiers import chat
from agent_rl.errors import UsageError, describe

_CHAT = "agent_rl_chat"
sys.modules[_CHAT] = chat  # verifiers imports a harness by a name without dots.
_lock = threading.RLock()
_served: dict[str, "Served"] = {}
# A refusal at a cap, or after the check before training, is no fault.
logging.getLogger("verifiers.v1.interception.server").addFilter(
    lambda record: not any(code in record.getMessage() for code in (*chat.CAPS, "episode_over"))
)


def get(config: Mapping[str, Any]) -> "Served":
    with _lock:
        if (key := json.dumps(config, sort_keys=True)) not in _served:
            try:
                _served[key] = Served(json.loads(key))
            except UsageError:
                raise
            except Exception as error:
                raise UsageError(f"verifiers cannot load the environment: {describe(error)}") from error
        return _served[key]


async def _nothing() -> None:
    pass


class Served:
    def __init__(self, values: dict[str, Any]):
        if os.getcwd() not in sys.path:  # As for our own plug-ins.
            sys.path.append(os.getcwd())
        config = loaders.resolve_env_config(copy.deepcopy(values))
        seats = agent_config_fields(config)
        if len(trained := [name for name, seat in seats.items() if seat.client is None]) != 1:
            raise UsageError(
                f"One agent is trained, but {', '.join(trained) or 'none'} would use the model. Give each of "
                "the others a client and a model in env.kwargs.config."
            )
        for name, seat in seats.items():
            # verifiers' defaults are a shell, in a sandbox that is rented from its makers.
            own = values.setdefault(name, {})
            if seat.runtime == vf.PrimeConfig():
                own.setdefault("runtime", {"type": "subprocess"})
            if seat.harness is None and loaders.default_harness_id(config.taskset.id) == "bash":
                own["harness"] = {"id": _CHAT}
        self._env, self._seat = loaders.load_environment(loaders.resolve_env_config(values)), trained[0]
        self._tasks: list[Any] = []
        self._unread = iter(self._env.taskset)
        self._serving: Any = None

    def data(self, limit: int | None) -> list[dict[str, Any]]:
        if limit is None and not self._env.taskset.bounded:
            raise UsageError("The taskset is endless. Set env.kwargs.max_tasks.")
        tasks = self._read(MAX_TASKS + 1 if limit is None else limit)[:limit]
        return [task.data.model_dump(mode="json", exclude_defaults=True, exclude={"idx"}) for task in tasks]

    def play(self, index: int, base_url: str) -> tuple[float, dict[str, float]]:
        """The reward, and each reward function's score and each metric by name."""
        with _lock:
            task = self._read(index + 1)[index]
            if self._serving is None:  # Its servers end with this process.
                (awaiter := Awaiter()).wait((serving := self._env.serving()).__aenter__())
                self._serving = awaiter, serving
        with contextlib.closing(Awaiter()) as awaiter:
            episode = awaiter.wait(self._episode(task, base_url))
        if not episode.ok:
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors))
        if len(traces := [trace for trace in episode.traces if trace.agent.name == self._seat]) != 1:
            raise UsageError(f"The environment ran its agent {len(traces)} times, and an episode is one run.")
        scores = {name: reward.score for name, reward in traces[0].rewards.items() if reward is not None}
        return traces[0].reward, {
            name: value for name, value in (traces[0].metrics | scores).items() if value is not None
        }

    def _read(self, count: int) -> list[Any]:
        """The tasks that have been read: at least `count`, if the taskset has as many."""
        with _lock:
            self._tasks += itertools.islice(self._unread, max(0, count - len(self._tasks)))
            return self._tasks

    async def _episode(self, task: Any, base_url: str) -> Any:
        """verifiers' proxy keeps a client for every address it has seen, so each episode gets its own."""
        env = copy.copy(self._env)
        env.shared_tools = lambda: contextlib.nullcontext(self._env._shared_tools)
        env.start = env.stop = _nothing
        client = vf.EvalClientConfig(base_url=base_url, api_key_var="AGENT_RL_NO_KEY")
        async with env.serving():
            return await env.run_episode(task, vf.ModelContext("agent_rl", client))
