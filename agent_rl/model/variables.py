"""New variables: random ones, merged ones, and shapes without weights."""

import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh
from jax.typing import DTypeLike

from agent_rl.errors import UsageError
from agent_rl.model import rounding
from agent_rl.model.architecture import Architecture
from agent_rl.model.products import product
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
    return _initialise(base_weights(arch), key, mesh)


def init_lora(arch: Architecture, key: jax.Array, mesh: Mesh) -> Variables:
    """Float32 adapters that change nothing until they are trained."""
    if arch.lora_rank < 1:
        raise UsageError(f"The LoRA rank is {arch.lora_rank}. Set it to 1 or more.")
    return _initialise(lora_weights(arch), key, mesh)


def _shapes(weights: dict[Path, Weight], dtype: DTypeLike) -> Variables:
    return unflatten_dict(
        {
            path: jax.ShapeDtypeStruct(weight.shape, dtype if path[-1] in MATRICES else jnp.float32)
            for path, weight in weights.items()
        }
    )


def _initialise(weights: dict[Path, Weight], key: jax.Array, mesh: Mesh) -> Variables:
    def draw(key: jax.Array, name: str, weight: Weight) -> jax.Array:
        shape = weight.shape
        if weight.start is not None:
            return jnp.full(shape, jnp.asarray(weight.start), jnp.float32)
        fan_in = shape[1] if name == "convolution" else shape[-2 if weight.stacked else -1]
        # PEFT's bound for A, so that its learning rates carry over; otherwise a variance of 1 / fan_in.
        bound = ((1 if name == "a" else 3) / fan_in) ** 0.5
        return jax.random.uniform(key, shape, jnp.float32, -1, 1) * bound

    def draw_all(key: jax.Array) -> Variables:
        keys = jax.random.split(key, len(weights))
        return unflatten_dict({p: draw(keys[i], p[-1], w) for i, (p, w) in enumerate(weights.items())})

    return jax.jit(draw_all, out_shardings=shardings(_shapes(weights, jnp.float32), mesh, "training"))(key)


def merge_lora(variables: Variables, arch: Architecture, dtype: str) -> Variables:
    """`params` with the adapter, if there is one, added in."""

    def merge(kernel: jax.Array, factors: Variables) -> jax.Array:
        change = product("lir,lro->lio", factors["a"], factors["b"]) * (arch.lora_alpha / arch.lora_rank)
        return kernel + change

    params = jax.tree.map(lambda weight: weight, variables["params"])
    for stack, projections in variables.get("lora", {}).items():
        for name, factors in projections.items():
            kernel = params[stack][name]["kernel"]
            merged = jax.jit(merge, out_shardings=kernel.sharding)(kernel, factors)
            params[stack][name] |= rounding.cast({"kernel": merged}, dtype)
    return params
