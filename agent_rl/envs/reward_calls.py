"""How a reward function is called: its parameters' names say what it gets, as in TRL and verl."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agent_rl.awaiting import Awaiter
from agent_rl.envs import alarms
from agent_rl.envs.faults import ContractError
from agent_rl.envs.results import MAX_METRIC, finite, wrong
from agent_rl.episode import Episode, Message, Task
from agent_rl.errors import UsageError, describe
from agent_rl.text import storable

Score = dict[str, float] | None
"""The reward under `score`, with any further numbers to log. None where the function does not apply."""


def _played(episode: Episode) -> list[Message]:
    """The messages from the agent's first reply on."""
    replies = [index for index, message in enumerate(episode.messages) if message["role"] == "assistant"]
    return episode.messages[replies[-len(episode.turns)] :] if episode.turns else []


def _reply(episode: Episode) -> str:
    return next((m["content"] for m in reversed(_played(episode)) if m["role"] == "assistant"), "")


def _as_written(episode: Episode) -> list[Message]:
    """TRL and verl leave a thought in the text, and their rewards look for its tags."""
    messages, turns = [], iter(episode.turns)
    for message in map(dict, _played(episode)):
        cut = message["role"] == "assistant" and next(turns).truncated
        if thought := message.pop("reasoning_content", None):
            is_open = cut and not message["content"] and "tool_calls" not in message
            message["content"] = f"<think>\n{thought}" + (
                "" if is_open else f"\n</think>\n\n{message['content']}"
            )
        messages.append(message)
    return messages


def _text(episode: Episode) -> str:
    return "\n".join(message["content"] for message in _as_written(episode))


def _prompt(episode: Episode) -> Any:
    return (
        episode.task.data.get("prompt") or episode.messages[: len(episode.messages) - len(_played(episode))]
    )


_Sources = Mapping[str, Callable[[Episode], Any]]
_OWN: _Sources = {"episode": lambda e: e, "task": lambda e: e.task, "reply": _reply}
_VERL: _Sources = {"solution_str": _text, "extra_info": lambda e: e.task.data.get("extra_info") or {}}
_GROUP: _Sources = {
    "episodes": lambda e: e,
    "prompts": _prompt,
    "completions": lambda e: _text(e) if isinstance(_prompt(e), str) else _as_written(e),
    "completion_ids": lambda e: [token for turn in e.turns for token in turn.tokens],
}


def _fields(task: Task) -> dict[str, Any]:
    named = {"id": task.id, "family": task.family, "privileged": task.privileged}
    verl = task.data.get("reward_model")
    return named | (dict(verl) if isinstance(verl, Mapping) else {}) | dict(task.data)


class RewardFunction:
    """A user's function, and the arguments that it asks for."""

    def __init__(self, name: str, function: Callable[..., Any]):
        self.name, self.function = name, function
        try:
            every = list(inspect.signature(function).parameters.values())
        except ValueError:  # One written in C.
            every = [inspect.Parameter("episode", inspect.Parameter.POSITIONAL_ONLY)]
        named = {p.name: p for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        needed = [key for key, p in named.items() if p.default is p.empty]
        known = {*_OWN, *_VERL, *_GROUP}
        self._positional = bool(every) and (
            every[0].kind not in (every[0].KEYWORD_ONLY, every[0].VAR_KEYWORD)
            and not named.keys() & known
            and set(needed) <= {every[0].name}
        )
        """Whether it takes the episode alone, under any name."""
        self.takes_group = bool(named.keys() & _GROUP.keys())
        self._sources = _GROUP if self.takes_group else {**_OWN, **_VERL} if "solution_str" in named else _OWN
        self._needed = [] if self._positional else [key for key in needed if key not in self._sources]
        # The options of these keep their defaults, even if a column has the same name.
        is_closed = "solution_str" in named or needed == ["episode"]
        self._takes_all = not is_closed and any(p.kind is p.VAR_KEYWORD for p in every)
        self._named = [
            key for key in named if not is_closed or key in (*needed, *known, "data_source", "ground_truth")
        ]
        if not self._positional and not named.keys() & known and not self._takes_all:
            raise UsageError(
                f"The reward {name} would see nothing of the episode. Name a parameter reply, episode, "
                "completions or solution_str."
            )

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuses a parameter that none of these tasks can fill."""
        fields = dict.fromkeys(key for task in tasks for key in _fields(task))
        for key in self._needed:
            if key not in fields:
                known = ", ".join([*self._sources, *fields])
                raise UsageError(
                    f"The reward {self.name} takes {key!r}, which no task has. It can take {known}."
                )

    def arguments(self, episodes: Sequence[Episode]) -> tuple[tuple, dict[str, Any]]:
        """For one episode, or for the siblings of a group."""
        if self._positional:
            return (episodes[0],), {}
        fields = _fields(episodes[0].task)
        if self.takes_group:  # In a table, a column that only some tasks have is None for the others.
            fields = {
                key: [value] * len(episodes) for key, value in (dict.fromkeys(self._needed) | fields).items()
            }
        values = {key: value for key, value in fields.items() if self._takes_all or key in self._named}
        for key, source in self._sources.items():
            if key in self._named or (self._takes_all and not key.startswith("episode")):
                values[key] = [*map(source, episodes)] if self.takes_group else source(episodes[0])
        return (), values


@dataclasses.dataclass
class Answer:
    """What came of one call."""

    scores: Sequence[Score] = ()
    fault: str | None = None
    episodes: Sequence[Episode] = ()
    """The copies that the function was given, which it may have changed."""
    set_alarm: bool = False


class Caller:
    """Calls a reward function where an environment would run."""

    def __init__(self, function: Callable[..., Any]):
        self._function, self._awaiter = function, Awaiter()

    def reward(self, args: tuple, kwargs: dict[str, Any], count: int | None) -> Answer:
        """`count` is the size of the group, if the function takes one."""
        given = kwargs.get("episodes", ()) if count else [*args, kwargs.get("episode")]
        answer = Answer(episodes=[episode for episode in given if isinstance(episode, Episode)])
        with alarms.noted() as places:
            try:
                result = self._awaiter.wait(self._function(*args, **kwargs))
                answer.scores = [_score(result)] if count is None else _scores(result, count)
            except ContractError as error:
                answer.fault = f"is wrong: {error}"
            except Exception as error:
                answer.fault = f"raised {describe(error)}"
        answer.set_alarm = bool(places)
        return answer

    def close(self) -> None:
        self._awaiter.close()


def _is_number(value: Any) -> bool:
    return finite(value) and abs(float(value)) <= MAX_METRIC


def _score(result: Any) -> Score:
    parts = result if isinstance(result, Mapping) else {"score": result}
    if not _is_number(parts.get("score")):
        expected = f"a finite number within ±{MAX_METRIC:g}, or a dict with one under 'score'"
        raise ContractError(wrong("its result", expected, result))
    return {storable(str(key)): float(value) for key, value in parts.items() if _is_number(value)}


def _scores(result: Any, count: int) -> list[Score]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != count:
        raise ContractError(wrong("its result", f"a list of {count}, one for each episode", result))
    return [None if value is None or value != value else _score(value) for value in values]
