"""The host's side of an update: minibatches, micro-batches and one denominator."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from agent_rl import seeds
from agent_rl.errors import UsageError, unknown
from agent_rl.learning import overlap, packing, programs, routes, scoring
from agent_rl.learning.batch import Batch
from agent_rl.learning.contexts import score
from agent_rl.learning.divergences import Teacher
from agent_rl.learning.options import DECISIONS_PER_TOKEN
from agent_rl.learning.programs import Loss
from agent_rl.learning.speed import meter
from agent_rl.learning.state import State, frozen, trainable, with_weights
from agent_rl.losses import Mixture, Tokens
from agent_rl.model import BATCH, REMAT, Model, Variables


def update(
    state: State,
    batch: Batch,
    loss: Loss,
    *,
    minibatches: int = 1,
    epochs: int = 1,
    seed: int | tuple | None = None,
    episode_tokens: int | None = None,
    episode_ratios: bool = False,
    pack_tokens: int = 2048,
    remat: str = "full",
    watch: Callable[[np.ndarray], Any] | None = None,
    optimizer_args: dict[str, Any] | None = None,
) -> tuple[State, dict[str, Any]]:
    """Learns from a batch, and returns the new state and metrics. Every host must make the same call.

    Args:
        state: The state to update. Its memory is reused, so it cannot be used afterwards.
        batch: The loss is averaged over the action tokens of the batch's counted episodes. If older weights
            played an episode, its `old_logp` defaults to the sampler's log-probabilities.
        loss: A function from `losses.Tokens` to a value for each token. Each new function is compiled.
        minibatches: How many parts the batch is split into, with one optimiser step for each.
        epochs: How many passes are made over the batch.
        seed: The seed of the split into minibatches. The default is the state's version.
        episode_tokens: Divide the summed loss by this number for each episode, instead of by its length.
        episode_ratios: Whether to fill in `Tokens.episode_log_ratio`, which can cost a forward pass. A
            `Mixture` with the objective `gspo` switches this on.
        pack_tokens: Tokens in one device's micro-batch.
        remat: What the backward pass recomputes, as in `model.remat`: `full`, `products` or `none`.
        watch: A function that is called with the student's log-probability of each token, before any weight
            changes.
        optimizer_args: Extra keyword arguments for the optimiser's `update`.
    """
    state.model.check_alive()
    if remat not in REMAT:
        raise unknown("remat", remat, REMAT)
    if min(minibatches, epochs) < 1:
        raise UsageError("minibatches and epochs must be at least 1.")
    if batch.teacher and len(batch.teacher.embedding) != state.model.architecture.vocab_size:
        raise UsageError("An exact divergence needs a teacher whose vocab_size is the student's.")
    batch = with_old_logp(batch, state.version)
    model, moments, moving = state.model, state.optimizer_state, _moving(batch, loss)
    parts = _minibatches(batch, minibatches, epochs, state.version if seed is None else seed)
    if not moving or len(parts) > 1:  # With nothing to learn, the sampler's gap is still measured.
        before = score(model, batch, episodes=moving or batch.counted[:1], pack_tokens=pack_tokens)
        if watch:
            watch(before)
        watch, batch = (
            None,
            batch.replace(old_logp=np.where(np.isnan(batch.old_logp), before, batch.old_logp)),
        )
    episode_ratios |= isinstance(loss, Mixture) and loss.objective == "gspo"
    results = []
    for counted in parts:
        if not (indices := sorted(set(counted) & set(moving))):
            continue
        ratios = None
        if episode_ratios and not np.isnan(batch.old_logp).all():
            gaps = score(model, batch, episodes=indices, pack_tokens=pack_tokens) - batch.old_logp
            ratios = batch.per_token([gaps[s].mean() if s.stop > s.start else 0.0 for s in batch.spans])
        total, value, logp = gradient(model, batch, indices, loss, pack_tokens, remat, ratios)
        if watch:
            watch(logp)
        size = sum(episode_tokens or batch.spans[at].stop - batch.spans[at].start for at in counted)
        with jax.set_mesh(model.mesh):
            arrays = (trainable(model), moments, total, np.float32(size), optimizer_args or {})
            weights, moments, norm = programs.apply(*arrays, optimizer=state.optimizer)
        del arrays, total  # Two gradients need not fit.
        model = with_weights(model, weights)
        results.append((value / size, float(norm)))
    finite = [result for result in results if math.isfinite(result[1])]
    mean, norm = np.mean(finite, axis=0).tolist() if finite else [math.nan if results else 0.0] * 2
    metrics = {"loss": mean, "grad_norm": norm, "updates": len(finite)}
    metrics["non_finite_updates"] = len(results) - len(finite)
    metrics |= routes.load(batch.episodes, model.architecture)
    return State(with_weights(model, {}, version=state.version + 1), state.optimizer, moments), metrics


def with_old_logp(batch: Batch, version: int) -> Batch:
    """Where other weights than those of `version` played, the old log-probability is the sampler's."""
    stale = batch.per_token([e.weights_version not in (None, version) for e in batch.episodes]) > 0
    return batch.replace(
        old_logp=np.where(stale & np.isnan(batch.old_logp), batch.sampler_logp, batch.old_logp)
    )


