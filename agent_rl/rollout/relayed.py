"""The turns of an episode whose loop a harness owns: each of its chat requests is one."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from agent_rl.chat import Chat
from agent_rl.chat.messages import shared_start
from agent_rl.config import RolloutConfig
from agent_rl.envs.faults import ContractError, EnvError
from agent_rl.envs.protocol import Step
from agent_rl.envs.runners import Session
from agent_rl.episode import Action, End, Episode, Message, Turn
from agent_rl.errors import UsageError
from agent_rl.rollout import prefix
from agent_rl.rollout.policies import Agent, Asked, Job, ModelPolicy, Policy, reply_limit
from agent_rl.rollout.scheduler import Play
from agent_rl.serving.protocol import ApiError, ChatRequest, Reply, context_full

_MAX_REFUSALS = 8
"""A harness that asks on after so many refusals in a row is not going to stop."""
_MAX_COUNTS = 10_000
_DRAWS = 8
NO_CALL = ApiError(
    f"In {_DRAWS} tries the model did not make the call that tool_choice demands.",
    code="no_tool_call",
    param="tool_choice",
)


def turns(episode: Episode, job: Job, policy: Policy, session: Session, config: RolloutConfig) -> Play[End]:
    """Answers the requests of the `Relay` in `session`."""
    event = yield from _next(session, policy, "run", job.task)
    if not isinstance(event, ChatRequest):
        raise event if isinstance(event, EnvError) else ContractError("the harness only counted tokens")
    episode.messages, episode.tools = list(event.messages), event.tools

    for index, (action, observations) in enumerate(prefix.exchanges(job.task)):
        episode.messages.append(action.to_message(index))
        event = yield from _next(session, policy, "harness", Reply(episode.messages[-1]))
        if isinstance(event, EnvError):
            raise event
        answers = _news(event.messages) if isinstance(event, ChatRequest) else None
        episode.messages += answers or ()
        prefix.check(index, observations, answers, None)

    with contextlib.closing(policy.agent(job, episode.tools, session)) as agent:
        answerer, refusals = _Answerer(episode, agent, config), 0
        while isinstance(event, ChatRequest) and refusals < _MAX_REFUSALS:
            answer = yield from answerer.answer(event)
            refusals = refusals + 1 if isinstance(answer, ApiError) else 0
            event = yield from _next(session, policy, "harness", answer)

    if isinstance(event, Step):
        episode.success, episode.completion = bool(event.success), event.completion or 0.0
        episode.metrics = dict(event.metrics)
        if episode.turns:
            episode.turns[-1].reward = event.reward
    elif isinstance(event, ContractError) or (isinstance(event, EnvError) and not refusals):
        raise event  # After a cap's refusal, an exception is how most harnesses stop.
    return answerer.end


def _next(session: Session, policy: Policy, method: str, argument: Any) -> Play[Any]:
    """What the harness does next, once its requests to count tokens are answered."""
    for _ in range(_MAX_COUNTS):
        event = yield session.call(method, argument)
        if not (isinstance(event, ChatRequest) and event.count_only):
            return event
        method = "harness"
        if isinstance(policy, ModelPolicy):
            argument = counted(event, policy.chat)
        else:
            argument = ApiError("Only a local model can count tokens.", param="count_tokens")
    raise EnvError(f"the harness counted tokens {_MAX_COUNTS} times in a row")


class _Answerer:
    """Keeps the episode as a log: each reply, and after it whatever is new in the next request."""

    def __init__(self, episode: Episode, agent: Agent, config: RolloutConfig):
        self._episode, self._agent, self._config = episode, agent, config
        self._last: ChatRequest | None = None
        self._sampled = self._length = 0
        self._given = sum(message["role"] == "assistant" for message in episode.messages)
        """The replies from before the first turn. What is new in a request holds none."""
        self._logged: list[Message] = []
        """Messages of a request that were found to be the episode's first ones."""
        self.end = End.DONE

    def answer(self, request: ChatRequest) -> Play[Reply | ApiError]:
        episode, config = self._episode, self._config
        retried = request == self._last and episode.messages[-1]["role"] == "assistant"
        if self._last and request != self._last:
            episode.messages += _news(request.messages)
        self._last = request
        if self._sampled == config.max_turns:
            self.end = End.TURN_CAP
            return ApiError(f"The episode has had its {config.max_turns} replies.", code="turn_cap")

        asked = as_asked(request)
        try:
            acted = yield from drawn(self._agent, request.messages, asked)
        except UsageError as error:
            raise EnvError(f"the harness sent a request that the model cannot take: {error}") from error
        self.end = End.TOKEN_CAP
        if acted is None:
            return context_full(config.max_tokens)
        action, turn = acted
        self._sampled += 1
        if retried and episode.turns:  # The harness threw the last reply away.
            del episode.messages[-1], episode.turns[-1], self._logged[len(episode.messages) :]
        if request.tools != episode.tools or not self._is_logged(request.messages):
            turn.shown = {"messages": request.messages, "tools": request.tools}
        prompt_tokens = len(turn.context) + (0 if turn.starts_segment else self._length)
        self._length = prompt_tokens + len(turn.tokens)
        number = self._given + len(episode.turns)
        reply = as_reply(request, action, turn, number, prompt_tokens)
        episode.messages.append(reply.message)
        episode.turns.append(turn)
        if turn.truncated and 0 < len(turn.tokens) < reply_limit(asked, config):
            return context_full(config.max_tokens)  # Half an action must not be carried out.
        self.end = End.DONE
        return reply if asked.allows(action) else NO_CALL

    def _is_logged(self, messages: Sequence[Message]) -> bool:
        """Whether these are the episode's messages, however their calls are spelled."""
        logged, known = self._episode.messages, shared_start(messages, self._logged)
        if len(messages) != len(logged) or any(
            _plain(one) != _plain(other) for one, other in zip(messages[known:], logged[known:], strict=True)
        ):
            return False
        self._logged = list(messages)
        return True


