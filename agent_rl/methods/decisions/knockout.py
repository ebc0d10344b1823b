"""Scores any number of options with a model that has only so many letters."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from agent_rl.episode import Decision

Score = Callable[[Sequence[Decision]], list[np.ndarray | None]]
"""A logit for each option of each decision, or None for a decision that cannot be scored."""


def knockout(score: Score, decisions: Sequence[Decision], size: int) -> list[np.ndarray | None]:
    """Splits the options into even groups of at most `size`, whose winners meet. A round is one batch.

    An option keeps its distance from its group's winner. So the last winner has the highest logit, and if
    an option's logit does not depend on its rivals, the result is what one prompt would have given.
    """
    groups = [np.array_split(np.arange(len(d.options)), -(-len(d.options) // size)) for d in decisions]
    heats = [d.reordered(group.tolist()) for d, own in zip(decisions, groups, strict=True) for group in own]
    scored = iter(score(heats) if heats else ())
    results: list[np.ndarray | None] = []
    finals: dict[int, tuple[Decision, list[np.ndarray]]] = {}
    for index, (decision, own) in enumerate(zip(decisions, groups, strict=True)):
        logits = [values for values in itertools.islice(scored, len(own)) if values is not None]
        results.append(logits[0] if len(logits) == len(own) == 1 else None)
        if len(logits) == len(own) > 1:
            winners = [int(group[values.argmax()]) for group, values in zip(own, logits, strict=True)]
            finals[index] = decision.reordered(winners), logits
    later = knockout(score, [final for final, _ in finals.values()], size) if finals else []
    for (index, (_, logits)), tops in zip(finals.items(), later, strict=True):
        if tops is not None:
            results[index] = np.concatenate([v - v.max() + top for v, top in zip(logits, tops, strict=True)])
    return results
