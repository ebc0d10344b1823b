"""95% intervals for means whose observations come in clusters: the samples of a task, the tasks of a seed."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

Interval = tuple[float, float]

Z = 1.959964


def t_quantile(degrees: float) -> float:
    """The 97.5% point of Student's t."""
    return float(special.stdtrit(degrees, 0.975))


def clustered_mean(
    clusters: Sequence[Sequence[float]], bounds: Interval | None = None
) -> tuple[float, Interval | None]:
    """The mean of all values and its interval, with each cluster as one independent draw.

    Without `bounds` this is Student's interval on the cluster-robust variance, and one cluster has none.
    With them it is a score interval, which for single values of 0 or 1 is exactly Wilson's.
    """
    total = sum(map(len, clusters))
    mean = math.fsum(map(math.fsum, clusters)) / total
    variance = math.fsum((math.fsum(values) - len(values) * mean) ** 2 for values in clusters) / total**2
    draws = total**2 / sum(len(values) ** 2 for values in clusters)  # Kish's effective number of clusters.
    if bounds is not None:
        low, high = bounds
        down, up = (_score_step(room, variance * draws, draws) for room in (mean - low, high - mean))
        return mean, (max(low, mean - down), min(high, mean + up))
    if len(clusters) < 2:
        return mean, None
    half = t_quantile(len(clusters) - 1) * math.sqrt(variance * len(clusters) / (len(clusters) - 1))
    return mean, (mean - half, mean + half)


def wilson(share: float, draws: float) -> Interval:
    """The interval of a share of independent draws."""
    share = min(1.0, max(0.0, share))
    down, up = (_score_step(room, share * (1 - share), draws) for room in (share, 1 - share))
    return share - down, share + up


def _score_step(room: float, variance: float, draws: float) -> float:
    """How far the true mean may lie toward a bound that is `room` away.

    The sample may have missed a share w of clusters that sit at the bound. They would move the mean by
    w·room and make the variance (1 − w)·(variance + w·room²). This solves for the w that moves the mean by
    Z standard errors, so the interval stays open even when all values agree.
    """
    if room <= 0:
        return 0.0
    k = Z**2 / draws
    a, b, c = room**2 * (1 + k), k * (room**2 - variance), k * variance
    return (b + math.sqrt(b * b + 4 * a * c)) / (2 * room * (1 + k))


def crossed_mean(table: np.ndarray, bounds: Interval | None = None) -> tuple[float, Interval | None]:
    """The mean of a [seeds, tasks] table and an interval that allows for other seeds and other tasks.

    A two-way analysis of variance splits the mean's variance into what the seeds' means show and what the
    tasks add. Each part gets its own t quantile (Banerjee, 1961), since pooled degrees of freedom give too
    short an interval with few seeds. The result is never narrower than the interval over tasks alone.
    """
    seeds, tasks = table.shape
    if tasks == 1:
        return clustered_mean(table.tolist(), bounds)
    mean, over_tasks = clustered_mean(table.T.tolist(), bounds)
    if seeds == 1 or over_tasks is None:
        return mean, over_tasks
    seed_means, task_means = table.mean(axis=1), table.mean(axis=0)
    residuals = table - seed_means[:, None] - task_means + mean
    noise = (residuals**2).sum() / ((seeds - 1) * (tasks - 1)) / table.size
    from_seeds = seed_means.var(ddof=1) / seeds
    from_tasks = max(0.0, task_means.var(ddof=1) / tasks - noise)
    half = math.sqrt(t_quantile(seeds - 1) ** 2 * from_seeds + t_quantile(tasks - 1) ** 2 * from_tasks)
    low, high = bounds or (-math.inf, math.inf)
    return mean, (max(low, min(mean - half, over_tasks[0])), min(high, max(mean + half, over_tasks[1])))
