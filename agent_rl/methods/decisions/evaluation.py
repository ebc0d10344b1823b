"""Fits a chooser's temperature and gate, and tests it beside the executor alone."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from agent_rl import seeds
from agent_rl.analysis.statistics import summarize
from agent_rl.data import decision_records
from agent_rl.data.runs import Row
from agent_rl.episode import Decision
from agent_rl.methods.decisions.calibration import Calibration, fit_temperature, fit_threshold, measures
from agent_rl.methods.decisions.chooser_policy import Cast, decisions_of
from agent_rl.methods.decisions.knockout import Score
from agent_rl.methods.decisions.rollout import DecisionRollout
from agent_rl.methods.decisions.visits import Store
from agent_rl.runs.evaluation import Result, evaluation_jobs, summarized


def _gold(decision: Decision) -> int:
    return decision.options.index(str(decision.gold))


def _mean(values: Sequence[Any]) -> float | None:
    return float(np.mean(values)) if values else None


def _scored(score: Score, decisions: Sequence[Decision]) -> list[tuple[Decision, np.ndarray]]:
    return [(d, logits) for d, logits in zip(decisions, score(decisions), strict=True) if logits is not None]


def _remembering(score: Score) -> Score:
    """Scores a question once. The bank, the episodes and each threshold's replay mostly ask the same ones."""
    known: dict[tuple[str, ...], np.ndarray | None] = {}

    def remembered(decisions: Sequence[Decision]) -> list[np.ndarray | None]:
        keys = [(d.state, d.question, *d.options) for d in decisions]
        if new := {key: d for key, d in zip(keys, decisions, strict=True) if key not in known}:
            known.update(zip(new, score(list(new.values())), strict=True))
        return [known[key] for key in keys]

    return remembered


class Examination:
    """A split's question bank is the decisions of the executor's episodes there, so no chooser changes it."""

    def __init__(self, rollout: DecisionRollout, store: Store | None = None):
        self._rollout, self._store, self._config = rollout, store, rollout.config.decision
        self._banks = {"test": decision_records.read(self._config.bank)} if self._config.bank else {}

    def executor_alone(self, split: str, temperatures: Sequence[float]) -> Result:
        envs = self._rollout.envs
        jobs = evaluation_jobs(envs.tasks[split], temperatures, self._rollout.config)
        episodes = self._rollout.play(jobs, Cast())
        rows, played = summarized(envs, jobs, episodes)
        decisions = decisions_of([e for t, e in played if t == temperatures[0] and not e.sibling])
        if split not in self._banks:
            self._banks[split] = decisions
            if self._store:
                self._store.write(split, decisions)
        accuracy = {"visited_accuracy": _mean([d.answer == d.gold for d in decisions])}
        if not (split == "test" and self._config.bank):  # The bank is then the executor's own states.
            accuracy["bank_accuracy"] = accuracy["visited_accuracy"]
        return [row | accuracy | self._labels() for row in rows], played

    def calibrate(self, score: Score) -> Calibration:
        """Fits both on the validation bank: the executor acted there, and the chooser answers silently."""
        bank = self._bank("validation") if self._rollout.envs.tasks["validation"] else []
        scored, config = _scored(score, bank), self._config
        fitted = Calibration(
            fit_temperature([x for _, x in scored], [_gold(d) for d, _ in scored]), config.threshold
        )
        if config.threshold is not None or not scored:
            return fitted
        executor = np.mean([d.answer == d.gold for d, _ in scored])
        threshold = fit_threshold(
            [fitted.probabilities(logits).max() for _, logits in scored],
            [logits.argmax() == _gold(d) for d, logits in scored],
            executor - config.call_price / config.error_cost,
        )
        return dataclasses.replace(fitted, threshold=threshold)

    def chooser(
        self, score: Score, calibration: Calibration, split: str, temperatures: Sequence[float], sweep: bool
    ) -> Result:
        envs, config, score = self._rollout.envs, self._rollout.config, _remembering(score)
        shared = {"fitted_temperature": calibration.temperature, "threshold": calibration.threshold}
        # The bank comes first: asked together, an episode's questions share their prefixes.
        shared |= self._on_bank(score, calibration, split) | self._labels()
        jobs = evaluation_jobs(envs.tasks[split], temperatures, config)
        rows, played = summarized(envs, jobs, self._rollout.play(jobs, Cast(score, calibration)))
        for row in rows:
            row |= shared | self._on_visited(decisions_of([e for t, e in played if t == row["temperature"]]))
        if sweep:
            row = min(rows, key=lambda row: row["temperature"])
            coldest = [job for job in jobs if job.temperature == row["temperature"]]
            row["gate_curve"] = []
            for threshold in sorted(set(self._config.gate_sweep)):
                cast = Cast(
                    score, dataclasses.replace(calibration, threshold=threshold), executor_labels=False
                )
                summary = summarize(self._rollout.play(coldest, cast))
                point = {
                    key: summary.get(key) for key in ("success", "executor_calls", "irreversible_errors")
                }
                row["gate_curve"].append({"threshold": threshold, **point})
        return rows, played

    def _labels(self) -> Row:
        return {"label_source": "answer-key" if self._rollout.key else "model-labelled"}

    def _bank(self, split: str) -> list[Decision]:
        if split not in self._banks:
            if stored := self._store and self._store.read(split):
                self._banks[split] = stored
            else:
                self.executor_alone(split, [0.0])
        return self._banks[split]

    def _on_bank(self, score: Score, calibration: Calibration, split: str) -> Row:
        scored = [(d, calibration.probabilities(logits)) for d, logits in _scored(score, self._bank(split))]
        found = measures([p for _, p in scored], [_gold(d) for d, _ in scored], self._config.bins)
        row = {f"bank_{key}": value for key, value in found.items() if key != "reliability"}
        row["bank_questions"] = len(scored)
        if split != "test":
            return row
        random = seeds.generator(self._rollout.config.seed, "reorder")
        scored = [(d, p) for d, p in scored if len(p) > 1]
        orders = [_another_order(len(p), random) for _, p in scored]
        again = score([d.reordered(order) for (d, _), order in zip(scored, orders, strict=True)])
        pairs = [
            (p[order], calibration.probabilities(logits))
            for (_, p), order, logits in zip(scored, orders, again, strict=True)
            if logits is not None
        ]
        row["reorder_agreement"] = _mean([p.argmax() == q.argmax() for p, q in pairs])
        row["reorder_shift"] = _mean([np.abs(p - q).sum() / 2 for p, q in pairs])
        return row

    def _on_visited(self, decisions: Sequence[Decision]) -> Row:
        """Every question that was put to the chooser counts, also where the gate then held it back."""
        asked = [decision for decision in decisions if decision.probabilities]
        found = measures(
            [np.array(d.probabilities) for d in asked], list(map(_gold, asked)), self._config.bins
        )
        later = [np.argmax(d.probabilities or ()) == _gold(d) for d in asked if d.after_mistake]
        return {
            "visited_accuracy": found.pop("accuracy"),
            "visited_questions": len(asked),
            "after_mistake_accuracy": _mean(later),
            "after_mistake_share": _mean([d.after_mistake for d in asked]),
            **found,
        }


def _another_order(count: int, random: np.random.Generator) -> list[int]:
    while (order := random.permutation(count).tolist()) == sorted(order):
        continue
    return order
