"""Says in plain words when a run is collapsing or learning nothing."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from agent_rl.episode import REFUSED
from agent_rl.errors import UsageError

WINDOW = 5
"""Steps that a trend is judged over."""
_LARGE_GAP = 0.1
_WATCHED = ("reward", "success", "flat_groups", "entropy", "loop_rate")


@dataclasses.dataclass(frozen=True)
class _Trend:
    """A key's mean over a window of steps: at first, at its extremes, and now."""

    first: float
    lowest: float
    highest: float
    now: float


class NotLearning(UsageError):
    status = 3


class Monitor:
    """Follows a stage, of which `earlier` are the rows so far. Its memory does not grow with the steps."""

    def __init__(self, earlier: Iterable[dict[str, Any]] = ()):
        self._wasted = 0
        self._windows = {key: collections.deque[float](maxlen=WINDOW) for key in _WATCHED}
        self._trends: dict[str, _Trend] = {}
        for row in earlier:
            self._add(row)

    def warnings(self, row: dict[str, Any]) -> list[tuple[str, str]]:
        """Takes the next step's row, and returns each kind of trouble that shows now, with its message."""
        self._add(row)
        refused = [key.partition(REFUSED)[2] for key in row if key.startswith(f"env/{REFUSED}")]
        return [*_in_step(row), *_in_trends(self._trends, row.get("teacher_weight", 0) >= 1, refused)]

    def give_up(self, row: dict[str, Any], limit: int) -> None:
        """Raises if this is the `limit`-th wasted step in a row. A resumed run gets as many tries again."""
        cause = _waste(row)
        self._wasted = self._wasted + 1 if cause else 0
        if 0 < limit <= self._wasted:
            raise NotLearning(
                f"The run stops, since {limit} steps in a row (give_up_after) were wasted: {cause}"
            )

    def _add(self, row: dict[str, Any]) -> None:
        for key, window in self._windows.items():
            if row.get(key) is not None:
                window.append(row[key])
            if len(window) == WINDOW:
                mean = sum(window) / WINDOW
                old = self._trends.get(key, _Trend(mean, mean, mean, mean))
                self._trends[key] = _Trend(old.first, min(old.lowest, mean), max(old.highest, mean), mean)


def _waste(row: dict[str, Any]) -> str | None:
    if row["non_finite_updates"] > row["updates"]:
        return "the gradient is not finite. Lower the learning rate, or mend the loss."
    if row.get("failed", 0) > row.get("episodes", 0):
        return (
            f"{row['failed']} of {row['failed'] + row['episodes']} episodes failed. {row.get('failure', '')}"
        )
    if row.get("failed_successes") and not row["success"]:
        return f"every episode that solved its task was left out. {row['failure']}"
    return None


def _in_step(last: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if last["non_finite_updates"]:
        yield (
            "non-finite",
            "The gradient was not finite, so that update was skipped. Lower the learning rate.",
        )
    if last.get("failed"):
        count = f"{last['failed']} of {last['failed'] + last['episodes']} episodes"
        yield "failed", f"{count} failed and were left out. {last.get('failure', '')}"
    if share := last.get("truncated_replies"):
        cure = "Raise rollout.max_reply_tokens. With rollout.cut_is_capped, rollout.capped applies to them."
        yield "truncated", f"{share:.1%} of the replies were cut at a token limit. {cure}"
    if last.get("cut_episodes"):
        yield "cut", "Recorded episodes pass rollout.max_tokens, so their later turns are left out."
    if last.get("long_states"):
        yield "long", f"{last['long_states']} recorded decisions pass rollout.max_tokens, and are left out."
    if last.get("skills_dropped"):
        yield "skills", f"{last['skills_dropped']} skill(s) were dropped: {last['skill_fault']}."
    if (last.get("sampler_gap") or 0) > _LARGE_GAP:
        gap = f"{last['sampler_gap']:.2f} nats a token"
        yield "gap", f"Sampler and trainer differ by {gap}. Set grpo.importance_cap=2, or use float32."
    if (last.get("teacher_lift_interval") or (0, 0))[1] < 0 and last["teacher_weight"]:
        yield "lift", "The teacher favours the worse episodes. Lower teacher.weight, or improve its hints."


def _in_trends(trends: dict[str, _Trend], taught: bool, refused: list[str]) -> Iterator[tuple[str, str]]:
    reward, success, flat, entropy, loops = map(trends.get, _WATCHED)
    if not reward or not success:
        return
    if flat and flat.now > 0.95 and not taught:
        cure = (
            "Use harder tasks."
            if success.now > 0.9
            else "Try a warm start, partial credit or a higher temperature."
        )
        if refused:
            cure = (
                f"The harness's requests are being refused because of {', '.join(refused)}. Mend that first."
            )
        yield (
            "flat",
            f"The run is learning nothing: siblings have earned equal rewards for {WINDOW} steps. {cure}",
        )
    if reward.highest - reward.now > max(0.2, abs(reward.highest) / 2):
        fall = f"reward fell from {reward.highest:.2f} to {reward.now:.2f}"
        yield "reward", f"The run is collapsing: {fall}. Lower the learning rate or teacher.weight."
    if entropy and entropy.now < entropy.first / 10 and success.now < 0.5:
        yield "entropy", "The agent has stopped exploring while it still fails. Lower the learning rate."
    if loops and loops.now > loops.lowest + 0.3:
        rise = f"from {loops.lowest:.0%} to {loops.now:.0%}"
        yield "loops", f"Looping episodes rose {rise}. Make loops cost reward, as rollout.capped=zero does."
