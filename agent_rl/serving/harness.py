"""Runs a user's `run(task, base_url)` where an environment would run, and relays its chat requests."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import inspect
import queue
import re
import secrets
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from agent_rl.envs.faults import ContractError, EnvError
from agent_rl.envs.protocol import Start, Step
from agent_rl.envs.results import checked_step, rounded
from agent_rl.envs.runners import make_runner
from agent_rl.episode import REFUSED, Action, Task
from agent_rl.errors import UsageError, describe
from agent_rl.serving.fields import warn_unmet
from agent_rl.serving.protocol import NO_THREAD, ApiError, ChatRequest, Reply, unsupported

if TYPE_CHECKING:
    from agent_rl.serving.server import Call, Server

_CHECKED_TASKS = 3
_OUTCOME_KEYS = ("reward", "success", "completion", "metrics")
_UNCOUNTED = ("turn_cap", "context_length_exceeded", "no_tool_call", NO_THREAD)
"""The refusals that follow from what the model wrote, or from which a client recovers by itself."""
_MAX_CAUSES = 8
_OVER = ApiError("This episode is over.", 410, "episode_over")
_starting = threading.Lock()


def is_harness(value: Any) -> bool:
    """Whether `value` is a function that starts with the parameters `task` and `base_url`."""
    takes = list(inspect.signature(value).parameters) if callable(value) else []
    return not isinstance(value, type) and takes[:2] == ["task", "base_url"]


def factory(run: Callable[..., Any], kwargs: Mapping[str, Any]) -> Callable[[], Any]:
    """What makes a `Relay` for each episode. `kwargs` go to `run`."""
    import agent_rl.serving.server  # noqa: F401  It says so now if the extra is missing.

    try:
        inspect.signature(run).bind("task", "base_url", **kwargs)
    except TypeError as error:
        raise UsageError(f"A harness is called as run(task, base_url, **env.kwargs): {error}.") from error
    return functools.partial(Relay, functools.partial(run, **kwargs))


def check(make_relay: Callable[[], Any], tasks: Sequence[Task], isolation: str, timeout: float) -> None:
    """Refuses a harness that gets as far as its first request on none of a few tasks."""
    faults = []
    with make_runner(make_relay, isolation, timeout) as runner:
        for task in tasks[:: -(-len(tasks) // _CHECKED_TASKS)]:
            with contextlib.closing(runner.open()) as session:
                if (error := session.call("run", task).exception()) is None:
                    return
            faults.append(f"Task {task.id!r}: {error}")
    raise UsageError("\n- ".join(["The harness failed its check:", *faults]))


@functools.cache
def _server() -> "Server":
    """One for all episodes of this process."""
    from agent_rl.serving.server import Server

    return Server("agent_rl")


class Relay:
    """One episode of a harness. Each call waits for its next request, or for its outcome as a `Step`.

    The runner's timeout so applies to the harness's own time between two requests, not to the model's.
    """

    def __init__(self, run: Callable[[Task, str], Any]):
        self._run, self._name = run, secrets.token_urlsafe(16)
        self._events: queue.SimpleQueue[Call | Step | EnvError] = queue.SimpleQueue()
        self._answered: list[tuple[ChatRequest, Reply]] = []
        self._refused: collections.Counter[str] = collections.Counter()
        self._last_refusal = ""
        self._call: Call | None = None
        self._thread: threading.Thread | None = None
        self._lock, self._closed = threading.Lock(), False

    def reset(self, task: Task) -> Start:
        """How the harness opens this task, for the checks before training."""
        request = self.run(task)
        return Start(request.messages, request.tools)

    def run(self, task: Task) -> ChatRequest:
        with _starting:
            server = _server()
        server.routes[self._name], server.listeners[self._name] = self._receive, self._count
        url = f"{server.address}/{self._name}/v1"
        self._thread = threading.Thread(target=self._work, args=(task, url), name="harness", daemon=True)
        self._thread.start()
        event = self._next()
        if isinstance(event, Step):
            cause = self._last_refusal or "Point its client at base_url"
            raise ContractError(f"the harness returned without calling the model. {cause}")
        if isinstance(event, EnvError):
            raise ContractError(f"before its first request, {event}")
        return event

    def harness(self, answer: Reply | ApiError) -> ChatRequest | Step | EnvError:
        """Gives the harness its answer, and its turn. The runner's timeout message quotes this name.

        An error is returned, not raised: only the caller knows whether it follows from a cap.
        """
        assert self._call
        call, self._call = self._call, None
        if isinstance(answer, ApiError):
            self._count(answer)
        elif not call.request.count_only:
            self._answered.append((call.request, answer))
        call.send(answer)
        return self._next()

    def close(self) -> None:
        """Refuses what the harness still asks, and waits for it to end."""
        if self._thread is None:
            return
        _server().forget(self._name)
        with self._lock:
            self._closed = True
        for event in [self._call, *(self._events.get() for _ in range(self._events.qsize()))]:
            if event and not isinstance(event, Step | EnvError):
                event.send(_OVER)
        self._thread.join()

    def _receive(self, call: "Call") -> None:
        request = call.request
        if request.samples > 1 or request.logprobs:
            raise unsupported("n" if request.samples > 1 else "logprobs", "Only `agent-rl serve` takes it.")
        top_k, top_p, min_p = request.cutoffs
        if top_k or min_p:
            cure = "In an episode the config decides how to sample. Leave it out."
            raise unsupported("top_k" if top_k else "min_p", cure)
        for name in request.penalties + ("top_p",) * (top_p < 1):  # Frameworks send these unasked.
            warn_unmet(name, "in an episode the config decides how to sample")
        with self._lock:
            call.send(_OVER) if self._closed else self._events.put(call)

    def _count(self, refusal: ApiError) -> None:
        if refusal.code in _UNCOUNTED:
            return
        cause = re.sub(r"\[\d+\]|[^\w.]", "", refusal.param or refusal.code, flags=re.ASCII)[:40]
        with self._lock:
            self._refused[
                cause if cause in self._refused or len(self._refused) < _MAX_CAUSES else "other"
            ] += 1
            self._last_refusal = f"Its request was refused: {refusal.message}"

    def _next(self) -> ChatRequest | Step | EnvError:
        while not isinstance(event := self._events.get(), Step | EnvError):
            lost = [reply for request, reply in self._answered if event.resent and request == event.request]
            if not lost:
                self._call = event
                return event.request
            event.send(lost[-1])
        return event

    def _work(self, task: Task, url: str) -> None:
        try:
            outcome = self._run(task, url)
            if inspect.isawaitable(outcome):
                outcome = asyncio.run(_awaited(outcome))
            step = _as_step(outcome)
            with self._lock:
                refused = {REFUSED + cause: float(count) for cause, count in self._refused.items()}
            self._events.put(dataclasses.replace(step, metrics={**step.metrics, **refused}))
        except ContractError as error:
            self._events.put(ContractError(f"the harness's outcome is wrong: {error}"))
        except BaseException as error:  # Also SystemExit, from code that calls sys.exit.
            self._events.put(EnvError(f"the harness raised {describe(error)}"))


async def _awaited(outcome: Awaitable[Any]) -> Any:
    return await outcome


def _as_step(outcome: Any) -> Step:
    """The outcome with its success and completion filled in. A reward from 0 to 1 stands in for both."""
    fields = dict(outcome) if isinstance(outcome, Mapping) else {"reward": outcome}
    if fields.keys() - set(_OUTCOME_KEYS) or all(fields.get(key) is None for key in _OUTCOME_KEYS[:3]):
        raise ContractError(
            f"return True or False, a reward, or a dict with some of {', '.join(_OUTCOME_KEYS)}, "
            f"not {outcome!r:.80}"
        )
    step = checked_step(Step(done=True, **fields), Action())
    completion = step.completion
    if completion is None:
        earned = min(max(rounded(step.reward or 0.0), 0.0), 1.0)
        completion = earned if step.success is None else float(step.success)
    success = completion == 1 if step.success is None else step.success
    return Step("", True, step.reward, None, step.metrics, success, completion)
