"""Finds a model by name. A run folder counts wherever a Hugging Face name or folder does."""

import dataclasses
import functools

import jax
from etils import epath
from jax.sharding import Mesh

from agent_rl import seeds
from agent_rl.config import SCRATCH, Config
from agent_rl.errors import UsageError, unknown
from agent_rl.model import (
    DTYPES,
    Architecture,
    Model,
    Variables,
    abstract_variables,
    check_mesh,
    default_dtype,
    init_lora,
    init_params,
    load_pretrained,
    locate,
    make_mesh,
    read_architecture,
    rounding,
)
from agent_rl.model.variables import merge_lora
from agent_rl.runs.store import folder
from agent_rl.data import storage
from agent_rl.runs.store.checkpoints import BASE, Checkpoints, CheckpointId
from agent_rl.methods import hints
from agent_rl.runs import inferred_dtype

POLICY_FILE = "policy.json"
"""In an export: the compute type in which it is the policy that was tested."""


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


def check_fit(name: str, described: epath.Path, config: Config, mesh: Mesh) -> None:
    """Refuses a model that the mesh cannot split, or whose context or cache is below the token cap."""
    arch = read_architecture(described)
    check_mesh(arch, mesh)
    keys, needed = "rollout.max_tokens", config.rollout.max_tokens
    if hints.in_use(config) or config.sft.skill_share:
        keys, needed = f"{keys} + teacher.max_hint_tokens", needed + config.teacher.max_hint_tokens
    if needed > arch.context:
        raise UsageError(f"{keys} is {needed}, but the context of {name} is {arch.context} tokens. Lower it.")
    if hints.shown_to_actor(config) and (config.rollout.cache_tokens or needed) < needed:
        raise UsageError(f"rollout.cache_tokens must hold {keys}, which is {needed}. Raise it.")


def load_model(
    name_or_folder: epath.PathLike,
    dtype: str = "float32",
    *,
    step: str | int = "best",
    mesh: Mesh | None = None,
) -> Model:
    """Loads a Hugging Face model or a run, with its matrices and products in `dtype`.

    A run gives the weights that it tested. Those of a bfloat16 run are rounded, also in float32.

    Args:
        name_or_folder: A hub name, a model's folder, or a run folder.
        dtype: `float32` or `bfloat16`.
        step: Of a run's last stage: `best`, `last`, or the number of a kept checkpoint.
        mesh: Where to shard it. By default it goes on one device.
    """
    path = storage.absolute(name_or_folder)
    if not folder.is_run(path):
        if step != "best":
            raise UsageError(
                f"{name_or_folder} is a model and no run folder, so it has no steps to choose from."
            )
        return load_pretrained(name_or_folder, dtype, mesh)
    if dtype not in DTYPES:
        raise unknown("dtype", str(dtype), DTYPES)
    mesh = mesh or make_mesh(1, 1, 1, jax.local_devices()[:1])
    model = restored(path, Checkpoints(path).choose(step), mesh, dtype)
    params = model.variables["params"]
    if not model.architecture.lora_rank and run_dtype(path, mesh) == "bfloat16":
        params = rounding.policy(params, "bfloat16")
    return dataclasses.replace(model, variables=model.variables | {"params": rounding.cast(params, dtype)})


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
    state = checkpoints.state(BASE)
    stored = state["dtypes"]["frozen"]
    like = abstract_variables(arch, stored, mesh, "training")["params"]
    if state["format_version"] == 1:  # It kept the norms and biases in the type of the matrices.
        like = jax.tree.map(lambda weight: weight.update(dtype=stored), like)
    return checkpoints.restore(BASE, {"frozen": {"params": like}})["frozen"]["params"]


def resumed_student(config: Config, workdir: epath.Path, mark: CheckpointId, mesh: Mesh) -> Model:
    """Format version 1 did not spread the weights in their cells, so that is done now."""
    model = restored(workdir, mark, mesh, compute_dtype(config))
    return _spread(model, config) if Checkpoints(workdir).state(mark)["format_version"] == 1 else model


def new_student(config: Config, described: epath.Path, mesh: Mesh) -> Model:
    """The student before training. What is trained is float32, or small updates would round away."""
    arch, dtype = student_architecture(described, config), compute_dtype(config)
    key = jax.random.key(seeds.derive(config.seed, "weights") % 2**31)
    if config.model.name == SCRATCH:
        variables = {"params": init_params(arch, key, mesh)}
    else:
        base = load_model(config.model.name, dtype, mesh=mesh)
        variables = {"params": merge_lora(base.variables, base.architecture, dtype)}
        del base  # Its unmerged matrices would stay on the devices.
    if arch.lora_rank:
        variables["lora"] = init_lora(arch, key, mesh)
    return _spread(Model(arch, variables, mesh, dtype, described), config)


def _spread(model: Model, config: Config) -> Model:
    """Random weights are spread already. So is an adapter, but for its zeros, whose cells have no width."""
    if model.dtype == "float32" or config.model.name == SCRATCH or config.model.lora_rank:
        return model
    params = rounding.spread(model.variables["params"], seeds.derive(config.seed, "cells") % 2**31)
    return dataclasses.replace(model, variables={"params": params})
