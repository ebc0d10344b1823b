"""Checkpoints as tools save them, and broken ones."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agent_rl.errors import UsageError
from agent_rl.model import load_pretrained, locate, make_mesh, tensors
from tests.checkpoints import reference_logprobs, reference_model
from tests.model.helpers import IDS, assert_close, edit_config, edit_tensors, score_folder

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def assert_same_weights(one, other):
    jax.tree.map(np.testing.assert_array_equal, one.variables, other.variables)


@pytest.fixture
def sharded(checkpoint_of, tmp_path):
    reference_model(checkpoint_of("llama")).save_pretrained(tmp_path / "sharded", max_shard_size="30KB")
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 2
    return tmp_path / "sharded"


def test_sharded_files_hold_the_same_weights_as_one(sharded, checkpoint_of):
    assert_same_weights(load_pretrained(sharded), load_pretrained(checkpoint_of("llama")))


def test_a_missing_shard_is_named(sharded):
    missing = max(sharded.glob("*.safetensors"))
    missing.unlink()
    with pytest.raises(UsageError, match=f"has no {missing.name}"):
        locate(sharded)


@pytest.mark.parametrize("stored", ["bfloat16", "float16"])
def test_half_precision_files_match_transformers(stored, copy_of):
    folder = copy_of("llama")
    edit_tensors(folder, lambda saved: {name: x.astype(jnp.dtype(stored)) for name, x in saved.items()})
    assert_close(score_folder(folder), reference_logprobs(folder, IDS))


@pytest.mark.parametrize("names", [[EMBEDDING, HEAD], [HEAD]])
def test_a_tied_model_may_hold_its_matrix_under_either_name_or_both(names, copy_of):
    folder = copy_of("qwen3")
    edit_tensors(folder, lambda saved: dict.fromkeys(names, saved.pop(EMBEDDING)) | saved)
    assert_close(score_folder(folder), reference_logprobs(folder, IDS))


def test_the_rope_constants_of_old_checkpoints_are_ignored(copy_of, checkpoint_of):
    folder = copy_of("llama")
    edit_tensors(folder, lambda saved: saved | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4)})
    assert_same_weights(load_pretrained(folder), load_pretrained(checkpoint_of("llama")))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(encoding, copy_of, checkpoint_of):
    path = copy_of("llama") / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert load_pretrained(path.parent).architecture == load_pretrained(checkpoint_of("llama")).architecture


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])
@pytest.mark.parametrize("sizes", [(2, 2, 2), (1, 8, 1)])
def test_a_mesh_gets_the_same_weights_from_small_reads(family, sizes, checkpoint_of, monkeypatch):
    whole = load_pretrained(checkpoint_of(family))
    monkeypatch.setattr(tensors, "_READ_BYTES", 700)
    monkeypatch.setattr(tensors, "_BLOCK_ROWS", 2)
    model = load_pretrained(checkpoint_of(family), mesh=make_mesh(*sizes))
    assert_same_weights(model, whole)
    params = model.variables["params"]
    for matrix in (params["embedding"], *(p["kernel"] for n, p in params["layers"].items() if "proj" in n)):
        assert matrix.addressable_data(0).size * sizes[1] * sizes[2] == matrix.size


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"tie_word_embeddings": True}, "Set tie_word_embeddings to false"),
        ("qwen3", {"tie_word_embeddings": False}, "lack the tensor lm_head.weight"),
        ("llama", {"num_hidden_layers": 4}, "lack the tensor model.layers.3"),
        ("llama", {"num_hidden_layers": 2}, "model.layers.2.* does not imply"),
        ("llama", {"vocab_size": 100}, r"shape \(96, 32\), but config.json implies \(100, 32\)"),
    ],
)
def test_weights_that_contradict_the_config_are_refused(family, changes, cause, copy_of):
    folder = copy_of(family)
    edit_config(folder, **changes)
    with pytest.raises(UsageError, match=cause):
        locate(folder)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-10], "damaged or truncated"),
        ("model.safetensors", lambda data: b"", "no valid safetensors header"),
        ("model.safetensors", lambda data: b"<!DOCTYPE html><title>Log in</title>", "no valid safetensors"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"I32"'), "unquantised"),
        ("config.json", lambda data: data[:-5], "Cannot read .* as JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
    ],
)
def test_a_damaged_file_is_refused_by_cause(name, damage, cause, copy_of):
    path = copy_of("llama") / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError, match=cause):
        locate(path.parent)


@pytest.mark.parametrize(
    ("name", "renamed", "cause"),
    [
        ("model.safetensors", "pytorch_model.bin", "only .bin weights"),
        ("model.safetensors", "other", "has no model.safetensors"),
        ("config.json", "adapter_config.json", "holds an adapter"),
        ("config.json", "other", "has no config.json"),
    ],
)
def test_a_folder_of_another_kind_is_refused_by_cause(name, renamed, cause, copy_of):
    folder = copy_of("llama")
    (folder / name).rename(folder / renamed)
    with pytest.raises(UsageError, match=cause):
        locate(folder)


def test_a_config_suffices_without_weights(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3"}))
    assert str(locate(tmp_path, weights=False)) == str(tmp_path)


def test_a_path_that_is_no_folder_is_never_looked_up_on_the_hub(checkpoint_of):
    for path in ("", "./absent", "/absent/model", checkpoint_of("llama") / "config.json"):
        with pytest.raises(UsageError, match="is not a folder. Give"):
            locate(path)


def test_a_mistyped_dtype_gets_the_nearest_match(checkpoint_of):
    with pytest.raises(UsageError, match="Did you mean 'bfloat16'"):
        load_pretrained(checkpoint_of("llama"), "bfloat")
