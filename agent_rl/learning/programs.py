"""The update's device programs: add a micro-batch's gradient, then take one step of the optimiser."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float

from agent_rl.errors import UsageError
from agent_rl.learning.divergences import Teacher, divergences
from agent_rl.learning.logits import Targets
from agent_rl.learning.options import pack_option_logprobs
from agent_rl.learning.packing import Pack
from agent_rl.learning.scoring import entry_logprobs
from agent_rl.learning.state import training_layout
from agent_rl.losses import PerToken, Tokens
from agent_rl.model import Architecture, Variables, model_jit, output_embedding
from agent_rl.model.trees import tree_forward

Loss = Callable[[Tokens], PerToken]


def as_argument(loss: Loss) -> Loss:
    """A function is part of the program. What a pytree holds is an argument, and may change for free."""
    return jax.tree_util.Partial(loss) if jax.tree_util.all_leaves([loss]) else loss


def masked_loss(tokens: Tokens, mask: Bool[Array, "*tokens"], loss: Loss) -> Float[Array, ""]:
    """The summed loss. A log-probability of NaN stands for sg(p)."""
    # Masking comes first: a NaN that reached an exponential would spoil the gradient whatever came after.
    masked = jax.tree.map(lambda x: jnp.where(mask, x, jnp.zeros_like(x)), tokens._replace(options=None))
    own = jax.lax.stop_gradient(masked.logp)
    known = {name: getattr(masked, name) for name in ("old_logp", "sampler_logp", "reference_logp")}
    values = loss(
        masked._replace(
            teacher_logp=jnp.where(masked.graded, masked.teacher_logp, own),
            options=tokens.options,
            **{name: jnp.where(jnp.isnan(values), own, values) for name, values in known.items()},
        )
    )
    if getattr(values, "shape", None) != mask.shape:
        raise UsageError("A loss must return one value for each token, shaped like its logp.")
    return jnp.sum(jnp.where(mask, values, 0))


def signals_like(values: Any, mask: Any, extra: tuple[str, ...]) -> Tokens:
    """What `accumulate` takes, from a stand-in for each array."""
    return Tokens(None, *[values] * 3, mask, *[values] * 3, dict.fromkeys(extra, values))  # type: ignore


@functools.partial(model_jit, static_argnames=("arch", "dtype", "remat"), donate_argnames="gradient")
def accumulate(
    gradient: Variables,
    trainable: Variables,
    frozen: Variables,
    pack: Pack,
    signals: Tokens,
    mask: Bool[Array, "rows entries"],
    loss: Loss,
    temperature: Array,
    options: tuple[Array, ...] | None = None,
    teacher: Teacher | None = None,
    *,
    arch: Architecture,
    dtype: str,
    remat: str,
) -> tuple[Variables, Float[Array, ""], Float[Array, "rows entries"]]:
    """Adds a micro-batch's gradient. Also returns its summed loss and its log-probabilities."""

    def summed(trainable: Variables) -> tuple[Array, Array]:
        tokens, settings = signals, (temperature, arch, dtype, remat)
        if options is None:
            variables = frozen | trainable
            hidden = tree_forward(variables, arch, pack.tokens, pack.tree, pack.routes, dtype, remat)
            logp = entry_logprobs(hidden, variables, pack, temperature, arch, dtype)
            if teacher is not None:  # Siblings that share a token may each have another teacher there.
                nodes = jnp.take_along_axis(pack.targets.nodes, pack.entries, axis=1)
                each = Targets(nodes, nodes, jnp.full(len(mask), mask.sum(axis=1).max()))
                embedding = output_embedding(variables, arch)
                values = divergences(hidden, embedding, each, temperature, teacher, dtype, arch.logit_cap)
                tokens = tokens._replace(divergence=jnp.where(tokens.graded, values, 0))
        else:
            letters, counts, chosen, target, reference = options
            every = pack_option_logprobs(frozen | trainable, pack, letters, counts, *settings)
            logp = jnp.take_along_axis(every, chosen[..., None], axis=-1)[..., 0]
            tokens = tokens._replace(options=(every, target, jnp.where(mask[..., None], reference, 0)))
        return masked_loss(tokens._replace(logp=logp), mask, loss), logp

    # Each layer adds to the total in place. A gradient of its own would take as much memory again.
    value, back, logp = jax.vjp(summed, trainable, has_aux=True)
    totals = jax.tree.map(jax.new_ref, gradient)
    back.with_refs(totals)(jnp.ones_like(value))  # type: ignore[attr-defined]
    total = training_layout(jax.tree.map(jax.freeze, totals))
    return total, value, jax.lax.with_sharding_constraint(logp, P())


@jax.jit
def zeros_like(trainable: Variables) -> Variables:
    return training_layout(jax.tree.map(jnp.zeros_like, trainable))


@functools.partial(jax.jit, static_argnames="optimizer", donate_argnames=("trainable", "moments"))
def apply(
    trainable: Variables,
    moments: Any,
    gradient: Variables,
    denominator: Array,
    arguments: dict[str, Any],
    *,
    optimizer: optax.GradientTransformation,
) -> tuple[Variables, Any, Float[Array, ""]]:
    """One step on `gradient / denominator`, and that gradient's norm. If it is not finite, nothing moves."""
    mean = optax.tree.scale(1 / denominator, gradient)
    norm = optax.tree.norm(mean)
    steps, after = optax.with_extra_args_support(optimizer).update(mean, moments, trainable, **arguments)
    stepped = (optax.apply_updates(trainable, steps), after)
    return *training_layout(optax.tree.where(jnp.isfinite(norm), stepped, (trainable, moments))), norm
