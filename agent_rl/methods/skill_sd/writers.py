"""Skill writers, behind one interface."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from agent_rl import hosts, plugins, seeds, stopping
from agent_rl.chat import Chat
from agent_rl.config import Config
from agent_rl.data.skills import FIELDS
from agent_rl.episode import Episode
from agent_rl.errors import UsageError, unknown
from agent_rl.methods.skill_sd import builtin, prompts
from agent_rl.model import Architecture, Model
from agent_rl.rollout.endpoint import Endpoint
from agent_rl.sampling import Engine, Request
from agent_rl.sampling.weights import host_mesh

_THREADS = 8
_TEMPERATURE = 0.7
"""Small models tend to loop at 0."""
LOCAL_ANSWER_TOKENS = 512
_REQUEST_TOKENS = 512
"""Room for the words around a transcript."""
_ENDPOINT_ANSWER_TOKENS = 4096
"""A reasoning model spends most of these before it answers."""


class Writer(Protocol):
    """Every host calls these alike, and the first host's results count."""

    def submit(self, episode: Episode) -> Future:
        """Starts on an episode. The result should be a mapping with a skill's three fields."""
        ...

    def flush(self) -> None:
        """Does the work that needs the device. It is called between steps."""
        return

    def close(self) -> None:
        return


class FunctionWriter(Writer):
    """Runs a function of an episode in the background. One that hangs holds up neither a step nor exit."""

    def __init__(self, function: Callable[[Episode], Any]):
        self._function = function
        self._slots = threading.Semaphore(_THREADS)

    def submit(self, episode: Episode) -> Future:
        future: Future = Future()
        if hosts.is_first():
            threading.Thread(target=self._write, args=(episode, future), name="skill", daemon=True).start()
        return future

    def _write(self, episode: Episode, future: Future) -> None:
        while not self._slots.acquire(timeout=1):
            if future.cancelled():
                return
        _settle(future, functools.partial(self._function, episode))
        self._slots.release()


class EndpointWriter(Writer):
    """Asks a server, while training goes on."""

    def __init__(self, config: Config):
        self._config, self._endpoint = config, Endpoint(config.endpoint)

    def submit(self, episode: Episode) -> Future:
        future: Future = Future()
        if hosts.is_first():
            asked = self._endpoint.submit(
                prompts.request(episode, self._config),
                max_tokens=_ENDPOINT_ANSWER_TOKENS,
                temperature=_TEMPERATURE,
                seed=_seed(episode, self._config),
            )

            def fields() -> dict[str, object]:
                return prompts.read(asked.result().action.text, asked.result().truncated)

            asked.add_done_callback(lambda _: _settle(future, fields))
            future.add_done_callback(lambda _: asked.cancel())  # A late skill must not hold a connection.
        return future

    def close(self) -> None:
        self._endpoint.close()


class LocalWriter(Writer):
    """Samples from a frozen model between steps, for at most `skills.deadline` seconds."""

    _OPENING = f"{FIELDS[0]}:"
    """The answer is begun for the model, since a small one seldom finds the form by itself."""

    def __init__(self, config: Config, model: Model):
        self._config, self._model = config, model
        try:
            self._chat = Chat.load(model.folder, thinking=False)
        except UsageError:  # Its template has no such switch.
            self._chat = Chat.load(model.folder)
        self._context = local_context(config, model.architecture)
        self._queue: list[tuple[Episode, Future]] = []

    def submit(self, episode: Episode) -> Future:
        self._queue.append((episode, Future()))
        return self._queue[-1][1]

    def flush(self) -> None:
        queue, self._queue = self._queue, []
        if not queue:
            return
        model, problem = self._model, None
        try:
            mesh, stop_ids = host_mesh(model.mesh), self._chat.stop_ids
            sampler = Engine(model.architecture, mesh, model.dtype, stop_ids, self._context, len(queue))
            with sampler.using(model.variables):  # Every host takes part in the copy.
                if hosts.is_first():
                    with stopping.interruptible():
                        self._sample(sampler, queue)
        except Exception as error:  # Such as a cache that does not fit beside the optimiser.
            problem = error
        for _, future in queue:
            if problem and not future.done():
                future.set_exception(problem)
            elif future.cancel():
                future.set_running_or_notify_cancel()  # Or the library would wait for it once more.

    def _sample(self, sampler: Engine, queue: list[tuple[Episode, Future]]) -> None:
        deadline = time.monotonic() + self._config.skills.deadline
        waiting = {}
        for number, (episode, _) in enumerate(queue):
            ids, seed = self._prompt(episode), _seed(episode, self._config)
            waiting[number] = sampler.submit(
                Request(number, ids, LOCAL_ANSWER_TOKENS, _TEMPERATURE, seed, number, self._is_complete)
            )
        while waiting and time.monotonic() < deadline:
            sampler.advance()
            for number in [number for number, sampled in waiting.items() if sampled.done()]:
                sample = waiting.pop(number).result()
                sampler.release(number)
                text = self._answer(sample.ids)
                _settle(queue[number][1], functools.partial(prompts.read, text, sample.truncated))

    def _answer(self, ids: Sequence[int]) -> str:
        return self._OPENING + self._chat.decode([token for token in ids if token not in self._chat.stop_ids])

    def _is_complete(self, ids: Sequence[int]) -> bool:
        return prompts.is_complete(self._answer(ids))

    def _prompt(self, episode: Episode) -> list[int]:
        """The request, with as much of the transcript as leaves room for the answer."""
        chars, opening = prompts.TRANSCRIPT_CHARS, self._chat.encode_text(self._OPENING)
        while chars >= 64:
            messages = prompts.request(episode, self._config, chars)
            ids = self._chat.transcript().prompt(messages)[0] + opening
            if len(ids) + LOCAL_ANSWER_TOKENS <= self._context:
                return ids
            chars = min(chars, len(messages[0]["content"])) * 3 // 4
        raise ValueError(f"the request does not fit in {self._context} tokens")


def local_context(config: Config, arch: Architecture) -> int:
    """The tokens of one request to the local writer, with its answer."""
    return min(config.rollout.max_tokens + _REQUEST_TOKENS + LOCAL_ANSWER_TOKENS, arch.context)


def _seed(episode: Episode, config: Config) -> int:
    return seeds.derive(config.seed, "skill", episode.task.id, episode.sibling, str(episode.messages))


def _settle(future: Future, fields: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(fields())
        except (Exception, SystemExit) as error:
            future.set_exception(error)


def make_writer(config: Config, load_model: Callable[[], Model]) -> Writer | None:
    name = config.skills.writer
    if name == "none":
        return None
    if name == "builtin":
        return FunctionWriter(functools.partial(builtin.write, arguments=config.skills.per == "task"))
    if name == "endpoint":
        return EndpointWriter(config)
    if name == "local":
        return LocalWriter(config, load_model())
    if ":" in name:
        return FunctionWriter(plugins.load(name, "skill writer"))
    raise unknown("skills.writer", name, ("builtin", "local", "endpoint", "none", "module:function"))
