"""From a checkpoint's tensors to sharded parameters."""

from typing import Any

import jax
import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from agent_rl.errors import UsageError
from agent_rl.model import rounding
from agent_rl.model.architecture import Architecture
from agent_rl.model.naming import decoder_tensors
from agent_rl.model.sharding import check_mesh
from agent_rl.model.tensors import Tensor, find_tensors
from agent_rl.model.variables import abstract_variables
from agent_rl.model.weights import Variables, Weight, base_weights


def load_params(folder: epath.PathLike, arch: Architecture, mesh: Mesh, dtype: str) -> Variables:
    """`params` in the training layout, with matrices in `dtype`. A host holds only its own shards."""
    check_mesh(arch, mesh)
    tensors = checked_tensors(epath.Path(folder), arch)
    targets = flatten_dict(abstract_variables(arch, dtype, mesh, "training")["params"])
    params = {}
    for path, weight in base_weights(arch).items():
        target = targets[path]
        if target.dtype == np.float32 or all(tensors[name].dtype == "BF16" for name in weight.tensor_names):
            params[path] = _load(weight, tensors, target)
        else:
            wide = {path[-1]: _load(weight, tensors, target.update(dtype=np.float32))}
            params[path] = rounding.cast(wide, dtype)[path[-1]]
    return unflatten_dict(params)


def checked_tensors(folder: epath.Path, arch: Architecture) -> dict[str, Tensor]:
    """The checkpoint's tensors, which must be exactly those that `arch` has a place for."""
    tensors = decoder_tensors(find_tensors(folder), arch)
    if arch.tied and "lm_head.weight" in tensors:  # safetensors' save_model keeps a tied pair by this name.
        tensors.setdefault("model.embed_tokens.weight", tensors["lm_head.weight"])
    shapes = {
        name: weight.tensor_shape for weight in base_weights(arch).values() for name in weight.tensor_names
    }
    cure = "Use a causal language model, with the config.json that was saved with it."
    for name, shape in shapes.items():
        if name not in tensors:
            raise UsageError(f"The weights in {folder} lack the tensor {name}. {cure}")
        tensors[name].check(shape)
    for name in sorted(tensors.keys() - shapes.keys()):
        if name == "lm_head.weight":
            _check_tied(tensors[name], tensors["model.embed_tokens.weight"])
        elif not name.endswith("rotary_emb.inv_freq"):  # Old checkpoints saved this constant.
            raise UsageError(
                f"The weights in {folder} have a tensor {name} that config.json does not imply. {cure}"
            )
    return tensors


def _check_tied(head: Tensor, embedding: Tensor) -> None:
    """Some tools save a tied head as a copy. One that was trained apart differs in any block of rows."""
    head.check(embedding.shape)
    rows = min(head.shape[0], 256)
    first, second = (np.concatenate([block for _, block in t.rows(0, rows)]) for t in (head, embedding))
    if not np.array_equal(first, second):
        raise UsageError(
            f"config.json ties the embeddings, but lm_head.weight in {head.file} differs from them. "
            "Set tie_word_embeddings to false."
        )


def _load(weight: Weight, tensors: dict[str, Tensor], target: jax.ShapeDtypeStruct) -> jax.Array:
    """Streams the rows that this host's shards touch, once, into those shards."""

    def bounds(index: Any) -> tuple[tuple[int, int], ...]:
        return tuple(part.indices(size)[:2] for part, size in zip(index, weight.shape, strict=True))

    boxes = {
        bounds(index) for index in target.sharding.addressable_devices_indices_map(weight.shape).values()
    }
    shards = {box: np.empty([stop - start for start, stop in box], target.dtype) for box in boxes}
    lead = weight.stacked
    for place, name in zip(np.ndindex(weight.shape[:lead]), weight.tensor_names, strict=True):
        # Views of the shards, with their axes in the file's order.
        views = {box[lead:][::-1]: shard[place].T for box, shard in shards.items()} if lead else shards
        for top, bottom in sorted({box[0] for box in views}):
            for first, block in tensors[name].rows(top, bottom):
                for (rows, *columns), view in views.items():
                    if rows == (top, bottom):
                        view[first - top :][: len(block)] = block[:, slice(*columns[0])] if columns else block
    array = jax.make_array_from_callback(weight.shape, target.sharding, lambda index: shards[bounds(index)])
    # Waiting keeps one weight at a time in host memory.
    return array.block_until_ready()
