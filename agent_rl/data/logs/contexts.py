"""Cuts a session into the contexts that its model saw, so that each reply is taught once, after its prompt.

An agent that summarises its history, or that is wound back, goes on in a new context. Each is one episode.
"""

import itertools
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


def branches(parents: Sequence[int | None], replies: Sequence[bool]) -> Iterator[tuple[list[int], list[int]]]:
    """For each path of a tree that has a reply of its own, the nodes that it shares, and then its own.

    A node on several paths belongs to the one with the latest reply.
    """

    def upwards(node: int | None) -> Iterator[int]:
        for _ in range(len(parents) + 1):
            if node is None:
                return
            yield node
            node = parents[node]
        raise ValueError("the events follow each other in a circle")

    leaves = sorted(set(range(len(parents))).difference(parents))
    latest = {leaf: next((node for node in upwards(leaf) if replies[node]), -1) for leaf in leaves}
    taken: set[int] = set()
    own = {}
    for leaf in sorted(leaves, key=lambda leaf: (latest[leaf], leaf), reverse=True):
        own[leaf] = list(itertools.takewhile(lambda node: node not in taken, upwards(leaf)))[::-1]
        taken.update(own[leaf])
    if len(taken) < len(parents):
        raise ValueError("the events follow each other in a circle")
    for leaf in leaves:
        if any(replies[node] for node in own[leaf]):
            yield list(upwards(parents[own[leaf][0]]))[::-1], own[leaf]


def check_length(events: int) -> None:
    if events > MAX_EVENTS:
        raise ValueError(f"one session of more than {MAX_EVENTS:,} events")


def refusal(error: Exception) -> ValueError:
    """The fault of one context, for a format that goes on with the next."""
    return error if isinstance(error, ValueError) else ValueError(f"a damaged event ({error!r:.80})")
