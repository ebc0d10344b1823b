"""The training loop."""

import contextlib
import dataclasses
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from etils import epath

from agent_rl import hosts, presets, runtime
from agent_rl.analysis.report import write_report
from agent_rl.analysis.runs import Batch, Run
from agent_rl.analysis.statistics import summarize
from agent_rl.envs.protocol import Env
from agent_rl.model import Model
from agent_rl.skills.skill import to_document
from agent_rl.training import actor, health, storage
from agent_rl.training.boards import Boards
from agent_rl.training.checkpoints import Mark
from agent_rl.training.display import Display
from agent_rl.training.folder import Row
from agent_rl.training.learner import learning_rate
from agent_rl.training.setup import START, Parts, Stage, set_up
from agent_rl.training.speed import Meter


def train(config: Any, workdir: epath.PathLike, env: Callable[..., Env] | None = None) -> list[Row]:
    """Trains, or resumes the run in `workdir`, and returns each stage's test rows.

    On SIGTERM it finishes the step, saves, and raises `SystemExit(0)`.

    Args:
        config: A preset's name, a config file, a ConfigDict, or a nested dict of the keys to change.
        workdir: The run folder.
        env: An environment's class, in place of `env.name`. It is called with `env.kwargs`.
    """
    config = presets.resolve(config)
    if env is not None:
        name = f"{getattr(env, '__module__', '')}:{getattr(env, '__qualname__', type(env).__name__)}"
        config = dataclasses.replace(config, env=dataclasses.replace(config.env, name=name))
    runtime.start()
    display = Display()
    with contextlib.ExitStack() as stack:
        parts = set_up(config, workdir, env, display, stack)
        boards = Boards(parts.folder.path, config, parts.folder.metrics + parts.folder.evals)
        stack.callback(boards.close)
        return _Loop(parts, display, boards, stack.enter_context(_sigterm())).run()


