"""Who acts in an episode: a local model, or the environment's expert."""

import base64
import copy
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from agent_rl import seeds
from agent_rl.chat import Chat, Transcript
from agent_rl.chat.transcript import pack
from agent_rl.config import RolloutConfig
from agent_rl.cutoffs import NO_CUTOFFS, Cutoffs
from agent_rl.envs.faults import ContractError
from agent_rl.envs.runners import Session
from agent_rl.episode import Action, Episode, Message, Task, Tool, ToolCall, Turn
from agent_rl.rollout.conversations import Conversations
from agent_rl.rollout.scheduler import Play
from agent_rl.sampling import Engine, Meanwhile, Request


@dataclasses.dataclass(frozen=True)
class Job:
    """An episode to play."""

    task: Task
    sibling: int = 0
    seed: int = 0
    temperature: float = 0.0
    group: int = 0
    """Episodes of one group stay on one host and one replica, where they share their prompt."""
    hint: str = ""
    """Text that the acting model sees before the prompt."""
    cutoffs: Cutoffs = NO_CUTOFFS
    """Only for episodes that are not trained on."""


@dataclasses.dataclass(frozen=True)
class Asked:
    """What a chat request sets beside its messages. The config's stop strings and limits still hold."""

    tools: Sequence[Tool] = ()
    stop: Sequence[str] = ()
    max_tokens: int | None = None
    watch: Callable[[Action], bool] | None = None
    """Is shown the reply as it grows, by a local model. Once it returns True, the reply ends."""
    template: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Variables for the chat template."""
    must_call: bool | str = False
    """Whether the reply must hold a call, or the name of the tool that it must call."""
    led: bool = False
    """Whether a local model finds the start of that call already written, as context."""

    def allows(self, action: Action) -> bool:
        if isinstance(self.must_call, str):
            return {call.name for call in action.calls} == {self.must_call}
        return bool(action.calls) or not self.must_call


class PolicyError(Exception):
    """The policy could not act, through no fault of the agent. Its episode has no outcome."""


class PromptTooLong(PolicyError):
    """The first context that an agent is shown leaves it no room to reply."""


class Agent(Protocol):
    """A policy's part in one episode."""

    def act(
        self, messages: Sequence[Message], asked: Asked | None = None
    ) -> Play[tuple[Action, Turn] | None]:
        """The next action, or None if the context is full."""
        ...

    def close(self) -> None:
        return


class Policy(Protocol):
    def agent(self, job: Job, tools: Sequence[Tool], session: Session) -> Agent: ...

    def advance(self, meanwhile: Meanwhile | None = None) -> None:
        """Does some of the device work that agents wait for. It may call `meanwhile`, once."""
        return

    def settle(self, episode: Episode) -> None:
        """Adds the policy's own metrics to a finished episode, before a user's reward reads them."""
        return


def reply_limit(asked: Asked | None, config: RolloutConfig) -> int:
    return min(config.max_reply_tokens, (asked and asked.max_tokens) or config.max_reply_tokens)


def too_long(tokens: int, config: RolloutConfig) -> str:
    return (
        f"the prompt has {tokens} tokens, which leaves no room for a reply within rollout.max_tokens="
        f"{config.max_tokens}. Raise that, or shorten the prompt"
    )


class ModelPolicy(Policy):
    """Samples from a local model, inside `sampler.using`. With `record_hint`, hints are trained on too."""

    def __init__(self, chat: Chat, sampler: Engine, config: RolloutConfig, record_hint: bool = False):
        self.chat, self.sampler, self.config, self.record_hint = chat, sampler, config, record_hint
        self.numbers = itertools.count()

    @functools.cached_property
    def rewritten(self) -> int:
        """How many of a prompt's last ids, such as an empty thought, the template drops in later turns."""
        messages = [{"role": role, "content": "Go on"} for role in ("user", "assistant", "user")]
        first, later = (self.chat.transcript().prompt(messages[:count])[0] for count in (1, 3))
        return len(first) - len(os.path.commonprefix([first, later]))

    def agent(self, job: Job, tools: Sequence[Tool], session: Session) -> Agent:
        return ModelAgent(self, job, tools, Conversations(self.chat, self.config.max_turns))

    def advance(self, meanwhile: Meanwhile | None = None) -> None:
        self.sampler.advance(meanwhile)


