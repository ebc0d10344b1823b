"""Finds a model by name. A run folder counts wherever a Hugging Face name or folder does."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath
from jax.sharding import Mesh

from agent_rl import hosts, presets, runtime
from agent_rl.chat import Chat
from agent_rl.config import SCRATCH, Config, ModelConfig
from agent_rl.data import storage
from agent_rl.errors import UsageError, unknown
from agent_rl.learning import state
from agent_rl.model import (
    DTYPES,
    Architecture,
    Model,
    Variables,
    abstract_variables,
    check_mesh,
    default_dtype,
    load_pretrained,
    locate,
    read_architecture,
    rounding,
    sharding,
)
from agent_rl.model.export import emptied_on_failure
from agent_rl.model.export import export as write_export
from agent_rl.runs import inferred_dtype, scratch
from agent_rl.runs.store import folder
from agent_rl.runs.store.checkpoints import BASE, CheckpointId, Checkpoints

POLICY_FILE = "policy.json"
"""In an export: the compute type in which it is the policy that was tested."""


def make_mesh(data: int = 1, fsdp: int = -1, tensor: int = 1) -> Mesh:
    """Connects to any other hosts, and returns a mesh of all devices. The arguments are the `mesh` keys."""
    runtime.start()
    return sharding.make_mesh(data, fsdp, tensor)


def training_mesh(config: Config, devices: Sequence[Any] | None = None) -> Mesh:
    """The config's mesh, of all devices but the last `rollout.devices` of each host."""
    devices, apart, keys = jax.devices() if devices is None else devices, config.rollout.devices, config.mesh
    if apart:
        by_host = [[d for d in devices if d.process_index == at] for at in {d.process_index for d in devices}]
        if config.decides:
            raise UsageError("A decision model plays on the devices that train it. Unset rollout.devices.")
        if apart >= (fewest := min(map(len, by_host))):
            raise UsageError(f"rollout.devices={apart} leaves none of a host's {fewest} to train. Lower it.")
        devices = [device for own in by_host for device in own[:-apart]]
    mesh = sharding.make_mesh(keys.data, keys.fsdp, keys.tensor, devices)
    if apart % mesh.shape["tensor"]:
        raise UsageError(f"rollout.devices must be a multiple of mesh.tensor, {mesh.shape['tensor']}.")
    return mesh


def compute_dtype(config: Config) -> str:
    return default_dtype() if config.model.dtype == "auto" else config.model.dtype


def run_dtype(workdir: epath.Path, mesh: Mesh) -> str:
    """The type that a run computes in, whatever `auto` means on this machine."""
    dtype = folder.read_header(workdir).get("dtype") or folder.read_config(workdir).model.dtype
    return _inferred(workdir, mesh) if dtype == "auto" else _known(dtype, workdir / "config.json")


@functools.cache
def _inferred(workdir: epath.Path, mesh: Mesh) -> str:
    return inferred_dtype.infer(workdir, lambda mark: restored(workdir, mark, mesh, "float32"))


def _known(dtype: object, path: epath.Path) -> str:
    if dtype not in DTYPES:
        raise UsageError(f"The dtype in {path} is {dtype!r:.80}. It must be float32 or bfloat16.")
    return str(dtype)


def acting_dtype(config: Config, mesh: Mesh) -> str:
    """For a model that acts and does not train. To a run or its export, `auto` is the type of its test."""
    if config.model.dtype != "auto":
        return config.model.dtype
    if folder.is_run(path := storage.absolute(config.model.name)):
        return run_dtype(path, mesh)
    if not (path := description(config.model.name) / POLICY_FILE).exists():
        return default_dtype()
    try:
        document = storage.read_document(path)
    except UsageError:
        raise
    except (ValueError, OSError) as error:
        raise UsageError(f"{path} is damaged ({error}). Export the run again.") from None
    return _known(document.get("dtype"), path)


def with_dtype(config: Config, dtype: str) -> Config:
    return dataclasses.replace(config, model=dataclasses.replace(config.model, dtype=dtype))  # type: ignore


def description(name: epath.PathLike) -> epath.Path:
    """The folder with a model's `config.json` and tokenizer. Its weights are not downloaded."""
    path = storage.absolute(name)
    return path / "model" if folder.is_run(path) else locate(name, weights=False)


def check_fit(name: str, described: epath.Path, config: Config, mesh: Mesh, hint_tokens: int = 0) -> None:
    """Refuses a model that the mesh cannot split, or whose context is below the token cap."""
    arch = read_architecture(described)
    check_mesh(arch, mesh)
    if (needed := config.rollout.max_tokens + hint_tokens) > arch.context:
        keys = "rollout.max_tokens" + " + teacher.max_hint_tokens" * bool(hint_tokens)
        raise UsageError(f"{keys} is {needed}, but the context of {name} is {arch.context} tokens. Lower it.")


