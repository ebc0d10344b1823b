"""The config's AdamW and its schedule."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from agent_rl.config import OptimizerConfig


def learning_rate(config: OptimizerConfig, peak: float, step: int, steps: int) -> float:
    """The rate at `step`, counted from 1, of a stage of `steps`. The last step still learns."""
    if step <= config.warmup_steps:
        return peak * step / (config.warmup_steps + 1)
    done = (step - config.warmup_steps - 1) / (steps - config.warmup_steps)
    shapes = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return peak * shapes[config.schedule]


@functools.cache
def adamw(config: OptimizerConfig) -> optax.GradientTransformationExtraArgs:
    """With clipping. The rate is an argument and the state is Adam's alone, so a run may change the rest."""
    adam, kind = optax.scale_by_adam(config.b1, config.b2), jnp.dtype(config.moments)

    def init(weights: Any) -> Any:
        first = adam.init(weights)
        return first._replace(mu=optax.tree.cast(first.mu, kind), nu=optax.tree.cast(first.nu, kind))

    def update(gradient: Any, moments: Any, weights: Any, *, learning_rate: jax.Array) -> tuple[Any, Any]:
        scale = jnp.minimum(1, config.max_grad_norm / optax.tree.norm(gradient))
        mu, nu = optax.tree.cast((moments.mu, moments.nu), jnp.float32)
        direction, moments = adam.update(optax.tree.scale(scale, gradient), moments._replace(mu=mu, nu=nu))
        if kind == jnp.bfloat16:
            mu, nu = _rounded_at_random((moments.mu, moments.nu), moments.count)
            moments = moments._replace(mu=mu, nu=nu)

        def step(path: tuple, weight: jax.Array, direction: jax.Array) -> jax.Array:
            decays = not path[-1].key.endswith(("norm", "bias"))
            return -learning_rate * (direction + config.weight_decay * decays * weight)

        return jax.tree.map_with_path(step, weights, direction), moments

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def _rounded_at_random(moments: Any, count: jax.Array) -> Any:
    """To bfloat16, without bias. Rounding to the nearest would undo each step of a slow decay."""

    def rounded(moment: jax.Array, key: jax.Array) -> jax.Array:
        bits = jax.lax.bitcast_convert_type(moment, jnp.uint32)
        raised = bits + (jax.random.bits(key, moment.shape, jnp.uint32) >> 16)
        return jax.lax.bitcast_convert_type((raised >> 16).astype(jnp.uint16), jnp.bfloat16)

    return jax.tree.map(rounded, moments, optax.tree.split_key_like(jax.random.key(count), moments))
