"""Matches each result with the call that it was meant for: by id, else by name, else by order."""

import collections
import dataclasses
import functools
import re
from typing import Any

from agent_rl.data.logs import blocks
from agent_rl.episode import Message

MAX_UNORDERED_CALLS = 1000
_TAGGED_RESULT = re.compile(r"<tool_response>(.*?)(?:</tool_response>|\Z)", re.DOTALL)
_RESULT_KEYS = {"role", "tool_call_id", "name", "content"}


@dataclasses.dataclass(slots=True)
class _Exchange:
    """A reply, and the messages up to the next one."""

    reply: Message | None
    calls: list[dict[str, Any]]
    after: list[Message]
    results: dict[int, str]
    """By the index of their call."""


def paired(messages: list[Message]) -> list[Message]:
    """The conversation with this library's call ids, which every chat template accepts.

    Templates pair results with calls by their order, so each reply is followed by its results in that order.
    """
    if _is_in_order(messages):
        return _renamed(messages)
    exchanges = [_Exchange(None, [], [], {})]
    for message in messages:
        last = exchanges[-1]
        if message["role"] == "assistant":
            exchanges.append(_Exchange(message, message.get("tool_calls") or [], [], {}))
        elif last.calls and message["content"].lstrip().startswith("<tool_response>"):
            last.after += _untagged(message)
        else:
            last.after.append(message)
    done: list[_Exchange] = []
    waiting: dict[str, tuple[_Exchange, int]] = {}
    seen: set[str] = set()
    for exchange in exchanges:
        if exchange.after and len(done) > 1 and not (done[-1].after or done[-1].results):
            _join_split_reply(done, exchange)
        if exchange.calls or exchange.after:
            _match(exchange, waiting, seen)
        done.append(exchange)
    return _renamed(_flat(done))


def _is_in_order(messages: list[Message]) -> bool:
    """Whether each call is followed by its result already, as in most logs."""
    due: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] != "tool":
            if due:
                return False
            due = message["tool_calls"][::-1] if "tool_calls" in message else due
        elif not due or "<tool_response>" in message["content"]:
            return False
        else:
            call = due.pop()
            if message["tool_call_id"] != call["id"] or message["name"] not in (
                None,
                call["function"]["name"],
            ):
                return False
    return True


def _renamed(messages: list[Message]) -> list[Message]:
    """Gives ids to calls whose results follow them in order."""
    turn, answered, calls = -1, 0, []
    for message in messages:
        if message["role"] == "assistant":
            turn, answered, calls = turn + 1, 0, message.get("tool_calls", [])
            for index, call in enumerate(calls):
                call["id"] = _new_id(turn, index)
        elif message["role"] == "tool":
            message["tool_call_id"], answered = calls[answered]["id"], answered + 1
            message.pop("name", None)
    return messages


@functools.lru_cache(maxsize=1024)
def _new_id(turn: int, index: int) -> str:
    return f"c{turn:05d}{index:03d}"


def _untagged(message: Message) -> list[Message]:
    """The results in a message that holds them as a Hermes template writes them."""
    parts = _TAGGED_RESULT.split(message["content"])
    results = []
    for text in parts[1::2]:
        known = message if len(parts) == 3 else blocks.parsed(text)  # Hermes names the tool inside.
        if not (isinstance(known, dict) and "content" in known and known.keys() <= _RESULT_KEYS):
            known = {}
        result = {"tool_call_id": known.get("tool_call_id"), "name": known.get("name")}
        results.append({"role": "tool", **result, "content": text.strip()})
    rest = "".join(parts[::2]).strip()
    return [*results, {"role": "user", "content": rest}] if rest else results


def _join_split_reply(done: list[_Exchange], exchange: _Exchange) -> None:
    """Replies in a row are one reply with parallel calls, if the results after them answer them all."""
    results = [message for message in exchange.after if message["role"] == "tool"]
    ids = {_id(result["tool_call_id"]) for result in results} - {""}
    ids -= {_id(call["id"]) for call in exchange.calls}
    parts, calls = [exchange], len(exchange.calls)
    while (earlier := done[-1]).calls and not (earlier.after or earlier.results):
        named = {_id(call["id"]) for call in earlier.calls} - {""}
        if not (ids & named if ids and named else len(results) > calls > 0):
            break
        parts.append(done.pop())
        calls += len(earlier.calls)
    if len(parts) > 1:
        exchange.reply = joined_replies([part.reply for part in reversed(parts) if part.reply])
        exchange.calls = exchange.reply["tool_calls"]


