"""Loss terms as pure functions of per-token arrays. None of them masks or averages.

p (`logp`), o (`old_logp`) and q (`teacher_logp`) are the log-probabilities of the sampled token under the
current student, the policy that acted, and the teacher. ρ = exp(p − o), and sg stops the gradient.
Only p carries gradient.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient as sg
from jaxtyping import Array, Bool, Float

from agent_rl.errors import UsageError, unknown

__all__ = [
    "LossWeights",
    "Mixture",
    "Tokens",
    "cispo",
    "clipped_policy_gradient",
    "entropy",
    "gated_distillation",
    "gspo",
    "likelihood",
    "masked_policy_gradient",
    "option_kl",
    "option_loss",
    "reverse_kl",
    "truncated_importance_weight",
]

PerToken = Float[Array, "*tokens"]
PerOption = Float[Array, "*tokens options"]
"""For a decision, which counts as one token. An option that is not offered has a log-probability of −∞."""

_MAX_EXPONENT = 20.0
"""Exponents are bounded here, so that sums and squares of the results stay finite in float32."""


class Tokens(NamedTuple):
    """The argument of a loss term. Each array has a value for each action token."""

    logp: PerToken
    old_logp: PerToken
    sampler_logp: PerToken
    teacher_logp: PerToken
    """The teacher's log-probability. Where `graded` is false, it is `logp` without its gradient."""
    graded: Bool[Array, "*tokens"]
    reference_logp: PerToken
    """The reference model's log-probability, as with `grpo.kl`. Otherwise `logp` without its gradient."""
    advantage: PerToken
    episode_log_ratio: PerToken
    """The episode's mean of `logp − old_logp`, without gradient. Needs GSPO or `episode_ratios`."""
    extra: Mapping[str, PerToken] = {}
    """Your own signals, by name, from `batch.replace(extra=...)`."""
    options: tuple[PerOption, PerOption, PerOption] | None = None
    """For a decision: the student's log-probabilities of the options, the target, and the reference's."""
    divergence: PerToken | None = None
    """The exact divergence from the teacher, if `agent_rl.teach` made the batch. It carries gradient."""


def _exp(x: PerToken) -> PerToken:
    """exp(x), bounded. Past the bound its gradient keeps its sign and stops growing."""
    return jnp.exp(jnp.minimum(sg(x), _MAX_EXPONENT) + (x - sg(x)))


def likelihood(logp: PerToken) -> PerToken:
    """−p: the negative log-likelihood of each token, which is the supervised loss."""
    return -logp


def clipped_policy_gradient(
    logp: PerToken, old_logp: PerToken, advantage: PerToken, clip_low: float = 0.2, clip_high: float = 0.28
) -> PerToken:
    """−min(ρA, clip(ρ, 1 − clip_low, 1 + clip_high)·A). GRPO (arXiv 2402.03300) with DAPO's bounds."""
    ratio, advantage = _exp(logp - sg(old_logp)), sg(advantage)
    clipped = jnp.clip(sg(ratio), 1 - clip_low, 1 + clip_high) * advantage
    # A `where` rather than a `minimum`, which would halve the gradient at a tie.
    return -jnp.where(clipped < ratio * advantage, clipped, ratio * advantage)


def gspo(
    logp: PerToken,
    episode_log_ratio: PerToken,
    advantage: PerToken,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
) -> PerToken:
    """The clipped term with one ratio per episode, s = exp(mean(p − o)). GSPO (arXiv 2507.18071).

    Each token's ratio has the value s and the gradient s. Summed over an episode of n tokens, that is n
    times the episode's term in value and in gradient, however its tokens are spread over micro-batches.
    """
    return clipped_policy_gradient(logp, logp - episode_log_ratio, advantage, clip_low, clip_high)


def cispo(logp: PerToken, old_logp: PerToken, advantage: PerToken, clip_high: float = 0.28) -> PerToken:
    """−sg(min(ρ, 1 + clip_high))·A·p. CISPO (arXiv 2506.13585)."""
    return -sg(jnp.minimum(_exp(logp - old_logp), 1 + clip_high) * advantage) * logp


def masked_policy_gradient(
    logp: PerToken, old_logp: PerToken, advantage: PerToken, clip_low: float = 0.3, clip_high: float = 0.3
) -> PerToken:
    """−ρA, or 0 where the probability has fallen by more than clip_low or risen by more than clip_high."""
    moved = sg(jnp.exp(logp) - jnp.exp(old_logp))
    kept = (moved >= -clip_low) & (moved <= clip_high)
    return -jnp.where(kept, _exp(logp - sg(old_logp)) * sg(advantage), 0)


def truncated_importance_weight(old_logp: PerToken, sampler_logp: PerToken, cap: float = 2.0) -> PerToken:
    """sg(min(trainer's old probability / sampler's, cap)): a factor for the policy-gradient term."""
    return sg(jnp.minimum(_exp(old_logp - sampler_logp), cap))