def as_asked(request: ChatRequest) -> Asked:
    return Asked(request.tools, request.stop, request.max_tokens, None, request.template, request.must_call)


def drawn(agent: Agent, messages: Sequence[Message], asked: Asked) -> Play[tuple[Action, Turn] | None]:
    """The first sample that `asked` allows, or else the last. Only the first starts freely, and may think."""
    for draw in range(_DRAWS):
        acted = yield from agent.act(messages, dataclasses.replace(asked, led=draw > 0))
        if acted is None or asked.allows(acted[0]):
            break
    return acted


def counted(request: ChatRequest, chat: Chat) -> Reply | ApiError:
    """The answer to a request that asks only for the length of its prompt."""
    try:
        ids, _ = chat.varied(request.template).transcript(request.tools).prompt(request.messages)
    except UsageError as error:
        return ApiError(str(error), param="messages")
    return Reply({}, prompt_tokens=len(ids))


def as_reply(request: ChatRequest, action: Action, turn: Turn, number: int, prompt_tokens: int) -> Reply:
    """What the client gets of an action. `number` goes into the ids of its calls."""
    if not request.parallel_calls:
        action = dataclasses.replace(action, calls=action.calls[:1])
    text = "".join(turn.pieces)
    stop = min((stop for stop in request.stop if stop in text), key=text.index, default=None)
    logprobs = list(zip(turn.pieces, turn.logprobs, strict=True)) if request.logprobs else []
    return Reply(action.to_message(number), turn.truncated, prompt_tokens, len(turn.tokens), stop, logprobs)


def _news(messages: Sequence[Message]) -> list[Message]:
    """The messages after the last reply."""
    replies = (at for at in reversed(range(len(messages))) if messages[at]["role"] == "assistant")
    return list(messages[next(replies, -1) + 1 :])


def _plain(message: Message) -> tuple[str, Action]:
    return message["role"], Action.from_message(message)
