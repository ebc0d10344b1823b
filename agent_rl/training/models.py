"""Finds a model by name. A run folder counts wherever a Hugging Face name or folder does."""

import dataclasses

import jax
import jax.numpy as jnp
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
    product,
    read_architecture,
    shardings,
)
from agent_rl.store import folder, storage
from agent_rl.store.checkpoints import BASE, Checkpoints, Mark
from agent_rl.training import hints


def compute_dtype(config: Config) -> str:
    return default_dtype() if config.model.dtype == "auto" else config.model.dtype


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
    """Loads a Hugging Face model or a run, with its weights and products in `dtype`.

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
    params = jax.tree.map(lambda weight: weight.astype(dtype), model.variables["params"])
    return dataclasses.replace(model, variables=model.variables | {"params": params})


def student_architecture(described: epath.Path, config: Config) -> Architecture:
    arch = read_architecture(described)
    return dataclasses.replace(arch, lora_rank=config.model.lora_rank, lora_alpha=config.model.lora_alpha)


def restored(workdir: epath.Path, mark: Mark, mesh: Mesh, dtype: str) -> Model:
    """A run's student at a checkpoint, with its weights as they were stored."""
    arch, checkpoints = (
        student_architecture(workdir / "model", folder.read_config(workdir)),
        Checkpoints(workdir),
    )
    check_mesh(arch, mesh)
    stored = checkpoints.state(BASE)["dtypes"]["frozen"] if arch.lora_rank else "float32"
    like, variables = abstract_variables(arch, stored, mesh, "training"), {}
    if arch.lora_rank:
        variables = checkpoints.restore(BASE, {"frozen": {"params": like.pop("params")}})["frozen"]
    variables |= checkpoints.restore(mark, {"trainable": like})["trainable"]
    return Model(arch, variables, mesh, dtype, workdir / "model")


def new_student(config: Config, described: epath.Path, mesh: Mesh) -> Model:
    """The student before training. What is trained is float32, or small updates would round away."""
    arch, dtype = student_architecture(described, config), compute_dtype(config)
    key = jax.random.key(seeds.derive(config.seed, "weights") % 2**31)
    if config.model.name == SCRATCH:
        variables = {"params": init_params(arch, key, mesh)}
    else:
        variables = {
            "params": _merged(
                load_model(config.model.name, dtype if arch.lora_rank else "float32", mesh=mesh)
            )
        }
    if arch.lora_rank:
        variables["lora"] = init_lora(arch, key, mesh)
    return Model(arch, variables, mesh, dtype, described)


def _merged(model: Model) -> Variables:
    """The model's `params` with its adapter, if it has one, added in."""
    params, arch = model.variables["params"], model.architecture
    if "lora" not in model.variables:
        return params

    def merge(params: Variables, lora: Variables) -> Variables:
        layers = dict(params["layers"])
        for name, factors in lora["layers"].items():
            change = product("lir,lro->lio", factors["a"], factors["b"]) * (arch.lora_alpha / arch.lora_rank)
            kernel = layers[name]["kernel"]
            layers[name] = layers[name] | {"kernel": jnp.astype(kernel + change, kernel.dtype)}
        return params | {"layers": layers}

    return jax.jit(merge, out_shardings=shardings(params, model.mesh, "training"))(
        params, model.variables["lora"]
    )
