"""Which episodes must pause, so that the cache still holds the others when they have grown.

Episodes that are let in merely because they fit now soon fill the cache and evict each other. So the oldest
go on for as long as a forecast of their pages fits. It goes by what this play has shown so far: how much a
turn adds to a context, and after how many turns episodes end.
"""

import collections
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from agent_rl.sampling.pages import Pages, common_prefix
from agent_rl.sampling.requests import Request

_AHEAD = np.arange(64)
"""The turns that a forecast covers."""
_RECENT_TURNS = 64
"""A turn is expected to add the mean of what so many have added."""
_FILL = 0.95
"""The share of the cache that a forecast may take. The rest is for its errors."""
_PAUSED = 0.25
"""The share of the cache in which paused episodes keep their contexts. Beyond it they may be displaced."""


class _Turn(NamedTuple):
    """An episode's latest turn, with the tokens of its context and those that its reply may take."""

    number: int
    length: int
    room: int
    later_turns: int


class Admission:
    """The episodes of one replica, from their first request until their release.

    Early forecasts are cautious, and episodes may well be short. So none pauses until the share `trusted` of
    the cache has once been filled. That much work may have to be done again if they turn out to be long.
    """

    def __init__(self, pages: Pages, max_tokens: int, trusted: float):
        self._pages, self._max_tokens, self._trusted = pages, max_tokens, trusted
        self._turns: dict[int, _Turn] = {}
        self._gains: collections.deque[int] = collections.deque(maxlen=_RECENT_TURNS)
        self._went_on, self._ended = collections.Counter[int](), collections.Counter[int]()  # By turn.

    @property
    def episodes(self) -> list[int]:
        """The oldest comes first."""
        return sorted(self._turns)

    def begin_turn(self, request: Request) -> None:
        episode, length = request.episode, len(request.ids) - 1  # The last id is fed with the reply.
        if last := self._turns.get(episode):
            self._gains.append(length - last.length)
            self._went_on[last.number] += 1
        self._turns[episode] = _Turn(
            last.number + 1 if last else 0, length, request.max_tokens, request.later_turns
        )

    def release(self, episode: int) -> None:
        if last := self._turns.pop(episode, None):
            self._ended[last.number] += 1

    def paused(self, waiting: Mapping[int, np.ndarray]) -> list[int]:
        """The episodes that must not begin a turn, youngest first. `waiting` has each request's ids."""
        pages, episodes = self._pages, self.episodes
        if len(episodes) * pages.needed_for(self._max_tokens) <= pages.capacity:
            return []
        left = {page for episode in episodes for page in pages.held(episode)[0]}
        staying, load = self._staying(), np.zeros(len(_AHEAD))
        owners: dict[int, int | None] = {}  # None for a page that several use, which is taken to stay.
        chances, earlier = {}, np.zeros(0, np.int32)
        for index, episode in enumerate(episodes):
            turn, ids = self._turns[episode], waiting.get(episode)
            held, covered = pages.held(episode) if ids is None else pages.reusable(episode, ids)
            if ids is not None:  # Siblings that arrive together share what none has cached yet.
                covered, earlier = max(covered, common_prefix(earlier, ids)), ids
            users = collections.Counter(owners.get(page, episode) for page in held)
            own = users.pop(episode, 0) + pages.needed_for(max(0, turn.length + turn.room - covered))
            chances[episode], gained = self._forecast(turn, staying)
            load += chances[episode] * (own + gained / pages.size)
            load += sum(count * (1 - chances[owner]) for owner, count in users.items() if owner is not None)
            owners |= {page: None if page in owners else episode for page in held}
            left.difference_update(held, pages.held(episode)[0])
            overflows = load.max() + min(len(left), _PAUSED * pages.capacity) > _FILL * pages.capacity
            if index and overflows and load[0] + len(left) > self._trusted * pages.capacity:
                self._trusted = 0
                return episodes[index:][::-1]
        return []

    def _staying(self) -> np.ndarray:
        """The chance of going on after each turn. One more episode than was seen is taken to have gone on."""
        chances = np.ones(max(turn.number for turn in self._turns.values()) + len(_AHEAD))
        for number, ended in self._ended.items():
            chances[number : number + 1] -= ended / (ended + self._went_on[number] + 1)
        return chances

    def _forecast(self, turn: _Turn, staying: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each turn ahead, the chance that the episode is still playing, and the tokens it has gained."""
        gained = _AHEAD * (max(0, sum(self._gains)) / len(self._gains) if self._gains else turn.room)
        chances = np.cumprod(np.append(1, staying[turn.number :][: len(_AHEAD) - 1]))
        possible = (turn.later_turns >= _AHEAD) & (turn.length + gained < self._max_tokens)
        return chances * possible, np.minimum(gained, self._max_tokens - turn.length - turn.room)
