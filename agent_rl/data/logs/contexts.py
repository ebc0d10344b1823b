"""Cuts a session into the contexts that its model saw, so that each reply is taught once, after its prompt.

An agent that summarises its history, or that is wound back, goes on in a new context. Each is one episode.
"""

from collections.abc import Iterable, Iterator, Sequence

from agent_rl.data.logs.interface import MAX_EVENTS
from agent_rl.episode import Message


def untaught(messages: Iterable[Message]) -> list[Message]:
    """These messages as context only."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def prompted(messages: list[Message]) -> list[Message]:
    """A conversation whose log lacks its opening prompt can show loops, but cannot be taught."""
    opener = next((message["role"] for message in messages if message["role"] != "system"), "user")
    return messages if opener == "user" else untaught(messages)


def branches(parents: Sequence[int | None]) -> Iterator[tuple[list[int], list[int]]]:
    """For each leaf of a tree, the nodes that it shares with a later leaf, and then its own."""
    owners: dict[int, int] = {}
    leaves = sorted(set(range(len(parents))).difference(parents))
    for leaf in reversed(leaves):
        node: int | None = leaf
        while node is not None and node not in owners:
            owners[node], node = leaf, parents[node]
    if len(owners) < len(parents):
        raise ValueError("the events follow each other in a circle")
    for leaf in leaves:
        path, node = [], leaf
        while node is not None:
            path.append(node)
            node = parents[node]
            if len(path) > len(parents):
                raise ValueError("the events follow each other in a circle")
        path.reverse()
        shared = sum(owners[node] != leaf for node in path)
        yield path[:shared], path[shared:]


def check_length(events: int) -> None:
    if events > MAX_EVENTS:
        raise ValueError(f"one session of more than {MAX_EVENTS:,} events")
