"""Who plays outside training when the config is a decision method's: the harness."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

from agent_rl.config import SCRATCH, Config
from agent_rl.data import datasets, decision_records
from agent_rl.episode import Episode
from agent_rl.errors import UsageError
from agent_rl.methods.decisions.chooser import Scorer, stored_calibration
from agent_rl.methods.decisions.chooser_policy import decisions_of
from agent_rl.methods.decisions.evaluation import Examination
from agent_rl.methods.decisions.rollout import DecisionRollout, local_models
from agent_rl.methods.decisions.visits import earlier_mistakes, summary, visit
from agent_rl.model import Model
from agent_rl.rollout.environments import Environments
from agent_rl.rollout.policies import Job
from agent_rl.runs import models
from agent_rl.runs.evaluation import Result
from agent_rl.runs.inference import Inference

_EXECUTORS = {"expert": {"executor": "scripted", "error_rate": 0.0}, "endpoint": {"executor": "endpoint"}}


class ChooserInference(Inference):
    """The model chooses. With another policy that one acts alone, and with no weights yet, the executor."""

    def __init__(self, policy: str, config: Config, step: str = "best"):
        decision = dataclasses.replace(config.decision, **_EXECUTORS.get(policy, {}))  # type: ignore[arg-type]
        local_models(config)
        alone = policy == "model" and config.model.name == SCRATCH
        super().__init__(
            "executor" if alone else policy, dataclasses.replace(config, decision=decision), step
        )
        self._step = step

    @property
    def name(self) -> str:
        executor = f"the executor ({self.config.decision.executor})"
        return {"model": f"{super().name} with {executor}", "executor": executor}.get(
            self.policy, super().name
        )

    @contextlib.contextmanager
    def playing(self, envs: Environments) -> Iterator[Callable[[Sequence[Job]], list[Episode]]]:
        mistakes = earlier_mistakes(self.config.decision.mistakes)
        with self._prepared(envs) as (rollout, score):
            rollout.check_teacher()

            def play(jobs: Sequence[Job]) -> list[Episode]:
                episodes = visit(rollout, jobs, score, mistakes)
                rollout.teach(decisions_of(episodes))
                return episodes

            yield play

    def evaluate(self, split: str, ready: Callable[[], None]) -> Result:
        """The executor's rows come first. A model that brings no temperature and gate has them fitted."""
        config, temperatures = self.config, self.config.eval.temperatures
        calibration = stored_calibration(config.model.name, self._step) if self.policy == "model" else None
        if calibration and config.decision.threshold is not None:
            calibration = dataclasses.replace(calibration, threshold=config.decision.threshold)
        splits = [split] + ["validation"] * (self.policy == "model" and not calibration and split == "test")
        with self.envs(*splits) as envs, self._prepared(envs) as (rollout, score):
            ready()
            examination = Examination(rollout)
            with self.display.playing(split, envs):
                rows, played = examination.executor_alone(split, temperatures)
                rows = [{"actor": "executor", **row} for row in rows]
                if score:
                    calibration = calibration or examination.calibrate(score)
                    own, played = examination.chooser(score, calibration, split, temperatures, sweep=True)
                    rows += [{"actor": "chooser", **row} for row in own]
        return rows, played

    def write(self, out: str, episodes: Callable[[], Iterable[Episode]], played: int) -> str:
        if not (decisions := decisions_of(list(episodes()))):
            raise UsageError(f"No decision has a gold answer, so {out} was not written. Check gold().")
        datasets.write_lines(datasets.location(out), map(decision_records.to_line, decisions))
        return f"{out} has {summary(decisions)}. They were played by {self.name}."

    @contextlib.contextmanager
    def _prepared(self, envs: Environments) -> Iterator[tuple[DecisionRollout, Scorer | None]]:
        with contextlib.ExitStack() as stack:
            config, score = self.config, None
            if self.policy == "model":  # A local executor computes in the chooser's type, as in training.
                config = models.with_dtype(config, models.acting_dtype(config, self.mesh()))
            names, dtype = local_models(config), models.compute_dtype(config)

            def load(role: str) -> Model:
                return models.load_model(names[role], dtype, mesh=self.mesh())

            rollout = DecisionRollout(config, envs, self.mesh(), load, stack)
            if self.policy == "model":
                prompts = rollout.prompts(self.chat(thinking=False))
                score = Scorer(self.model(), prompts, self.config.optimizer.pack_tokens)
            yield rollout, score
