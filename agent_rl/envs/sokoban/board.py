"""The board and the rules."""

import dataclasses
from collections.abc import Sequence

from agent_rl.errors import UsageError

MAX_SIDE = 64
STRIDE = MAX_SIDE + 1
"""A cell is `row * STRIDE + column`. The spare column keeps a step sideways from wrapping around."""
MOVES = {"up": -STRIDE, "down": STRIDE, "left": -1, "right": 1}


@dataclasses.dataclass(frozen=True)
class Board:
    """One state of a level. Every cell that is not in `floor` is a wall."""

    rows: int
    columns: int
    floor: frozenset[int]
    targets: frozenset[int]
    boxes: frozenset[int]
    player: int

    @property
    def completion(self) -> float:
        return len(self.boxes & self.targets) / len(self.boxes)

    @property
    def solved(self) -> bool:
        return self.boxes == self.targets

    def move(self, direction: str) -> "Board":
        """The board after a move, or this board if the move is blocked."""
        step = MOVES[direction]
        cell, boxes = self.player + step, self.boxes
        if cell not in self.floor:
            return self
        if cell in boxes:
            if cell + step not in self.floor or cell + step in boxes:
                return self
            boxes = boxes - {cell} | {cell + step}
        return dataclasses.replace(self, boxes=boxes, player=cell)

    def render(self, separator: str = "") -> str:
        """The board in XSB notation, with `_` for floor."""
        return "\n".join(
            separator.join(self._symbol(row * STRIDE + column) for column in range(self.columns))
            for row in range(self.rows)
        )

    def _symbol(self, cell: int) -> str:
        if cell not in self.floor:
            return "#"
        symbols = "@+" if cell == self.player else "$*" if cell in self.boxes else "_."
        return symbols[cell in self.targets]

    @classmethod
    def from_rows(cls, rows: Sequence[str]) -> "Board":
        """Reads XSB rows, which may be ragged or indented. What the player can never reach becomes wall."""
        rows = [row.replace("-", " ").replace("_", " ").rstrip() for row in rows]
        indent = min(len(row) - len(row.lstrip()) for row in rows)
        rows = [row[indent:] for row in rows]
        columns = max(map(len, rows))
        if max(len(rows), columns) > MAX_SIDE:
            raise UsageError(f"the board is {len(rows)}x{columns}, and the limit is {MAX_SIDE}x{MAX_SIDE}")
        cells = {r * STRIDE + c: symbol for r, row in enumerate(rows) for c, symbol in enumerate(row)}

        def find(symbols: str) -> frozenset[int]:
            return frozenset(cell for cell, symbol in cells.items() if symbol in symbols)

        if len(players := find("@+")) != 1:
            raise UsageError(f"the board needs one player (@ or +) and has {len(players)}")
        (player,) = players
        floor = reachable(player, find(" .$*@+"))
        if any(cell + step not in cells for cell in floor for step in MOVES.values()):
            raise UsageError("the board is not closed by walls (#); look for a missing or mistyped row")
        if find("$.") - floor:
            raise UsageError("a box or a target is walled off from the player")
        boxes, targets = find("$*") & floor, find(".*+") & floor
        if len(boxes) != len(targets) or not boxes:
            raise UsageError(
                f"the board has {len(boxes)} boxes ($ or *) and {len(targets)} targets (., * or +), "
                "and needs as many of each, at least one"
            )
        return cls(len(rows), columns, floor, targets, boxes, player)


def reachable(start: int, cells: frozenset[int]) -> frozenset[int]:
    """The part of `cells` that is connected to `start`."""
    seen, pending = {start}, [start]
    while pending:
        cell = pending.pop()
        for step in MOVES.values():
            if cell + step in cells and cell + step not in seen:
                seen.add(cell + step)
                pending.append(cell + step)
    return frozenset(seen)
