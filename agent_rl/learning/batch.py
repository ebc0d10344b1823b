"""A step's episodes with their action tokens laid end to end, and the signals that go with each token."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from agent_rl.episode import Episode, Turn
from agent_rl.learning import scoring
from agent_rl.learning.options import Options
from agent_rl.learning.packing import ENTRIES_PER_TOKEN, Segment
from agent_rl.learning.speed import Meter
from agent_rl.losses import Tokens
from agent_rl.model import Model


class Batch:
    """Episodes to learn from. The arrays have one value for each action token; NaN means not computed."""

    room: float = ENTRIES_PER_TOKEN

    def __init__(self, episodes: Sequence[Episode]):
        self.episodes = list(episodes)
        counts = [sum(map(self.size, episode.turns)) for episode in episodes]
        edges = [0, *itertools.accumulate(counts)]
        self.spans = [slice(*pair) for pair in itertools.pairwise(edges)]
        self.length = edges[-1]
        self.advantage, self.episode_log_ratio = np.zeros((2, self.length), np.float32)
        self.old_logp, self.sampler_logp, self.teacher_logp, self.reference_logp = np.full(
            (4, self.length), np.nan, np.float32
        )
        self.graded = np.zeros(self.length, bool)
        for turn, span in self.turns(range(len(counts))):
            if turn.logprobs:
                self.sampler_logp[span] = turn.logprobs

    @staticmethod
    def size(turn: Turn) -> int:
        return len(turn.tokens)

    def turns(self, indices: Iterable[int]) -> Iterator[tuple[Turn, slice]]:
        """Each turn of these episodes, with the place of its tokens."""
        for index in indices:
            start = self.spans[index].start
            for turn in self.episodes[index].turns:
                yield turn, slice(start, start + self.size(turn))
                start += self.size(turn)

    def segments(
        self, indices: Iterable[int], opening: Callable[[Episode, list[int]], list[int]] | None = None
    ) -> list[Segment]:
        """The segments of these episodes. `opening` may rewrite the context that each starts with."""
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

    def signals(self, origins: np.ndarray) -> Tokens:
        """The signals in the order of a pack's entries. The device fills in `logp`."""
        return Tokens(None, *(getattr(self, name)[origins] for name in Tokens._fields[1:]))  # type: ignore

    def option_signals(self, origins: np.ndarray) -> Options | None:
        """Text has no options: each token is picked from the whole vocabulary."""
        return None

    def logprobs(
        self, model: Model, segments: Sequence[Segment], temperature: float, pack_tokens: int, meter: Meter
    ) -> np.ndarray:
        """A value for each action token: NaN for those outside `segments`."""
        return scoring.score(model, segments, self.length, temperature, pack_tokens, meter)

    def context_tokens(self) -> int:
        """All tokens of all episodes, shared or not."""
        return self.length + sum(len(turn.context) for episode in self.episodes for turn in episode.turns)
