"""Writes a model as a Hugging Face folder or a PEFT adapter."""

import contextlib
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath
from flax.traverse_util import flatten_dict
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from agent_rl.chat import Chat
from agent_rl.errors import UsageError
from agent_rl.model import passed_over
from agent_rl.model.hub import TOKENIZER_FILES
from agent_rl.model.naming import stays_wrapped, wrapped
from agent_rl.model.pretrained import Model
from agent_rl.model.products import matmul
from agent_rl.model.settings import is_wrapped, text_config
from agent_rl.model.tensors import INDEX_FILE, SINGLE_FILE, read_json
from agent_rl.model.weights import base_weights, lora_weights

# A file is built in memory and written whole, since an object store cannot append.
SHARD_BYTES = 2**30
# bfloat16 would lose what the norms learned, and most of a merged adapter.
_DTYPE = np.dtype("float32")
_PEFT = "base_model.model."

# Each tensor's name, size in bytes, and a function that all hosts must call to get it.
_Tensors = Iterator[tuple[str, int, Callable[[], np.ndarray]]]


def export(model: Model, out: epath.PathLike, adapter: bool = False, base_name: str | None = None) -> None:
    """Writes the model with any LoRA merged in, or with `adapter` only the LoRA, for the base `base_name`.

    The tokenizer, chat template and stop ids go with it. Every host must call this. The first one writes.
    """
    folder = epath.Path(out).expanduser()
    if adapter and "lora" not in model.variables:
        raise UsageError("The model was trained without LoRA, so it has no adapter. Export the whole model.")
    config = read_json(model.folder / "config.json")
    _on_first_host(folder, lambda: _claim(folder))
    with emptied_on_failure(folder):
        _write(model, folder, config, adapter, base_name)


@contextlib.contextmanager
def emptied_on_failure(folder: epath.Path) -> Iterator[None]:
    """For a folder that an export has claimed. Leftovers would fill the disk, and refuse the next try."""
    try:
        yield
    except BaseException:
        if jax.process_index() == 0:
            with contextlib.suppress(OSError):
                for path in list(folder.iterdir()):
                    (path.rmtree if path.is_dir() else path.unlink)()
        raise


def _write(
    model: Model, folder: epath.Path, config: dict[str, Any], adapter: bool, base_name: str | None
) -> None:
    _on_first_host(folder, lambda: _copy_tokenizer(model.folder, folder))
    if adapter:
        tensors = _adapter_tensors(model, is_wrapped(config))
        _write_tensors(folder / "adapter_model.safetensors", tensors)
        name, config = "adapter_config.json", _adapter_config(model, base_name or str(model.folder), tensors)
    else:
        _on_first_host(folder, lambda: passed_over.copy_processor(model.folder, folder))
        kept = ((t.name, t.stop - t.start, t.read) for t in passed_over.tensors(model.folder).values())
        rename = wrapped if stays_wrapped(config) else str
        own = ((rename(name), size, get) for name, size, get in _merged_tensors(model))
        _write_shards(folder, itertools.chain(own, kept))
        name, config = "config.json", _whole_config(config)
    # The config comes last, so that an interrupted export does not look like a model.
    _write_json(folder / name, config)


def _whole_config(config: dict[str, Any]) -> dict[str, Any]:
    types = {"dtype": _DTYPE.name, "torch_dtype": _DTYPE.name}
    if stays_wrapped(config):
        return config | types | {"text_config": config["text_config"] | types}
    return (
        text_config(config) | types | ({"architectures": ["Gemma3ForCausalLM"]} if is_wrapped(config) else {})
    )


def _on_first_host(path: epath.Path, action: Callable[[], Any]) -> None:
    """Runs `action` on one host, and fails on all if it fails, so that none is left waiting."""
    problem = None
    if jax.process_index() == 0:
        try:
            action()
        except UsageError as error:
            problem = str(error)
        except OSError as error:
            problem = f"Cannot write {path} ({error}). Choose a writable folder with enough space."
    failed = problem is not None
    if jax.process_count() > 1:
        failed = bool(multihost_utils.broadcast_one_to_all(np.int32(failed)))
    if failed:
        raise UsageError(problem or f"The first host could not write {path}. Its log says why.")