class _Loop:
    def __init__(self, parts: Parts, display: Display, boards: Boards, terminated: threading.Event):
        self.config, self.folder, self.checkpoints = parts.config, parts.folder, parts.checkpoints
        self.parts, self.learner = parts, parts.learner
        self.display, self.boards, self.terminated = display, boards, terminated

    def run(self) -> list[Row]:
        resumed = self.parts.resumed
        if resumed == START:
            self.test(START, START)
        else:
            self.display.say(f"Resuming from step {resumed.step} of {resumed.stage}.")
        for stage in self.parts.stages:
            end = Mark(stage.name, stage.steps)
            if end.order > resumed.order:
                self.train_stage(stage, resumed.step if resumed.stage == stage.name else 0)
            if end.order >= resumed.order:
                self.learner.state = {"trainable": self.learner.state["trainable"]}
                self.test(self.checkpoints.best(end), end)
        return self.finish()

    def train_stage(self, stage: Stage, done: int) -> None:
        config = self.config
        self.learner.begin_stage(stage.source.snapshots)
        best = self.restore(stage, Mark(stage.name, done)) if done else None
        with self.display.stage(stage.name, done, stage.steps):
            for step in range(done + 1, stage.steps + 1):
                mark, last = Mark(stage.name, step), step == stage.steps
                is_method = stage.name == config.method
                with self.profiling(config.profile and is_method and step == min(2, stage.steps)):
                    self.step(stage, mark)
                improved = False
                if self.parts.world.tasks["validation"] and (
                    last or (is_method and step % config.eval.every == 0)
                ):
                    score = self.validate(mark)
                    if improved := best is None or score >= best["score"]:
                        best = {"step": step, "score": score}
                stopping = any(hosts.gather(self.terminated.is_set()))
                if last or improved or stopping or step % config.records.checkpoint_every == 0:
                    self.save(mark, {"best": best, "source": stage.source.state()})
                if stopping:
                    self.display.say(f"Stopped by SIGTERM after step {step}. The same command resumes.")
                    raise SystemExit(0)

    def step(self, stage: Stage, mark: Mark) -> None:
        meter = Meter()
        lesson = stage.source.lesson(mark.step, meter)
        rate = learning_rate(self.config.optimizer, stage.learning_rate, mark.step, stage.steps)
        with meter.timing("update"):
            row, before = self.learner.learn(lesson, rate, mark.step, meter)
        row = {
            "stage": mark.stage,
            "step": mark.step,
            **row,
            **stage.source.review(lesson, before, mark.step),
        }
        row["action_tokens"] = lesson.batch.length
        row |= meter.row(lesson.batch.context_tokens(), self.learner.model().dtype)

        self.folder.log_step(row)
        if not lesson.weights.likelihood:
            self.folder.log_episodes(mark, "train", [(lesson.temperature, e) for e in lesson.batch.episodes])
        self.boards.log(row)
        self.display.step(row)
        for warning in health.warnings([row for row in self.folder.metrics if row["stage"] == mark.stage]):
            self.display.warn(*warning)

    def validate(self, mark: Mark) -> list[float]:
        """What checkpoints are ranked by: success, and then reward."""
        (row,) = self.evaluate(
            self.learner.model(), mark, "validation", [self.config.eval.validation_temperature]
        )
        self.display.say(
            f"Validation at step {mark.step}: success {row['success']:.0%}, reward {row['reward']:.3f}"
        )
        return [row["success"], row["reward"]]

    def test(self, chosen: Mark, end: Mark) -> None:
        """Tests the checkpoint `chosen` for the stage that has reached `end`, unless that is on record."""
        if not self.parts.world.tasks["test"] or self.test_rows(end):
            return
        self.display.say(
            f"Testing {'the base model' if end == START else f'step {chosen.step} of {end.stage}'}."
        )
        trainable = None
        if chosen != end:
            trainable = self.checkpoints.restore(chosen, _abstract(self.learner.state))["trainable"]
        model = self.learner.model(trainable)
        self.evaluate(model, chosen, "test", self.config.eval.temperatures, trained_steps=end.step)

    def test_rows(self, end: Mark) -> list[Row]:
        return [
            row
            for row in self.folder.evals
            if (row["stage"], row.get("trained_steps")) == (end.stage, end.step)
        ]

    def evaluate(
        self, model: Model, mark: Mark, split: str, temperatures: Sequence[float], **more: int
    ) -> list[Row]:
        world = self.parts.world
        jobs = actor.evaluation_jobs(world.tasks[split], temperatures, self.config)
        episodes = actor.play(world.arena, jobs, model, self.parts.chat, self.config)
        played = [(job.temperature, episode) for job, episode in zip(jobs, episodes, strict=True)]
        place = {"stage": mark.stage, "step": mark.step, **more, "split": split}
        rows = [
            {**place, "temperature": temperature, **summarize([e for t, e in played if t == temperature])}
            for temperature in dict.fromkeys(temperatures)
        ]
        self.folder.log_episodes(mark, split, played)
        self.folder.log_evals(rows)
        for row in rows:
            self.boards.log(row)
        return rows

    def save(self, mark: Mark, state: dict[str, Any]) -> None:
        if self.parts.library and mark.stage == self.config.method and hosts.is_first():
            storage.write_document(self.folder.path / "skills.json", to_document(self.parts.library.bank))
        self.checkpoints.save(mark, self.learner.state, state)
        hosts.on_first(lambda: self.checkpoints.prune(self.config.records.keep_checkpoints))
        self.boards.upload()

    def restore(self, stage: Stage, mark: Mark) -> dict[str, Any] | None:
        """Restores all but the weights, which set-up did. Returns the best validation so far."""
        like = _abstract(
            {key: self.learner.state.pop(key) for key in [*self.learner.state] if key != "trainable"}
        )
        self.learner.state |= self.checkpoints.restore(mark, like)
        state = self.checkpoints.state(mark)
        stage.source.restore(state["source"])
        return state["best"]

    def profiling(self, wanted: bool) -> contextlib.AbstractContextManager:
        return (
            jax.profiler.trace(os.fspath(self.folder.path / "profile"))
            if wanted
            else contextlib.nullcontext()
        )

    def finish(self) -> list[Row]:
        ends = [START, *(Mark(stage.name, stage.steps) for stage in self.parts.stages)]
        rows = [row for end in ends for row in self.test_rows(end)]
        if not hosts.is_first():
            return rows
        report = self.folder.path / "report.html"
        write_report([self.folder.path], report)
        if rows:
            self.display.results(f"{rows[-1]['tasks']} held-out tasks, in % with 95% intervals", rows)
            coldest, run = min(self.config.eval.temperatures), Run(self.folder.path)
            for title, row in (("Before", rows[0]), ("After", rows[-1]))[: len(ends)]:
                episodes = run.episodes(Batch(row["stage"], "test", row["step"]))
                if episode := next((episode for t, episode in episodes if t == coldest), None):
                    self.display.episode(f"{title} training, on the first of them", episode)
        self.display.say(f"\nThe report is in {report}")
        return rows


def _abstract(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


@contextlib.contextmanager
def _sigterm() -> Iterator[threading.Event]:
    """An event that SIGTERM sets. Only the main thread can listen for it."""
    event = threading.Event()
    listening = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, lambda *_: event.set()) if listening else None
    try:
        yield event
    finally:
        if listening:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)