class ModelAgent(Agent):
    """An environment's turn continues the last one. A request may continue any of `conversations`."""

    def __init__(self, policy: ModelPolicy, job: Job, tools: Sequence[Tool], conversations: Conversations):
        self._policy, self._job, self._conversations = policy, job, conversations
        self._number = next(policy.numbers)
        self._transcript = policy.chat.transcript(tools)
        self._ids = pack(())
        self._turns = 0

    def act(
        self, messages: Sequence[Message], asked: Asked | None = None
    ) -> Play[tuple[Action, Turn] | None]:
        chat, config, job = self._policy.chat, self._policy.config, self._job
        transcript = (
            self._conversations.resume(messages, asked.tools, asked.template) if asked else self._transcript
        )
        elsewhere = (
            transcript is not self._transcript and transcript.packed_ids != self._transcript.packed_ids
        )
        # A first prompt is counted in full, for the error that names its length.
        context, starts_segment = transcript.prompt(messages, config.max_tokens if self._turns else None)
        lead = _start_of_call(transcript, asked) if asked and asked.led else []
        length = len(transcript.packed_ids) + len(lead)  # A hint has room of its own.
        room = min(reply_limit(asked, config), config.max_tokens - length)
        if room < 1:
            if not self._turns:
                raise PromptTooLong(too_long(length, config))
            return None
        if elsewhere:  # The last conversation stays cached for as long as there is room: it may go on.
            self.close()
            context, starts_segment, self._number = transcript.ids, True, next(self._policy.numbers)
        context = context + lead
        if not starts_segment:
            self._ids = self._ids + pack(context)
        elif job.hint:
            hinted = chat.hinted(context, job.hint)
            self._ids, context = pack(hinted), hinted if self._policy.record_hint else context
        else:
            self._ids = transcript.packed_ids + pack(lead)
        stop, watch = [*config.stop, *(asked.stop if asked else ())], asked.watch if asked else None

        def stopped(ids: Sequence[int]) -> bool:
            text = chat.decode(ids)
            return any(one in text for one in stop) or bool(
                watch and watch(transcript.reply([*lead, *ids], stop))
            )

        seed = seeds.derive(job.seed, self._turns)
        request = Request(
            self._number,
            self._ids,
            room,
            job.temperature,
            seed,
            job.group,
            stopped if stop or watch else None,
            job.cutoffs if job.temperature else NO_CUTOFFS,
            self._policy.rewritten + len(lead),
            max(0, config.max_turns - self._turns - 1),
        )
        sample = yield self._policy.sampler.submit(request)
        self._transcript, self._turns = transcript, self._turns + 1
        self._ids = self._ids + pack(sample.ids)
        action = transcript.reply(lead + sample.ids, stop)
        if asked and asked.allows(action):
            self._conversations.keep(
                [*messages, action.to_message(0)], asked.tools, asked.template, transcript
            )
        routes = b""
        if sample.routes is not None and (self._policy.record_hint or not job.hint):
            routes = sample.routes[0 if starts_segment else -len(context) - len(sample.ids) :].tobytes()
        return action, Turn(
            truncated=sample.truncated,
            context=context,
            starts_segment=starts_segment,
            tokens=sample.ids,
            logprobs=sample.logprobs,
            pieces=chat.pieces(sample.ids),
            routes=base64.b64encode(routes).decode(),
        )

    def close(self) -> None:
        self._policy.sampler.release(self._number)


def _start_of_call(transcript: Transcript, asked: Asked) -> list[int]:
    """The ids with which every call that is allowed begins, in the model's own syntax."""
    spellings = []
    for function in (tool["function"] for tool in asked.tools):
        if asked.must_call in (True, function["name"]):
            empty: list[dict] = [] if (function.get("parameters") or {}).get("required") else [{}]
            for arguments in [{"A": 0}, {"z": 0}, *empty]:
                call = Action(calls=(ToolCall(function["name"], arguments),))
                spellings.append(copy.copy(transcript).force(call.to_message(0)))
    return list(os.path.commonprefix(spellings))


class ExpertPolicy(Policy):
    """Asks the environment what to do."""

    def agent(self, job: Job, tools: Sequence[Tool], session: Session) -> Agent:
        return _ExpertAgent(session)


class _ExpertAgent(Agent):
    def __init__(self, session: Session):
        self._session = session

    def act(
        self, messages: Sequence[Message], asked: Asked | None = None
    ) -> Play[tuple[Action, Turn] | None]:
        return (yield from expert_action(self._session)), Turn()


def expert_action(session: Session) -> Play[Action]:
    action = yield session.call("expert")
    if not isinstance(action, Action):
        raise ContractError(f"expert must return an agent_rl.Action, not {type(action).__name__}")
    return action
