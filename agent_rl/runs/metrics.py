"""What an on-policy step logs about its episodes and its tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from agent_rl.analysis.loops import find_loops
from agent_rl.analysis.statistics import summarize
from agent_rl.envs import mixes
from agent_rl.episode import Episode
from agent_rl.learning.batch import Batch
from agent_rl.rollout.outages import commonest_failure

_MAX_EXPONENT = 20.0


def _mean(values: Any) -> float | None:
    """Of the values that were computed."""
    values = np.asarray(values, np.float64)
    return float(values[~np.isnan(values)].mean()) if not np.isnan(values).all() else None


def played(batch: Batch) -> list[Episode]:
    """Without the recorded episodes that a method has added to imitate."""
    return [episode for episode in batch.episodes if episode.temperature is not None] or [*batch.episodes]


def of_step(batch: Batch, before: np.ndarray, version: int) -> dict[str, Any]:
    """Also notes the teacher's gaps in the batch's own copies of the turns, for the report."""
    gaps = batch.teacher_logp - before
    for turn, span in batch.turns(batch.counted):
        if np.isfinite(gaps[span]).all():
            turn.teacher_gaps = np.round(gaps[span].astype(float), 4).tolist()
    row = of_episodes(played(batch)) | of_tokens(batch, before)
    lag = max(version - e.weights_version if e.weights_version is not None else 0 for e in batch.episodes)
    if lag and np.isnan(batch.old_logp).all():  # The gap is then mostly that between two sets of weights.
        row |= {"lag": lag, "lag_gap": row["sampler_gap"], "sampler_gap": None}
    return row


def of_episodes(episodes: Sequence[Episode]) -> dict[str, Any]:
    summary = summarize(episodes) | mixes.figures(episodes)
    row = {
        key: value for key, value in summary.items() if not key.endswith("_interval") and "pass_at" not in key
    }
    looping = [e.advantage for e in episodes if e.advantage is not None and find_loops(e.messages).looped]
    row["looping_negative_advantage"] = _mean([advantage < 0 for advantage in looping])
    if row["failed"]:
        row["failure"] = commonest_failure(episodes)
    if wins := sum(episode.failed and episode.success for episode in episodes):
        row["failed_successes"] = wins
    return row


def of_tokens(batch: Batch, before: np.ndarray) -> dict[str, Any]:
    """`before` is the student's log-probability of each token before the update."""
    acted = np.where(np.isnan(batch.old_logp), before, batch.old_logp)
    row = {"entropy": _mean(-batch.sampler_logp), "sampler_gap": _mean(np.abs(acted - batch.sampler_logp))}
    others = {
        "teacher_kl": batch.teacher_logp,
        "reference_kl": batch.reference_logp,
    }
    for name, other in others.items():
        gap = (before - other).astype(np.float64)
        if (k3 := _mean(np.expm1(np.minimum(-gap, _MAX_EXPONENT)) + gap)) is not None:
            row[name] = k3
    return row
