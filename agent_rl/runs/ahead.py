"""Collects steps before their turn, as `rollout.lag` asks, and keeps their episodes until then."""

import base64
import json
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from agent_rl import files
from agent_rl.episode import Episode
from agent_rl.errors import UsageError
from agent_rl.learning import overlap
from agent_rl.learning.batch import Groups
from agent_rl.runs import steps
from agent_rl.runs.method import Method
from agent_rl.runs.store.checkpoints import MAX_STATE_BYTES

T = TypeVar("T")


class Ahead:
    """No rollout is under way between two steps, so a checkpoint needs episodes and no earlier weights."""

    def __init__(self, method: Method, last_step: int, waiting: list[str]):
        self._method, self._last_step = method, last_step
        self._lag = 0 if method.supervised else method.config.rollout.lag
        self.waiting = waiting
        """The next steps' episodes, packed as a checkpoint stores them. A resumed run reads the same."""

    def step(self, step: int, learn: Callable[[Groups], T]) -> T:
        """Learns from the step's groups. Beside that, the weights that it begins with play a later step."""
        run = self._method.run
        missing = range(step + len(self.waiting), min(step + self._lag, self._last_step) + 1)
        if not self.waiting and len(missing) < 2:
            return learn(steps.collected(self._method, step))
        for early in missing[:-1]:
            self._collect(early)
        groups, logged = _unpacked(self.waiting.pop(0))
        run.row |= logged
        if not missing:
            return learn(groups)
        with overlap.Beside(lambda: learn(groups), apart=bool(run.config.rollout.devices)) as update:
            with update.during_play():
                self._collect(missing[-1])
            return update.result()

    def _collect(self, step: int) -> None:
        with self._method.run.logging_ahead() as logged:
            groups = steps.collected(self._method, step)
        self.waiting.append(_packed(groups, logged))
        if (size := sum(map(len, self.waiting))) > MAX_STATE_BYTES // 2:
            raise UsageError(
                f"The episodes that wait for their update take {size // files.MIB:,} MiB, and a checkpoint "
                f"holds {MAX_STATE_BYTES // 2 // files.MIB} MiB of them. Lower rollout.lag."
            )


def _packed(groups: Groups, logged: dict[str, Any]) -> str:
    records = [[episode.to_record(routes=True) for episode in group] for group in groups]
    return base64.b64encode(zlib.compress(json.dumps([records, logged]).encode(), 1)).decode()


def _unpacked(packed: str) -> tuple[Groups, dict[str, Any]]:
    records, logged = json.loads(zlib.decompress(base64.b64decode(packed)))
    return [[Episode.from_record(record) for record in group] for group in records], logged