def load_model(
    name_or_folder: epath.PathLike,
    dtype: str = "float32",
    *,
    step: str | int = "best",
    mesh: Mesh | None = None,
    thinking: bool | None = None,
    tool_syntax: str | None = None,
) -> Model:
    """Loads a Hugging Face model or a run. Its matrices are stored and multiplied in `dtype`.

    From a run it loads the weights as they were tested. A bfloat16 run's matrices are therefore rounded to
    bfloat16, even if `dtype` is float32.

    Args:
        name_or_folder: A hub name, a model's folder, or a run folder.
        dtype: `float32` or `bfloat16`.
        step: A checkpoint of the run's last stage: `best`, `last`, or the number of a kept step.
        mesh: The mesh to shard the model over. By default it goes on one device.
        thinking: The chat template's `enable_thinking`; by default the run's, or the template's own.
        tool_syntax: As the config's `model.tool_syntax`; by default the run's, or `auto`.
    """
    path, chat = storage.absolute(name_or_folder), None
    keys = folder.read_config(path).model if folder.is_run(path) else ModelConfig()
    asked = {"thinking": thinking, "tool_syntax": tool_syntax}
    keys = presets.section(ModelConfig, {k: getattr(keys, k) if v is None else v for k, v in asked.items()})
    if keys != ModelConfig():
        chat = Chat.load(description(name_or_folder), keys.thinking, keys.tool_syntax)
    if not folder.is_run(path):
        if step != "best":
            raise UsageError(
                f"{name_or_folder} is a model and no run folder, so it has no steps to choose from."
            )
        return dataclasses.replace(load_pretrained(name_or_folder, dtype, mesh), own_chat=chat)
    if dtype not in DTYPES:
        raise unknown("dtype", str(dtype), DTYPES)
    mesh = mesh or sharding.make_mesh(1, 1, 1, jax.local_devices()[:1])
    model = restored(path, Checkpoints(path).choose(step), mesh, dtype)
    params = model.variables["params"]
    if not model.architecture.lora_rank and run_dtype(path, mesh) == "bfloat16":
        params = rounding.policy(params, "bfloat16")
    return state.with_weights(model, {"params": rounding.cast(params, dtype)}, own_chat=chat)


def student_architecture(described: epath.Path, config: Config) -> Architecture:
    arch = read_architecture(described)
    return dataclasses.replace(arch, lora_rank=config.model.lora_rank, lora_alpha=config.model.lora_alpha)


def restored(workdir: epath.Path, mark: CheckpointId, mesh: Mesh, dtype: str) -> Model:
    """A run's student at a checkpoint, with its weights as they were stored."""
    arch, checkpoints = (
        student_architecture(workdir / "model", folder.read_config(workdir)),
        Checkpoints(workdir),
    )
    check_mesh(arch, mesh)
    like = abstract_variables(arch, "float32", mesh, "training")
    variables = {}
    if arch.lora_rank:
        del like["params"]
        variables["params"] = _frozen_base(checkpoints, arch, mesh)
    variables |= checkpoints.restore(mark, {"trainable": like})["trainable"]
    return Model(arch, variables, mesh, dtype, workdir / "model")


def _frozen_base(checkpoints: Checkpoints, arch: Architecture, mesh: Mesh) -> Variables:
    saved = checkpoints.state(BASE)
    stored = saved["dtypes"]["frozen"]
    like = abstract_variables(arch, stored, mesh, "training")["params"]
    if saved["format_version"] == 1:  # It kept the norms and biases in the type of the matrices.
        like = jax.tree.map(lambda weight: weight.update(dtype=stored), like)
    return checkpoints.restore(BASE, {"frozen": {"params": like}})["frozen"]["params"]


def resumed_student(config: Config, workdir: epath.Path, mark: CheckpointId, mesh: Mesh) -> Model:
    """Format version 1 did not spread the weights in their cells. Random ones and adapters never need it."""
    model, keys = restored(workdir, mark, mesh, compute_dtype(config)), config.model
    weights = {}
    if model.dtype == "bfloat16" and keys.name != SCRATCH and not keys.lora_rank:
        is_old = Checkpoints(workdir).state(mark)["format_version"] == 1
        weights = state.spread(model.variables, config.seed) if is_old else {}
    return state.with_weights(model, weights, changing=("lora" if keys.lora_rank else "params",))


def new_student(config: Config, described: epath.Path, mesh: Mesh) -> Model:
    dtype, keys = compute_dtype(config), config.model
    if keys.name == SCRATCH:
        model = scratch.random_model(described, config.seed, dtype, mesh)
    else:
        model = dataclasses.replace(load_model(keys.name, dtype, mesh=mesh), folder=described)
    return state.for_training(model, keys.lora_rank, keys.lora_alpha, config.seed)


def export(model: Model, folder: epath.PathLike, *, adapter: bool = False, base: str | None = None) -> None:
    """Writes a Hugging Face folder with the weights that a sampler would use. Every host must call it.

    A LoRA adapter is merged into the weights. With `adapter=True`, only the adapter is written, in PEFT's
    format, and `base` is recorded as the name of its base model.
    """
    model.check_alive()
    is_merged, folder = "lora" in model.variables, storage.absolute(folder)
    if model.dtype == "bfloat16" and not is_merged:
        model = state.with_weights(model, {"params": rounding.policy(model.variables["params"], model.dtype)})
    write_export(model, folder, adapter, base)
    if not adapter:
        document = {"dtype": "float32" if is_merged else model.dtype}
        with emptied_on_failure(folder):
            hosts.on_first(lambda: storage.write_document(folder / POLICY_FILE, document))
