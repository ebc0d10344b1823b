"""Reads the thought and the calls in a reply's text, whether it was sampled here or comes from a log."""

import bisect
import re
from collections.abc import Sequence

from agent_rl.chat.calls import Syntax
from agent_rl.chat.compact import Compact
from agent_rl.chat.gemma_calls import Gemma
from agent_rl.chat.json_calls import Hermes, JsonList, Llama, MistralArgs, MistralList
from agent_rl.chat.xml_calls import Xml
from agent_rl.episode import Action, Tool, ToolCall

THOUGHT_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
NATIVE: Sequence[type[Syntax]] = (Hermes, Xml, MistralList, MistralArgs, Llama, Gemma)
"""The syntaxes that a chat template may write."""

_TAGGED: dict[str, type[Syntax]] = {
    r"<tool_call>\s*<function=": Xml,
    r"<tool_call>\s*\[": JsonList,
    r"<tool_call>": Hermes,
    r"<\|tool_call>": Gemma,
    r"\[TOOL_CALLS\]\s*\[": MistralList,
    r"\[TOOL_CALLS\]": MistralArgs,
    r"<\|python_tag\|>": Llama,
}
_TAG = re.compile("(?<!`)(?:" + "|".join(f"({tag})" for tag in _TAGGED) + ")")
_TAG_STARTS = ("<tool_call>", "<|tool_call>", "[TOOL_CALLS]", "<|python_tag|>")
_FENCE = re.compile(r"^[ \t]*```", re.MULTILINE)

_Parsed = tuple[str, tuple[ToolCall, ...]]


def parse_reply(text: str, tools: Sequence[Tool] = ()) -> Action:
    """The action in the text of an unknown model. `tools` have been through `plain_tool`.

    A text with no thought and no call comes back as it is.
    """
    reasoning, rest = logged_thought(text, tools)
    rest, calls = _calls(rest, tools)
    return Action(rest, calls, reasoning)


def logged_thought(text: str, tools: Sequence[Tool] = ()) -> tuple[str, str]:
    """The reasoning of an unknown model, and the rest of its text."""
    for opening, closing in THOUGHT_TAGS.items():
        if opening in text or closing in text:
            reasoning, rest = split_thought(text, opening, _opened_in_prompt(text, opening, tools))
            if reasoning is not None:
                return reasoning, rest.strip()
    return "", text


def split_thought(text: str, opening: str, opened: bool) -> tuple[str | None, str]:
    """A reply's reasoning, or None if it has no thought, and the rest. The prompt may have `opened` one."""
    if not opened and not (opening and text.lstrip().startswith(opening)):
        return None, text
    reasoning, _, rest = text.lstrip().removeprefix(opening).partition(THOUGHT_TAGS[opening])
    return reasoning.strip(), rest


def _opened_in_prompt(text: str, opening: str, tools: Sequence[Tool]) -> bool:
    """Whether a lone closing tag ends a thought. In a sentence, a quotation, code or a call it is text."""
    before, closing, after = text.partition(THOUGHT_TAGS[opening])
    if not closing or opening in before or len(_FENCE.findall(before)) % 2:
        return False
    if before.endswith((" ", "`", '"', "'")) and not after.startswith("\n"):
        return False
    calls = _calls(before, tools)[1]
    return not (calls and calls[-1].error and before.rstrip().endswith(calls[-1].raw))


def _calls(text: str, tools: Sequence[Tool]) -> _Parsed:
    starts = [text.find(tag) for tag in _TAG_STARTS if tag in text]
    if starts and (tag := _TAG.search(text, min(starts))):
        syntax = list(_TAGGED.values())[tag.groups().index(tag[0])]
        return syntax(tools).parse(
            text, lambda call, start: not (call.error and text[start - 1 : start] == "`")
        )
    for syntax, sign in ((Xml, "<function="), (Llama, '"name"'), (Compact, "(")) if tools else ():
        if sign in text and (parsed := _untagged(text, syntax, tools))[1]:
            return parsed
    return text, ()


def _untagged(text: str, syntax: type[Syntax], tools: Sequence[Tool]) -> _Parsed:
    """Without a tag, only the name of a listed tool, outside any block of code, tells a call from prose."""
    names = {name for tool in tools if (name := tool.get("function", tool)["name"]) in text}
    if not names:
        return text, ()
    fences = [fence.start() for fence in _FENCE.finditer(text)]

    def counts(call: ToolCall, start: int) -> bool:
        sentence = syntax is Compact and ")" in call.raw and not call.raw.endswith(")")
        return call.name in names and not sentence and bisect.bisect(fences, start) % 2 == 0

    return syntax(tools).parse(text, counts)
