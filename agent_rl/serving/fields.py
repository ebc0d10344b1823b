"""Checks the parameters of a request, and reads those that the APIs have in common.

Each parameter is read, has no bearing on the reply, or is allowed only at a value that changes nothing.
Any other is refused, so a parameter that an API gains later cannot be ignored by accident.
"""

import contextlib
import functools
import json
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from agent_rl.cutoffs import Cutoffs
from agent_rl.episode import Message, Tool, plain_message
from agent_rl.errors import UsageError
from agent_rl.schemas import plain_tool
from agent_rl.serving.protocol import ApiError, ChatRequest, unsupported
from agent_rl.text import storable

MAX_STOP_STRINGS = 16
OPENAI_LABELS = (
    "user", "metadata", "store", "service_tier", "safety_identifier", "stream_options",
    "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options",
)  # fmt: skip

_PENALTIES = ("frequency_penalty", "presence_penalty")
_COMMON = (
    "model", "tools", "tool_choice", "temperature", "seed", "stream", "chat_template_kwargs",
    *Cutoffs._fields, *_PENALTIES,
)  # fmt: skip
_COMMON_NEUTRAL = {"repetition_penalty": [1]}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Fields:
    """An object in a request. Its keys must be `known`, or have one of their `neutral` values."""

    def __init__(
        self, values: Any, known: Collection[str], neutral: Mapping[str, list] | None = None, path: str = ""
    ):
        if not isinstance(values, dict):
            raise ApiError(f"{path} must be an object.", param=path)
        self.values = {name: value for name, value in values.items() if value is not None}
        self._prefix = path and f"{path}."
        for name, value in self.values.items():
            if name in known:
                continue
            if not neutral or name not in neutral:
                raise unsupported(self._prefix + name)
            if value not in neutral[name]:
                cure = f"Leave it out, or set it to {json.dumps(neutral[name][0])}."
                raise unsupported(self._prefix + name, cure)

    @classmethod
    def of_body(cls, body: bytes, known: Collection[str], neutral: Mapping[str, list]) -> "Fields":
        try:
            values = json.loads(storable(json.dumps(json.loads(body), ensure_ascii=False, allow_nan=False)))
        except (ValueError, RecursionError) as error:
            raise ApiError(f"The body is not valid JSON: {error}", code="invalid_json") from None
        if not isinstance(values, dict):
            raise ApiError("The body must be a JSON object.", code="invalid_json")
        return cls(values, (*_COMMON, *known), {**_COMMON_NEUTRAL, **neutral})

    def inner(self, name: str, known: Collection[str], neutral: Mapping[str, list] | None = None) -> "Fields":
        return Fields(self.values.get(name, {}), known, neutral, self._prefix + name)

    def read(
        self, name: str, kinds: tuple[type, ...], expected: str, default: Any = None, valid: Any = None
    ) -> Any:
        value = self.values.get(name, default)
        if name in self.values and (type(value) not in kinds or (valid and not valid(value))):
            raise ApiError(f"{self._prefix}{name} must be {expected}.", param=self._prefix + name)
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return self.read(name, (bool,), "true or false", default)

    def limit(self, name: str) -> int | None:
        return self.read(name, (int,), "a whole number above 0", None, lambda limit: limit > 0)

    def stops(self, name: str) -> tuple[str, ...]:
        stop = self.read(name, (str, list), f"a string, or up to {MAX_STOP_STRINGS} of them", [], _are_stops)
        return tuple(filter(None, [stop] if isinstance(stop, str) else stop))

    def effort(self, name: str) -> dict[str, str]:
        """The template's variable for OpenAI's reasoning effort."""
        effort = self.read(name, (str,), f"one of {', '.join(_EFFORTS)}", None, _EFFORTS.__contains__)
        return {"reasoning_effort": effort} if effort else {}

    def hint(self, name: str, neutral: Any = None) -> None:
        """Warns of a wish that only a vendor's own models can meet, but that frameworks send unasked."""
        if self.values.get(name, neutral) != neutral:
            warn_unmet(name, "the model has no such control")

    def request(
        self,
        messages: list[Message],
        as_tool: Callable[[Any], Tool],
        choice: str | Mapping[str, Any],
        template: Mapping[str, Any],
        **own: Any,
    ) -> ChatRequest:
        """`choice` is auto, none, required or `{"name": ...}`. `own` are the other fields of the request."""
        tools = []
        for entry in self.read("tools", (list,), "a list", []):
            with reading("tools"):
                tools.append(plain_tool(as_tool(entry)))
                if not isinstance(tools[-1]["function"].get("parameters", {}), dict):
                    raise ValueError("a tool's parameters must be an object")
            if entry.get("strict") or tools[-1]["function"].get("strict"):
                warn_unmet("a tool's strict", "calls are the model's own, and may depart from their schema")
        names = [tool["function"]["name"] for tool in tools]
        named = choice["name"] if isinstance(choice, Mapping) else None
        if (choice == "required" and not tools) or (isinstance(choice, Mapping) and named not in names):
            raise ApiError("tool_choice demands a call of a tool that is not in tools.", param="tool_choice")
        temperature = self.read("temperature", (int, float), "from 0 to 2", 1, lambda value: 0 <= value <= 2)
        return ChatRequest(
            _with_names(messages),
            [] if choice == "none" else tools,
            must_call=named or choice == "required",
            template={**template, **self.read("chat_template_kwargs", (dict,), "an object", {})},
            temperature=float(temperature),
            seed=self.read("seed", (int,), "a whole number"),
            cutoffs=self._cutoffs(),
            penalties=tuple(name for name in _PENALTIES if self.values.get(name, 0) != 0),
            stream=self.flag("stream"),
            **own,
        )

    def _cutoffs(self) -> Cutoffs:
        """Clients switch top-k off with -1 or 0, and some write every number as a float."""
        top_k = self.read(
            "top_k", (int, float), "a whole number from -1 up", 0, lambda k: -1 <= k < 2**31 and k % 1 == 0
        )
        top_p, min_p = (
            self.read(name, (int, float), "from 0 to 1", default, lambda share: 0 <= share <= 1)
            for name, default in (("top_p", 1), ("min_p", 0))
        )
        return Cutoffs(max(0, int(top_k)), float(top_p), float(min_p))


