"""Weights in training, with their optimiser's state."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from agent_rl import runtime, seeds
from agent_rl.errors import UsageError
from agent_rl.model import Model, Variables, init_lora, rounding, shardings
from agent_rl.model.variables import merge_lora


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """A model in training, with its optimiser's state.

    `update` reuses the memory of the state that it is given, so use only the state that it returns.
    """

    model: Model
    optimizer: optax.GradientTransformation = dataclasses.field(repr=False)
    optimizer_state: Any = dataclasses.field(repr=False)

    @property
    def version(self) -> int:
        """How many calls of `update` led to this state."""
        return self.model.version or 0

    def snapshot(self) -> Model:
        """Returns a copy of the model that later updates do not affect. With LoRA, the base is shared."""
        self.model.check_alive()
        return with_weights(self.model, jax.tree.map(jnp.copy, trainable(self.model)), changing=())


def trainable(model: Model) -> Variables:
    return {name: model.variables[name] for name in model.changing}


def frozen(model: Model) -> Variables:
    return {name: part for name, part in model.variables.items() if name not in model.changing}


def with_weights(model: Model, weights: Variables, **changes: Any) -> Model:
    return dataclasses.replace(model, variables=model.variables | weights, **changes)


def init(
    model: Model,
    optimizer: optax.GradientTransformation,
    *,
    lora_rank: int = 0,
    lora_alpha: float = 32.0,
    seed: int = 0,
) -> State:
    """Makes a state that trains a float32 copy of `model`, or with `lora_rank` a LoRA adapter over it."""
    if not isinstance(optimizer, optax.GradientTransformation):
        raise UsageError(f"The optimiser must be one of optax's, as in optax.adamw(1e-5), not {optimizer!r}.")
    runtime.start()
    model.check_alive()
    model = State(model, optimizer, None).snapshot() if lora_rank else model
    state = State(for_training(model, lora_rank, lora_alpha, seed), optimizer, None)
    return begin(with_weights(state.snapshot(), {}, changing=state.model.changing), optimizer)


def begin(model: Model, optimizer: optax.GradientTransformation) -> State:
    """A state around weights that are ready for training, with no copy of them."""
    with jax.set_mesh(model.mesh):
        moments = _new_moments(trainable(model), optimizer)
    return State(model, optimizer, moments)


def for_training(model: Model, lora_rank: int, lora_alpha: float, seed: int) -> Model:
    """What is trained is float32, and spread in its bfloat16 cells, or small updates would round away."""
    arch = dataclasses.replace(model.architecture, lora_rank=lora_rank, lora_alpha=lora_alpha)
    variables = {"params": merge_lora(model.variables, model.architecture, model.dtype)}
    if lora_rank:  # Its zeros have cells of no width, and the rest is random.
        variables["lora"] = init_lora(arch, weights_key(seed), model.mesh)
    elif any(leaf.dtype != jnp.float32 for leaf in jax.tree.leaves(variables)):
        variables = spread(variables, seed)
    changing = ("lora" if lora_rank else "params",)
    return dataclasses.replace(model, architecture=arch, variables=variables, version=0, changing=changing)


def weights_key(seed: int) -> jax.Array:
    return jax.random.key(seeds.derive(seed, "weights") % 2**31)


def spread(variables: Variables, seed: int) -> Variables:
    return {"params": rounding.spread(variables["params"], seeds.derive(seed, "cells") % 2**31)}


def training_layout(tree: Any) -> Any:
    mesh: Any = jax.sharding.get_abstract_mesh()
    return jax.lax.with_sharding_constraint(tree, shardings(tree, mesh, "training"))


@functools.partial(jax.jit, static_argnames="optimizer")
def _new_moments(weights: Variables, optimizer: optax.GradientTransformation) -> Any:
    return training_layout(optimizer.init(weights))
