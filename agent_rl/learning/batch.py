"""A step's episodes with their action tokens laid end to end, and the signals that go with each token."""

import copy
import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from agent_rl.episode import Episode, Turn
from agent_rl.errors import UsageError, describe, unknown
from agent_rl.learning.divergences import Teacher
from agent_rl.learning.options import Options, segment
from agent_rl.learning.packing import Segment

Groups = Sequence[Sequence[Episode]]
SIGNALS = ("advantage", "old_logp", "sampler_logp", "teacher_logp", "reference_logp")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """Episodes to learn from, with their signals.

    A signal is an array with a value for each action token of all episodes. NaN means not computed.
    """

    groups: tuple[tuple[Episode, ...], ...]
    counted: tuple[int, ...]
    """The indices in `episodes` of the episodes that count in the loss and its denominator."""
    temperature: float
    options: Options | None = None
    """Set for a decision model. The actions are then the answered decisions, and each counts as one token."""
    signals: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    extra: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    teacher: Teacher | None = None
    """What `teach` stores to compute an exact divergence at the tokens that have a `teacher_logp`."""

    advantage = property(lambda self: self.signals["advantage"])
    old_logp = property(lambda self: self.signals["old_logp"])
    sampler_logp = property(lambda self: self.signals["sampler_logp"])
    teacher_logp = property(lambda self: self.signals["teacher_logp"])
    reference_logp = property(lambda self: self.signals["reference_logp"])

    @functools.cached_property
    def episodes(self) -> tuple[Episode, ...]:
        return tuple(itertools.chain(*self.groups))

    @functools.cached_property
    def spans(self) -> tuple[slice, ...]:
        """For each episode, the slice of a signal that holds its tokens."""
        counts = (sum(map(self._size, episode.turns)) for episode in self.episodes)
        return tuple(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(counts)])))

    @property
    def length(self) -> int:
        return self.spans[-1].stop

    def members(self) -> list[list[int]]:
        """For each group, the indices in `episodes` of its counted episodes."""
        edges, counted = itertools.accumulate(map(len, self.groups), initial=0), set(self.counted)
        return [[at for at in range(*pair) if at in counted] for pair in itertools.pairwise(edges)]

    def turns(self, indices: Iterable[int]) -> Iterator[tuple[Turn, slice]]:
        """Yields each turn of the episodes at `indices`, with the slice of a signal that holds its tokens."""
        for index in indices:
            start = self.spans[index].start
            for turn in self.episodes[index].turns:
                yield turn, slice(start, start := start + self._size(turn))

    def per_token(self, values: Sequence[Any]) -> np.ndarray:
        """Makes a signal from one value for each episode: a number, or a list with a number for each turn."""
        if len(values) != len(self.episodes):
            raise UsageError(f"There are {len(values)} values for the {len(self.episodes)} episodes.")
        signal = np.zeros(self.length, np.float32)
        for index, value in enumerate(values):
            turns = list(self.turns([index]))
            if np.shape(value) not in ((), (len(turns),)):
                raise UsageError(f"Episode {index} has {len(turns)} turns, and {np.size(value)} values.")
            for (_, span), number in zip(turns, np.broadcast_to(value, len(turns)), strict=True):
                signal[span] = number
        return signal

    def replace(self, extra: Mapping[str, ArrayLike] | None = None, **signals: ArrayLike) -> "Batch":
        """Returns a copy with these signals. `extra` holds your own, which a loss gets in `Tokens.extra`."""
        for name in signals.keys() - set(SIGNALS):
            raise UsageError(f"{unknown('signal', name, SIGNALS)} One of your own goes into extra.")
        return dataclasses.replace(
            self, signals=self._joined(self.signals, signals), extra=self._joined(self.extra, extra or {})
        )

    def segments(
        self, indices: Iterable[int], opening: Callable[[Episode, list[int]], list[int]] | None = None
    ) -> list[Segment]:
        """The segments of these episodes. `opening` may rewrite the context that each starts with."""
        if self.options:
            places = (place for index in indices for place in range(self.length)[self.spans[index]])
            return [segment(ids, place) for place in places if (ids := self.options.prompts[place])]
        parts: list[tuple[list[int], list[int], int]] = []
        for index in indices:
            for turn, span in self.turns([index]):
                context = turn.context
                if turn.starts_segment:
                    parts.append(([], [], span.start))
                    context = opening(self.episodes[index], context) if opening else context
                ids, actions, _ = parts[-1]
                ids += context
                actions += range(len(ids), len(ids) + len(turn.tokens))
                ids += turn.tokens
        return [  # A masked reply has no action tokens, and matters only to the actions after it.
            Segment(np.array(ids[: actions[-1] + 1], np.int32), np.array(actions), at)
            for ids, actions, at in parts
            if actions
        ]

    def context_tokens(self) -> int:
        """All tokens of all episodes, shared or not."""
        if self.options:
            return sum(map(len, self.options.prompts))
        return self.length + sum(len(turn.context) for episode in self.episodes for turn in episode.turns)

    def _size(self, turn: Turn) -> int:
        return sum(d.answer is not None for d in turn.decisions) if self.options else len(turn.tokens)

    def _joined(self, old: Mapping[str, np.ndarray], new: Mapping[str, Any]) -> Mapping[str, np.ndarray]:
        arrays = {name: np.array(values, np.float32) for name, values in new.items()}
        for name, array in arrays.items():
            if array.shape != (self.length,):
                raise UsageError(
                    f"The signal {name} has the shape {array.shape}, and the batch has {self.length} action "
                    "tokens. batch.per_token spreads values of episodes or turns over them."
                )
            array.flags.writeable = False
        return types.MappingProxyType({**old, **arrays})


