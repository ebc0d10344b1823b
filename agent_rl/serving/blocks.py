"""A reply as a list of blocks, which is how the Messages and Responses APIs send one."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal

from agent_rl.episode import Message


@dataclasses.dataclass(frozen=True)
class Block:
    kind: Literal["thought", "text", "call"]
    text: str
    """For a call, its arguments."""
    name: str = ""
    call_id: str = ""


def blocks_of(message: Message) -> list[Block]:
    blocks = [Block("thought", message.get("reasoning_content", "")), Block("text", message["content"])]
    return [block for block in blocks if block.text] + [
        Block("call", call["function"]["arguments"], call["function"]["name"], call["id"])
        for call in message.get("tool_calls", ())
    ]


class BlockStream:
    """Follows blocks that grow, of which only the last is unfinished."""

    def __init__(self) -> None:
        self._index = 0
        self._sent: int | None = None

    def steps(self, blocks: Sequence[Block], whole: bool) -> Iterator[tuple[str, int, Block]]:
        """Each `start`, `delta` or `stop` that is due, with its block. A delta's has only the new text."""
        for index, block in list(enumerate(blocks))[self._index :]:
            if self._sent is None:
                self._sent = 0
                yield "start", index, dataclasses.replace(block, text="")
            if new := block.text[self._sent :]:
                self._sent = len(block.text)
                yield "delta", index, dataclasses.replace(block, text=new)
            if whole or index < len(blocks) - 1:
                self._index, self._sent = index + 1, None
                yield "stop", index, block
