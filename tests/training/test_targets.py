"""Which replies are taught, and how the preview and the report show that."""

import json
import re

import pytest

from agent_rl import Action, Start, ToolCall, UsageError
from agent_rl.analysis.report import write_report
from agent_rl.chat import Chat
from agent_rl.commands import main
from agent_rl.episode import Episode, Task, Turn
from agent_rl.learning import packing
from agent_rl.runs.training import train
from tests import small
from tests.chat.families import TOOLS, assistant, make_folder, results, tool, user
from tests.training.batches import sft_batches

WRONG, RIGHT = assistant("Eleven.") | {"weight": 0}, assistant("Six.")
HENS = {"messages": [user("Legs on three hens?"), WRONG, user("Count again."), RIGHT]}
BROKEN = assistant("", ToolCall("refund", error="cut", raw='{"order": '))


def written(folder, *records):
    lines = (record if isinstance(record, str) else json.dumps(record) for record in records)
    (folder / "logs.jsonl").write_text("\n".join(lines))
    return {"method": "sft", "sft__data": folder / "logs.jsonl", "env__shuffle": False}


@pytest.fixture
def taught(tmp_path):
    """The texts that the device reads and that it is asked to predict, in the first step."""

    def taught(family, **settings):
        config = small.config(**{"sft__batch_size": 1, "rollout__max_tokens": 4096} | settings)
        chat = Chat.load(make_folder(family, tmp_path))
        (batch,) = sft_batches(config, 1, chat)[1]
        (packed,) = packing.pack(batch.segments(batch.counted), 1, 8192)
        places = packed.origins[0]
        entries = packed.pack.entries[0][places >= 0][places[places >= 0].argsort()]
        assert len(entries) == batch.length
        ids = (packed.pack.tokens[0][: packed.tokens], packed.pack.targets.tokens[0][entries])
        return [chat.decode(some.tolist()) for some in ids]

    return taught


@pytest.mark.parametrize(("family", "thought"), [("qwen2_5", ""), ("qwen3", "<think>\n\n</think>\n\n")])
def test_a_reply_of_weight_0_is_read_and_not_predicted(family, thought, taught, tmp_path, caplog):
    record = {"messages": [*HENS["messages"], user("Sure?"), WRONG]}
    read, predicted = taught(family, **written(tmp_path, record))
    assert predicted == f"{thought}Six.<|im_end|>"
    assert read.count("Eleven.") == 1 and "Sure?" not in read and not caplog.text


@pytest.mark.parametrize(
    ("exchange", "cause"),
    [
        ([BROKEN, *results(BROKEN, "Error")], "a malformed call"),
        ([assistant('<tool_call>{"order": </tool_call>'), user("Error")], "a malformed call"),
        ([assistant("<think>Let me"), user("Error")], "a thought and nothing else"),
    ],
)
def test_a_broken_reply_is_masked_with_a_warning(exchange, cause, taught, tmp_path, caplog):
    record = {"tools": TOOLS, "messages": [user("Hi"), *exchange, RIGHT]}
    read, predicted = taught("qwen2_5", **written(tmp_path, record))
    assert predicted == "Six.<|im_end|>" and "Error" in read
    assert f"{cause}. That masks 1, the first in 'logs.jsonl:1'" in caplog.text


def test_data_with_every_reply_masked_is_refused(taught, tmp_path):
    with pytest.raises(UsageError, match="Masked, as its weight is 0: 1"):
        taught("tiny", **written(tmp_path, {"messages": HENS["messages"][:2]}))


def test_reasoning_that_the_template_drops_is_warned_of(taught, tmp_path, caplog):
    settings = written(tmp_path, {"messages": [user("Hi"), assistant("Six.", reasoning="Two each.")]})
    assert "Two each." in taught("qwen3", **settings)[1] and not caplog.text
    assert taught("qwen2_5", **settings)[1] == "Six.<|im_end|>" and "is not taught" in caplog.text


def test_an_unreadable_schema_costs_only_its_episode(taught, tmp_path, caplog):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"anyOf": [{}] * 20_000}}}]
    bad = Episode(Task("bad"), messages=[user("Hi"), assistant("No.")], tools=tools, turns=[Turn()])
    assert taught("tiny", **written(tmp_path, bad.to_record(), HENS))[1] == "Six.<|end|>"
    assert "more than 20,000 parts" in caplog.text


class Nested(small.Letters):
    def reset(self, task):
        to = {"type": "object", "required": True, "properties": {"zip": {"type": "string", "required": True}}}
        return Start(super().reset(task).messages, [tool("ship", required=[], to=to)])

    def expert(self):
        return Action("Done.") if self.shares else Action.from_message(BROKEN)


def test_an_environments_schema_is_read_and_its_experts_broken_call_masked(taught, caplog):
    read, predicted = taught("tiny", method="sft", env__name=f"{__name__}:Nested")
    assert "ship(to: {zip})" in read and predicted == "Done.<|end|>" and "malformed" in caplog.text


def test_the_preview_marks_the_targets_and_counts_the_rest(tmp_path, capsys):
    forged = {"messages": [user("⟦not this⟧ \x1b[2J"), RIGHT, user("x y " * 500), RIGHT]}
    too_long = {"messages": [user("x y " * 500), RIGHT]}
    settings = written(tmp_path, HENS, "{cut", forged, too_long, {"messages": [user("Hi")]}, HENS)
    assert main(["preview", "--episodes=2", *small.flags(**settings)]) == 0
    out = capsys.readouterr().out
    assert re.findall("⟦(.*?)⟧", out.partition("\n")[2]) == ["Six.<|end|>"] * 2
    assert "<|assistant|>Eleven.<|end|>" in out and r"\u27e6not this\u27e7 \x1b[2J" in out
    for line in (
        "1  bad lines skipped",
        "logs.jsonl:2)",
        "1  - it has no reply (first in logs.jsonl:5)",
        "2  - its weight is 0",
        "1  - episodes cut at rollout.max_tokens=128",
        "1  - episodes skipped. No target is within",
        "3  of them are taught",
    ):
        assert line in out


def test_the_preview_shows_the_expert_without_data(capsys):
    assert main(["preview", "--episodes=5", *small.flags()]) == 0
    assert capsys.readouterr().out.count("⟦hello<|end|>⟧") == 10


def test_a_run_trains_on_what_its_preview_and_its_report_mark(tmp_path, capsys):
    record = {"messages": [user("<script>alert(1)</script>"), *HENS["messages"][1:]]}
    settings, run = written(tmp_path, record) | {"steps": 1, "sft__batch_size": 1}, tmp_path / "run"
    main(["preview", *small.flags(**settings)])
    targets = int(re.search(r"(\d+) of \d+ tokens are targets", capsys.readouterr().out)[1])
    train(small.config(**settings), run)
    assert small.rows(run)[0]["action_tokens"] == targets

    html = (run / "report.html").read_text()
    assert re.findall("<mark>(.*?)</mark>", html) == ["marked", "Six.&lt;|end|&gt;"]
    assert "Eleven." in html and "<script>alert" not in html
    for damaged in ('{"episodes": [7]}', "[", None):
        (run / "targets.json").write_text(damaged) if damaged else (run / "targets.json").unlink()
        write_report([run], run / "report.html")
        html = (run / "report.html").read_text()
        assert 'id="targets"' not in html and ("targets.json" in html) == bool(damaged)