@functools.cache
def warn_unmet(name: str, reason: str) -> None:
    """Once in a process for each parameter."""
    logging.getLogger(__name__).warning("A request sets %s, which has no effect: %s.", name, reason)


@contextlib.contextmanager
def reading(param: str) -> Iterator[None]:
    """Turns whatever goes wrong with a part of a request into a refusal that names the part."""
    try:
        yield
    except (UsageError, ValueError) as error:
        raise ApiError(f"{param}: {error}", param=param) from None
    except KeyError as error:
        raise ApiError(f"{param} lacks {error}.", param=param) from None
    except (TypeError, AttributeError, RecursionError):
        raise ApiError(f"{param} holds a value of the wrong type.", param=param) from None


def text_of(content: Any, *kinds: str) -> str:
    """The text in a string, or in a list of parts of these kinds."""
    if content is None or isinstance(content, str):
        return content or ""
    for part in content:
        if part["type"] not in kinds:
            raise ValueError(f"the model reads only text, not {part['type']!r:.40}. Leave that part out.")
    return "\n".join(part["text"] for part in content)


def message(role: str, content: str, **more: Any) -> Message:
    return plain_message({"role": role, "content": content, **more})


def function_tool(fields: Fields, schema: str) -> Tool:
    """The tool whose parameters are under the key `schema`."""
    keys = {"name": "name", "description": "description", schema: "parameters"}
    function = {ours: fields.values[key] for key, ours in keys.items() if key in fields.values}
    return {"type": "function", "function": function}


def check_function(tool: Any, kind: str) -> None:
    """Refuses a tool that the vendor's server would run, or whose calls are not JSON."""
    if (tool.get("type") or kind) != kind:
        raise unsupported("tools", f"Only function tools work, and one has the type {tool['type']!r:.40}.")


def _are_stops(stop: str | list) -> bool:
    return isinstance(stop, str) or (len(stop) <= MAX_STOP_STRINGS and all(type(s) is str for s in stop))


def _with_names(messages: list[Message]) -> list[Message]:
    """Gives each result its tool's name. Some templates print it, and clients leave it out."""
    names: dict[str, str] = {}
    for entry in messages:
        names |= {call["id"]: call["function"]["name"] for call in entry.get("tool_calls", ())}
        if entry.get("tool_call_id") in names:
            entry.setdefault("name", names[entry["tool_call_id"]])
    return messages
