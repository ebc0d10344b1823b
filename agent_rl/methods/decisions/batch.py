"""A step's decisions. To the loss each is one action token: the letter of its answer."""

import dataclasses

import numpy as np

from agent_rl.episode import Decision
from agent_rl.learning.batch import Batch, Groups
from agent_rl.learning.contexts import score_options
from agent_rl.learning.options import Options
from agent_rl.methods.decisions.prompts import Prompts
from agent_rl.methods.decisions.teachers import mixed_target
from agent_rl.model import Model


def within_letters(decision: Decision, keep: str | None, letters: int) -> Decision:
    """Above that many options, `keep` trains against the likeliest rivals, or else against the first."""
    if len(decision.options) <= letters:
        return decision
    if decision.teacher and decision.gold and mixed_target(decision, 0.0).max() == 1:
        decision = dataclasses.replace(decision, teacher=None)  # It may only seem right once rivals are cut.
    ranks = -np.array(decision.probabilities or np.zeros(len(decision.options)))
    ranks[decision.options.index(str(keep))] = -np.inf
    return decision.reordered(sorted(np.argsort(ranks, kind="stable")[:letters].tolist()))


def _answered(groups: Groups, letters: int) -> list[Decision]:
    turns = (turn for group in groups for episode in group for turn in episode.turns)
    return [within_letters(d, d.answer, letters) for t in turns for d in t.decisions if d.answer is not None]


def options_of(groups: Groups, prompts: Prompts, gold_weight: float) -> Options:
    decisions = _answered(groups, size := len(prompts.letters))
    counts = np.array([len(d.options) for d in decisions], np.int32)
    chosen = np.array([d.options.index(str(d.answer)) for d in decisions], np.int32)
    target, reference = np.zeros((2, len(decisions), size), np.float32)
    for row, decision in zip(target, decisions, strict=True):
        row[: len(decision.options)] = mixed_target(decision, gold_weight)
    ids = [prompts.ids(decision) or [] for decision in decisions]
    return Options(prompts.letters, ids, counts, chosen, target, reference)


def _acted(batch: Batch, options: Options) -> list[np.ndarray]:
    """The log-probabilities with which each decision was drawn."""
    decisions = _answered(batch.groups, len(options.letters))
    logits = (np.log(np.maximum(d.probabilities or (), 1e-300)) / batch.temperature for d in decisions)
    return [values - np.logaddexp.reduce(values) for values in logits]


def with_sampler_logp(batch: Batch) -> Batch:
    assert batch.options
    pairs = zip(_acted(batch, batch.options), batch.options.chosen, strict=True)
    return batch.replace(sampler_logp=[logp[chosen] for logp, chosen in pairs])


def with_reference(batch: Batch, model: Model, pack_tokens: int) -> tuple[Batch, float]:
    """Also returns the exact KL to `model`, on average."""
    assert batch.options
    logp = score_options(model, batch, batch.counted, pack_tokens)
    pairs = zip(_acted(batch, batch.options), logp, strict=True)
    gaps = [gap for p, q in pairs if not np.isnan(gap := np.exp(p) @ (p - q[: len(p)]))]
    options = dataclasses.replace(batch.options, reference_logp=logp)
    return dataclasses.replace(batch, options=options), float(np.mean(gaps or 0))
