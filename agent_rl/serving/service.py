"""Answers chat requests from a local model for as long as the process lives."""

import contextlib
import itertools
import logging
import queue
import secrets
from concurrent.futures import Future

from agent_rl.episode import Action, Task
from agent_rl.errors import UsageError
from agent_rl.rollout.conversations import Conversations
from agent_rl.rollout.policies import Asked, Job, ModelAgent, ModelPolicy, PolicyError
from agent_rl.rollout.relayed import as_reply
from agent_rl.rollout.scheduler import Play
from agent_rl.serving.protocol import ApiError, Reply, context_full, unsupported
from agent_rl.serving.server import Call

MAX_WAITING = 256
_CONVERSATIONS = 256
_MAX_CHARACTERS_PER_TOKEN = 64
"""Tokenising megabytes only to refuse them would hold up everyone else."""
_log = logging.getLogger(__name__)


class Service:
    """Any thread may `submit` and `stop`. `run` makes the device calls, inside `sampler.using`."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._numbers = itertools.count()

    def submit(self, call: Call) -> None:
        if call.request.other_sampling:
            call.send(unsupported(call.request.other_sampling[0], "Only temperature shapes the sampling."))
        elif self._calls.qsize() >= MAX_WAITING:
            call.send(ApiError(f"{MAX_WAITING} requests are waiting. Try later.", 429, "rate_limit_exceeded"))
        else:
            self._calls.put(call)

    def stop(self) -> None:
        self._calls.put(None)

    def run(self, policy: ModelPolicy) -> None:
        """A new request joins those being sampled at the next device call."""
        conversations = Conversations(policy.chat, _CONVERSATIONS)
        waiting: dict[Future, Play[None]] = {}
        while True:
            while not waiting or (len(waiting) < policy.config.concurrency and not self._calls.empty()):
                if (call := self._calls.get()) is None:
                    return
                play = self._answer(call, policy, conversations)
                with contextlib.suppress(StopIteration):
                    waiting[next(play)] = play
            policy.advance()
            for future in [future for future in waiting if future.done()]:
                with contextlib.suppress(StopIteration):
                    waiting.pop(future).send(future.result())

    def _answer(self, call: Call, policy: ModelPolicy, conversations: Conversations) -> Play[None]:
        try:
            call.send((yield from self._reply(call, policy, conversations)))
        except PolicyError:
            call.send(context_full(policy.config.max_tokens))
        except UsageError as error:
            call.send(ApiError(str(error), param="messages"))
        except Exception as error:  # One odd request must not end the others.
            _log.exception("A request could not be answered.")
            call.send(ApiError(f"The request cannot be rendered for this model: {error!r:.200}"))

    def _reply(self, call: Call, policy: ModelPolicy, conversations: Conversations) -> Play[Reply]:
        request, number = call.request, next(self._numbers)
        characters = len(str([request.messages, request.tools]))
        if characters > _MAX_CHARACTERS_PER_TOKEN * policy.config.max_tokens:
            raise PolicyError
        held = max(map(len, [" ", *request.stop, *policy.config.stop])) - 1

        def watch(action: Action) -> bool:
            # With tools, any text may yet turn out to be a call. Without, its end may be a stop string.
            if request.stream and not request.tools:
                text = action.text.rstrip("\ufffd")
                call.send(text[: max(0, len(text) - held)].rstrip())
            return call.abandoned

        seed = secrets.randbits(63) if request.seed is None else request.seed
        job = Job(Task(""), seed=seed, temperature=request.temperature, group=number)
        asked = Asked(request.tools, request.stop, request.max_tokens, watch)
        with contextlib.closing(ModelAgent(policy, job, request.tools, conversations)) as agent:
            acted = yield from agent.act(request.messages, asked)
        assert acted
        action, turn = acted
        return as_reply(request, action, turn, number % 100_000, len(turn.context))
