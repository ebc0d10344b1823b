"""One step of a method: collect, label, review and update."""

import dataclasses
from typing import Any

import numpy as np

from agent_rl.errors import UsageError
from agent_rl.learning import overlap, speed
from agent_rl.learning.batch import Batch, Groups, checked_groups
from agent_rl.learning.programs import Loss
from agent_rl.learning.update import update
from agent_rl.rollout.outages import broke, commonest_failure
from agent_rl.runs import metrics
from agent_rl.runs.method import Method


def collected(method: Method, step: int) -> Groups:
    groups = checked_groups(
        method.collect(step), f"What the method {method.config.method} returns from collect"
    )
    if all(map(broke, episodes := [episode for group in groups for episode in group])):
        raise UsageError(f"All {len(episodes)} episodes failed. {commonest_failure(episodes)}")
    return groups


def labelled(method: Method, groups: Groups, step: int) -> Batch:
    name = f"the method {method.config.method}"
    with speed.meter.timing("teacher"):
        batch = method.label(groups, step)
    if not isinstance(batch, Batch):
        raise UsageError(f"What {name} returns from label must come from agent_rl.make_batch.")
    if set(batch.extra) != set(method.signals):
        raise UsageError(f"The batch of {name} has the extra signals {[*batch.extra]}, unlike its signals.")
    return batch


def learn(
    method: Method, batch: Batch, loss: Loss, rate: float, step: int
) -> tuple[dict[str, Any], np.ndarray]:
    """Updates the student. Returns the step's row, and the log-probabilities from before."""
    run, config, seen = method.run, method.config, []
    keys, options, state = config.optimizer, dict[str, Any](), run.weights.state
    several = not method.supervised and keys.minibatches * keys.epochs > 1

    def watch(logp: np.ndarray) -> None:
        seen.append(logp)
        if not method.supervised:
            run.row = metrics.of_step(batch, logp, state.version) | run.row
        method.review(batch, logp, step)
        if not several:  # The weights stay as they are until a rollout beside this has ended.
            overlap.pause()

    if not method.supervised:
        options = {"minibatches": keys.minibatches, "epochs": keys.epochs}
        options["episode_ratios"] = config.grpo.objective == "gspo"
        options["episode_tokens"] = config.rollout.max_reply_tokens * config.grpo.constant_denominator
    if several:
        with speed.meter.timing("update"):
            run.weights.keep_copy()
        if overlap.is_beside():  # The rollout goes on with the old weights.
            copy = dataclasses.replace(state.snapshot(), changing=state.model.changing)
            state = dataclasses.replace(state, model=copy)
    options |= {"seed": (config.seed, "minibatches", step), "pack_tokens": keys.pack_tokens, "watch": watch}
    options |= {"remat": config.model.remat, "optimizer_args": {"learning_rate": np.float32(rate)}}
    with speed.meter.timing("update"):
        state, row = update(state, batch, loss, **options)
    overlap.pause()
    run.weights.state = state
    return run.row | row | {"learning_rate": rate, "action_tokens": batch.length}, seen[0]
