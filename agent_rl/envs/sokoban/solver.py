"""A breadth-first solver."""

from agent_rl.envs.sokoban.board import MOVES, Board
from agent_rl.errors import UsageError

MAX_STATES = 2_000_000

State = tuple[int, frozenset[int]]
"""The player's cell and the boxes' cells."""


def _live_cells(board: Board) -> set[int]:
    """The cells from which a lone box can be pushed to some target."""
    live, pending = set(board.targets), list(board.targets)
    while pending:
        cell = pending.pop()
        for step in MOVES.values():
            if cell + step not in live and {cell + step, cell + 2 * step} <= board.floor:
                live.add(cell + step)
                pending.append(cell + step)
    return live


def solve(board: Board) -> list[str] | None:
    """A shortest list of moves that solves the board, or None if there is none."""
    live = _live_cells(board)
    if not board.boxes <= live:
        return None
    queue: list[State] = [(board.player, board.boxes)]
    came_from: dict[State, State | None] = {queue[0]: None}
    for state in queue:
        player, boxes = state
        if boxes == board.targets:
            return _moves_to(state, came_from)
        if len(queue) > MAX_STATES:
            raise UsageError(
                f"This Sokoban level is too large for the expert, which searches {MAX_STATES:,} states at "
                "most. Use smaller levels, or a model as the teacher."
            )
        for step in MOVES.values():
            cell = player + step
            if cell in boxes:
                if cell + step not in live or cell + step in boxes:
                    continue
                after = (cell, boxes - {cell} | {cell + step})
            elif cell in board.floor:
                after = (cell, boxes)
            else:
                continue
            if after not in came_from:
                came_from[after] = state
                queue.append(after)
    return None


def _moves_to(state: State, came_from: dict[State, State | None]) -> list[str]:
    names = {step: name for name, step in MOVES.items()}
    moves = []
    while (before := came_from[state]) is not None:
        moves.append(names[state[0] - before[0]])
        state = before
    return moves[::-1]