def reverse_kl(logp: PerToken, old_logp: PerToken, teacher_logp: PerToken) -> PerToken:
    """ρ·k3, with ℓ = p − q and k3 = exp(−ℓ) − 1 + ℓ. Skill-SD (arXiv 2604.10674).

    Its gradient with respect to p is ρ·ℓ, whose expectation under the policy that acted is the gradient of
    KL(student ‖ teacher). It is given directly: differentiating ρ·k3 cancels two huge terms when the
    teacher strongly prefers the token.
    """
    logp = jnp.asarray(logp)
    gap, ratio = sg(logp - teacher_logp), _exp(sg(logp - old_logp))
    k3 = jnp.expm1(jnp.minimum(-gap, _MAX_EXPONENT)) + gap
    return ratio * k3 + ratio * gap * (logp - sg(logp))


def entropy(logp: PerToken, old_logp: PerToken) -> PerToken:
    """−ρ·sg(p). Over tokens from the policy that acted, it estimates the entropy and its gradient."""
    return -_exp(logp - sg(old_logp)) * sg(logp)


def gated_distillation(logp: PerToken, teacher_logp: PerToken, sharpness: float = 5.0) -> PerToken:
    """sg(sigmoid(sharpness·(q − p)))·(q − p): pulls only toward endorsed tokens. SDAR (arXiv 2605.15155)."""
    gap = sg(teacher_logp) - logp
    return sg(jax.nn.sigmoid(sharpness * gap)) * gap


def option_loss(logp: PerOption, target: PerOption, brier_weight: float | Array = 0.5) -> PerToken:
    """Σ over the options of −y·log π + brier_weight·(π − y)², for the target y (arXiv 2610.21412)."""
    target = sg(target)
    return jnp.sum(
        brier_weight * (jnp.exp(logp) - target) ** 2 - target * jnp.where(target > 0, logp, 0), axis=-1
    )


def option_kl(logp: PerOption, reference_logp: PerOption) -> PerToken:
    """The exact KL(student ‖ reference): Σ over the options of π·(log π − log π_ref)."""
    offered = jnp.exp(sg(logp)) > 0
    return jnp.sum(jnp.exp(logp) * jnp.where(offered, logp - sg(reference_logp), 0), axis=-1)


class LossWeights(NamedTuple):
    """The weight of each term of a `Mixture`."""

    likelihood: Any = 0.0
    policy: Any = 0.0
    teacher: Any = 0.0
    reference: Any = 0.0
    brier: Any = 0.0
    """The weight of a decision's Brier term, which is part of the likelihood term."""
    entropy: Any = 0.0


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixture:
    """A weighted sum of loss terms, which every built-in method uses.

    The weights are arguments of the compiled program, so changing them does not compile it again.
    """

    weights: LossWeights = LossWeights(policy=1.0)
    objective: str = _static("clip")
    clip_low: float | None = _static(None)
    clip_high: float | None = _static(None)
    importance_cap: float | None = _static(None)
    teacher_term: str = _static("reverse_kl")
    extra: tuple[Callable[[Tokens], PerToken], ...] = _static(())
    dual_clip: float | None = _static(None)

    def __post_init__(self) -> None:
        if self.objective not in (objectives := ("clip", "gspo", "cispo", "mask")):
            raise unknown("objective", self.objective, objectives)
        if self.teacher_term not in (terms := ("reverse_kl", "gated", "exact")):
            raise unknown("teacher term", self.teacher_term, terms)

    def __call__(self, tokens: Tokens) -> PerToken:
        p, o, q, weights = tokens.logp, tokens.old_logp, tokens.teacher_logp, self.weights
        distillation = gated_distillation(p, q) if self.teacher_term == "gated" else reverse_kl(p, o, q)
        if self.teacher_term == "exact":
            if tokens.divergence is None:
                raise UsageError("The exact teacher term needs a batch from agent_rl.teach.")
            distillation = tokens.divergence
        imitation, drift = likelihood(p), reverse_kl(p, o, tokens.reference_logp)
        if tokens.options:  # A decision has so few that both are exact sums over them.
            logp, target, reference = tokens.options
            imitation, drift = option_loss(logp, target, weights.brier), option_kl(logp, reference)
        return (
            weights.likelihood * imitation
            + weights.policy * self._policy_gradient(tokens)
            + weights.teacher * jnp.where(tokens.graded, distillation, 0)
            + weights.reference * drift
            - weights.entropy * entropy(p, o)
            + sum(term(tokens) for term in self.extra)
        )

    def _policy_gradient(self, tokens: Tokens) -> PerToken:
        clips = {key: value for key in ("clip_low", "clip_high") if (value := getattr(self, key)) is not None}
        if self.objective == "gspo":
            term = gspo(tokens.logp, tokens.episode_log_ratio, tokens.advantage, **clips)
        elif self.objective == "cispo":
            clips.pop("clip_low", None)
            term = cispo(tokens.logp, tokens.old_logp, tokens.advantage, **clips)
        elif self.objective == "mask":
            term = masked_policy_gradient(tokens.logp, tokens.old_logp, tokens.advantage, **clips)
        else:
            term = clipped_policy_gradient(tokens.logp, tokens.old_logp, tokens.advantage, **clips)
        if self.dual_clip is not None:  # Past it, a token with a negative advantage loses its gradient.
            bound = -self.dual_clip * sg(tokens.advantage)
            term = jnp.where(
                (bound > 0) & (_exp(sg(tokens.logp - tokens.old_logp)) > self.dual_clip), bound, term
            )
        if self.importance_cap is not None:
            term *= truncated_importance_weight(tokens.old_logp, tokens.sampler_logp, self.importance_cap)
        return term
