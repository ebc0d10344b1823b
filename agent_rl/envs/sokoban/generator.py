"""Makes solvable levels by pulling boxes off their targets."""

import dataclasses
import functools
import hashlib
import random

from agent_rl.envs.sokoban.board import MOVES, STRIDE, Board, reachable
from agent_rl.envs.sokoban.solver import State
from agent_rl.errors import UsageError

_SPLIT_OF_DIGIT = ("test", "validation", *["train"] * 8)
_MAX_WALL_SHARE = 0.4
_STATES_PER_ROOM = 50_000
_PATIENCE = 2_000_000
"""How many states may be searched without a new level before the settings count as exhausted."""
_ROOM_COST = 200
"""What trying a room costs at least, in states."""


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Which levels to make. The size includes the outer wall."""

    rows: int
    columns: int
    boxes: int
    min_moves: int
    max_moves: int
    seed: int


Level = tuple[Board, tuple[str, ...]]
"""A board and a shortest solution."""


@functools.cache
def generate(recipe: Recipe, split: str, count: int) -> tuple[Level, ...]:
    """`count` different levels, in which no box starts on a target. A larger count extends a smaller one."""
    rng = random.Random(f"{recipe.seed}/{split}")
    levels: dict[Board, tuple[str, ...]] = {}
    wasted = 0
    while len(levels) < count:
        if wasted > _PATIENCE:
            raise UsageError(
                f"Found only {len(levels)} of {count} different {split} levels of {recipe.rows}x"
                f"{recipe.columns} cells with {recipe.boxes} boxes and {recipe.min_moves} to "
                f"{recipe.max_moves} moves. Lower {split}_levels, or change size, boxes, min_moves or "
                "max_moves."
            )
        floor, targets = _room(recipe, split, rng)
        layers, next_move = _pull(floor, targets, recipe.max_moves)
        wasted += max(len(next_move), _ROOM_COST, 2 * len(floor))
        choices = [layer for layer in layers[recipe.min_moves :] if layer]
        if not choices:
            continue
        player, boxes = rng.choice(rng.choice(choices))  # Each length is as likely as any other.
        board = position = Board(recipe.rows, recipe.columns, floor, targets, boxes, player)
        if board not in levels:
            moves = []
            while not position.solved:
                moves.append(next_move[position.player, position.boxes])
                position = position.move(moves[-1])
            levels[board], wasted = tuple(moves), 0
    return tuple(levels.items())


def _room(recipe: Recipe, split: str, rng: random.Random) -> tuple[frozenset[int], frozenset[int]]:
    """The floor and the targets of a random room that belongs to `split`.

    A room's hash decides its split. So no state of a test level occurs in training, even between runs with
    other seeds, counts or lengths.
    """
    inside = [r * STRIDE + c for r in range(1, recipe.rows - 1) for c in range(1, recipe.columns - 1)]
    for _ in range(1000):
        cells = rng.sample(inside, len(inside) - rng.randint(0, int(_MAX_WALL_SHARE * len(inside))))
        floor = sorted(reachable(cells[0], frozenset(cells)))
        if len(floor) > 2 * recipe.boxes:
            targets = sorted(rng.sample(floor, recipe.boxes))
            digest = hashlib.sha256(repr((floor, targets)).encode()).digest()
            if _SPLIT_OF_DIGIT[int.from_bytes(digest) % 10] == split:
                return frozenset(floor), frozenset(targets)
    raise UsageError(
        f"A {recipe.rows}x{recipe.columns} board, outer wall included, has no room for {split} levels with "
        f"{recipe.boxes} boxes. Raise size or lower boxes."
    )


def _pull(
    floor: frozenset[int], targets: frozenset[int], max_moves: int
) -> tuple[list[list[State]], dict[State, str]]:
    """Plays backwards from the solved room, breadth first.

    Returns the states with every box off the targets, by the length of their shortest solution, and the
    first move of that solution for each state met.
    """
    frontier = [(player, targets) for player in sorted(floor - targets)]
    next_move = dict.fromkeys(frontier, "")
    layers: list[list[State]] = [[]]
    while frontier and len(layers) <= max_moves and len(next_move) < _STATES_PER_ROOM:
        earlier = []
        for player, boxes in frontier:
            for name, step in MOVES.items():
                behind = player - step
                if behind not in floor or behind in boxes:
                    continue
                states = [(behind, boxes)]
                if player + step in boxes:
                    states.append((behind, boxes - {player + step} | {player}))
                for state in states:
                    if state not in next_move:
                        next_move[state] = name
                        earlier.append(state)
        frontier = earlier
        layers.append([state for state in frontier if targets.isdisjoint(state[1])])
    return layers, next_move
