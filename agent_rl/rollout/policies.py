"""Who acts in an episode: a local model, or the environment's expert."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Protocol

from agent_rl import seeds
from agent_rl.chat import Chat
from agent_rl.config import RolloutConfig
from agent_rl.envs.faults import ContractError
from agent_rl.envs.runners import Session
from agent_rl.episode import Action, Message, Task, Tool, Turn
from agent_rl.rollout.scheduler import Play
from agent_rl.sampling import Request, Sampler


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


class PolicyError(Exception):
    """The policy could not act, through no fault of the agent. Its episode has no outcome."""


class Agent(Protocol):
    """A policy's part in one episode."""

    def act(self, messages: Sequence[Message]) -> Play[tuple[Action, Turn] | None]:
        """The next action, or None if the context is full."""
        ...

    def close(self) -> None:
        return


class Policy(Protocol):
    def agent(self, job: Job, tools: Sequence[Tool], session: Session) -> Agent: ...

    def advance(self) -> None:
        """Does some of the device work that agents wait for."""
        return


def too_long(tokens: int, config: RolloutConfig) -> str:
    return (
        f"the prompt has {tokens} tokens, which leaves no room for a reply within rollout.max_tokens="
        f"{config.max_tokens}. Raise that, or shorten the prompt"
    )


class ModelPolicy(Policy):
    """Samples from a local model, inside `sampler.using`. With `record_hint`, hints are trained on too."""

    def __init__(self, chat: Chat, sampler: Sampler, config: RolloutConfig, record_hint: bool = False):
        self.chat, self.sampler, self.config, self.record_hint = chat, sampler, config, record_hint
        self._numbers = itertools.count()

    def agent(self, job: Job, tools: Sequence[Tool], session: Session) -> Agent:
        return _ModelAgent(self, job, tools, next(self._numbers))

    def advance(self) -> None:
        self.sampler.advance()


class _ModelAgent(Agent):
    def __init__(self, policy: ModelPolicy, job: Job, tools: Sequence[Tool], number: int):
        self._policy, self._job, self._number = policy, job, number
        self._transcript = policy.chat.transcript(tools)
        self._ids: list[int] = []
        self._turns = 0

    def act(self, messages: Sequence[Message]) -> Play[tuple[Action, Turn] | None]:
        chat, config, job = self._policy.chat, self._policy.config, self._job
        context, starts_segment = self._transcript.prompt(messages)
        length = len(self._transcript.ids)  # A hint has room of its own, so it displaces nothing.
        room = min(config.max_reply_tokens, config.max_tokens - length)
        if room < 1:
            if not self._turns:
                raise PolicyError(too_long(length, config))
            return None
        self._ids = chat.hinted(context, job.hint) if starts_segment else self._ids + context
        if starts_segment and self._policy.record_hint:
            context = self._ids
        seed = seeds.derive(job.seed, self._turns)
        stopped = self._stopped if config.stop else None
        request = Request(self._number, self._ids, room, job.temperature, seed, job.group, stopped)
        sample = yield self._policy.sampler.submit(request)
        self._ids, self._turns = self._ids + sample.ids, self._turns + 1
        return self._transcript.reply(sample.ids, config.stop), Turn(
            truncated=sample.truncated,
            context=context,
            starts_segment=starts_segment,
            tokens=sample.ids,
            logprobs=sample.logprobs,
            pieces=chat.pieces(sample.ids),
        )

    def close(self) -> None:
        self._policy.sampler.release(self._number)

    def _stopped(self, ids: Sequence[int]) -> bool:
        text = self._policy.chat.decode(ids)
        return any(stop in text for stop in self._policy.config.stop)


class ExpertPolicy(Policy):
    """Asks the environment what to do."""

    def agent(self, job: Job, tools: Sequence[Tool], session: Session) -> Agent:
        return _ExpertAgent(session)


class _ExpertAgent(Agent):
    def __init__(self, session: Session):
        self._session = session

    def act(self, messages: Sequence[Message]) -> Play[tuple[Action, Turn] | None]:
        action = yield self._session.call("expert")
        if not isinstance(action, Action):
            raise ContractError(f"expert must return an agent_rl.Action, not {type(action).__name__}")
        return action, Turn()
