import dataclasses

import jax
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec

from agent_rl.errors import UsageError
from agent_rl.model import (
    Architecture,
    abstract_variables,
    check_mesh,
    init_params,
    load_pretrained,
    make_mesh,
    shardings,
)
from tests.checkpoints import SMALL, reference_logprobs
from tests.model.helpers import IDS, assert_close
from tests.model.plain import plain_logprobs

ARCH = Architecture.from_config({"model_type": "llama", **SMALL})


def test_eight_devices_match_transformers(checkpoint_of):
    folder, rows = checkpoint_of("qwen2"), np.stack([np.roll(IDS, shift) for shift in range(4)])
    model = load_pretrained(folder, mesh=make_mesh(2, 2, 2))
    with jax.set_mesh(model.mesh):
        ours = plain_logprobs(model.variables, model.architecture, rows)
    assert_close(ours, [reference_logprobs(folder, row) for row in rows])


def test_random_weights_do_not_depend_on_the_mesh():
    meshes = make_mesh(1, 1, 1, jax.devices()[:1]), make_mesh(2, 2, 2)
    jax.tree.map(np.testing.assert_array_equal, *(init_params(ARCH, jax.random.key(3), m) for m in meshes))


def test_the_optimisers_state_is_sharded_like_the_weights():
    mesh = make_mesh(2, 2, 2)
    variables = abstract_variables(dataclasses.replace(ARCH, lora_rank=2), "float32", mesh, "training")
    adam = shardings(jax.eval_shape(optax.scale_by_adam().init, variables), mesh, "training")
    assert adam.mu == adam.nu == jax.tree.map(lambda leaf: leaf.sharding, variables)
    assert adam.mu["params"]["layers"]["o_proj"]["kernel"].spec == PartitionSpec(None, "tensor", "fsdp")
    assert adam.count.is_fully_replicated


def test_the_sampling_copy_is_split_over_tensor_only():
    variables = abstract_variables(ARCH, "bfloat16", make_mesh(2, 2, 2), "sampling")
    assert {axis for leaf in jax.tree.leaves(variables) for axis in leaf.sharding.spec} == {None, "tensor"}


def test_one_axis_may_take_the_other_devices():
    assert dict(make_mesh(2, -1, 2).shape) == {"data": 2, "fsdp": 2, "tensor": 2}


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ((1, 3, 1), "does not fit 8 device"),
        ((-1, 16, 1), "does not fit 8 device"),
        ((-1, -1, 1), "at most one axis"),
        ((0, 1, 1), "positive sizes"),
        ((1, 1, 8), r"heads \(4\). Set tensor to a divisor of 4"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_with_the_cure(sizes, cause):
    with pytest.raises(UsageError, match=cause):
        check_mesh(ARCH, make_mesh(*sizes))
