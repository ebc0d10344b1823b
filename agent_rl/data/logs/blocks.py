"""Reads the content of a message: text, or the blocks of any API."""

import json
from typing import Any

to_json = json.JSONEncoder(ensure_ascii=False).encode


def text(content: Any) -> str:
    """The text in a string or in content blocks. An image or a file leaves its type in brackets."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(block, dict) and "type" in block for block in content):
        return "\n".join(
            str(block.get("text") or block.get("refusal") or "")
            if block["type"] in ("text", "input_text", "output_text", "refusal")
            else f"[{block['type']}]"
            for block in content
        )
    return to_json(content)