def gradient(
    model: Model,
    batch: Batch,
    indices: Sequence[int],
    loss: Loss,
    pack_tokens: int,
    remat: str,
    ratios: np.ndarray | None = None,
) -> tuple[Variables, float, np.ndarray]:
    """The summed gradient and loss of these episodes, and their log-probabilities."""
    signals = Tokens(
        None,  # type: ignore[arg-type]
        graded=~np.isnan(batch.teacher_logp),
        episode_log_ratio=np.zeros(batch.length, np.float32) if ratios is None else ratios,  # type: ignore
        extra=dict(batch.extra),  # type: ignore[arg-type]
        **batch.signals,  # type: ignore[arg-type]
    )
    room = DECISIONS_PER_TOKEN if batch.options else packing.ENTRIES_PER_TOKEN
    values, results, mesh = [], [], model.mesh
    with jax.set_mesh(mesh):
        total = programs.zeros_like(trainable(model))
        segments = routes.replayed(batch.segments(indices), batch.episodes, model)
        for packed in packing.pack(segments, scoring.batch_rows(mesh), pack_tokens, room):
            overlap.before_batch()
            origins = packed.origins
            arrays = (packed.pack, jax.tree.map(lambda x, at=origins: x[at], signals), origins >= 0)
            total, value, logp = programs.accumulate(
                total,
                trainable(model),
                frozen(model),
                *scoring.split_rows(arrays, mesh),
                programs.as_argument(loss),
                np.float32(batch.temperature),
                scoring.split_rows(batch.options and batch.options.packed(origins), mesh),
                batch.teacher and _at_entries(batch.teacher, origins, mesh),
                arch=model.architecture,
                dtype=model.dtype,
                remat=remat,
            )
            # Waiting keeps one micro-batch's activations in memory, however many are queued.
            values.append(float(value))
            results.append((origins, logp))
            passes, slots = 2 if frozen(model) else 3, packed.pack.tokens.size
            meter.count(model.architecture, packed.tokens, packed.targets, passes, slots)
    return total, math.fsum(values), scoring.unpack(results, batch.length)


def _at_entries(teacher: Teacher, origins: np.ndarray, mesh: Mesh) -> Teacher:
    """Each host gathers the states of its own rows only."""
    shape, sharding = (*origins.shape, teacher.states.shape[1]), NamedSharding(mesh, P(BATCH))
    states = jax.make_array_from_callback(shape, sharding, lambda at: teacher.states[origins[at[:2]]])  # type: ignore
    return dataclasses.replace(teacher, states=states)


def _moving(batch: Batch, loss: Loss) -> list[int]:
    """The counted episodes that may carry gradient. The others need no pass."""
    signal = np.ones(batch.length, bool)
    if isinstance(loss, Mixture) and not (
        loss.weights.likelihood or loss.weights.reference or loss.weights.entropy or loss.extra
    ):
        signal = (batch.advantage != 0) | ~np.isnan(batch.teacher_logp)
    return [at for at in batch.counted if signal[batch.spans[at]].any()]


def _minibatches(batch: Batch, count: int, epochs: int, seed: int | tuple) -> list[list[int]]:
    """Siblings stay together where they can, to share their prompt."""
    groups, parts = batch.members(), []
    for epoch in range(epochs):
        ranks = seeds.generator(*(seed if isinstance(seed, tuple) else [seed]), epoch).random(len(groups))
        order = np.array([at for group in np.argsort(ranks, kind="stable") for at in groups[group]], int)
        parts += [part.tolist() for part in np.array_split(order, count)]
    return parts
