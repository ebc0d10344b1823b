import json

import numpy as np
import pytest

from agent_rl.chat import Chat
from agent_rl.commands import main
from agent_rl.learning.scoring import token_logprobs
from agent_rl.runs.models import load_model
from agent_rl.runs.training import train
from tests import checkpoints, small

MESSAGES = [{"role": "user", "content": "train 1"}]
IDS = list(range(5, 300, 13))


def export(run, out, *flags):
    assert main(["export", f"--workdir={run}", f"--out={out}", *flags]) == 0
    return out


def ours(run, step="best"):
    return np.asarray(token_logprobs(load_model(run, step=step), IDS))


def check_chat(run, out):
    transformers = pytest.importorskip("transformers")
    chat, tokenizer = Chat.load(run / "model"), transformers.AutoTokenizer.from_pretrained(out)
    ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert ids == chat.transcript().prompt(MESSAGES)[0]
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == list(chat.stop_ids)


def test_transformers_loads_a_run_from_scratch_at_any_step(small_run, tmp_path):
    for step in ("1", "last"):
        out = export(small_run, tmp_path / step, f"--step={step}")
        np.testing.assert_allclose(checkpoints.reference_logprobs(out, IDS), ours(small_run, step), atol=1e-4)
    assert np.abs(ours(small_run, 1) - ours(small_run, 3)).max() > 0.01
    check_chat(small_run, out)


def test_transformers_loads_a_lora_run_merged_and_as_an_adapter(small_run, tmp_path):
    peft = pytest.importorskip("peft", reason="peft is the reference for adapters")
    base, run = export(small_run, tmp_path / "base"), tmp_path / "run"
    train(
        small.config(method="sft", model__name=base, model__lora_rank=2, optimizer__learning_rate=1e-2), run
    )
    merged, adapter = export(run, tmp_path / "merged"), export(run, tmp_path / "adapter", "--adapter")
    expected = ours(run)
    assert np.abs(expected - ours(small_run)).max() > 0.01
    np.testing.assert_allclose(checkpoints.reference_logprobs(merged, IDS), expected, atol=1e-4)
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    model = peft.PeftModel.from_pretrained(checkpoints.reference_model(base), adapter)
    np.testing.assert_allclose(checkpoints.torch_logprobs(model, IDS), expected, atol=1e-4)
    check_chat(run, merged)
    check_chat(run, adapter)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--adapter"], "no adapter"),
        (["--step=first"], "best, last or one of 1, 2, 3"),
        (["--out={run}"], "not an empty folder"),
        (["--workdir={run}/model"], "no run folder"),
        (["--config.seed=1"], "and no more"),
    ],
)
def test_bad_input_is_refused(small_run, tmp_path, capsys, flags, message):
    flags = [f"--workdir={small_run}", f"--out={tmp_path / 'out'}", *(f.format(run=small_run) for f in flags)]
    assert main(["export", *flags]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("writer", ["safetensors.numpy.save", "agent_rl.data.storage._write_through"])
def test_an_export_can_be_tried_again_after_a_full_disk(writer, small_run, tmp_path, monkeypatch, capsys):
    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(writer, full)
        assert main(["export", f"--workdir={small_run}", f"--out={tmp_path}"]) == 2
    assert "No space left" in capsys.readouterr().err and not list(tmp_path.iterdir())
    assert (export(small_run, tmp_path) / "config.json").exists()
