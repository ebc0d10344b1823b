"""Reads an assistant's message in any chat form: its text, reasoning, calls and weight."""

import re
from typing import Any

from agent_rl.chat.replies import logged_thought
from agent_rl.data.logs import blocks
from agent_rl.episode import Message

CONTENT_KEYS = ("content", "value", "text", "parts", "message")
_USUAL = frozenset({"role", "from", "content", "value", "tool_calls"})
_CALL_KEYS = ("tool_calls", "toolCalls", "function_calls", "tool_call", "function_call", "functionCall")
_THOUGHT_KEYS = (
    "reasoning_content", "reasoningContent", "reasoning", "reasoning_text", "thinking", "think",
    "thinking_blocks", "reasoning_details", "thought", "thoughts", "tool_plan",
)  # fmt: skip
_SWITCHES = ("loss", "train", "training", "trainable")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", *_SWITCHES)
_KNOWN = _USUAL | {*CONTENT_KEYS, *_CALL_KEYS, *_THOUGHT_KEYS, *_WEIGHT_KEYS, "refusal"}
_ABOUT_CALLS = re.compile(r"(tool|function).?(call|use|invocation|result|response|output)s?$|^calls$", re.I)
_ABOUT_SPANS = re.compile(r"train(ing)?_detail")
_NOTE = re.compile(
    r"(^|_)(id|uuid|ids|at|date|time|reason|usage|tokens|logprobs|metadata|fields|signature)$|Id$|At$|Reason$"
    r"|^(name|type|model|provider|finish|agent|source|status|timestamp|created|channel|annotations|extra|extra_content)$"
)
"""Keys that only describe a reply."""
_ARGUMENT_KEYS = ("arguments", "input", "parameters", "args", "params", "tool_input")
_NAME_KEYS = ("name", "function", "tool_name", "toolName", "function_name", "tool")
ID_KEYS = ("tool_call_id", "tool_use_id", "call_id", "toolCallId", "toolUseId")
_OUTPUT_KEYS = ("output", "result", "response")
_OPENAI_CALL = {"id", "type", "function"}
_ANTHROPIC_CALL = {"id", "type", "name", "input"}
_BESIDE_ARGUMENTS = frozenset({*_ARGUMENT_KEYS, *_NAME_KEYS, *ID_KEYS, *_OUTPUT_KEYS, "index", "caller"})


def read(entry: Message, content: Any) -> list[Message]:
    """The reply in plain form. One that holds the results of a server's tools is several messages."""
    if content is None or isinstance(content, str):
        found: list[Message] = [{"role": "assistant", "content": content}]
    else:
        found = _from_blocks(content)
    if not (is_usual := entry.keys() <= _USUAL):
        entry = _unnested(entry)
    specs = entry.get("tool_calls") if is_usual else next(filter(None, map(entry.get, _CALL_KEYS)), None)
    if is_usual and not specs:
        return found
    replies = found if len(found) == 1 else [message for message in found if message["role"] == "assistant"]
    if specs:
        made = calls(specs)
        if known := replies[-1].get("tool_calls"):  # Some libraries log a call as a block and as a key.
            made = known + [one for one in made if not any(_is_same(one, other) for other in known)]
        replies[-1]["tool_calls"] = made
    if not is_usual:
        _read_other_keys(entry, replies)
    return found


def _unnested(entry: Message) -> Message:
    """LlamaIndex and LiteLLM keep what only some providers send, such as reasoning, in an inner object."""
    for inner in map(entry.get, ("additional_kwargs", "provider_specific_fields")):
        if isinstance(inner, dict):
            entry = entry | {
                k: inner[k] for k in (*_CALL_KEYS, *_THOUGHT_KEYS) if inner.get(k) and not entry.get(k)
            }
    return entry


def _is_same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return one["id"] == other["id"] if one["id"] and other["id"] else one["function"] == other["function"]


