"""Axes and curves, laid out for the SVG in `charts.jinja`. Importing matplotlib would triple the time."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from agent_rl.data.runs import Row, number

MAX_POINTS = 60


@dataclasses.dataclass(frozen=True)
class Axis:
    """Round ticks, the first and the last of which are the axis's ends."""

    ticks: list[float]

    @classmethod
    def covering(cls, low: float, high: float, *, whole: bool = False) -> "Axis":
        if high - low <= 1e-9 * abs(high):
            low, high = (0, 1) if high == 0 else (min(0, low), max(0, high))
        rough = max((high - low) / 5, whole)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls([index * step for index in range(first, last + 1)])

    def place(self, value: float, start: float, end: float) -> float:
        """The value's position when the axis runs from `start` to `end`."""
        return round(start + (end - start) * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 1)


@dataclasses.dataclass(frozen=True)
class Chart:
    """For each arm that has any, points of (step, mean, band's low, band's high)."""

    title: str
    curves: dict[str, list[list[float]]]
    x: Axis
    y: Axis
    window: int
    """How many logged steps each point is the mean of."""
    x_title: str = "step"
    diagonal: bool = False
    changes: Sequence[tuple[int, str]] = ()
    """The steps after which a key was changed, each with its description."""


def chart(
    title: str, key: str, arms: Mapping[str, Sequence[Sequence[Row]]], *, percent: bool = False
) -> Chart | None:
    """One key of each arm's rows, which come seed by seed. None if no row has it."""
    scale = np.array([1, 100, 100, 100] if percent else 1)
    curves = {name: points * scale for name, seeds in arms.items() if len(points := _curve(seeds, key))}
    if not curves:
        return None
    window = math.ceil(max(map(len, curves.values())) / MAX_POINTS)
    curves = {name: _average(points, window) for name, points in curves.items()}
    points = np.concatenate(list(curves.values()))
    low, high = points[:, 1:].min(), points[:, 1:].max()
    x = Axis.covering(0, points[:, 0].max(), whole=True)
    y = Axis.covering(min(0, low), max(high, 5)) if percent else Axis.covering(low, high)
    title += " (%)" * percent
    return Chart(title, {name: points.tolist() for name, points in curves.items()}, x, y, window)


def _average(points: np.ndarray, window: int) -> np.ndarray:
    return np.array([points[start : start + window].mean(axis=0) for start in range(0, len(points), window)])


def _curve(seeds: Sequence[Sequence[Row]], key: str) -> np.ndarray:
    """The band is the range over seeds or, for a single run, the interval that it logged."""
    by_step: dict[int, list[float]] = {}
    logged: dict[int, list[float]] = {}
    for rows in seeds:
        # A step that was run again after a restart counts once.
        for step, row in {row["step"]: row for row in rows}.items():
            if (value := number(row.get(key))) is not None:
                by_step.setdefault(step, []).append(value)
                interval = row.get(f"{key}_interval")
                if len(seeds) == 1 and isinstance(interval, list):
                    logged[step] = [end for end in interval if number(end) is not None]
    return np.array(
        [
            [step, sum(values) / len(values), *_ends(values + logged.get(step, []))]
            for step, values in sorted(by_step.items())
        ]
    )


def _ends(values: Sequence[float]) -> tuple[float, float]:
    return min(values), max(values)
