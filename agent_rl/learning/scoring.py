"""Log-probabilities of action tokens under a model, a pack at a time."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from agent_rl.errors import UsageError
from agent_rl.learning import overlap, packing
from agent_rl.learning.logits import target_logprobs
from agent_rl.learning.speed import meter
from agent_rl.model import BATCH, Architecture, Model, Variables, model_jit, output_embedding
from agent_rl.model.trees import tree_forward

_SMALLEST_PACK = 256


def entry_logprobs(
    hidden: Array,
    variables: Variables,
    pack: packing.Pack,
    temperature: Array,
    arch: Architecture,
    dtype: str,
) -> Float[Array, "rows entries"]:
    embedding = output_embedding(variables, arch)
    unique = target_logprobs(hidden, embedding, pack.targets, temperature, dtype, arch.logit_cap)
    return jnp.take_along_axis(unique, pack.entries, axis=1)


@functools.partial(model_jit, static_argnames=("arch", "dtype", "keep"))
def score_pack(
    variables: Variables,
    pack: packing.Pack,
    temperature: Array,
    *,
    arch: Architecture,
    dtype: str,
    keep: bool = False,
) -> tuple[Float[Array, "rows entries"], Float[Array, "rows tokens width"] | None]:
    """With `keep`, it also gives the last hidden states."""
    hidden = tree_forward(variables, arch, pack.tokens, pack.tree, pack.routes, dtype, "none")
    logp = entry_logprobs(hidden, variables, pack, temperature, arch, dtype)
    return jax.lax.with_sharding_constraint((logp, hidden.astype(dtype) if keep else None), P())


def batch_rows(mesh: Mesh) -> int:
    return mesh.size // mesh.shape["tensor"]


def split_rows(arrays: Any, mesh: Mesh) -> Any:
    """Host arrays, which every host holds whole, with a row on each device."""
    sharding = NamedSharding(mesh, P(BATCH))
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), arrays)


def unpack(results: Sequence[tuple[np.ndarray, Array]], shape: int | tuple[int, int]) -> np.ndarray:
    """Entries back in the order of the step's action tokens, from each pack's origins and values."""
    flat = np.full(shape, np.nan, np.float32)
    for origins, values in results:
        flat[origins[origins >= 0]] = np.asarray(values)[origins >= 0]
    return flat


def score_segments(
    model: Model,
    segments: Sequence[packing.Segment],
    length: int,
    temperature: float,
    pack_tokens: int,
    states: np.ndarray | None = None,
) -> np.ndarray:
    """A value for each of the step's `length` action tokens: NaN for those outside `segments`.

    The hidden state that predicts each of them is written into `states`.
    """
    results = []
    with jax.set_mesh(model.mesh):
        for packed in packing.pack(segments, batch_rows(model.mesh), pack_tokens):
            overlap.before_batch()
            pack = split_rows(packed.pack, model.mesh)
            static = {"arch": model.architecture, "dtype": model.dtype, "keep": states is not None}
            values, hidden = score_pack(model.variables, pack, np.float32(temperature), **static)
            if states is not None:
                rows, entries = np.nonzero(packed.origins >= 0)
                nodes = packed.pack.targets.nodes[rows, packed.pack.entries[rows, entries]]
                states[packed.origins[rows, entries]] = np.asarray(hidden)[rows, nodes]
            results.append((packed.origins, values.block_until_ready()))
            meter.count(model.architecture, packed.tokens, packed.targets, slots=packed.pack.tokens.size)
    return unpack(results, length)


def token_logprobs(model: Model, ids: Sequence[int]) -> np.ndarray:
    """The log-probability of each of `ids[1:]` given the ids before it."""
    array, arch = np.asarray(ids), model.architecture
    if array.ndim != 1 or array.dtype.kind not in "iu" or not len(array):
        raise UsageError("ids must be one list of whole numbers, with at least one in it.")
    if array.min() < 0 or array.max() >= arch.vocab_size:
        raise UsageError(f"ids must be from 0 to {arch.vocab_size - 1}, the model's vocabulary.")
    if len(array) > arch.context:
        raise UsageError(f"{len(array)} ids are more than the model's context of {arch.context}.")
    segment = packing.Segment(array.astype(np.int32), np.arange(1, len(array)), 0)
    return score_segments(model, [segment] if len(array) > 1 else [], len(array) - 1, 1.0, _SMALLEST_PACK)
