"""Ways to change a checkpoint, and to score it."""

import dataclasses
import json

import jax
import numpy as np
import safetensors.numpy

from agent_rl.learning.scoring import entry_logprobs
from agent_rl.model import init_lora, load_pretrained
from agent_rl.model.trees import tree_forward
from tests.checkpoints import SMALL
from tests.model.plain import plain_logprobs

# Four times the checkpoints' sliding window.
IDS = np.random.default_rng(0).integers(SMALL["vocab_size"], size=24)


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in without} | changes
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(change(tensors), folder / "model.safetensors", metadata={"format": "pt"})


def score(model, positions=None, **options):
    return np.asarray(plain_logprobs(model.variables, model.architecture, IDS, positions, **options))


def score_folder(folder, positions=None):
    return score(load_pretrained(folder), positions)


def with_lora(model, trained=True):
    """The model with an adapter, whose scale `alpha / rank` is not 1."""
    arch = dataclasses.replace(model.architecture, lora_rank=4, lora_alpha=6.0)
    lora, rng = init_lora(arch, jax.random.key(0), model.mesh), np.random.default_rng(0)
    for factors in [one for stack in lora.values() for one in stack.values()] if trained else ():
        b = rng.normal(0, 0.1, factors["b"].shape).astype(np.float32)
        factors["b"] = jax.make_array_from_callback(b.shape, factors["b"].sharding, b.__getitem__)
    return dataclasses.replace(model, architecture=arch, variables=model.variables | {"lora": lora})


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def pack_logprobs(variables, pack, temperature, arch):
    """The trainer's log-probability of each entry of a pack."""
    hidden = tree_forward(variables, arch, pack.tokens, pack.tree, pack.routes, "float32", "full")
    return entry_logprobs(hidden, variables, pack, temperature, arch, "float32")
