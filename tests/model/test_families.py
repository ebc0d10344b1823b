"""Models with several kinds of layer, against transformers: through the trainer, and after export."""

import copy
import json
import warnings

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict

from agent_rl.errors import UsageError
from agent_rl.learning import packing, scoring
from agent_rl.model import Architecture, experts, export, load_pretrained, locate, make_mesh
from agent_rl.model.kinds import Attention, Kind, sections
from agent_rl.model.weights import base_weights
from tests.checkpoints import OTHER_FORMS, PATTERNED, reference_logprobs, reference_model, torch_logprobs
from tests.model.helpers import assert_close, edit_tensors, pack_logprobs, with_lora

IDS = np.random.default_rng(0).integers(96, size=150)
slow = pytest.mark.slow


def stored(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    "family", [f if f == "qwen3_5_moe" else pytest.param(f, marks=slow) for f in PATTERNED]
)
def test_the_trainer_and_both_exports_match_transformers(family, checkpoint_of, tmp_path):
    peft = pytest.importorskip("peft", reason="needs peft, to load the adapter")
    folder = checkpoint_of(family)
    base = load_pretrained(folder)
    plain = scoring.token_logprobs(with_lora(base, trained=False), IDS)
    assert_close(plain, reference_logprobs(folder, IDS))

    model = with_lora(base)
    tuned = scoring.token_logprobs(model, IDS)
    assert np.abs(tuned - plain).max() > 0.1
    export(model, tmp_path / "whole")
    assert_close(reference_logprobs(tmp_path / "whole", IDS), tuned)
    export(model, tmp_path / "adapter", adapter=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        adapted = peft.PeftModel.from_pretrained(reference_model(folder), tmp_path / "adapter")
    assert_close(torch_logprobs(adapted, IDS), tuned)


@slow
@pytest.mark.parametrize("family", OTHER_FORMS)
def test_the_other_forms_match_transformers(family, checkpoint_of):
    model = with_lora(load_pretrained(checkpoint_of(family)), trained=False)
    assert_close(scoring.token_logprobs(model, IDS), reference_logprobs(checkpoint_of(family), IDS))


@pytest.mark.parametrize(
    ("family", "unused"),
    [
        ("qwen3_moe", None),
        ("qwen3_5", "mtp.layers.0.self_attn.k_proj.weight"),
        ("gemma4_text", "model.layers.5.self_attn.k_proj.weight"),
        ("gemma4", None),
    ],
)
def test_an_export_holds_every_tensor_of_the_original(family, unused, copy_of, tmp_path):
    folder = copy_of(family)
    edit_tensors(folder, lambda saved: saved | ({unused: np.float16([[1, 2]])} if unused else {}))
    (folder / "processor_config.json").write_text("{}")
    export(load_pretrained(folder), tmp_path / "out")
    np.testing.assert_equal(stored(tmp_path / "out"), stored(folder))
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == family
    assert (tmp_path / "out/processor_config.json").exists() == (family in ("qwen3_5", "gemma4"))


def test_experts_load_alike_fused_or_apart_and_on_a_mesh(checkpoint_of, tmp_path):
    reference_model(checkpoint_of("qwen3_moe")).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in stored(tmp_path)
    assert "model.layers.1.mlp.experts.5.up_proj.weight" in stored(checkpoint_of("qwen3_moe"))
    fused, apart = (
        load_pretrained(tmp_path, mesh=make_mesh(1, 2, 4)),
        load_pretrained(checkpoint_of("qwen3_moe")),
    )
    jax.tree.map(np.testing.assert_array_equal, fused.variables, apart.variables)
    kernel = fused.variables["params"]["layers_1"]["experts_up"]["kernel"]
    assert kernel.addressable_data(0).size * 8 == kernel.size
    edit_tensors(tmp_path, lambda saved: saved | stored(checkpoint_of("qwen3_moe")))
    with pytest.raises(UsageError, match="are the same weight"):
        locate(tmp_path)


def forked_paths():
    """Forks at a chunk's edge and inside one, a token after another fork, and a second root."""
    rng = np.random.default_rng(1)
    paths = [np.append(0, rng.integers(96, size=100))]
    for parent, at, more in [
        (0, 64, 5),
        (0, 63, 70),
        (0, 30, 3),
        (3, 31, 9),
        (4, 33, 2),
        (2, 66, 20),
        (0, 1, 4),
    ]:
        paths.append(np.append(paths[parent][:at], (paths[parent][at] + 1 + np.arange(more)) % 96))
    return [*paths, np.append(1, rng.integers(96, size=12))]


@slow
@pytest.mark.parametrize(
    ("family", "sizes"),
    [("qwen3_5_moe_text", (1, 1, 1)), ("qwen3_5_moe_text", (1, 2, 4)), ("gemma4_text", (1, 1, 1))],
)
def test_a_packed_trees_loss_and_gradient_are_those_of_one_episode_at_a_time(family, sizes, copy_of):
    import torch

    folder, paths = copy_of(family), forked_paths()
    model = load_pretrained(folder, mesh=make_mesh(*sizes, jax.devices()[: np.prod(sizes)]))
    reference, expected = reference_model(folder), 0.0
    for module in reference.modules():  # torch would drop the true gradient of the padding id's embedding.
        module.padding_idx = None
    for ids in (torch.tensor(path)[None] for path in paths):
        loss = -(reference(ids).logits[0, :-1] / 0.7).log_softmax(-1).gather(-1, ids[0, 1:, None]).sum()
        loss.backward()
        expected += loss.item()
    for weight in reference.parameters():  # Loading them as weights brings the gradients into our layout.
        weight.data = weight.grad
    for name, constant in reference.named_buffers():
        constant *= not name.endswith("layer_scalar")
    reference.save_pretrained(folder)

    segments = [packing.Segment(np.int32(path), np.arange(1, len(path)), 0) for path in paths]
    (packed,) = packing.pack(segments, scoring.batch_rows(model.mesh), 256)
    distinct = {tuple(path[:length]) for path in paths for length in range(1, len(path))}
    assert packed.tokens == len(distinct) or scoring.batch_rows(model.mesh) > 1

    def loss(variables, pack):
        logp = pack_logprobs(variables, pack, 0.7, model.architecture)
        return -(logp * (packed.origins >= 0)).sum()

    with jax.set_mesh(model.mesh):
        value, gradient = jax.jit(jax.value_and_grad(loss))(
            model.variables, scoring.split_rows(packed.pack, model.mesh)
        )
    assert value == pytest.approx(expected, rel=1e-5)
    for path, wanted in flatten_dict(load_pretrained(folder).variables).items():
        assert_close(flatten_dict(gradient)[path], wanted, 1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize("ragged", [False, True])
def test_no_token_is_dropped_however_unevenly_the_router_chooses(ragged, monkeypatch):
    monkeypatch.setattr(experts, "has_ragged_product", lambda: ragged)
    rng = np.random.default_rng(0)
    shapes = [(1, 21, 8), (1, 21, 2), (5, 8, 6), (5, 8, 6), (5, 6, 8)]
    inputs = [rng.normal(size=shape).astype(np.float32) / 2 for shape in shapes]

    def grouped(chosen, x, shares, *kernels):
        return (experts.mixture(x, chosen, shares, kernels, jax.nn.silu, "float32") ** 2).sum()

    def plain(chosen, x, shares, gate, up, down):
        hidden = jax.nn.silu(x[:, :, None, None] @ gate[chosen]) * (x[:, :, None, None] @ up[chosen])
        return (((hidden @ down[chosen])[..., 0, :] * shares[..., None]).sum(axis=2) ** 2).sum()

    ours, theirs = (jax.jit(jax.value_and_grad(one, range(1, 6))) for one in (grouped, plain))
    for chosen in (np.tile([4, 1], (1, 21, 1)), rng.integers(5, size=(1, 21, 2))):
        jax.tree.map(assert_close, ours(chosen, *inputs), theirs(chosen, *inputs))


@pytest.mark.parametrize(
    ("pattern", "repeats"),
    [("aaaa", [1]), ("aaab" * 8, [8]), ("aab" * 3 + "ccd" * 4, [3, 4]), ("abbcbcb", [1, 1, 2])],
)
def test_a_pattern_is_run_in_order_with_each_period_compiled_once(pattern, repeats):
    found = sections(tuple(Kind(Attention(1, 2), ord(letter)) for letter in pattern))
    assert [section.repeats for section in found] == repeats
    order = [
        (layer, chr(stack.kind.mlp_width))
        for section in found
        for turn in range(section.repeats)
        for stack in section.stacks
        for layer in np.reshape(stack.layers, (section.repeats, -1))[turn]
    ]
    assert order == list(enumerate(pattern))


@pytest.mark.parametrize(
    ("family", "sparse"),
    [
        ("qwen3_moe", {"decoder_sparse_step": 2, "norm_topk_prob": True, "use_sliding_window": True}),
        ("qwen3_5_text", {"full_attention_interval": 2}),
        ("qwen3_5_moe_text", {}),
        ("gemma4_text", {"num_kv_shared_layers": 12}),
        ("gemma4_unified_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ],
)
def test_a_sparse_config_reads_as_transformers_completes_it(family, sparse):
    from transformers import AutoConfig

    complete = json.loads(AutoConfig.for_model(family, **copy.deepcopy(sparse)).to_json_string())
    assert Architecture.from_config({"model_type": family, **sparse}) == Architecture.from_config(complete)


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("qwen3_5", {"text_config": {}, "quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 32}, "'sliding_attention'"),
        ("qwen3_5_text", {"linear_num_value_heads": 24}, "linear_num_value_heads"),
        ("qwen3_5_text", {"partial_rotary_factor": 2}, "partial_rotary_factor"),
        ("qwen3_5_text", {"num_experts": 4}, "num_experts"),
        ("qwen3_5_moe_text", {"num_experts": 0}, "num_experts"),
        ("qwen3_moe", {"num_local_experts": 4}, "num_experts_per_tok"),
        ("qwen3_moe", {"norm_topk_prob": "false"}, "norm_topk_prob"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"05": {"sliding_window": 4}}}, "sliding_window in per_layer"),
        ("gemma4_text", {"per_layer_config": {"05": {"head_dim": 64}}}, "layers of one type"),
        ("gemma4_text", {"num_kv_shared_layers": 28}, "num_kv_shared_layers"),
        ("gemma4_text", {"num_hidden_layers": 7}, "last layer"),
        ("gemma4_text", {"vocab_size": 8}, "vocab_size_per_layer_input"),
        ("gemma4_unified_text", {"enable_moe_block": True}, "enable_moe_block"),
    ],
)
def test_what_cannot_be_computed_exactly_is_refused_by_name(family, settings, named):
    with pytest.raises(UsageError, match=named):
        Architecture.from_config({"model_type": family, **settings})


@pytest.mark.parametrize(
    ("settings", "billions"),
    [({"model_type": "qwen3_5_text"}, 9.0), ({"model_type": "qwen3_5_moe_text"}, 34.7)],
)
def test_the_default_sizes_are_those_of_the_published_models(settings, billions):
    weights = base_weights(Architecture.from_config(settings)).values()
    assert round(sum(np.prod(weight.shape) for weight in weights) / 1e9, 1) == billions


def test_quantised_experts_are_refused_though_the_config_does_not_say_so(copy_of):
    folder = copy_of("gemma4")
    edit_tensors(
        folder,
        lambda saved: {n: x.astype("i1" if "experts.down" in n else x.dtype) for n, x in saved.items()},
    )
    with pytest.raises(UsageError, match="experts.down_proj .* Use unquantised"):
        locate(folder)
