"""Rows with the prompt and the reply in columns of their own: Alpaca's, ms-swift's and TRL's."""

from typing import Any

from agent_rl.data.logs import blocks, chat
from agent_rl.data.logs.interface import Record, RecordFormat
from agent_rl.episode import Message

_PROMPT_KEYS = ("instruction", "query", "prompt", "question", "input")
_REPLY_KEYS = ("output", "response", "completion", "chosen")
_OF_THE_REPLY = ("reasoning_content", "reasoning", "thinking", "tool_calls", "weight")


def _claims_alpaca(row: dict[str, Any]) -> bool:
    if not isinstance(blocks.first(row, _REPLY_KEYS), str) or chat.has_messages(row):
        return False
    is_wrapper = any(isinstance(value, list) and value and chat.is_whole(value[0]) for value in row.values())
    return isinstance(blocks.first(row, _PROMPT_KEYS), str) and not is_wrapper


def _read_alpaca(row: dict[str, Any]) -> Record:
    """An `input` follows the instruction on a line of its own, as in LLaMA-Factory and ms-swift."""
    key = next((key for key in _PROMPT_KEYS if row.get(key)), None)
    reply = blocks.first(row, _REPLY_KEYS)
    if key is None or not (reply or row.get("tool_calls")):
        raise ValueError("the row has no prompt or no reply")
    parts = [row[key], row.get("context"), row.get("input") if key != "input" else None]
    entries = []
    for earlier in blocks.parsed(row.get("history")) or ():
        if isinstance(earlier, list) and len(earlier) == 2:
            entries += [{"role": "user", "content": earlier[0]}, {"role": "assistant", "content": earlier[1]}]
        elif isinstance(earlier, dict):
            entries.append(earlier)
        else:
            raise ValueError('"history" must be a list of pairs of a prompt and a reply')
    entries.append({"role": "user", "content": "\n".join(blocks.text(part) for part in parts if part)})
    entries.append({**{k: row[k] for k in _OF_THE_REPLY if k in row}, "role": "assistant", "content": reply})
    return chat.read(_facts(row, reply) | {"messages": entries})


def _facts(row: dict[str, Any], reply: Any) -> dict[str, Any]:
    """The row without a `completion` that is the reply, since a reply such as "1" is no outcome."""
    if row.get("completion") is not reply:
        return row
    return row | {"completion": None, "label": row.get("label") != 0}  # TRL takes 0 for false.


def _as_messages(value: Any, role: str) -> list[Message]:
    inner = blocks.parsed(value) if isinstance(value, str) and value.startswith("[") else value
    if _is_chat(inner):
        return chat.objects(inner, role)
    return [] if value is None else [{"role": role, "content": value}]


def _is_chat(value: Any) -> bool:
    return chat.is_message(value[0] if isinstance(value, list) and value else value)


def _claims_completion(row: dict[str, Any]) -> bool:
    reply = blocks.first(row, _REPLY_KEYS)
    if not isinstance(reply, str | list | dict) or chat.has_messages(row):
        return False
    prompt = row.get("prompt")
    if isinstance(prompt, str) and prompt.startswith("["):
        prompt = blocks.parsed(prompt)
    if _is_chat(reply):
        return prompt is not None or reply is row.get("chosen")
    return isinstance(reply, str) and _is_chat(prompt)


def _read_completion(row: dict[str, Any]) -> Record:
    """As in TRL, replies inside the prompt are no targets. Of a preference, the chosen side is read."""
    reply = blocks.first(row, _REPLY_KEYS)
    prompt, rest = _as_messages(row.get("prompt"), "user"), _as_messages(reply, "assistant")
    if reply is row.get("chosen") and any(
        m.get("content") == p.get("content") for m in rest[:-1] for p in prompt[-1:]
    ):
        prompt = []  # The chosen side repeats it.
    if _facts(row, reply).get("label") is False:
        rest = [message | {"weight": 0} for message in rest]
    record = chat.read(_facts(row, reply) | {"messages": prompt + rest})
    shown = sum(message["role"] == "assistant" for message in chat.messages(prompt))
    for message in [message for message in record["messages"] if message["role"] == "assistant"][:shown]:
        message["weight"] = 0
    return record


PROMPT_COMPLETION = RecordFormat("prompt-completion", _claims_completion, _read_completion)
ALPACA = RecordFormat("alpaca", _claims_alpaca, _read_alpaca)
