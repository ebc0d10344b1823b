"""Exported folders, as transformers and PEFT load them."""

import importlib
import json
import warnings

import pytest

from agent_rl.chat import Chat, train_tokenizer
from agent_rl.errors import UsageError
from agent_rl.model import export, load_pretrained, make_mesh
from tests.checkpoints import FAMILIES, reference_logprobs, reference_model, torch_logprobs
from tests.model.helpers import IDS, assert_close, score, score_folder, with_lora


@pytest.mark.parametrize("family", [*FAMILIES, "gemma3"])
def test_an_export_gives_transformers_the_same_scores(family, checkpoint_of, tmp_path):
    export(load_pretrained(checkpoint_of(family)), tmp_path / "out")
    expected = reference_logprobs(checkpoint_of(family), IDS)
    assert_close(reference_logprobs(tmp_path / "out", IDS), expected, 1e-6)
    assert_close(score_folder(tmp_path / "out"), expected)


@pytest.mark.parametrize(("family", "dtype"), [("qwen3", "bfloat16"), ("qwen2", "float32")])
def test_a_merged_adapter_matches_transformers(family, dtype, checkpoint_of, tmp_path):
    model = with_lora(load_pretrained(checkpoint_of(family), dtype))
    export(model, tmp_path)
    assert_close(reference_logprobs(tmp_path, IDS), score(model))
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float32"


@pytest.mark.parametrize("family", ["qwen2", "gemma3"])
def test_peft_loads_an_adapter_to_the_same_scores(family, checkpoint_of, tmp_path):
    peft = pytest.importorskip("peft", reason="needs peft, to load the adapter")
    model = with_lora(load_pretrained(checkpoint_of(family)))
    export(model, tmp_path, adapter=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        adapted = peft.PeftModel.from_pretrained(reference_model(checkpoint_of(family)), tmp_path)
    assert_close(torch_logprobs(adapted, IDS), score(model))
    # transformers finds the base by the name in the adapter's config.
    assert_close(reference_logprobs(tmp_path, IDS), score(model))


def test_a_large_model_on_a_mesh_is_written_in_several_files(checkpoint_of, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.import_module("agent_rl.model.export"), "SHARD_BYTES", 30_000)
    export(load_pretrained(checkpoint_of("llama"), mesh=make_mesh(2, 2, 2)), tmp_path)
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 2
    assert_close(reference_logprobs(tmp_path, IDS), reference_logprobs(checkpoint_of("llama"), IDS), 0)


def test_the_tokenizer_template_and_every_stop_id_go_with_the_weights(copy_of, tmp_path):
    from transformers import AutoTokenizer

    folder, messages = copy_of("llama"), [{"role": "user", "content": "Hello there"}]
    train_tokenizer(["Hello there"], 300, folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": 0, "_from_model_config": true}')
    export(load_pretrained(folder), tmp_path / "out")
    tokenizer, chat = AutoTokenizer.from_pretrained(tmp_path / "out"), Chat.load(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert ids == chat.transcript().prompt(messages)[0]
    assert reference_model(tmp_path / "out").generation_config.eos_token_id == [1, 0, 2]


def test_a_refused_export_changes_nothing(checkpoint_of, tmp_path):
    model = load_pretrained(checkpoint_of("llama"))
    (tmp_path / "notes.txt").write_text("Mine")
    for out, options, cause in [
        (tmp_path, {}, "not an empty folder"),
        (tmp_path / "notes.txt", {}, "not an empty folder"),
        (tmp_path / "notes.txt/out", {}, "Cannot write"),
        (tmp_path / "new", {"adapter": True}, "without LoRA"),
    ]:
        with pytest.raises(UsageError, match=cause):
            export(model, out, **options)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes.txt", "Mine")]
