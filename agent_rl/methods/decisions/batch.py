"""A step's decisions. To the loss each is one action token: the letter of its answer."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from agent_rl.episode import Decision, Episode, Turn
from agent_rl.learning import options
from agent_rl.learning.batch import Batch
from agent_rl.learning.packing import Segment
from agent_rl.learning.speed import Meter
from agent_rl.methods.decisions.prompts import Prompts
from agent_rl.methods.decisions.teachers import mixed_target
from agent_rl.model import Model


def within_letters(decision: Decision, keep: str | None, letters: int) -> Decision:
    """Above that many options, `keep` trains against the likeliest rivals, or else against the first."""
    if len(decision.options) <= letters:
        return decision
    if decision.teacher and decision.gold and mixed_target(decision, 0.0).max() == 1:
        decision = dataclasses.replace(decision, teacher=None)  # It may only seem right once rivals are cut.
    ranks = -np.array(decision.probabilities or np.zeros(len(decision.options)))
    ranks[decision.options.index(str(keep))] = -np.inf
    return decision.reordered(sorted(np.argsort(ranks, kind="stable")[:letters].tolist()))


class DecisionBatch(Batch):
    """It holds the decisions that have an answer. Their prompts must fit."""

    room = options.DECISIONS_PER_TOKEN

    def __init__(self, episodes: Sequence[Episode], prompts: Prompts, gold_weight: float):
        super().__init__(episodes)
        self._letters, size = prompts.letters, len(prompts.letters)
        self.decisions = [
            within_letters(decision, decision.answer, size)
            for episode in episodes
            for turn in episode.turns
            for decision in turn.decisions
            if decision.answer is not None
        ]
        self._ids = [prompts.ids(decision) or [] for decision in self.decisions]
        self.counts = np.array([len(d.options) for d in self.decisions], np.int32)
        self.chosen = np.array([d.options.index(str(d.answer)) for d in self.decisions], np.int32)
        self.target, self.reference = np.zeros((2, self.length, size), np.float32)
        for row, decision in zip(self.target, self.decisions, strict=True):
            row[: len(decision.options)] = mixed_target(decision, gold_weight)

    @staticmethod
    def size(turn: Turn) -> int:
        return sum(decision.answer is not None for decision in turn.decisions)

    def segments(self, indices: Iterable[int], opening: Callable | None = None) -> list[Segment]:
        places = (place for index in indices for place in range(self.length)[self.spans[index]])
        return [options.segment(self._ids[place], place) for place in places if self._ids[place]]

    def option_signals(self, origins: np.ndarray) -> options.Options:
        letters = np.tile(np.array(self._letters, np.int32), (len(origins), 1))
        arrays = (self.counts, self.chosen, self.target, self.reference)
        return options.Options(letters, *(array[origins] for array in arrays))  # type: ignore[arg-type]

    def option_logprobs(
        self, model: Model, segments: Sequence[Segment], temperature: float, pack_tokens: int, meter: Meter
    ) -> np.ndarray:
        return options.score(model, segments, self._letters, self.counts, temperature, pack_tokens, meter)

    def logprobs(
        self, model: Model, segments: Sequence[Segment], temperature: float, pack_tokens: int, meter: Meter
    ) -> np.ndarray:
        logp = self.option_logprobs(model, segments, temperature, pack_tokens, meter)
        return logp[np.arange(self.length), self.chosen]

    def context_tokens(self) -> int:
        return sum(map(len, self._ids))
