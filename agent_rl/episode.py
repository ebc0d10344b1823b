"""Tasks, turns and episodes: the plain data that every part speaks."""

import dataclasses
import enum
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from agent_rl.errors import UsageError
from agent_rl.versions import EPISODE_VERSION, check_version, stamped

Message = dict[str, Any]
"""An OpenAI-style chat message. The `arguments` of its `tool_calls` are JSON text."""

Tool = dict[str, Any]
"""An OpenAI-style tool: `{"type": "function", "function": {"name", "description", "parameters"}}`."""

Actor = Literal["chooser", "executor", "script"]

REFUSED = "refused/"
"""With a parameter's name after it, the metric that counts a harness's requests that were refused for it."""


def refuse_media(message: Message) -> None:
    """Only the text side of a model is loaded. Ollama puts images under a key of their own."""
    parts = message["content"] if isinstance(message.get("content"), list) else ()
    kinds = [part.get("type") for part in parts if isinstance(part, dict) and part.get("text") is None]
    if kind := "image" if message.get("images") else next(filter(None, kinds), None):
        raise UsageError(f"A message's content must be text, but it holds {kind!r:.40}. Leave that out.")


def plain_message(message: Any) -> Message:
    """A message from outside with only the fields that a model sees, and its content as one text."""
    roles = ("system", "developer", "user", "assistant", "tool")
    if not isinstance(message, dict) or message.get("role") not in roles:
        raise UsageError(f"A message must be an object whose role is one of {', '.join(roles)}.")
    if message.get("audio") and not message.get("content"):
        raise UsageError("A message cannot be only audio. Put its text in content.")
    if message.get("function_call") and not message.get("tool_calls"):  # The older form of one call.
        message = {**message, "tool_calls": [{"function": message["function_call"]}]}
    if isinstance(message.get("reasoning"), str) and not message.get("reasoning_content"):
        message = {**message, "reasoning_content": message["reasoning"]}  # vLLM's name for it.
    refuse_media(message)
    content = message.get("content") or message.get("refusal") or ""
    try:
        parts = [content] if isinstance(content, str) else [part["text"] for part in content]
        plain: Message = {"role": message["role"].replace("developer", "system"), "content": "\n".join(parts)}
    except (KeyError, TypeError):
        raise UsageError(
            "A message's content must be text or a list of text parts. Leave others out."
        ) from None
    kept = {"assistant": ("reasoning_content",), "tool": ("tool_call_id", "name")}.get(plain["role"], ())
    plain |= {key: str(message[key]) for key in kept if message.get(key)}
    try:
        for call in (plain["role"] == "assistant" and message.get("tool_calls")) or ():
            name, arguments = call["function"]["name"], call["function"].get("arguments") or "{}"
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            function = {"name": str(name), "arguments": text}
            entry = {"id": str(call.get("id") or ""), "type": "function", "function": function}
            plain.setdefault("tool_calls", []).append(entry)
    except (KeyError, TypeError):
        raise UsageError('tool_calls must be a list of {"id", "function": {"name", "arguments"}}.') from None
    return plain


@dataclasses.dataclass(frozen=True)
class Task:
    """One problem for an environment."""

    id: str
    data: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What `Env.reset` needs to set the problem up, as JSON values."""
    family: str = ""
    """Tasks of one family can share skills."""
    privileged: str | None = None
    """Text that only a teacher sees, such as the answer."""
    prefix: list[Message] = dataclasses.field(default_factory=list)
    """Recorded replies, each followed by its observations. They are replayed before the agent takes over."""


@dataclasses.dataclass(frozen=True)
class ToolCall:
    """A call that the agent made. A malformed one has an `error`, and its text in `raw`."""

    name: str
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    error: str | None = None
    raw: str = ""

    def __str__(self) -> str:
        if self.error:
            return self.raw
        values = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in self.arguments.items())
        return f"{self.name}({', '.join(values)})"


@dataclasses.dataclass(frozen=True)
class Action:
    """An agent's reply: its text, without the calls and the reasoning, and its parsed calls."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""

    def to_message(self, turn: int) -> Message:
        """The assistant message for this reply. Call ids are nine characters, as Mistral demands."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {
                    "id": f"c{turn:05d}{index:03d}",
                    "type": "function",
                    "function": {
                        "name": call.name,
                        "arguments": call.raw
                        if call.error
                        else json.dumps(dict(call.arguments), ensure_ascii=False),
                    },
                }
                for index, call in enumerate(self.calls)
            ]
        return message

    @classmethod
    def from_message(cls, message: Message) -> "Action":
        """The inverse of `to_message`. Arguments that are no JSON object make a malformed call."""
        calls = []
        for call in message.get("tool_calls") or ():
            name, raw = call["function"]["name"], call["function"]["arguments"]
            try:
                arguments = json.loads(raw or "{}")
            except (ValueError, RecursionError):
                arguments = None
            if isinstance(arguments, dict):
                calls.append(ToolCall(name, arguments))
            else:
                calls.append(ToolCall(name, error="the arguments are not a JSON object", raw=raw))
        return cls(message.get("content") or "", tuple(calls), message.get("reasoning_content") or "")


@dataclasses.dataclass
class Decision:
    """A multiple-choice question that came up in an episode. Answers are the texts of options."""

    state: str
    question: str
    options: list[str]
    gold: str | None = None
    label_source: Literal["answer-key", "model-labelled"] | None = None
    teacher: list[float] | None = None
    """A teacher's probability of each option."""
    probabilities: list[float] | None = None
    """The chooser's probability of each option, if it was asked."""
    answer: str | None = None
    """The option that `actor` picked. None if the chooser deferred to the executor."""
    actor: Actor | None = None
    after_mistake: bool = False
    """Whether an earlier action of the episode departed from the gold one."""
    task_id: str = ""
    sibling: int = 0
    turn: int = 0

    def reordered(self, order: Sequence[int]) -> "Decision":
        """A copy with these options only, in this order."""
        lists = {"options": self.options, "teacher": self.teacher, "probabilities": self.probabilities}
        changes: dict[str, Any] = {key: old and [old[i] for i in order] for key, old in lists.items()}
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass
class Turn:
    """The data for one assistant message. The token fields are empty unless a local model acted."""

    reward: float | None = None
    state_key: str | None = None
    """The environment's key for the state in which the action was taken."""
    truncated: bool = False
    """Whether the reply was cut at the token limit."""
    context: list[int] = dataclasses.field(default_factory=list)
    """The token ids between the previous action and this one, or the whole context if `starts_segment`."""
    starts_segment: bool = False
    tokens: list[int] = dataclasses.field(default_factory=list)
    """The action's ids, exactly as sampled."""
    logprobs: list[float] = dataclasses.field(default_factory=list)
    """The sampler's log-probability of each of `tokens`."""
    pieces: list[str] = dataclasses.field(default_factory=list)
    """The text of each of `tokens`, for display."""
    teacher_gaps: list[float] = dataclasses.field(default_factory=list)
    """Teacher minus student log-probability of each of `tokens`, where a teacher graded them."""
    shown: dict[str, Any] | None = None
    """The `messages` and `tools` that a harness sent, where they are not those of the episode so far."""
    decisions: list[Decision] = dataclasses.field(default_factory=list)
    """The questions of this turn, in a decision method."""
    actor: Actor | None = None
    """Who made the action, in a decision method."""
    irreversible_error: bool | None = None
    """Whether the action was a wrong call of an irreversible tool, where the right action is known."""
    routes: str = ""
    """For a mixture of experts: the experts that the sampler chose for this turn's tokens, in base64."""


