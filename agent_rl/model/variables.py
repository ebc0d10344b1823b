"""New variables: random ones, and shapes without weights."""

import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh
from jax.typing import DTypeLike

from agent_rl.errors import UsageError
from agent_rl.model.architecture import Architecture
from agent_rl.model.sharding import shardings
from agent_rl.model.weights import MATRICES, Path, Variables, Weight, base_weights, lora_weights


def abstract_variables(arch: Architecture, dtype: DTypeLike, mesh: Mesh, layout: str) -> Variables:
    """Shapes and shardings, with `lora` if there is a rank. Only the matrices of `params` take `dtype`."""
    variables = {"params": _shapes(base_weights(arch), dtype)}
    if arch.lora_rank:
        variables["lora"] = _shapes(lora_weights(arch), jnp.float32)
    placed = shardings(variables, mesh, layout)
    return jax.tree.map(lambda leaf, sharding: leaf.update(sharding=sharding), variables, placed)


def init_params(arch: Architecture, key: jax.Array, mesh: Mesh) -> Variables:
    """Random float32 weights in the training layout. They depend on the key and not on the mesh."""
    return _initialise(arch, base_weights(arch), key, mesh)


def init_lora(arch: Architecture, key: jax.Array, mesh: Mesh) -> Variables:
    """Float32 adapters that change nothing until they are trained."""
    if arch.lora_rank < 1:
        raise UsageError(f"The LoRA rank is {arch.lora_rank}. Set it to 1 or more.")
    return _initialise(arch, lora_weights(arch), key, mesh)


def _shapes(weights: dict[Path, Weight], dtype: DTypeLike) -> Variables:
    return unflatten_dict(
        {
            path: jax.ShapeDtypeStruct(weight.shape, dtype if path[-1] in MATRICES else jnp.float32)
            for path, weight in weights.items()
        }
    )


def _initialise(arch: Architecture, weights: dict[Path, Weight], key: jax.Array, mesh: Mesh) -> Variables:
    def draw(key: jax.Array, name: str, shape: tuple[int, ...]) -> jax.Array:
        if name.endswith("norm"):
            return jnp.full(shape, 0 if arch.gemma else 1, jnp.float32)
        if name in ("bias", "b"):
            return jnp.zeros(shape, jnp.float32)
        fan_in = arch.width if name in ("embedding", "head") else shape[1]
        # PEFT's bound for A, so that its learning rates carry over; otherwise a variance of 1 / fan_in.
        bound = ((1 if name == "a" else 3) / fan_in) ** 0.5
        return jax.random.uniform(key, shape, jnp.float32, -1, 1) * bound

    def draw_all(key: jax.Array) -> Variables:
        keys = jax.random.split(key, len(weights))
        return unflatten_dict({p: draw(keys[i], p[-1], w.shape) for i, (p, w) in enumerate(weights.items())})

    return jax.jit(draw_all, out_shardings=shardings(_shapes(weights, jnp.float32), mesh, "training"))(key)
