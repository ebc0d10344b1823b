"""How far a chooser's probabilities can be trusted: its temperature, its gate, and measures of both."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import optimize

_TEMPERATURES = (0.05, 50.0)


@dataclasses.dataclass(frozen=True)
class Calibration:
    """What turns logits into probabilities and a verdict."""

    temperature: float = 1.0
    threshold: float | None = None
    """The executor decides below this confidence, and always if there is none."""

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        weights = np.exp((np.asarray(logits, np.float64) - np.max(logits)) / self.temperature)
        return weights / weights.sum()

    def defers(self, probabilities: np.ndarray) -> bool:
        return self.threshold is None or bool(probabilities.max() < self.threshold)


def fit_temperature(logits: Sequence[np.ndarray], golds: Sequence[int]) -> float:
    """The temperature with the least cross-entropy.

    As in Platt's scaling, 1 / (n + 2) of each target is spread over the options. Otherwise a model that
    answers all n rightly would be made certain of everything, and no gate could hold it back.
    """
    if not logits:
        return 1.0
    gaps = np.concatenate([values - values.max() for values in logits]).astype(np.float64)
    starts = np.cumsum([0, *map(len, logits[:-1])])
    doubt = 1 / (len(logits) + 2)
    target = np.concatenate([np.full(len(values), doubt / len(values)) for values in logits])
    target[starts + np.asarray(golds)] += 1 - doubt

    def cross_entropy(log_temperature: float) -> float:
        scaled = gaps / math.exp(log_temperature)
        return np.log(np.add.reduceat(np.exp(scaled), starts)).sum() - target @ scaled

    return math.exp(optimize.minimize_scalar(cross_entropy, bounds=np.log(_TEMPERATURES)).x)


def fit_threshold(confidences: Sequence[float], right: Sequence[bool], accuracy: float) -> float | None:
    """The lowest confidence at and above which the answers reach `accuracy`, if there is one."""
    levels, level = np.unique(confidences, return_inverse=True)
    hits, counts = (np.bincount(level, w, len(levels))[::-1].cumsum()[::-1] for w in (right, None))
    enough = np.flatnonzero(hits >= accuracy * counts - 1e-9)
    return float(levels[enough[0]]) if len(enough) else None


def measures(probabilities: Sequence[np.ndarray], golds: Sequence[int], bins: int) -> dict[str, Any]:
    """The accuracy, the Brier score summed over options, and the expected calibration error with its bins."""
    if not probabilities:
        return {"accuracy": None, "brier": None, "calibration_error": None, "reliability": []}
    pairs = list(zip(probabilities, golds, strict=True))
    confidence = np.array([values.max() for values in probabilities])
    right = np.array([values.argmax() == gold for values, gold in pairs])
    places = np.minimum((confidence * bins).astype(int), bins - 1)
    members = {place: places == place for place in np.unique(places).tolist()}
    reliability = [
        {
            "bin": place,
            "confidence": float(confidence[m].mean()),
            "accuracy": float(right[m].mean()),
            "count": int(m.sum()),
        }
        for place, m in members.items()
    ]
    return {
        "accuracy": float(right.mean()),
        "brier": float(np.mean([values @ values - 2 * values[gold] + 1 for values, gold in pairs])),
        "calibration_error": sum(b["count"] * abs(b["accuracy"] - b["confidence"]) for b in reliability)
        / len(pairs),
        "reliability": reliability,
    }
