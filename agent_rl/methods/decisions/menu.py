"""Turns a turn of a tool-calling conversation into questions with options, and answers into an action."""

import dataclasses
import enum
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

from agent_rl.config import DecisionConfig
from agent_rl.data.decision_records import WHICH_TOOL, spelled
from agent_rl.episode import Action, Message, Tool, ToolCall
from agent_rl.schemas import members, parameters_of, properties_of

_SPANS = (
    r'"[^"\n]{0,80}"(?=\s?:)|"([^"\n]{1,80})"',  # Quoted text, but no JSON keys.
    r"(?<![\w.@/+-])(?=[\w.@/+-]{0,79}[\d@])[\w.@/+-]{0,79}\w",  # Numbers, ids and addresses.
    r"(?<=[\w,:] )[A-Z][\w-]*(?: [A-Z][\w-]*){0,7}",  # Names: capitals that start no sentence.
    r"\b\d+(?: [A-Z]\w+){1,7}",
    r"\A\w{1,80}\Z",
)
_SPEAKERS = {"system": "System", "user": "User", "assistant": "Agent", "tool": "Result"}


class Special(enum.Enum):
    """The options that stand for no value."""

    FINISH = "finish"
    OTHER = "other"
    OMIT = "omit"


@dataclasses.dataclass(frozen=True)
class Question:
    """Which tool to call if `tool` is None, or else which value to give its `argument`."""

    values: Mapping[str, Any]
    """What each option stands for. The last is `FINISH` or `OTHER`."""
    tool: str | None = None
    argument: str | None = None
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The call's earlier arguments."""

    @property
    def text(self) -> str:
        if self.tool is None:
            return WHICH_TOOL
        call = ToolCall(self.tool, self.arguments) if self.arguments else self.tool
        return f"Which {self.argument} for {call}?"

    def option(self, value: Any) -> str | None:
        """The option that stands for a value or a `Special`."""
        if isinstance(value, Special):
            return next((option for option, meant in self.values.items() if meant is value), None)
        text = spelled(value)
        return text if text in self.values and not isinstance(self.values[text], Special) else None

    def answer(self, action: Action) -> str | None:
        """The option that `action` amounts to, by its first call. None if it amounts to none."""
        call = action.calls[0] if action.calls else None
        if self.tool is None:
            return None if call and call.error else self.option(call.name if call else Special.FINISH)
        if not call or call.name != self.tool:
            return None
        if (value := call.arguments.get(str(self.argument))) is None and self.option(Special.OMIT):
            return self.option(Special.OMIT)
        return self.option(value) or self.option(Special.OTHER)


def topic(question: str) -> str:
    """A question's text without the earlier arguments, which are one task's own."""
    return question.partition("(")[0].rstrip("?")


def state_text(messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
    """A conversation as a chooser reads it. It only grows, so an episode's decisions share their start.

    A text's later lines are indented, so that none can pass for another speaker's.
    """
    functions = (tool["function"] for tool in tools)
    lines = [
        f"Tool {f['name']}: {' '.join(str(f['description']).split())}"
        for f in functions
        if f.get("description")
    ]
    for message in messages:
        action = Action.from_message(message)
        parts = ("\n  ".join(str(part).splitlines()) for part in (action.text, *action.calls) if part)
        lines += [f"{_SPEAKERS[message['role']]}: {part}" for part in parts]
    return "\n".join(lines)


class Menu:
    """The questions that can be asked about the next action."""

    def __init__(self, messages: Sequence[Message], tools: Sequence[Tool], config: DecisionConfig):
        self.messages, self.state = messages, state_text(messages, tools)
        self._schemas = {tool["function"]["name"]: parameters_of(tool["function"]) for tool in tools}
        texts = (message.get("content") or "" for message in messages if message["role"] != "assistant")
        patterns = (config.spans,) if config.spans else _SPANS
        spans = [span for text in texts for span in _spans(text, patterns)]
        self._spans = list(dict.fromkeys(reversed(spans)))[: config.max_spans][::-1]

    def tools(self) -> Question:
        return Question(_with_specials({name: name for name in self._schemas}, Special.FINISH))

    def parameters(self, tool: str) -> list[str]:
        return list(properties_of(self._schemas.get(tool, {})))

    def argument(self, tool: str, name: str, earlier: Mapping[str, Any]) -> Question:
        schema = self._schemas[tool]
        values = {spelled(value): value for value in self._values(schema["properties"][name])}
        optional = () if name in members(schema, "required") else (Special.OMIT,)
        return Question(_with_specials(values, *optional, Special.OTHER), tool, name, dict(earlier))

    def path(self, action: Action) -> list[Question]:
        """The questions that `action` answers, by its first call. One with a single option is none."""
        questions = [self.tools()]
        if action.calls and not (call := action.calls[0]).error:
            names = self.parameters(call.name)
            for index, name in enumerate(names):
                earlier = {key: call.arguments[key] for key in names[:index] if key in call.arguments}
                questions.append(self.argument(call.name, name, earlier))
        return [question for question in questions if len(question.values) > 1]

    def assemble(
        self, ask: Callable[[Question], Generator[Any, Any, Any]], reply: str | None
    ) -> Generator[Any, Any, Action | None]:
        """The action of `ask`'s values. None if one is `OTHER`, or if there is no `reply` to finish with."""
        tool = yield from ask(self.tools())
        if isinstance(tool, Special):
            return Action(reply) if tool is Special.FINISH and reply is not None else None
        arguments: dict[str, Any] = {}
        for name in self.parameters(tool):
            value = yield from ask(self.argument(tool, name, arguments))
            if value is Special.OTHER:
                return None
            if value is not Special.OMIT:
                arguments[name] = value
        return Action(calls=(ToolCall(tool, arguments),))

    def _values(self, schema: Any) -> list[Any]:
        schema = schema if isinstance(schema, Mapping) else {}
        if "enum" in schema or "const" in schema:
            return list(members(schema, "enum") or [schema.get("const")])
        kind = schema.get("type", "string")
        branches = [{"type": one} for one in kind] if isinstance(kind, list) else ()
        if options := branches or members(schema, "anyOf") or members(schema, "oneOf"):
            return [value for branch in options for value in self._values(branch)]
        if kind in ("integer", "number"):
            number = r"-?[0-9]{1,18}" + r"(\.[0-9]{1,18})?" * (kind == "number")
            return [float(s) if "." in s else int(s) for s in self._spans if re.fullmatch(number, s)]
        return [True, False] if kind == "boolean" else list(self._spans) if kind == "string" else []


def _spans(text: str, patterns: Sequence[str]) -> Iterator[str]:
    """The matches in the order of the text. A pattern with groups gives the first that took part."""
    matches = sorted((m for pattern in patterns for m in re.finditer(pattern, text)), key=re.Match.start)
    found = (next(filter(None, match.groups()), "") if match.re.groups else match[0] for match in matches)
    return filter(None, map(str.strip, found))


def _with_specials(values: dict[str, Any], *specials: Special) -> dict[str, Any]:
    """A tool may be called `finish`, and an enum may hold `other`. Ours then goes in brackets."""
    for special in specials:
        option = special.value
        while option in values:
            option = f"({option})"
        values[option] = special
    return values
