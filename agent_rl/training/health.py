"""Says in plain words when a run is collapsing or learning nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

WINDOW = 5
"""Steps that a trend is judged over."""
_LARGE_GAP = 0.1


def _means(rows: Sequence[dict[str, Any]], key: str) -> np.ndarray:
    """The key's mean over each window of steps, if there are enough."""
    values = [row[key] for row in rows if row.get(key) is not None]
    return np.convolve(values, np.ones(WINDOW) / WINDOW, "valid") if len(values) >= WINDOW else np.zeros(0)


def warnings(rows: Sequence[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Each kind of trouble that a stage's rows show now, with its message."""
    last = rows[-1]
    if last["non_finite_updates"]:
        yield (
            "non-finite",
            "The gradient was not finite, so that update was skipped. Lower the learning rate.",
        )
    if last.get("failed"):
        count = f"{last['failed']} of {last['failed'] + last['episodes']} episodes"
        yield "failed", f"{count} failed and were left out. {last.get('failure', '')}"
    if last.get("cut_episodes"):
        yield "cut", "Recorded episodes pass rollout.max_tokens, so their later turns are left out."
    if last.get("skills_dropped"):
        yield "skills", f"{last['skills_dropped']} skill(s) were dropped: {last['skill_fault']}."
    if (last.get("sampler_gap") or 0) > _LARGE_GAP:
        gap = f"{last['sampler_gap']:.2f} nats a token"
        yield "gap", f"Sampler and trainer differ by {gap}. Set grpo.importance_cap=2, or use float32."
    if (last.get("teacher_lift_interval") or (0, 0))[1] < 0 and last["teacher_weight"]:
        yield "lift", "The teacher favours the worse episodes. Lower teacher.weight or set skills.lift_gate."

    reward, success, flat, entropy, loops = (
        _means(rows, key) for key in ("reward", "success", "flat_groups", "entropy", "loop_rate")
    )
    if not len(reward):
        return
    taught = last.get("teacher_weight", 0) >= 1
    if flat[-1] > 0.95 and not taught:
        cure = (
            "Use harder tasks."
            if success[-1] > 0.9
            else "Try a warm start, partial credit or a higher temperature."
        )
        yield (
            "flat",
            f"The run is learning nothing: siblings have earned equal rewards for {WINDOW} steps. {cure}",
        )
    if reward.max() - reward[-1] > max(0.2, abs(reward.max()) / 2):
        fall = f"reward fell from {reward.max():.2f} to {reward[-1]:.2f}"
        yield "reward", f"The run is collapsing: {fall}. Lower the learning rate or teacher.weight."
    if len(entropy) and entropy[-1] < entropy[0] / 10 and success[-1] < 0.5:
        yield "entropy", "The agent has stopped exploring while it still fails. Lower the learning rate."
    if loops[-1] > loops.min() + 0.3:
        rise = f"from {loops.min():.0%} to {loops[-1]:.0%}"
        yield "loops", f"Looping episodes rose {rise}. Make loops cost reward, as rollout.capped=zero does."
