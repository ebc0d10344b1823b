"""Answers chat requests from a local model for as long as the process lives."""

import contextlib
import dataclasses
import itertools
import logging
import queue
import secrets
from concurrent.futures import Future

from agent_rl import seeds
from agent_rl.chat.replies import THOUGHT_TAGS
from agent_rl.episode import Action, Task
from agent_rl.errors import UsageError
from agent_rl.rollout.conversations import Conversations
from agent_rl.rollout.policies import Job, ModelAgent, ModelPolicy, PolicyError
from agent_rl.rollout.relayed import NO_CALL, as_asked, as_reply, counted, drawn
from agent_rl.rollout.scheduler import Play
from agent_rl.serving.protocol import ApiError, Reply, context_full, unsupported
from agent_rl.serving.server import Call

MAX_WAITING = 256
_CONVERSATIONS = 256
_MAX_CHARACTERS_PER_TOKEN = 64
"""Tokenising megabytes only to refuse them would hold up everyone else."""
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Sample:
    """One of the replies that a call asks for. Those of a call are one group, and so share their prompt."""

    call: Call
    group: int
    index: int


class Service:
    """Any thread may `submit` and `stop`. `run` makes the device calls, inside `sampler.using`."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[_Sample | None] = queue.SimpleQueue()
        self._groups, self._numbers = itertools.count(), itertools.count()

    def submit(self, call: Call) -> None:
        if call.request.penalties:
            call.send(unsupported(call.request.penalties[0], "The sampler has no penalties."))
        elif self._calls.qsize() + call.request.samples > MAX_WAITING:
            call.send(ApiError(f"{MAX_WAITING} requests are waiting. Try later.", 429, "rate_limit_exceeded"))
        else:
            group = next(self._groups)
            for index in range(call.request.samples):
                self._calls.put(_Sample(call, group, index))

    def stop(self) -> None:
        self._calls.put(None)

    def run(self, policy: ModelPolicy) -> None:
        """A new request joins those being sampled at the next device call."""
        conversations = Conversations(policy.chat, _CONVERSATIONS)
        waiting: dict[Future, Play[None]] = {}
        while True:
            while not waiting or (len(waiting) < policy.config.concurrency and not self._calls.empty()):
                if (sample := self._calls.get()) is None:
                    return
                play = self._answer(sample, policy, conversations)
                with contextlib.suppress(StopIteration):
                    waiting[next(play)] = play
            policy.advance()
            for future in [future for future in waiting if future.done()]:
                play = waiting.pop(future)
                with contextlib.suppress(StopIteration):
                    waiting[play.send(future.result())] = play

    def _answer(self, sample: _Sample, policy: ModelPolicy, conversations: Conversations) -> Play[None]:
        call = sample.call
        try:
            call.send((yield from self._reply(sample, policy, conversations)))
        except PolicyError:
            call.send(context_full(policy.config.max_tokens))
        except UsageError as error:
            call.send(ApiError(str(error), param="messages"))
        except Exception as error:  # One odd request must not end the others.
            _log.exception("A request could not be answered.")
            call.send(ApiError(f"The request cannot be rendered for this model: {error!r:.200}"))

    def _reply(
        self, sample: _Sample, policy: ModelPolicy, conversations: Conversations
    ) -> Play[Reply | ApiError]:
        call, request = sample.call, sample.call.request
        characters = len(str([request.messages, request.tools, request.template]))
        if characters > _MAX_CHARACTERS_PER_TOKEN * policy.config.max_tokens:
            raise PolicyError
        try:
            policy.chat.varied(request.template)
        except UsageError as error:
            return ApiError(str(error), param=next(iter(request.template)))
        if request.count_only:
            return counted(request, policy.chat)
        held = max(map(len, [" ", *request.stop, *policy.config.stop])) - 1

        def watch(action: Action) -> bool:
            # With tools, any text may yet turn out to be a call.
            if request.stream and not request.tools and request.samples == 1:
                call.send(_settled(action, held))
            return call.abandoned

        seed = secrets.randbits(63) if request.seed is None else request.seed
        seed = seeds.derive(seed, "sample", sample.index) if sample.index else seed
        job = Job(
            Task(""), seed=seed, temperature=request.temperature, group=sample.group, cutoffs=request.cutoffs
        )
        asked = dataclasses.replace(as_asked(request), watch=watch)
        with contextlib.closing(ModelAgent(policy, job, request.tools, conversations)) as agent:
            acted = yield from drawn(agent, request.messages, asked)
        if acted is None:
            raise PolicyError
        action, turn = acted
        if not asked.allows(action):
            return NO_CALL
        reply = as_reply(request, action, turn, next(self._numbers) % 100_000, len(turn.context))
        return dataclasses.replace(reply, index=sample.index)


def _settled(action: Action, held: int) -> Action:
    """The part of a growing reply that cannot change. Its last `held` characters may be a stop string."""

    def cut(text: str, count: int) -> str:
        text = text.rstrip("\ufffd")
        return text[: max(0, len(text) - count)].rstrip()

    opens_thought = any(tag.startswith(action.text) for tag in THOUGHT_TAGS)
    if not opens_thought and (text := cut(action.text, held)):
        return Action(text, reasoning=action.reasoning)
    return Action(reasoning=cut(action.reasoning, max(held, *map(len, THOUGHT_TAGS.values()))))