def joined_replies(parts: list[Message]) -> Message:
    """One reply that was logged as several messages. It is a target only if they all are."""
    reply: Message = {"role": "assistant", "content": ""}
    for key in ("content", "reasoning_content"):
        if text := "\n".join(part[key] for part in parts if part.get(key)):
            reply[key] = text
    reply["tool_calls"] = [call for part in parts for call in part.get("tool_calls") or ()]
    if weights := [part["weight"] for part in parts if "weight" in part]:
        reply["weight"] = min(weights)
    return reply


def _id(logged: Any) -> str:
    return "" if logged is None else str(logged)


def _match(exchange: _Exchange, waiting: dict[str, tuple[_Exchange, int]], seen: set[str]) -> None:
    """Moves the results out of `after`. Of earlier calls, `seen` has all ids and `waiting` the open ones."""
    calls, results = exchange.calls, exchange.results
    if len(calls) > MAX_UNORDERED_CALLS < len(exchange.after):
        raise ValueError(
            f"a reply makes more than {MAX_UNORDERED_CALLS:,} calls, and their results are not in order"
        )
    places: dict[str, list[int]] = {}
    for index, call in enumerate(calls):
        if logged := _id(call["id"]):
            places.setdefault(logged, []).append(index)
    rest = []
    for message in exchange.after:
        logged = _id(message.get("tool_call_id"))
        if logged in places and _place(exchange, places[logged], message):
            continue
        if logged in places:  # The call has answered in several parts.
            results[places[logged][-1]] += "\n" + message["content"]
        elif logged in waiting:
            earlier, index = waiting.pop(logged)
            earlier.results[index] = message["content"]
        else:
            rest.append(message)
    exchange.after = _match_without_ids(exchange, rest, seen) if rest else rest
    seen.update(places)
    if len(results) < len(calls):
        waiting.update(
            {key: (exchange, i) for key, found in places.items() for i in found if i not in results}
        )


def _place(exchange: _Exchange, among: list[int], result: Message) -> bool:
    """Gives a result to the first open call among these, and to one of its own name if there is one."""
    free = [index for index in among if index not in exchange.results]
    if len(free) > 1:
        free = [i for i in free if exchange.calls[i]["function"]["name"] == result["name"]] or free
    if free:
        exchange.results[free[0]] = result["content"]
    return bool(free)


def _match_without_ids(exchange: _Exchange, messages: list[Message], seen: set[str]) -> list[Message]:
    """The messages that answer no call. A result among them answers an action in plain text."""
    calls, rest = exchange.calls, []
    names = [call["function"]["name"] for call in calls]
    for message in messages:
        name = str(message.get("name") or "").removeprefix("functions.")
        if not (name and _place(exchange, [i for i, known in enumerate(names) if known == name], message)):
            rest.append(message)
    results = [message for message in rest if message["role"] == "tool"]
    # One name on the results of all calls, such as the agent's, says nothing about any of them.
    is_general = len(results) == len(calls) and all(one["name"] == results[0]["name"] for one in results)
    others, free = [], collections.deque(range(len(calls)))
    for message in rest:
        while free and free[0] in exchange.results:
            free.popleft()
        if message["role"] != "tool":
            others.append(message)
        elif not free:
            others.append({"role": "user", "content": message["content"]})
        else:
            logged, name = _id(message["tool_call_id"]), message["name"]
            is_foreign = bool(name and names[free[0]])
            if logged and _id(calls[free[0]]["id"]) and (len(calls) > 1 or is_foreign or logged in seen):
                raise ValueError(f"a result is for the call {logged!r:.40}, which is not open")
            if is_foreign and not is_general:
                raise ValueError(f"a result is from {name!r:.40}, and no such call is open")
            exchange.results[free[0]] = message["content"]
    return others


def _flat(exchanges: list[_Exchange]) -> list[Message]:
    messages = []
    for exchange in exchanges:
        if exchange.reply:
            messages.append(exchange.reply)
        for index in range(max(exchange.results, default=-1) + 1):
            text = exchange.results.get(index, "")  # An empty result keeps the later ones in their places.
            messages.append({"role": "tool", "tool_call_id": None, "content": text})
        messages += exchange.after
    return messages
