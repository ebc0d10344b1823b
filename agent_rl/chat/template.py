"""A model's chat template. What it can do is found by rendering probes, never from the model's name."""

import datetime
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from agent_rl.chat import calls, locality, replies
from agent_rl.chat.codec import Codec
from agent_rl.chat.compact import Compact
from agent_rl.chat.json_calls import JsonList
from agent_rl.chat.messages import (
    alternating,
    native_call,
    plain_call_id,
    results_as_user,
    role_of,
    text_of,
    with_listing,
    with_texts_first,
)
from agent_rl.chat.thoughts import Thoughts
from agent_rl.episode import Action, Message, Tool, ToolCall
from agent_rl.errors import UsageError

# Llama 3.1's own default. With the real date, a run resumed tomorrow would see other prompts.
# transformers passes only data to a template, so a macro takes the place of its `strftime_now`.
_TODAY = datetime.date(2024, 7, 26)
_FIXED_CLOCK = (
    "{% macro strftime_now(form) %}{{ form"
    + "".join(f".replace('%{code}', '{_TODAY:%{code}}')" for code in "aAbBdHmMSyY")
    + " }}{% endmacro %}\n"
)

# What transformers' renderer takes as its own arguments, or gives to every template.
_OWN_VARIABLES = (
    "messages", "conversations", "tools", "documents", "chat_template", "add_generation_prompt",
    "continue_final_message", "return_assistant_tokens_mask", "raise_exception", "strftime_now",
)  # fmt: skip

_LISTED: dict[str, type[calls.Syntax]] = {"auto": Compact, "json_list": JsonList}
"""By `model.tool_syntax`."""

_PROBE = "Zq7probe"
_SYSTEM = {"role": "system", "content": _PROBE}
_USER = {"role": "user", "content": "Hi"}
_CALL = ToolCall("zq7tool", {"key": "value"})
_CALLER = {"role": "assistant", "content": "", "tool_calls": [native_call(_CALL, plain_call_id(None))]}
_RESULT = {"role": "tool", "content": "Done", "tool_call_id": plain_call_id(None)}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": _CALL.name, "description": "A.", "parameters": _SCHEMA}}


