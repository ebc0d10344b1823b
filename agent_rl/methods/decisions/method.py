"""A chooser learns from recorded decisions, and from episodes that it plays now."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from agent_rl import Batch, Decision, Episode, Method, Model, Task, Turn, UsageError, make_batch, seeds
from agent_rl.chat import Chat
from agent_rl.config import Config
from agent_rl.data import decision_records
from agent_rl.data.decision_records import WHICH_TOOL
from agent_rl.losses import LossWeights, Mixture
from agent_rl.methods import terms
from agent_rl.methods.decisions.batch import options_of, with_reference, with_sampler_logp, within_letters
from agent_rl.methods.decisions.calibration import Calibration
from agent_rl.methods.decisions.chooser import Scorer
from agent_rl.methods.decisions.chooser_policy import Cast, shuffled
from agent_rl.methods.decisions.evaluation import Examination
from agent_rl.methods.decisions.mistakes import by_episode
from agent_rl.methods.decisions.prompts import Prompts, option_text, vocabulary_texts
from agent_rl.methods.decisions.rollout import Choosing, DecisionRollout, local_models
from agent_rl.methods.decisions.visits import Store, Visits
from agent_rl.methods.grpo import Groups, Grpo


class _Chooses(Method):
    """Checkpoints are ranked by reward, since always deferring would do well on success."""

    ranks = ("reward", "success")

    def __init__(self, config: Config):
        super().__init__(config)
        self.models = local_models(config)
        self._fitted: dict[int | None, Calibration] = {}

    def start(self) -> None:
        super().start()
        run, store = self.run, Store(self.run.folder)
        self.rollout = DecisionRollout(self.config, run.envs, run.mesh, run.model, run.stack)
        self.rollout.check_teacher()
        self._examination = Examination(self.rollout, store)
        self.visits = Visits(self.rollout, store, run.display.say)
        if self.config.decision.data:
            run.depend_on(map(decision_records.to_line, decision_records.read(self.config.decision.data)))

    @functools.cached_property
    def prompts(self) -> Prompts:
        return self.rollout.prompts(self.run.chat)

    def check_prompts(self, chat: Chat) -> None:
        self.rollout.prompts(chat)

    def scorer(self, model: Model) -> Scorer:
        return Scorer(model, self.prompts, self.config.optimizer.pack_tokens)

    def baselines(self) -> dict[str, Callable]:
        return {"executor": self._examination.executor_alone}

    def evaluate(self, model: Model, split: str, temperatures: Sequence[float]) -> Any:
        sweep = split == "test" and bool(model.version)
        return self._examination.chooser(
            self.scorer(model), self._calibration(model), split, temperatures, sweep
        )

    def fit(self, model: Model) -> dict[str, Any]:
        return {"calibration": dataclasses.asdict(self._calibration(model))}

    def _calibration(self, model: Model) -> Calibration:
        if model.version not in self._fitted:
            self._fitted = {model.version: self._examination.calibrate(self.scorer(model))}
        return self._fitted[model.version]


class DecisionSft(_Chooses):
    """Cross-entropy and Brier term on the mixed target. The step says where in the data a run is."""

    supervised = True
    ignored = (*terms.ON_POLICY, *terms.TEACHING, "skills.", "sft.")
    _round = -1

    @property
    def loss(self) -> Mixture:
        return terms.mixture(
            self.config, LossWeights(likelihood=1.0, brier=self.config.decision.brier_weight)
        )

    def collect(self, step: int) -> list[list[Episode]]:
        config = self.config.decision
        if (number := self.visits.round_at(step)) != self._round:
            self._take(number)
        first = (step - 1 - number * config.round_steps) * config.batch_size
        random = seeds.generator(self.config.seed, "options", step)
        share = step / max(1, config.shuffle_steps)
        decisions = [self._at(position) for position in range(first, first + config.batch_size)]
        letters = len(self.prompts.letters)  # Above that, the order also draws the gold answer's rivals.
        decisions = [
            shuffled(d, random) if random.random() < share or len(d.options) > letters else d
            for d in decisions
        ]
        self.run.log(**self._row)
        return [[Episode(Task(""), turns=[Turn(decisions=decisions)])]]

    def label(self, groups: Groups, step: int) -> Batch:
        return make_batch(groups, options=options_of(groups, self.prompts, self.config.decision.gold_weight))

    def review(self, batch: Batch, logp: np.ndarray, step: int) -> None:
        self.run.log(gold_probability=np.nanmean(np.exp(logp)))

    def vocabulary(self) -> tuple[Iterable[str], Sequence[str]]:
        """A tool is one token, so that the commonest prompts are short."""
        decisions = self.visits.first
        tools = dict.fromkeys(option for d in decisions if d.question == WHICH_TOOL for option in d.options)
        words = [word for tool in tools for word in (option_text(tool), f" {tool}")]
        return vocabulary_texts(decisions), words[: self.config.model.scratch.vocab_size // 8]

    def _take(self, number: int) -> None:
        """Adds a round. Whoever answered then, the answer to learn is the gold one."""
        prompts = self.prompts
        recorded = self.visits.until(number, lambda: self.scorer(self.run.student))
        fitting = [
            dataclasses.replace(d, answer=d.gold, probabilities=None)
            for d in recorded
            if prompts.ids(within_letters(d, d.gold, len(prompts.letters)))
        ]
        if not fitting:
            raise UsageError(
                f"No recorded decision fits rollout.max_tokens={prompts.max_tokens}. Raise that."
            )
        self._round, self._pass = number, -1
        self._episodes, self._size = list(by_episode(fitting)), len(fitting)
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
            order = seeds.generator(self.config.seed, "decisions", self._round, number).permutation(
                len(self._episodes)
            )
            self._pass, self._order = number, [d for place in order for d in self._episodes[place]]
        return self._order[index]


class DecisionGrpo(_Chooses, Grpo):
    """GRPO on the chooser's answers. The gate is open, since a deferred decision has no gradient."""

    step_weight, kl_weight = 1.0, 0.02
    ignored = (*terms.TEACHING, "skills.", "sft.")

    def warm_start(self) -> Method:
        sft = DecisionSft(self.config)
        sft.run, sft.rollout, sft.visits = self.run, self.rollout, self.visits
        return sft

    def play(self, tasks: Sequence[Task], step: int) -> list[list[Episode]]:
        shuffle = seeds.derive(self.config.seed, "options", "rollout", step)
        cast = Cast(self.scorer(self.run.student), shuffle=shuffle, executor_labels=False)
        groups = self.run.roll_out(tasks, step, player=Choosing(self.rollout, cast))
        for episode in (episode for group in groups for episode in group):
            episode.weights_version = self.run.student.version
        return groups

    def batch(self, groups: Groups, keep: Callable[[Episode], bool]) -> Batch:
        options = options_of(groups, self.prompts, 1.0)
        return with_sampler_logp(make_batch(groups, self.advantages, keep=keep, options=options))

    def refer(self, batch: Batch) -> Batch:
        batch, kl = with_reference(batch, self.run.model("reference"), self.config.optimizer.pack_tokens)
        self.run.log(reference_kl=kl)
        return batch
