"""A model's chat template. What it can do is found by rendering probes, never from the model's name."""

import datetime
import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from agent_rl.chat import calls, replies
from agent_rl.chat.codec import Codec
from agent_rl.chat.compact import Compact
from agent_rl.chat.messages import alternating, results_as_user, role_of, text_of, with_listing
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

_PROBE = "Zq7probe"
_SYSTEM = {"role": "system", "content": _PROBE}
_USER = {"role": "user", "content": "Hi"}
_CALL = ToolCall("zq7tool", {"key": "value"})
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": _CALL.name, "description": "A.", "parameters": _SCHEMA}}


class Template:
    """Renders messages as escaped text for `Codec.encode`. `sources` has a `default` template."""

    def __init__(self, sources: Mapping[str, str], variables: Mapping[str, Any], codec: Codec):
        self._sources = {name: _FIXED_CLOCK + source for name, source in sources.items()}
        self._variables, self._codec = variables, codec
        self._prompt = self._render([_USER])
        tags = (pair for pair in replies.THOUGHT_TAGS.items() if pair[1] in sources["default"])
        self._think, self._end_think = next(tags, ("", ""))
        self._opens_thought = bool(self._think) and self._prompt.rstrip().endswith(self._think)
        self._check_thinking(variables.get("enable_thinking"))
        self.end = self._find_end()
        """The control token that ends an assistant's turn."""
        self._has_system = _PROBE in self._try([_SYSTEM, _USER])
        self._alternates = not (self._has_system and self._try([_USER, _USER]))
        self._empty_reply = "" if self._try([_USER, {"role": "assistant", "content": ""}, _USER]) else " "
        self._native = self._find_syntax()

    def varied(self, variables: Mapping[str, Any]) -> "Template":
        """The template with more variables. Unless it reads `reasoning_effort`, that switches thinking."""
        for name in sorted(variables):
            if name in _OWN_VARIABLES or name.endswith("_token"):
                raise UsageError(f"The chat template's variable {name!r:.80} cannot be set.")
        if not isinstance(variables.get("enable_thinking", False), bool):
            raise UsageError("enable_thinking must be true or false.")
        if "reasoning_effort" in variables and "reasoning_effort" not in self._sources["default"]:
            variables = {"enable_thinking": variables["reasoning_effort"] != "none", **variables}
        sources = {name: source.removeprefix(_FIXED_CLOCK) for name, source in self._sources.items()}
        return Template(sources, {**self._variables, **self._codec.escape(dict(variables))}, self._codec)

    def syntax(self, tools: Sequence[Tool]) -> calls.Syntax:
        return (self._native or Compact)(tools)

    def prompt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        """The text after which the model writes its next reply."""
        if not messages:
            raise UsageError("There are no messages to reply to. Start with a user message.")
        syntax = self.syntax(tools)
        shaped = [self._message(message, syntax) for message in messages]
        if isinstance(syntax, Compact):
            shaped = results_as_user(shaped, keep=lambda asker: False)
            if tools:
                shaped = with_listing(shaped, self._codec.escape(syntax.listing()))
        elif syntax.results_need_calls:
            shaped = results_as_user(shaped, keep=lambda asker: "tool_calls" in asker)
        listed = self._codec.escape(tools) if self._native else ()
        late_system = any(message["role"] == "system" for message in shaped[1:])
        if self._alternates or (late_system and not self._try(shaped, listed)):
            shaped = alternating(shaped, self._has_system, self._empty_reply)
        return self._render(shaped, listed)

    def reply(self, message: Message, tools: Sequence[Tool]) -> str:
        """What the model would write for an assistant message, without the end marker."""
        syntax = self.syntax(tools)
        shaped = self._message(message, syntax)
        text = self._reply(shaped)
        if "tool_calls" in shaped and shaped["content"].strip() not in text:
            # Llama's and Mistral's templates drop the text beside a call.
            text = self._reply(self._message(message, syntax, spell_calls=True))
        return text

    def split_thought(self, reply: str) -> tuple[str | None, str]:
        """A reply's reasoning, or None if it opens no thought, and the rest."""
        return replies.split_thought(reply, self._think, self._opens_thought)

    def holds_thought(self, text: str) -> bool:
        return bool(self._think) and self._end_think in text

    def headers(self) -> list[str]:
        """What can precede the first message's content, with the system turn's forms first."""
        conversations = [[_SYSTEM, _USER], [{"role": "user", "content": _PROBE}]]
        texts = [self._try(messages, tools) for messages in conversations for tools in ([_TOOL], [])]
        return [text.partition(_PROBE)[0] for text in texts if _PROBE in text]

    def footer(self) -> str:
        """What follows the last message's content in a prompt."""
        return self._try([{"role": "user", "content": _PROBE}]).rpartition(_PROBE)[2]

    def _message(self, message: Message, syntax: calls.Syntax, spell_calls: bool = False) -> Message:
        """An escaped message. Calls that the template cannot take are spelled out in its content."""
        escape = self._codec.escape
        shaped = {"role": role_of(message), "content": text_of(message)}
        if shaped["role"] == "tool":
            shaped["tool_call_id"] = _call_id(message.get("tool_call_id"))
            if message.get("name"):
                shaped["name"] = message["name"]
        if shaped["role"] != "assistant":
            return escape(shaped)
        action = Action.from_message({**message, **shaped})
        if action.reasoning:
            shaped["reasoning_content"] = action.reasoning
        fits = (syntax.parallel or len(action.calls) == 1) and not any(call.error for call in action.calls)
        if action.calls and fits and not spell_calls and not isinstance(syntax, Compact):
            ids = [_call_id(call.get("id")) for call in message["tool_calls"]]
            return escape({**shaped, "tool_calls": list(map(_native_call, action.calls, ids))})
        content = escape(syntax.write(action))
        for marker in syntax.markers if action.calls else ():
            content = content.replace(escape(marker), marker)
        return {**escape(shaped), "content": content or self._empty_reply}

    def _reply(self, shaped: Message) -> str:
        whole = self._render([_USER, shaped], prompt=False)
        if not whole.startswith(self._prompt) and not self._opens_thought:
            # With thinking off the prompt has closed the thought, which leaves no place for reasoning.
            whole = self._render([_USER, {**shaped, "reasoning_content": ""}], prompt=False)
        start = len(os.path.commonprefix([whole, self._prompt]))
        text = whole[start:].partition(self.end)[0]
        if self._opens_thought and not self.holds_thought(text):
            return f"{shaped.get('reasoning_content', '')}\n{self._end_think}\n\n{text}"
        return text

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
        call = {"role": "assistant", "content": "", "tool_calls": [_native_call(_CALL, _call_id(None))]}
        prompt, whole = self._try([_USER], [_TOOL]), self._try([_USER, call], [_TOOL], prompt=False)
        text = whole[len(os.path.commonprefix([whole, prompt])) :].partition(self.end)[0]
        text = self.split_thought(text)[1] if self.holds_thought(text) else text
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


def _call_id(given: str | None) -> str:
    """Mistral's templates, the ones that print ids, demand nine letters or digits."""
    if given and len(given) == 9 and given.isalnum():
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _native_call(call: ToolCall, call_id: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
