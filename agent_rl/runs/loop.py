"""The training loop."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from agent_rl import hosts, stopping
from agent_rl.analysis.report import write_report
from agent_rl.analysis.report.targets import FILE as TARGETS_FILE
from agent_rl.data import storage
from agent_rl.data.runs import EpisodeFile, Row, StoredRun
from agent_rl.learning import speed
from agent_rl.learning.batch import Batch, Groups
from agent_rl.learning.state import trainable, with_weights
from agent_rl.rollout.environments import Unscored
from agent_rl.rollout.outages import Patience
from agent_rl.runs import health, steps, targets
from agent_rl.runs.ahead import Ahead
from agent_rl.runs.display import score
from agent_rl.runs.evaluation import Result
from agent_rl.runs.metrics import played
from agent_rl.runs.optimizer import learning_rate
from agent_rl.runs.run import Run
from agent_rl.runs.saving import Saver
from agent_rl.runs.setup import START, Stage
from agent_rl.runs.store.boards import MetricWriter
from agent_rl.runs.store.checkpoints import UNFINISHED, CheckpointId, Checkpoints
from agent_rl.runs.store.traces import tracing
from agent_rl.runs.student import abstract


class Loop:
    def __init__(self, run: Run, stages: Sequence[Stage], resumed: CheckpointId, boards: MetricWriter):
        self.config, self.folder, self.checkpoints = run.config, run.folder, Checkpoints(run.folder.path)
        self.context, self.stages, self.resumed = run, stages, resumed
        self.method, self.weights, self.envs, self.display = run.method, run.weights, run.envs, run.display
        self.boards, self.saver = boards, Saver(run, resumed, self.checkpoints, boards)
        self.best: dict[str, Any] | None = None
        """The stage's best validation so far."""
        self.ahead: Ahead
        worked = run.tasks["train"] if resumed != START else []
        self.patience = Patience(self.config.env.outage_seconds, run.display.say, worked)
        run.envs.patience = self.patience

    def run(self) -> list[Row]:
        stopping.arm()
        try:
            self.train()
        except BaseException as error:
            self.saver.rescue(error)
        rows = self.finish()
        stopping.check()  # Or a study would go on to its next run.
        return rows

    def train(self) -> None:
        resumed = self.resumed
        stopping.check()
        if resumed == START:
            self.test_baselines()
            self.test(START, START)
        else:
            self.display.say(f"Resuming from step {resumed.step} of {resumed.stage}.")
            self.saver.prune()
        for stage in self.stages:
            end = CheckpointId(stage.name, stage.steps)
            if end.order >= resumed.order:
                self.train_stage(stage, resumed.step if resumed.stage == stage.name else 0)
                self.weights.end_stage()
                self.test(self.checkpoints.best(end), end)

    def train_stage(self, stage: Stage, done: int) -> None:
        mark, self.best = CheckpointId(stage.name, done), None
        state = self.checkpoints.state(mark) if done else {}
        self.ahead = Ahead(stage.method, stage.steps, state.get("ahead", []))
        if done < stage.steps:
            self.weights.begin_stage(stage.method.snapshots)
        if done:
            self.restore(stage, mark, state)
        if UNFINISHED in state:
            self.conclude(stage, mark, must_save=True)
        monitor = health.Monitor(row for row in self.folder.earlier_metrics if row["stage"] == stage.name)
        with self.display.stage(stage.name, done, stage.steps):
            for step in range(done + 1, stage.steps + 1):
                stopping.check()
                mark, config = CheckpointId(stage.name, step), self.config
                traced = config.profile and stage.name == config.stage and step == min(2, stage.steps)
                with tracing(self.folder.path / "profile") if traced else contextlib.nullcontext():
                    self.step(stage, mark, monitor)
                self.conclude(stage, mark, must_save=step % config.records.checkpoint_every == 0)
        self.saver.settle(wait=True)
        stopping.check()

    def step(self, stage: Stage, mark: CheckpointId, monitor: health.Monitor) -> None:
        run, method = self.context, stage.method
        step = mark.step + stage.after * method.supervised
        speed.meter.restart()
        run.row = {}
        rate = learning_rate(self.config.optimizer, stage.learning_rate, mark.step, stage.steps)

        def learn(groups: Groups) -> tuple[Batch, Row]:
            batch = steps.labelled(method, groups, step)
            if method.supervised and mark.step == 1 and not batch.options:
                shown = targets.for_report(batch.episodes, run.chat)
                self.folder.write(lambda: storage.write_document(self.folder.path / TARGETS_FILE, shown))
            if jax.default_backend() == "cpu":  # A save's copy and the update would share one memory.
                self.saver.settle(wait=True)
            return batch, steps.learn(method, batch, method.loss, rate, step)[0]

        with run.timing("host"):
            batch, learned = self.ahead.step(step, learn)
        row = {"stage": mark.stage, "step": mark.step, **learned}
        row |= speed.meter.row(batch.context_tokens(), run.student.dtype)

        self.folder.log_step(row)
        if not method.supervised:
            self.folder.log_episodes(mark, "train", [(batch.temperature, e) for e in played(batch)])
        self.saver.took(mark, self.state(stage))
        self.boards.log(row)
        self.display.step(row)
        for warning in monitor.warnings(row):
            self.display.warn(*warning)
        self.saver.settle(wait=False)
        monitor.give_up(row, self.config.give_up_after)

    def conclude(self, stage: Stage, mark: CheckpointId, must_save: bool) -> None:
        """Validates and saves, where that is due. It can be done again for a step whose run was stopped."""
        last, is_method = mark.step == stage.steps, stage.name == self.config.stage
        due = last or (is_method and mark.step % self.config.eval.every == 0)
        if due and self.envs.tasks["validation"]:
            with self.unless_broken(mark):
                rank = self.validate(mark)
                if self.best is None or rank >= self.best["score"]:
                    self.best, must_save = {"step": mark.step, "score": rank}, True
        if last or must_save:
            state = self.state(stage)
            with self.unless_broken(mark):
                state |= self.method.fit(self.context.student)
            self.saver.save(mark, state)

    @contextlib.contextmanager
    def unless_broken(self, mark: CheckpointId) -> Iterator[None]:
        try:
            yield
        except Unscored as error:
            self.display.say(
                f"Warning: Validation at step {mark.step} failed; training goes on. {error}", "yellow"
            )

    def validate(self, mark: CheckpointId) -> list[float]:
        """What checkpoints are ranked by."""
        place = (mark.stage, mark.step, "validation")
        rows = [row for row in self.folder.evals if (row["stage"], row["step"], row["split"]) == place]
        if not rows:
            temperatures = [self.config.eval.validation_temperature]
            with self.evaluating("validation"):
                result = self.method.evaluate(self.context.student, "validation", temperatures)
            rows = self.record(result, mark, "validation")
        row = rows[-1]
        self.display.say(f"Validation at step {mark.step}: {score(row)}")
        return [-sys.float_info.max] if row["success"] is None else [row[key] for key in self.method.ranks]

    @contextlib.contextmanager
    def evaluating(self, split: str) -> Iterator[None]:
        with self.display.playing(split, self.envs), self.patience.aside():
            yield

    def needs_test(self, end: CheckpointId) -> bool:
        return bool(self.envs.tasks["test"] and self.config.eval.temperatures and not self.test_rows(end))

    def test_baselines(self) -> None:
        for stage, play in self.method.baselines().items():
            if self.needs_test(mark := CheckpointId(stage, 0)):
                self.display.say(f"Testing the {stage} alone.")
                with self.evaluating("test"):
                    result = play("test", self.config.eval.temperatures)
                self.display.tested(self.record(result, mark, "test", trained_steps=0))

    def test(self, chosen: CheckpointId, end: CheckpointId) -> None:
        """Tests the checkpoint `chosen` for the stage that has reached `end`, unless that is on record."""
        if not self.needs_test(end):
            return
        self.display.say(
            f"Testing {'the base model' if end == START else f'step {chosen.step} of {end.stage}'}."
        )
        model = self.context.student
        if chosen != end:
            weights = self.checkpoints.restore(chosen, abstract({"trainable": trainable(model)}))["trainable"]
            model = with_weights(model, weights)
        after = self.stages[-1].after if end.stage == self.config.stage else 0
        with self.evaluating("test"):
            model = dataclasses.replace(model, version=after + chosen.step)
            result = self.method.evaluate(model, "test", self.config.eval.temperatures)
        self.display.tested(self.record(result, chosen, "test", trained_steps=end.step))

    def test_rows(self, end: CheckpointId) -> list[Row]:
        return [
            row
            for row in self.folder.evals
            if (row["stage"], row.get("trained_steps")) == (end.stage, end.step)
        ]

    def record(self, result: Result, mark: CheckpointId, split: str, **more: int) -> list[Row]:
        rows, played = result
        rows = [{"stage": mark.stage, "step": mark.step, **more, "split": split, **row} for row in rows]
        self.folder.log_episodes(mark, split, played)
        self.folder.log_evals(rows)
        for row in rows:
            self.boards.log(row)
        return rows

    def state(self, stage: Stage) -> dict[str, Any]:
        """All but the arrays that resuming needs."""
        state = {"best": self.best, "counts": self.context.counts, "source": stage.method.state()}
        return state | ({"ahead": self.ahead.waiting} if self.ahead.waiting else {})

    def restore(self, stage: Stage, mark: CheckpointId, state: dict[str, Any]) -> None:
        """Restores all but the weights, which set-up did."""
        if mark.step < stage.steps:
            self.weights.restore(
                lambda like: self.checkpoints.restore(mark, like), state.get("snapshots", {})
            )
        position = state["source"].get("position", 0)  # Where format version 1 kept both counts.
        self.context.counts = state.get("counts", {"tasks": position, "groups": position})
        stage.method.restore(state["source"])
        self.best = state["best"]

    def finish(self) -> list[Row]:
        ends = [START, *(CheckpointId(stage.name, stage.steps) for stage in self.stages)]
        baselines = [CheckpointId(stage, 0) for stage in self.method.baselines()]
        rows = [row for end in (*baselines, *ends) for row in self.test_rows(end)]
        if not hosts.is_first():
            return rows
        report = self.folder.path / "report.html"
        write_report([self.folder.path], report)
        if rows:
            self.display.results(f"{rows[-1]['tasks']} held-out tasks, in % with 95% intervals", rows)
            coldest, run = min(self.config.eval.temperatures), StoredRun(self.folder.path)
            for title, row in (("Before", rows[0]), ("After", rows[-1]))[: len(ends)]:
                episodes = run.episodes(EpisodeFile(row["stage"], "test", row["step"]))
                if episode := next((episode for t, episode in episodes if t == coldest), None):
                    self.display.episode(f"{title} training, on the first of them", episode)
        self.display.say(f"\nThe report is in {report}")
        return rows