def _claim(folder: epath.Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists and is not an empty folder. Export to a new one.")
    folder.mkdir(parents=True, exist_ok=True)


def _copy_tokenizer(source: epath.Path, folder: epath.Path) -> None:
    for pattern in TOKENIZER_FILES:
        target = (folder / pattern).parent
        for file in source.glob(pattern):
            target.mkdir(exist_ok=True)
            (target / file.name).write_bytes(file.read_bytes())
    # This adds every stop id to the generation config. A model that cannot chat keeps its files as they are.
    with contextlib.suppress(UsageError):
        Chat.load(source).save(folder)


def _write_json(path: epath.Path, value: dict[str, Any]) -> None:
    _on_first_host(path, lambda: path.write_text(json.dumps(value, indent=2) + "\n"))


def _write_tensors(path: epath.Path, getters: dict[str, Callable[[], np.ndarray]]) -> None:
    tensors = {name: get() for name, get in getters.items()}
    _on_first_host(path, lambda: path.write_bytes(safetensors.numpy.save(tensors, metadata={"format": "pt"})))


def _write_shards(folder: epath.Path, tensors: _Tensors) -> None:
    shards: list[dict[str, Callable[[], np.ndarray]]] = []
    total, room = 0, 0
    for name, size, get in tensors:
        if size > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = get
        total, room = total + size, room - size
    if len(shards) == 1:
        return _write_tensors(folder / SINGLE_FILE, shards[0])
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_tensors(folder / file, shard)
        files |= dict.fromkeys(shard, file)
    _write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": files})


def _merged_tensors(model: Model) -> _Tensors:
    params, lora = flatten_dict(model.variables["params"]), model.variables.get("lora", {})
    experts = model.architecture.experts
    for path, weight in base_weights(model.architecture).items():
        factors = lora.get(path[0], {}).get(path[1]) if path[-1] == "kernel" else None
        size = math.prod(weight.tensor_shape) * _DTYPE.itemsize
        if weight.stacked == 2 and experts and experts.fused:
            parts = {"experts_gate": ("gate", "up"), "experts_down": ("down",)}.get(path[1], ())
            arrays = [params[path[0], f"experts_{part}", "kernel"] for part in parts]
            for index, layer in enumerate(weight.layers if parts else ()):
                name = weight.name.partition("{expert}")[0].format(layer=layer) + "_".join((*parts, "proj"))
                yield name, size * experts.count * len(parts), functools.partial(_fuse, model, arrays, index)
            continue
        for place, name in zip(np.ndindex(weight.shape[: weight.stacked]), weight.tensor_names, strict=True):
            yield name, size, functools.partial(_gather, model, params[path], place, factors)


def _fuse(model: Model, arrays: list[jax.Array], layer: int) -> np.ndarray:
    experts = range(arrays[0].shape[1])
    return np.stack([np.concatenate([_gather(model, x, (layer, e), None) for x in arrays]) for e in experts])


def _adapter_tensors(model: Model, inside: bool) -> dict[str, Callable[[], np.ndarray]]:
    lora, rename = flatten_dict(model.variables["lora"]), wrapped if inside else str
    return {
        _PEFT + rename(name): functools.partial(_gather, model, lora[path], (layer,), None)
        for path, weight in lora_weights(model.architecture).items()
        for layer, name in enumerate(weight.tensor_names)
    }


def _gather(model: Model, array: jax.Array, place: tuple[int, ...], factors: Any) -> np.ndarray:
    """One tensor as a checkpoint holds it. Taking a layer at a time needs little memory on a device."""
    everywhere = NamedSharding(model.mesh, PartitionSpec())
    tensor = _tensor(array, place, factors, model.architecture.lora_alpha, everywhere)
    return np.ascontiguousarray(tensor.addressable_data(0), _DTYPE)


@functools.partial(jax.jit, static_argnames="sharding")
def _tensor(
    array: jax.Array, place: tuple[int, ...], factors: Any, alpha: float, sharding: NamedSharding
) -> jax.Array:
    if place:
        array = array[place].T
    if factors is not None:
        a, b = factors["a"][place], factors["b"][place]
        array += alpha / a.shape[1] * matmul(b.T, a.T, jnp.float32)
    return jax.lax.with_sharding_constraint(array, sharding)


def _adapter_config(model: Model, base_name: str, tensors: Iterable[str]) -> dict[str, Any]:
    targets = list(dict.fromkeys(name.removeprefix(_PEFT).rpartition(".lora_")[0] for name in tensors))
    # Experts and vision towers have projections of the same names, which only whole paths leave out.
    if not model.architecture.experts and targets[0].startswith("model.layers."):
        targets = list(dict.fromkeys(target.rpartition(".")[2] for target in targets))
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": model.architecture.lora_rank,
        "lora_alpha": model.architecture.lora_alpha,
        "lora_dropout": 0.0,
        "target_modules": targets,
        "bias": "none",
        "inference_mode": True,
    }