def of_calls(entry: Message, content: Any) -> Message:
    """A message whose role says that its content is a call, or a list of them."""
    reasoning, rest = logged_thought(content) if isinstance(content, str) else ("", content)
    if not content and entry.get("name"):
        specs = [{key: entry[key] for key in ("id", "name", *ID_KEYS, *_ARGUMENT_KEYS) if key in entry}]
        entry = {key: value for key, value in entry.items() if key not in specs[0]}
    elif any(map(entry.get, _CALL_KEYS)) or ("<tool_call>" in str(rest) and rest is blocks.parsed(rest)):
        return read(entry, content)[0]
    else:
        specs = blocks.parsed(rest)
        if (found := blocks.listed(specs)) and all(blocks.kind(block) == "text" for block in found):
            specs = blocks.parsed(blocks.joined(found))
    reply: Message = {
        "role": "assistant",
        "content": "",
        "reasoning_content": reasoning,
        "tool_calls": calls(specs),
    }
    if len(reply["tool_calls"]) == 1 and not reply["tool_calls"][0]["id"]:
        reply["tool_calls"][0] = reply["tool_calls"][0] | {"id": blocks.first(entry, ID_KEYS)}
    if not entry.keys() <= _USUAL:
        _read_other_keys(entry, [reply])
    return reply


def _from_blocks(content: Any) -> list[Message]:
    found = blocks.listed(content)
    if found is None:
        if isinstance(content, dict) and content.keys() & {"role", "parts", *_CALL_KEYS}:
            raise ValueError("a reply's content is itself a message")
        return [{"role": "assistant", "content": blocks.to_json(content)}]
    reply: Message = {"role": "assistant"}
    messages = [reply]
    said: list[blocks.Block] = []
    for block in found:
        kind = blocks.kind(block)
        if kind == "result":
            messages.append(result(block))
            continue
        if messages[-1] is not reply:
            reply["content"], said = blocks.joined(said), []
            messages.append(reply := {"role": "assistant"})
        if kind == "call":
            made = calls(block["value"]) if block.get("value") else [_call(block)]
            reply.setdefault("tool_calls", []).extend(made)
        elif kind != "thought":
            said.append(block)
        elif thought := blocks.thought(block):
            reply["reasoning_content"] = "\n".join(filter(None, [reply.get("reasoning_content"), thought]))
        if "weight" in block and block["weight"] not in (1, None):
            raise ValueError("a part of a reply has a weight of its own; only a whole reply can have one")
    reply["content"] = blocks.joined(said)
    return messages


def result(block: blocks.Block) -> Message:
    """The tool message in a block."""
    content = block.get("content")
    if len(block) == 3 and isinstance(content, str) and "tool_use_id" in block:  # As Anthropic's mostly are.
        return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": content}
    if "toolUseId" in block and isinstance(content, list):  # Bedrock marks data so.
        content = [{"text": blocks.to_json(part["json"])} if "json" in part else part for part in content]
    if content is None:
        content = blocks.first(block, (*_OUTPUT_KEYS, "value"))
        if isinstance(content, dict) and content.keys() - {"providerOptions"} == {
            "type",
            "value",
        }:  # Vercel's.
            content = content["value"]
        if content is None and (keys := _unknown(block, _BESIDE_ARGUMENTS | {"cache_control"})):
            raise ValueError(f"a result has no content, and the unknown key {keys[0]!r:.40}")
    return {
        "role": "tool",
        "tool_call_id": blocks.first(block, (*ID_KEYS, "id")),
        "name": blocks.first(block, ("name", "toolName", "tool_name")),
        "content": blocks.result_text(content),
    }


def calls(specs: Any) -> list[dict[str, Any]]:
    """One call or a list of them. Each may be JSON text, and other text is a malformed call."""
    specs = specs if isinstance(specs, list) else blocks.parsed(specs)
    return list(map(_call, specs)) if isinstance(specs, list) else [_call(specs)]