def checked_groups(groups: Any, origin: str) -> Groups:
    if not (groups and _holds(groups, list | tuple) and all(g and _holds(g, Episode) for g in groups)):
        raise UsageError(f"{origin} must be a list of groups, each a list of episodes, and none empty.")
    return groups


def _holds(values: Any, kind: Any) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, kind) for value in values)


def make_batch(
    groups: Groups,
    advantages: Callable[[np.ndarray], ArrayLike] | None = None,
    *,
    keep: Callable[[Episode], bool] | None = None,
    options: Options | None = None,
) -> Batch:
    """Makes a batch from copies of the episodes, which must have been played at one temperature.

    Args:
        groups: Lists of episodes. Advantages compare the episodes within a list. Sizes may differ.
        advantages: A function from rewards of shape `[groups, siblings]` to advantages of the same shape.
            NaN marks an episode that does not count, and pads smaller groups. By default all are 0.
        keep: A function that says whether an episode counts in the loss. A failed episode never counts.
        options: The questions that a decision model was asked. Only the decision methods use this.
    """
    episodes = list(itertools.chain(*checked_groups(groups, "The episodes of a batch")))
    counted = [at for at, e in enumerate(episodes) if e.turns and not e.failed and (not keep or keep(e))]
    temperatures = {episodes[at].temperature or 1.0 for at in counted if episodes[at].temperature is not None}
    if len(temperatures) > 1:
        raise UsageError(f"A batch has one temperature, and these episodes have {sorted(temperatures)}.")
    if counted and not options and not any(turn.context for at in counted for turn in episodes[at].turns):
        raise UsageError("These episodes have no tokens. Pass recorded ones through agent_rl.tokenize.")
    values = dict(zip(counted, _advantages(groups, counted, advantages), strict=True)) if advantages else {}
    copies = (
        dataclasses.replace(episode, advantage=values.get(at), turns=[*map(copy.copy, episode.turns)])
        for at, episode in enumerate(episodes)
    )
    copied = tuple(tuple(itertools.islice(copies, len(group))) for group in groups)
    batch = Batch(copied, tuple(counted), max(temperatures, default=1.0), options)
    signals: dict[str, Any] = {name: np.full(batch.length, np.nan) for name in SIGNALS}
    signals["advantage"] = batch.per_token([episode.advantage or 0.0 for episode in batch.episodes])
    for turn, span in () if options else batch.turns(range(len(episodes))):
        signals["sampler_logp"][span] = turn.logprobs or np.nan
    return batch.replace(**signals)


def _advantages(groups: Groups, counted: Sequence[int], function: Callable) -> list[float]:
    places = [(row, column) for row, group in enumerate(groups) for column in range(len(group))]
    rewards = np.full((len(groups), max(map(len, groups))), np.nan)
    for row, column in (places[at] for at in counted):
        rewards[row, column] = groups[row][column].reward
    name = f"The advantage {getattr(function, '__name__', function)}"
    try:
        values = np.asarray(function(rewards.copy()), np.float64)
    except Exception as error:
        raise UsageError(f"{name} raised {describe(error)}") from error
    if values.shape != rewards.shape or not np.isfinite(values[~np.isnan(rewards)]).all():
        raise UsageError(
            f"{name} must return a finite number for each of its [groups, siblings] rewards. A reward of NaN "
            "marks an episode without an outcome."
        )
    return values[~np.isnan(rewards)].tolist()
