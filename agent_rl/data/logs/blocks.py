"""Reads the content of a message: text, or the blocks of any API."""

import json
import re
from collections.abc import Mapping
from typing import Any

Block = dict[str, Any]

to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode

_MEDIA = frozenset({
    "image", "image_url", "input_image", "audio", "audio_url", "input_audio", "output_audio",
    "video", "video_url", "file", "input_file", "document", "container_upload",
    "media", "image-data", "image-url", "image-file-id", "file-data", "file-url", "file-id",
})  # fmt: skip
_PAYLOADS = _MEDIA | {"source", "data", "url", "value", "file_id", "file_data", "file_url", "fileId"}
_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("thinking", "redacted_thinking", "reasoning", "reasoning_text", "thought"), "thought"),
    **dict.fromkeys(("tool_use", "server_tool_use", "mcp_tool_use", "tool_call", "tool-call"), "call"),
    **dict.fromkeys(("function_call", "function", "toolCall"), "call"),
    **dict.fromkeys(("tool_result", "tool-result", "tool_response", "function_call_output"), "result"),
    **dict.fromkeys(_MEDIA, "media"),
    **dict.fromkeys(("search_result", "tool_reference"), "quote"),
}
_KEYED = {
    "functionCall": "tool_use", "function_call": "tool_use", "toolUse": "tool_use",
    "functionResponse": "tool_result", "function_response": "tool_result", "toolResult": "tool_result",
    "reasoningContent": "thinking", "inlineData": "file", "inline_data": "file", "fileData": "file",
    "file_data": "file", "citationsContent": "text", "guardContent": "text", "searchResult": "search_result",
    **{key: key for key in ("image", "document", "video", "audio", "cachePoint")},
    **{key: key for key in ("executableCode", "executable_code")},
    **{key: key for key in ("codeExecutionResult", "code_execution_result")},
}  # fmt: skip
"""Gemini and Bedrock name a block by its only key."""
_BESIDE_KEYED = re.compile(
    r"thought(Signature|_signature)?|\w+(Metadata|_metadata)|media(Resolution|_resolution)"
)
_THOUGHT_KEYS = ("thinking", "reasoning", "reasoningText", "thought", "text", "value", "content", "summary")
_SEALED_KEYS = frozenset({"type", "id", "index", "format", "signature", "data", "encrypted_content"})


def parsed(value: Any) -> Any:
    """The value in JSON text. Anything else stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def first(holder: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    """The first of these values that is there. A null is not."""
    for key in keys:
        if (value := holder.get(key)) is not None:
            return value
    return None


def kind(block: Block) -> str:
    """One of text, quote, thought, call, result and media, or nothing for an unknown block."""
    name = block["type"]
    return _KINDS.get(name) or ("result" if name.endswith("_tool_result") else "")


def listed(content: Any) -> list[Block] | None:
    """The blocks of this content, each with a type. None if it is text, or data in no known form."""
    if isinstance(content, dict):
        block = _typed(content)
        return [block] if block and kind(block) else None if content else []
    if not isinstance(content, list):
        return None
    for block in content:
        if not (isinstance(block, dict) and isinstance(block.get("type"), str)):
            break
    else:
        return content
    found = list(map(_typed, content))
    if not any(found) and not any(isinstance(item, dict) and "type" in item for item in content):
        return None
    for block, item in zip(found, content, strict=True):
        if not (block or isinstance(item, str)):
            raise ValueError(f"a block of content has no type: {item!r:.60}")
    typed = [block or {"type": "text", "text": item} for block, item in zip(found, content, strict=True)]
    return [block for block in typed if block["type"] != "cachePoint"]


def _typed(block: Any) -> Block | None:
    if not isinstance(block, dict):
        return None
    if isinstance(block.get("type"), str):
        return block
    keys = [key for key, value in block.items() if value is not None and not _BESIDE_KEYED.fullmatch(key)]
    if keys == ["text"]:
        return {"type": "thinking" if block.get("thought") else "text", "text": block["text"]}
    if not keys and first(block, ("thoughtSignature", "thought_signature")):
        return {"type": "redacted_thinking"}
    if len(keys) == 1 and keys[0] in _KEYED and isinstance(inner := block[keys[0]], dict):
        return {**inner, "type": _KEYED[keys[0]]}
    return None


def text(content: Any) -> str:
    """The text in a string or in blocks. An image or a file leaves its type in brackets; data stays JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    found = listed(content)
    return to_json(content) if found is None else joined(found)


def joined(found: list[Block]) -> str:
    """The text of blocks that hold no thought, call or result."""
    if len(found) < 2:
        return _text(found[0]) if found else ""
    are_values = all(block.get("value") is not None for block in found)  # LLaMA-Factory's, which it abuts.
    return ("" if are_values else "\n").join(map(_text, found))


def _text(block: Block) -> str:
    name = block["type"]
    if (found := _KINDS.get(name)) == "text":
        if isinstance(value := block.get("text"), str):
            return value
        value = first(block, ("text", "value", "refusal", "content"))
        if isinstance(value, dict):  # The Assistants API and Bedrock nest it.
            value = first(value, ("value", "text"))
        elif isinstance(value, list) and (parts := listed(value)):
            value = joined(parts)
        if isinstance(value, str | int | float):
            return str(value)
        if value is None and not any(block[key] for key in block.keys() - {"type"}):
            return ""
        raise ValueError(f"a text block has no text, only {', '.join(block)!r:.60}")
    if found == "quote":
        return "\n".join(
            text(block[key]) for key in ("tool_name", "title", "source", "content") if block.get(key)
        )
    if found != "media":
        place = "in a message that cannot hold one" if kind(block) else "whose meaning is not known"
        raise ValueError(f"a block of the type {name!r:.40}, {place}")
    source = block.get("source")
    if isinstance(source, dict) and source.get("type") in ("text", "content"):
        return text(first(source, ("data", "content")))
    return f"[{name}]"


def result_text(content: Any) -> str:
    """What a tool returned. That may be any data, so what is not made of known blocks stays JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and content:
        try:
            found = listed(content)
            if found and all(kind(block) != "media" or block.keys() & _PAYLOADS for block in found):
                return joined(found)
        except ValueError:
            pass
    return to_json(content)


def thought(value: Any) -> str:
    """The reasoning in text or in blocks. One that is encrypted has none."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "\n".join(filter(None, map(thought, value)))
    if not isinstance(value, dict):
        return ""  # A switch, such as `"thinking": true`.
    for key in _THOUGHT_KEYS:
        if found := thought(value.get(key)):
            return found
    for key in value.keys() - _SEALED_KEYS:
        if isinstance(value[key], str) and " " in value[key]:  # Words, and no setting or signature.
            raise ValueError(f"reasoning is under the unknown key {key!r:.40}")
    return ""
