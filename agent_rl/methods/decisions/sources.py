"""Lessons for a chooser: from recorded decisions, and from episodes that it plays now."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from agent_rl import seeds
from agent_rl.chat import Chat
from agent_rl.config import Config
from agent_rl.episode import Decision, Episode, Task, Turn
from agent_rl.errors import UsageError
from agent_rl.learning.speed import Meter
from agent_rl.learning.update import Weights
from agent_rl.methods.decisions.batch import DecisionBatch, within_letters
from agent_rl.methods.decisions.chooser import Scorer
from agent_rl.methods.decisions.harness import Cast, shuffled
from agent_rl.methods.decisions.mistakes import by_episode
from agent_rl.methods.decisions.prompts import Prompts
from agent_rl.methods.decisions.rig import DecisionRollout
from agent_rl.methods.decisions.visits import Visits
from agent_rl.methods.on_policy import OnPolicy
from agent_rl.rollout.policies import Job
from agent_rl.runs.learner import Learner, Lesson


class RecordedDecisions:
    """Cross-entropy and Brier term on the mixed target. The first `skipped` steps' data is passed over."""

    snapshots = ()

    def __init__(self, config: Config, visits: Visits, prompts: Prompts, learner: Learner, skipped: int = 0):
        self._config, self._visits, self._prompts = config, visits, prompts
        self._learner, self._skipped = learner, skipped
        self._round, self._episodes, self._size = -1, list[list[Decision]](), 0
        self._pass, self._order = -1, list[Decision]()
        self._row: dict[str, Any] = {}

    def lesson(self, step: int, meter: Meter) -> Lesson:
        config, step = self._config.decision, self._skipped + step
        if (number := self._visits.round_at(step)) != self._round:
            with meter.timing("environments"):
                self._take(number)
        first = (step - 1 - number * config.round_steps) * config.batch_size
        random = seeds.generator(self._config.seed, "options", step)
        share = step / max(1, config.shuffle_steps)
        decisions = [self._at(position) for position in range(first, first + config.batch_size)]
        letters = len(self._prompts.letters)  # Above that, the order also draws the gold answer's rivals.
        decisions = [
            shuffled(d, random) if random.random() < share or len(d.options) > letters else d
            for d in decisions
        ]
        episode = Episode(Task(""), turns=[Turn(decisions=decisions)])
        batch = DecisionBatch([episode], self._prompts, config.gold_weight)
        return Lesson(batch, Weights(likelihood=1.0, brier=config.brier_weight), 1.0, [0], [0])

    def review(self, lesson: Lesson, before: np.ndarray, step: int) -> dict[str, Any]:
        return self._row | {"gold_probability": float(np.nanmean(np.exp(before)))}

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """The step says where in the data a run is."""

    def _take(self, number: int) -> None:
        """Adds a round. Whoever answered then, the answer to learn is the gold one."""
        prompts, pack_tokens = self._prompts, self._config.optimizer.pack_tokens
        recorded = self._visits.until(number, lambda: Scorer(self._learner.model(), prompts, pack_tokens))
        fitting = [
            dataclasses.replace(d, answer=d.gold, probabilities=None)
            for d in recorded
            if prompts.ids(within_letters(d, d.gold, len(prompts.letters)))
        ]
        if not fitting:
            raise UsageError(
                f"No recorded decision fits rollout.max_tokens={prompts.max_tokens}. Raise that."
            )
        self._round, self._episodes, self._size, self._pass = (
            number,
            list(by_episode(fitting)),
            len(fitting),
            -1,
        )
        self._row = {
            "states": len(fitting),
            "long_states": len(recorded) - len(fitting),
            "after_mistake_share": float(np.mean([d.after_mistake for d in fitting])),
            "teacher_share": float(np.mean([bool(d.teacher) for d in fitting])),
        }

    def _at(self, position: int) -> Decision:
        """Each pass shuffles whole episodes, whose decisions share the start of their prompts."""
        number, index = divmod(position, self._size)
        if number != self._pass:
            order = seeds.generator(self._config.seed, "decisions", self._round, number).permutation(
                len(self._episodes)
            )
            self._pass, self._order = number, [d for place in order for d in self._episodes[place]]
        return self._order[index]


class PlayedDecisions(OnPolicy):
    """GRPO on the chooser's answers. The gate is open, since a deferred decision has no gradient."""

    def __init__(self, rig: DecisionRollout, chat: Chat, prompts: Prompts, learner: Learner):
        super().__init__(rig.config, rig.envs, chat, learner, None, None)
        self._rig, self._prompts = rig, prompts
        self._acted: list[np.ndarray] = []

    def review(self, lesson: Lesson, before: np.ndarray, step: int) -> dict[str, Any]:
        row, batch = super().review(lesson, before, step), lesson.batch
        if isinstance(batch, DecisionBatch) and "reference_kl" in row:  # The exact one, for the estimate.
            pairs = zip(self._acted, batch.reference, strict=True)
            row["reference_kl"] = float(np.nanmean([np.exp(p) @ (p - q[: len(p)]) for p, q in pairs]))
        return row

    def _episodes(self, jobs: Sequence[Job], step: int, meter: Meter, spare: bool) -> list[Episode]:
        score = Scorer(self._learner.model(), self._prompts, self._config.optimizer.pack_tokens, meter)
        shuffle = seeds.derive(self._config.seed, "options", "rollout", step)
        return self._rig.play(jobs, Cast(score, shuffle=shuffle, executor_labels=False), meter, spare)

    def _batch(self, episodes: Sequence[Episode]) -> DecisionBatch:
        batch = DecisionBatch(episodes, self._prompts, 1.0)
        logits = (
            np.log(np.maximum(d.probabilities or (), 1e-300)) / self._config.rollout.temperature
            for d in batch.decisions
        )
        self._acted = [values - np.logaddexp.reduce(values) for values in logits]
        batch.sampler_logp[:] = [logp[chosen] for logp, chosen in zip(self._acted, batch.chosen, strict=True)]
        return batch

    def _refer(self, lesson: Lesson, meter: Meter) -> None:
        batch, reference = lesson.batch, self._learner.model(self._learner.state["reference"])
        assert isinstance(batch, DecisionBatch)
        batch.reference = batch.option_logprobs(
            reference,
            batch.segments(lesson.trained),
            lesson.temperature,
            self._config.optimizer.pack_tokens,
            meter,
        )
        batch.reference_logp = batch.reference[np.arange(batch.length), batch.chosen]