class Template:
    """Renders messages as escaped text for `Codec.encode`. `sources` has a `default` template."""

    def __init__(
        self, sources: Mapping[str, str], variables: Mapping[str, Any], codec: Codec, tool_syntax: str
    ):
        self._sources = {name: _FIXED_CLOCK + source for name, source in sources.items()}
        self._variables, self._codec, self._tool_syntax = variables, codec, tool_syntax
        self._prompt = self._render([_USER])
        self.thoughts = Thoughts(sources["default"])
        self._opens_thought = self.thoughts.opened_by(self._prompt)
        self._check_thinking(variables.get("enable_thinking"))
        self._end = self._find_end()
        self._has_system = _PROBE in self._try([_SYSTEM, _USER])
        self._alternates = not (self._has_system and self._try([_USER, _USER]))
        self._empty_reply = "" if self._try([_USER, {"role": "assistant", "content": ""}, _USER]) else " "
        self._native = self._find_syntax() if tool_syntax == "auto" else None
        self.ends = tuple(filter(codec.controls.__contains__, (self._end, self.syntax(()).opens_results)))
        """The control tokens that end a reply. The first ends an assistant's turn."""
        self._ends = re.compile(f"({'|'.join(map(re.escape, self.ends))}|\\Z)")
        # Mistral's templates of 2024 drop the system message once a tool has answered.
        self._keeps_system = _PROBE in self._try([_SYSTEM, _USER, _CALLER, _RESULT], [_TOOL])

    def varied(self, variables: Mapping[str, Any]) -> "Template":
        """The template with more variables. `reasoning_effort` also switches thinking, if it can."""
        for name in sorted(variables):
            if name in _OWN_VARIABLES or name.endswith("_token"):
                raise UsageError(f"The chat template's variable {name!r:.80} cannot be set.")
        if not isinstance(variables.get("enable_thinking", False), bool):
            raise UsageError("enable_thinking must be true or false.")
        source = self._sources["default"]
        if "reasoning_effort" in variables and (
            "reasoning_effort" not in source or "enable_thinking" in source
        ):
            variables = {"enable_thinking": variables["reasoning_effort"] != "none", **variables}
        sources = {name: source.removeprefix(_FIXED_CLOCK) for name, source in self._sources.items()}
        variables = {**self._variables, **self._codec.escape(dict(variables))}
        return Template(sources, variables, self._codec, self._tool_syntax)

    def syntax(self, tools: Sequence[Tool]) -> calls.Syntax:
        return (self._native or _LISTED[self._tool_syntax])(tools)

    def listed(self, tools: Sequence[Tool]) -> str | Sequence[Tool]:
        """The tools for `prompt`: escaped, and as a text unless the template lists them itself."""
        syntax = self.syntax(tools)
        return self._codec.escape(syntax.listing() if tools and isinstance(syntax, calls.Listed) else tools)

    def prompt(self, shaped: Sequence[Message], listed: str | Sequence[Tool]) -> str:
        """The text after which the model writes its next reply. Each message has been through `shape`."""
        if not shaped:
            raise UsageError("There are no messages to reply to. Start with a user message.")
        shaped = self.with_roles(shaped)
        if isinstance(listed, str):
            shaped, listed = with_listing(shaped, listed), ()
        late_system = any(message["role"] == "system" for message in shaped[1:])
        if self._alternates or (late_system and not self._try(shaped, listed)):
            has_system = self._has_system and (self._keeps_system or not listed)
            shaped = alternating(shaped, has_system, self._empty_reply)
        return self._in_order(shaped, listed)

    def with_roles(self, shaped: Sequence[Message]) -> Sequence[Message]:
        """The messages, with a user's in place of the tool results that the template cannot take."""
        if not self._native:
            return results_as_user(shaped, keep=lambda asker: False)
        if self._native.results_need_calls:
            return results_as_user(shaped, keep=lambda asker: "tool_calls" in asker)
        return shaped

    @functools.cached_property
    def leading_exchanges(self) -> int | None:
        """How many first exchanges an excerpt of a conversation must keep. None if no excerpt will do."""
        if self._native and self._native.opens_results:
            return None  # `_in_order` edits the whole text.
        paired = self._alternates and not self._native
        counts = [
            locality.leading_exchanges(source, self._codec.controls, paired)
            for name, source in self._sources.items()
            if name in ("default", "tool_use")
        ]
        return None if None in counts else max(filter(None, counts), default=0)

    def reply(self, message: Message, tools: Sequence[Tool], prompt: str) -> tuple[str, str]:
        """What the model would write for an assistant message after `prompt`, and its end marker."""
        syntax = self.syntax(tools)
        shaped = self.shape(message, syntax)
        text, end = self._reply(shaped)
        if "tool_calls" in shaped and shaped["content"].strip() not in text:
            # Llama's and Mistral's templates drop the text beside a call.
            text, end = self._reply(self.shape(message, syntax, spell_calls=True))
        if self._opens_thought:
            text = self.thoughts.closed(text, shaped.get("reasoning_content", ""))
        elif self.thoughts.opened_by(prompt):
            text = self.thoughts.continued(text)
        return text, end or self._end

    def split_thought(self, reply: str, prompt: str) -> tuple[str | None, str]:
        """A reply's reasoning, or None if it opens no thought, and the rest. The prompt may be unknown."""
        return self.thoughts.split(prompt or self._prompt, reply)

    def split_end(self, text: str) -> list[str]:
        """The text before the first end marker, that marker if there is one, and the rest."""
        return self._ends.split(text, 1)

    def headers(self) -> list[str]:
        """What can precede the first message's content, with the system turn's forms first."""
        conversations = [[_SYSTEM, _USER], [{"role": "user", "content": _PROBE}]]
        texts = [self._try(messages, tools) for messages in conversations for tools in ([_TOOL], [])]
        return [text.partition(_PROBE)[0] for text in texts if _PROBE in text]

    def footer(self) -> str:
        """What follows the last message's content in a prompt."""
        return self._try([{"role": "user", "content": _PROBE}]).rpartition(_PROBE)[2]

    def shape(self, message: Message, syntax: calls.Syntax, spell_calls: bool = False) -> Message:
        """An escaped message. Calls that the template cannot take are spelled out in its content."""
        escape = self._codec.escape
        shaped = {"role": role_of(message), "content": text_of(message)}
        if shaped["role"] == "tool":
            shaped["tool_call_id"] = plain_call_id(message.get("tool_call_id"))
            if message.get("name"):
                shaped["name"] = message["name"]
        if shaped["role"] != "assistant":
            return escape(shaped)
        action = Action.from_message({**message, **shaped})
        if action.reasoning:
            shaped["reasoning_content"] = action.reasoning
        fits = (syntax.parallel or len(action.calls) == 1) and not any(call.error for call in action.calls)
        if action.calls and fits and not spell_calls and self._native:
            ids = [plain_call_id(call.get("id")) for call in message["tool_calls"]]
            return escape({**shaped, "tool_calls": list(map(native_call, action.calls, ids))})
        content = escape(syntax.write(action))
        for marker in syntax.markers if action.calls else ():
            content = content.replace(escape(marker), marker)
        return {**escape(shaped), "content": content or self._empty_reply}

    def _reply(self, shaped: Message) -> list[str]:
        whole = self._in_order([_USER, shaped], prompt=False)
        if not whole.startswith(self._prompt) and not self._opens_thought:
            # With thinking off the prompt has closed the thought, which leaves no place for reasoning.
            whole = self._in_order([_USER, {**shaped, "reasoning_content": ""}], prompt=False)
        return self.split_end(self.thoughts.reply_in(whole, self._prompt))[:2]

    def _in_order(self, messages: Sequence[Message], tools: Sequence[Tool] = (), prompt: bool = True) -> str:
        """Keeps the text beside calls before them. Gemma 4 takes it for the answer to their results."""
        if not (self._native and self._native.opens_results):
            return self._render(messages, tools, prompt)
        bare = [{**message, "content": ""} if "tool_calls" in message else message for message in messages]
        return with_texts_first(self._render(bare, tools, prompt), messages, self._native.markers[0])

    def _check_thinking(self, thinking: bool | None) -> None:
        if thinking not in (None, self._opens_thought) and "enable_thinking" not in self._sources["default"]:
            raise UsageError(
                f"Thinking cannot be turned {'on' if thinking else 'off'}: the chat template has no "
                "enable_thinking switch. Leave `thinking` unset, or use a model that has one, such as Qwen3."
            )

    def _find_end(self) -> str:
        after = self._try([_USER, {"role": "assistant", "content": _PROBE}], prompt=False)
        after = after.partition(_PROBE)[2].lstrip()
        ends = [token for token in self._codec.controls if after.startswith(token)]
        if not ends:
            raise UsageError(
                "The chat template does not end an assistant's turn with a special token, so a reply "
                "has no end. Use an instruction-tuned model, or mend its chat_template.jinja."
            )
        return max(ends, key=len)

    def _find_syntax(self) -> type[calls.Syntax] | None:
        """The syntax that reads back a call as the template writes it, if the template lists tools."""
        prompt, whole = self._try([_USER], [_TOOL]), self._try([_USER, _CALLER], [_TOOL], prompt=False)
        text = self.thoughts.reply_in(whole, prompt).partition(self._end)[0]
        text = self.thoughts.split(self._prompt, text)[1] if self.thoughts.held_by(text) else text
        fitting = (syntax for syntax in replies.NATIVE if syntax().parse(text) == ("", (_CALL,)))
        return next(fitting, None) if _CALL.name in prompt else None

    def _try(self, messages: Sequence[Message], tools: Sequence[Tool] = (), prompt: bool = True) -> str:
        try:
            return self._render(messages, tools, prompt)
        except UsageError:
            return ""

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), prompt: bool = True) -> str:
        # Imported late, since it takes seconds. Unlike transformers' tokenizers, it never loads torch.
        from transformers.utils.chat_template_utils import render_jinja_template

        source = (tools and self._sources.get("tool_use")) or self._sources["default"]
        try:
            texts, _ = render_jinja_template(
                [messages],
                tools or None,
                chat_template=source,
                add_generation_prompt=prompt,
                **self._variables,
            )
        except (jinja2.TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages[:8])
            raise UsageError(
                f"The model's chat template failed on messages that start with the roles {roles}: {error}"
            ) from error
        return texts[0]