def _call(spec: Any) -> dict[str, Any]:
    if not isinstance(spec, dict) and not isinstance(spec := blocks.parsed(spec), dict):
        return {"id": None, "function": {"name": "", "arguments": blocks.result_text(spec) or "null"}}
    function = spec.get("function")
    if spec.keys() == _OPENAI_CALL and isinstance(function, dict):
        if function.get("name") and function.get("arguments"):
            return spec
    elif spec.keys() == _ANTHROPIC_CALL:
        return {"id": spec["id"], "function": {"name": spec["name"], "arguments": spec["input"]}}
    if isinstance(function, str) and function.startswith("{"):
        function = blocks.parsed(function)
    if not isinstance(function, dict):
        custom = spec.get("custom")  # OpenAI's tools that take free text.
        function = {**custom, "input": {"input": custom.get("input")}} if isinstance(custom, dict) else spec
    name, arguments = blocks.first(function, _NAME_KEYS), blocks.first(function, _ARGUMENT_KEYS)
    if not isinstance(name, str):
        raise ValueError(f"a call has no name: {spec!r:.80}")
    if arguments is None and function is not spec:
        arguments = blocks.first(spec, _ARGUMENT_KEYS)
    if arguments is None and (keys := _unknown(function, _BESIDE_ARGUMENTS)):
        raise ValueError(f"the call of {name!r:.40} has no arguments, and the unknown key {keys[0]!r:.40}")
    return {
        "id": blocks.first(spec, (*ID_KEYS, "id")),
        "function": {"name": name, "arguments": arguments},
        "result": blocks.first(spec, _OUTPUT_KEYS),
    }


def _unknown(holder: Message, known: frozenset[str]) -> list[str]:
    """The keys that hold something which is not read."""
    keys = [key for key, value in holder.items() if key not in known and not _NOTE.search(key)]
    return [key for key in keys if holder[key] and isinstance(holder[key], str | list | dict)]


def _read_other_keys(entry: Message, replies: list[Message]) -> None:
    reply = replies[0]
    reply["content"] = reply["content"] or blocks.text(entry.get("refusal"))
    for key in _THOUGHT_KEYS:
        if entry.get(key) and not reply.get("reasoning_content"):
            thought = blocks.thought(entry[key])
            is_copy = key == "thought" and thought.strip() in reply["content"]  # As SWE-agent logs it.
            reply["reasoning_content"] = "" if is_copy else thought
    if (weight := _weight(entry)) != 1:
        for one in replies:
            one["weight"] = weight
    has_calls = any(one.get("tool_calls") for one in replies)
    for key in _unknown(entry, _KNOWN):
        if _ABOUT_SPANS.search(key):
            raise ValueError(f"a reply has weights for its parts in {key!r}; only a whole reply can have one")
        if _ABOUT_CALLS.search(key) and not has_calls:
            raise ValueError(f"a reply has calls or results under the unknown key {key!r:.40}")
        if not (has_calls or reply["content"] or reply.get("reasoning_content")):
            raise ValueError(f"a reply has no text or call, and the unknown key {key!r:.40}")
    if len(replies) == 1 and has_calls:
        _attach_results(entry, reply["tool_calls"])


def _attach_results(entry: Message, made: list[dict[str, Any]]) -> None:
    """Results that are logged in the reply itself, one for each call."""
    results = blocks.first(entry, ("tool_responses", "tool_results", "toolResults"))
    if not results:
        return
    if not isinstance(results, list) or len(results) != len(made):
        raise ValueError("a reply holds results, but not one for each call")
    for index, (call, logged) in enumerate(zip(made, results, strict=True)):
        found = result(logged) if isinstance(logged, dict) else {"content": logged}
        if found.get("name") not in (None, call["function"]["name"]) or (
            call["id"] and found.get("tool_call_id") not in (None, call["id"])
        ):
            raise ValueError("the results in a reply are not in the order of its calls")
        made[index] = call | {"result": found["content"]}


def _weight(entry: Message) -> float:
    weight = 0.0 if entry.get("masked") is True else 1.0
    for key in _WEIGHT_KEYS:
        if (value := entry.get(key)) is not None:
            number = blocks.parsed(value.lower()) if isinstance(value, str) else value
            if not isinstance(number, int | float):
                raise ValueError(f'a reply\'s "{key}" must be a number or a truth value, not {value!r:.40}')
            weight *= bool(number) if key in _SWITCHES else number
    return weight
