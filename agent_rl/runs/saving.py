"""Keeps a run's last whole step, however the run ends."""

import contextlib
import dataclasses
import functools
import json
from typing import Any, NoReturn

from agent_rl import hosts, stopping
from agent_rl.data import storage
from agent_rl.errors import UsageError
from agent_rl.runs.run import Run
from agent_rl.runs.setup import START
from agent_rl.runs.store.boards import MetricWriter
from agent_rl.runs.store.checkpoints import UNFINISHED, CheckpointId, Checkpoints


@dataclasses.dataclass(frozen=True)
class _Step:
    mark: CheckpointId
    state: str
    """As JSON, so that the next step cannot change it."""


class Saver:
    """Checkpoints are written while training goes on. Every host must make the same calls."""

    def __init__(self, run: Run, resumed: CheckpointId, checkpoints: Checkpoints, boards: MetricWriter):
        self._run, self._display, self._boards = run, run.display, boards
        self._folder, self._checkpoints = run.folder, checkpoints
        self._saved = self._saving = resumed
        self._whole: _Step | None = None

    def took(self, mark: CheckpointId, state: dict[str, Any]) -> None:
        """The step at `mark` is learned and logged. `state` is all but the arrays that resuming needs."""
        self._whole = _Step(mark, json.dumps(state))
        self._run.weights.commit(self._run.weights.state)

    def save(self, mark: CheckpointId, state: dict[str, Any]) -> None:
        self.settle(wait=True)
        versions = {name: model.version for name, model in self._run.weights.snapshots.items()}
        state = json.loads(json.dumps(state | {"snapshots": versions}))  # It is written while steps go on.
        is_method = mark.stage == self._run.config.stage
        for name, document in self._run.method.documents(state["source"]).items() if is_method else ():
            self._folder.write(functools.partial(storage.write_document, self._folder.path / name, document))
        self._folder.write(self._boards.upload)
        if mark == self._saved:
            self._checkpoints.amend(mark, state)
            self.prune()
            return
        arrays = self._run.weights.arrays()
        if mark == CheckpointId("warm_start", self._run.config.warm_start.steps):  # The method starts afresh.
            arrays = {"trainable": arrays["trainable"]}
        self._checkpoints.begin_save(mark, arrays, state)
        self._saving = mark

    def settle(self, wait: bool) -> None:
        """Takes note of a save that has ended, and raises if it failed."""
        if self._checkpoints.saved(wait):
            self._saved = self._saving
            self.prune()

    def prune(self) -> None:
        self._folder.write(lambda: self._checkpoints.prune(self._run.config.records.keep_checkpoints))

    def rescue(self, error: BaseException) -> NoReturn:
        """Saves the last whole step, and raises what ended the run."""
        hosts.regroup(error)
        is_news = not isinstance(error, stopping.Stopped | hosts.OtherHostFailed)
        reports = hosts.gather([is_news and hosts.news(error), stopping.received()])
        if not is_news:  # A host that was hurried by another's failure has had a signal too.
            cause = next((cause for cause, _ in reports if cause), None)
            error = (
                hosts.OtherHostFailed(cause) if cause else stopping.Stopped(min(n for _, n in reports if n))
            )
        try:
            self._save_whole()
        except UsageError as problem:
            if isinstance(error, stopping.Stopped):
                raise
            self._say(f"The last step could not be saved. {problem}")
        how = f"Stopped by {error}" if isinstance(error, stopping.Stopped) else "Stopped"
        if self._saved != START:
            self._say(f"{how} at step {self._saved.step} of {self._saved.stage}, which is saved.")
        elif isinstance(error, stopping.Stopped):
            self._say(f"{how} before the first step.")
        raise error

    def _save_whole(self) -> None:
        with contextlib.suppress(UsageError):  # The save below tries again, and names the cause.
            self.settle(wait=True)
        whole = self._whole
        if all(hosts.gather(not whole or whole.mark == self._saved)):
            return
        marks = hosts.gather(str(whole.mark) if whole and self._run.weights.roll_back() else None)
        if not whole or len({*marks}) > 1 or not marks[0]:
            raise UsageError("Its weights had been changed by the next step, which could not be finished.")
        state, stage = json.loads(whole.state), whole.mark.stage
        if (
            state["best"] and CheckpointId(stage, state["best"]["step"]) not in self._checkpoints.marks()
        ):  # It failed.
            state["best"] = (
                self._checkpoints.state(self._saved)["best"] if self._saved.stage == stage else None
            )
        self.save(whole.mark, state | {UNFINISHED: True})
        self.settle(wait=True)

    def _say(self, text: str) -> None:
        with contextlib.suppress(OSError, SystemExit):  # The output may be what has gone.
            self._display.say(text)