class End(enum.StrEnum):
    """How an episode ended."""

    DONE = "done"
    TURN_CAP = "turn_cap"
    TOKEN_CAP = "token_cap"
    ENV_ERROR = "env_error"
    ENV_TIMEOUT = "env_timeout"
    POLICY_ERROR = "policy_error"
    DIVERGED = "diverged"
    """The environment did not answer the task's prefix as recorded."""


@dataclasses.dataclass
class Episode:
    """One attempt at a task. `turns` belong to the last `len(turns)` assistant messages."""

    task: Task
    sibling: int = 0
    messages: list[Message] = dataclasses.field(default_factory=list)
    tools: list[Tool] = dataclasses.field(default_factory=list)
    turns: list[Turn] = dataclasses.field(default_factory=list)
    end: End = End.DONE
    reward: float = 0.0
    success: bool = False
    completion: float = 0.0
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    error: str | None = None
    """Why the episode failed, if it did."""
    advantage: float | None = None
    teacher_text: str | None = None
    """The skill or privileged text that the teacher saw when it graded this episode."""
    temperature: float | None = None
    """The temperature at which the episode was sampled."""
    weights_version: int | None = None
    """How many training steps the weights that played had taken. None if they were not in training."""
    rewards: dict[str, float] = dataclasses.field(default_factory=dict)
    """What each reward function gave, by name and before its weight."""

    @property
    def failed(self) -> bool:
        """Whether something other than the agent broke. Such an episode has no outcome."""
        return self.end in (End.ENV_ERROR, End.ENV_TIMEOUT, End.POLICY_ERROR, End.DIVERGED)

    @property
    def capped(self) -> bool:
        return self.end in (End.TURN_CAP, End.TOKEN_CAP)

    def exchanges(self) -> Iterator[tuple[Action, list[str]]]:
        """Each of the agent's actions with the observations that answered it."""
        replies = [i for i, message in enumerate(self.messages) if message["role"] == "assistant"]
        replies = replies[len(replies) - len(self.turns) :]
        for start, stop in zip(replies, [*replies[1:], len(self.messages)], strict=False):
            answers = [message["content"] for message in self.messages[start + 1 : stop]]
            yield Action.from_message(self.messages[start]), answers

    def to_record(self, routes: bool = False) -> dict[str, Any]:
        """Returns the episode as a JSON object.

        The turns' `routes` are left out unless asked for: they are large, and only the next update uses them.
        """
        task = {**vars(self.task), "data": dict(self.task.data)}
        turns = [{**vars(turn), "decisions": [dict(vars(d)) for d in turn.decisions]} for turn in self.turns]
        for turn in () if routes else turns:
            del turn["routes"]
        fields = {key: value for key, value in vars(self).items() if key != "rewards" or value}
        return stamped({**fields, "task": task, "turns": turns}, EPISODE_VERSION)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Episode":
        """The inverse of `to_record`. Other keys, such as a run's `stage` and `step`, are ignored."""
        check_version(record["format_version"], "This episode", EPISODE_VERSION)
        values = {field.name: record[field.name] for field in dataclasses.fields(cls) if field.name in record}
        values["task"] = Task(**record["task"])
        values["turns"] = [
            Turn(**{**turn, "decisions": [Decision(**d) for d in turn.get("decisions", ())]})
            for turn in record["turns"]
        ]
        values["end"] = End(record["end"])
        rewards = (record.get("rewards") or {}).items()  # A table pads the names that a row lacks with nulls.
        values["rewards"] = {name: float(value) for name, value in rewards if value is not None}
        return cls(**values)
