"""The Sokoban environment and its tasks."""

import hashlib
import math
import os
from collections.abc import Sequence

from etils import epath

from agent_rl.envs.protocol import Start, Step
from agent_rl.envs.sokoban.board import MAX_SIDE, Board
from agent_rl.envs.sokoban.generator import Recipe, generate
from agent_rl.envs.sokoban.levels import parse_levels, read_levels
from agent_rl.envs.sokoban.replies import GIVE_UP, parse_move
from agent_rl.envs.sokoban.solver import solve
from agent_rl.episode import Action, Task
from agent_rl.errors import UsageError, unknown

_HINT = "Reply with one move: up, down, left or right."
_RULES = (
    "Sokoban: push every box onto a target. You can push one box at a time and never pull.\n"
    "# wall, _ floor, . target, $ box, * box on target, @ you, + you on target.\n" + _HINT
)
_QUICK_STATES = 20_000
"""A level from a file is solved on loading if it cannot have more states than this."""


class Sokoban:
    """Sokoban in text. The defaults are the Skill-SD paper's setting.

    Args:
        size: The side of generated boards, or `[rows, columns]`, with the outer wall.
        boxes: The boxes in a generated level.
        train_levels, validation_levels, test_levels: How many levels each split has.
        min_moves, max_moves: Bounds on the length of a generated level's shortest solution.
        curriculum: Whether the training levels are ordered from the shortest solution to the longest.
        seed: Chooses the levels.
        rules: Whether a system message explains the game. A model trained from scratch has no use for it.
    """

    def __init__(
        self,
        size: int | Sequence[int] = 6,
        boxes: int = 2,
        train_levels: int = 96,
        validation_levels: int = 32,
        test_levels: int = 64,
        min_moves: int = 1,
        max_moves: int = 30,
        curriculum: bool = False,
        seed: int = 0,
        rules: bool = True,
    ) -> None:
        rows, columns = size if isinstance(size, list | tuple) and len(size) == 2 else (size, size)
        self._recipe = Recipe(
            rows=_whole("size", rows, 3, MAX_SIDE),
            columns=_whole("size", columns, 3, MAX_SIDE),
            boxes=_whole("boxes", boxes, 1, 16),
            min_moves=_whole("min_moves", min_moves, 1, 1000),
            max_moves=_whole("max_moves", max_moves, min_moves, 1000),
            seed=_whole("seed", seed, 0, 2**63),
        )
        counts = {"train": train_levels, "validation": validation_levels, "test": test_levels}
        self._counts = {split: _whole(f"{split}_levels", n, 0, 100_000) for split, n in counts.items()}
        self._curriculum = curriculum
        self._rules = rules
        self._plan: dict[Board, str] = {}

    def tasks(self, split: str) -> list[Task]:
        if split not in self._counts:
            raise unknown("Sokoban split", split, self._counts)
        levels = list(generate(self._recipe, split, self._counts[split]))
        if self._curriculum and split == "train":
            levels.sort(key=lambda level: len(level[1]))
        return [_task(split, board, solution) for board, solution in levels]

    def read_tasks(self, path: str | os.PathLike[str]) -> list[Task]:
        """The levels of a file, or of the level files under a folder, in their order."""
        tasks = []
        for name, boards in read_levels(epath.Path(path)).items():
            for number, board in enumerate(boards, 1):
                states = len(board.floor) * math.comb(len(board.floor), len(board.boxes))
                tasks.append(
                    _task(f"{name}:{number}", board, solve(board) if states <= _QUICK_STATES else None)
                )
        return tasks

    def reset(self, task: Task) -> Start:
        text = task.data.get("board")
        boards = parse_levels(text, f"The board of task {task.id!r}") if isinstance(text, str) else []
        if len(boards) != 1:
            raise UsageError(f'The task {task.id!r} needs one level as its "board", such as "5#|#@$.#|5#".')
        self._board = boards[0]
        rules = [{"role": "system", "content": _RULES}] if self._rules else []
        return Start([*rules, {"role": "user", "content": self._view()}], state_key=self._board.render())

    def step(self, action: Action) -> Step:
        move = parse_move(action)
        if move not in (None, GIVE_UP):
            self._board = self._board.move(move)
        return Step(
            observation=self._view() if move else f"{_HINT}\n{self._view()}",
            done=self._board.solved or move == GIVE_UP,
            state_key=self._board.render(),
            success=self._board.solved,
            completion=self._board.completion,
        )

    def expert(self) -> Action:
        """The first move of a shortest solution, or `give up` if none is left."""
        if self._board not in self._plan:
            board = self._board
            for move in solve(board) or [GIVE_UP]:
                self._plan[board] = move
                board = board if move == GIVE_UP else board.move(move)
        return Action(self._plan[self._board])

    def close(self) -> None:
        self._plan.clear()

    def _view(self) -> str:
        # Without spaces, tokenizers merge runs such as ### and the columns no longer line up.
        return self._board.render(" ")


def _whole(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise UsageError(f"Sokoban's {name} must be a whole number from {low} to {high:,}, not {value!r}.")
    return value


def _task(origin: str, board: Board, solution: Sequence[str] | None) -> Task:
    text = board.render()
    family = f"{board.rows}x{board.columns}-{len(board.boxes)}box"
    if solution:
        family += "-short" if len(solution) <= 5 else "-medium" if len(solution) <= 12 else "-long"
    return Task(
        id=f"{origin}-{hashlib.sha256(text.encode()).hexdigest()[:12]}",
        data={"board": text},
        family=family,
        # Worded as a skill, which is the only hint that a model from scratch has learned to read.
        privileged=f"Worked: Solved.\nWorkflow: {', '.join(solution)}" if solution else None,
    )
