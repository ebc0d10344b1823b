"""A run's weights, optimiser state and snapshots, and the way back to its last whole step."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from agent_rl.learning.state import State, begin, trainable, with_weights
from agent_rl.model import Model


def _host_copy(tree: Any) -> Callable[[], Any]:
    """Copies this host's shards into its memory, and returns a function that makes the tree again."""

    def rebuilt(shape: tuple[int, ...], sharding: jax.sharding.Sharding, shards: list) -> jax.Array:
        return jax.make_array_from_single_device_arrays(shape, sharding, [jax.device_put(*s) for s in shards])

    leaves, structure = jax.tree.flatten(tree)
    copies = [
        (
            leaf.shape,
            leaf.sharding,
            [(np.array(shard.data), shard.device) for shard in leaf.addressable_shards],
        )
        for leaf in leaves
    ]
    return lambda: jax.tree.unflatten(structure, [rebuilt(*copy) for copy in copies])


def abstract(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


class Student:
    def __init__(self, model: Model, optimizer: optax.GradientTransformation):
        self.state = self._whole = State(model, optimizer, None)
        self.snapshots: dict[str, Model] = {}
        self._copy: Callable[[], dict[str, Any]] | None = None

    def begin_stage(self, snapshots: Sequence[str]) -> None:
        """Starts the optimiser afresh, and keeps a copy of the weights under each of these names."""
        self.commit(begin(self.state.model, self.state.optimizer))
        self.snapshots = {name: self.state.snapshot() for name in snapshots}

    def end_stage(self) -> None:
        self.snapshots = {}
        self.commit(dataclasses.replace(self.state, optimizer_state=None))

    def arrays(self) -> dict[str, Any]:
        """All that changes on the devices, as a checkpoint stores it."""
        arrays = {"trainable": trainable(self.state.model), "optimizer": self.state.optimizer_state}
        parts = self.state.model.changing
        return arrays | {name: {p: m.variables[p] for p in parts} for name, m in self.snapshots.items()}

    def restore(self, read: Callable[[dict[str, Any]], dict[str, Any]], versions: dict[str, int]) -> None:
        """Replaces all but the weights. `read` is given their shapes once their memory is free."""
        like = abstract({key: tree for key, tree in self.arrays().items() if key != "trainable"})
        self.end_stage()
        arrays, model = read(like), self.state.model
        self.commit(dataclasses.replace(self.state, optimizer_state=arrays.pop("optimizer")))
        for name, weights in arrays.items():
            self.snapshots[name] = with_weights(model, weights, version=versions.get(name), changing=())

    def keep_copy(self) -> None:
        """A step of several updates can be undone only from the host's memory."""
        self._copy = _host_copy({key: self.arrays()[key] for key in ("trainable", "optimizer")})

    def commit(self, state: State) -> None:
        """`state` is that of a whole step, and will not be undone."""
        self.state, self._whole, self._copy = state, state, None

    def roll_back(self) -> bool:
        """Returns to the last `commit`, and says whether that was possible."""
        state = self.state = self._whole  # The old and the new need not fit together.
        leaves = jax.tree.leaves([trainable(state.model), state.optimizer_state])
        if not any(leaf.is_deleted() for leaf in leaves):
            return True
        if arrays := self._copy and self._copy():
            self.commit(
                State(with_weights(state.model, arrays["trainable"]), state.optimizer, arrays["optimizer"])
            )
        return bool(arrays)
