"""The update's device programs: add a micro-batch's gradient, then take one AdamW step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float

from agent_rl import losses
from agent_rl.config import GrpoConfig, OptimizerConfig
from agent_rl.learning.options import Options, pack_option_logprobs
from agent_rl.learning.packing import Pack
from agent_rl.learning.scoring import pack_logprobs
from agent_rl.model import Architecture, Variables, shardings


@dataclasses.dataclass(frozen=True)
class Objective:
    """The form of the loss terms. Their weights are arguments, so that all stages share one program."""

    grpo: GrpoConfig
    teacher_term: str
    extra: tuple[Callable[[losses.Tokens], Array], ...] = ()


class Weights(NamedTuple):
    """The weight of each loss term."""

    likelihood: Any = 0.0
    policy: Any = 0.0
    teacher: Any = 0.0
    reference: Any = 0.0
    extra: Any = 0.0
    brier: Any = 0.0
    """Of a decision's Brier term, within its likelihood term."""


def token_loss(tokens: losses.Tokens, weights: Weights, objective: Objective) -> losses.PerToken:
    """The loss of every method."""
    p, o, q = tokens.logp, tokens.old_logp, tokens.teacher_logp
    gated = objective.teacher_term == "gated"
    distillation = losses.gated_distillation(p, q) if gated else losses.reverse_kl(p, o, q)
    return (
        weights.likelihood * losses.likelihood(p)
        + weights.policy * _policy_gradient(tokens, objective.grpo)
        + weights.teacher * jnp.where(tokens.graded, distillation, 0)
        + weights.reference * losses.reverse_kl(p, o, tokens.reference_logp)
        + weights.extra * sum(term(tokens) for term in objective.extra)
    )


def _policy_gradient(tokens: losses.Tokens, grpo: GrpoConfig) -> losses.PerToken:
    clips = {name: value for name in ("clip_low", "clip_high") if (value := getattr(grpo, name)) is not None}
    if grpo.objective == "gspo":
        term = losses.gspo(tokens.logp, tokens.episode_log_ratio, tokens.advantage, **clips)
    elif grpo.objective == "cispo":
        clips.pop("clip_low", None)
        term = losses.cispo(tokens.logp, tokens.old_logp, tokens.advantage, **clips)
    else:
        term = losses.clipped_policy_gradient(tokens.logp, tokens.old_logp, tokens.advantage, **clips)
    if grpo.importance_cap is not None:
        term *= losses.truncated_importance_weight(tokens.old_logp, tokens.sampler_logp, grpo.importance_cap)
    return term


def masked_loss(
    logp: Float[Array, "*tokens"],
    signals: losses.Tokens,
    mask: Bool[Array, "*tokens"],
    weights: Weights,
    objective: Objective,
) -> Float[Array, ""]:
    """The summed loss. A log-probability of NaN in `signals` stands for sg(p)."""
    # Masking comes first: a NaN that reached an exponential would spoil the gradient whatever came after.
    tokens = jax.tree.map(lambda x: jnp.where(mask, x, jnp.zeros_like(x)), signals._replace(logp=logp))
    own = jax.lax.stop_gradient(tokens.logp)
    known = {name: getattr(tokens, name) for name in ("old_logp", "sampler_logp", "reference_logp")}
    tokens = tokens._replace(
        teacher_logp=jnp.where(tokens.graded, tokens.teacher_logp, own),
        **{name: jnp.where(jnp.isnan(values), own, values) for name, values in known.items()},
    )
    return jnp.sum(jnp.where(mask, token_loss(tokens, weights, objective), 0))


def decision_loss(
    option_logp: losses.PerOption,
    options: Options,
    signals: losses.Tokens,
    mask: Bool[Array, "*tokens"],
    weights: Weights,
    objective: Objective,
) -> tuple[Float[Array, ""], losses.PerToken]:
    """The summed loss, and each answer's log-probability. The likelihood and the KL are sums over options."""
    logp = jnp.take_along_axis(option_logp, options.chosen[..., None], axis=-1)[..., 0]
    reference = jnp.where(mask[..., None], options.reference_logp, 0)
    exact = weights.likelihood * losses.option_loss(option_logp, options.target, weights.brier)
    exact += weights.reference * losses.option_kl(option_logp, reference)
    sampled = masked_loss(logp, signals, mask, weights._replace(likelihood=0.0, reference=0.0), objective)
    return sampled + jnp.sum(jnp.where(mask, exact, 0)), logp


def _training_layout(tree: Any) -> Any:
    mesh: Any = jax.sharding.get_abstract_mesh()
    return jax.lax.with_sharding_constraint(tree, shardings(tree, mesh, "training"))


@functools.partial(
    jax.jit, static_argnames=("arch", "dtype", "remat", "objective"), donate_argnames="gradient"
)
def accumulate(
    gradient: Variables,
    trainable: Variables,
    frozen: Variables,
    pack: Pack,
    signals: losses.Tokens,
    mask: Bool[Array, "rows entries"],
    weights: Weights,
    temperature: Array,
    options: Options | None = None,
    *,
    arch: Architecture,
    dtype: str,
    remat: str,
    objective: Objective,
) -> tuple[Variables, Float[Array, ""], Float[Array, "rows entries"]]:
    """Adds a micro-batch's gradient. Also returns its summed loss and its log-probabilities."""

    def loss(trainable: Variables) -> tuple[Array, Array]:
        if options is not None:
            inputs = (pack, options.letters, options.counts, temperature, arch, dtype, remat)
            option_logp = pack_option_logprobs(frozen | trainable, *inputs)
            return decision_loss(option_logp, options, signals, mask, weights, objective)
        logp = pack_logprobs(frozen | trainable, pack, temperature, arch, dtype, remat)
        return masked_loss(logp, signals, mask, weights, objective), logp

    (value, logp), new = jax.value_and_grad(loss, has_aux=True)(trainable)
    total = _training_layout(jax.tree.map(jnp.add, gradient, new))
    return total, value, jax.lax.with_sharding_constraint(logp, P())


@jax.jit
def zeros_like(trainable: Variables) -> Variables:
    return _training_layout(jax.tree.map(jnp.zeros_like, trainable))


@jax.jit
def new_moments(trainable: Variables) -> optax.ScaleByAdamState:
    return _training_layout(optax.scale_by_adam().init(trainable))


@functools.partial(jax.jit, static_argnames="config", donate_argnames=("trainable", "moments"))
def apply(
    trainable: Variables,
    moments: optax.ScaleByAdamState,
    gradient: Variables,
    denominator: Array,
    learning_rate: Array,
    *,
    config: OptimizerConfig,
) -> tuple[Variables, optax.ScaleByAdamState, Float[Array, ""]]:
    """One step on `gradient / denominator`, and that gradient's norm. If it is not finite, nothing moves."""
    norm = optax.tree.norm(gradient) / denominator
    scale = jnp.minimum(1, config.max_grad_norm / norm) / denominator
    adam = optax.scale_by_adam(config.b1, config.b2)
    direction, after = adam.update(optax.tree.scale(scale, gradient), moments)

    def step(path: tuple, weight: Array, direction: Array) -> Array:
        decays = not path[-1].key.endswith(("norm", "bias"))
        return weight - learning_rate * (direction + config.weight_decay * decays * weight)

    stepped = (jax.tree.map_with_path(step, trainable, direction), after)
    return *_training_layout(optax.tree.where(jnp.isfinite(norm), stepped, (trainable, moments))), norm
