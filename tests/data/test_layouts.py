"""Where a record keeps its conversation: in columns, beside a response, in a wrapper, or in Parquet."""

import json
import random
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from agent_rl.commands import main
from agent_rl.data import decision_records
from agent_rl.data.logs.reader import read_episodes
from agent_rl.errors import UsageError
from tests.analysis.made_up import episode
from tests.damage import damage
from tests.data.made_up import ASK, TIDE, call, calling, fault, only, outline, read, result, said

LOW, HIGH = said("Low."), said("High.")
CHAT = {"messages": [ASK, LOW]}
REQUEST = {"model": "m", "messages": [ASK]}
RESPONSE = {"choices": [{"message": LOW, "finish_reason": "stop"}]}
ANTHROPIC = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "Low."}]}
LAYOUTS = {
    "Alpaca": {"instruction": "Tide?", "input": "", "output": "Low."},
    "ms-swift": {"query": "Tide?", "response": "Low.", "rejected_response": "High."},
    "ms-swift's pairs": {"conversation": [{"human": "Tide?", "assistant": "Low."}]},
    "TRL": {"prompt": [ASK], "completion": [LOW]},
    "TRL's text": {"prompt": "Tide?", "completion": "Low."},
    "TRL's as JSON text": {"prompt": json.dumps([ASK]), "completion": json.dumps([LOW])},
    "TRL's preference": {"prompt": [ASK], "chosen": [LOW], "rejected": [HIGH]},
    "whole sides": {"prompt": "Tide?", "chosen": [ASK, LOW], "rejected": [ASK, HIGH]},
    "only sides": {"chosen": [ASK, LOW], "rejected": [ASK, HIGH]},
    "LLaMA-Factory's preference": {"conversations": [ASK], "chosen": LOW, "rejected": HIGH},
    "OpenAI's preference": {"input": REQUEST, "preferred_output": [LOW], "non_preferred_output": [HIGH]},
    "response": REQUEST | {"response": RESPONSE},
    "response as text": REQUEST | {"response": "Low."},
    "response as JSON text": {"request": json.dumps(REQUEST), "response": json.dumps(RESPONSE)},
    "response twice": CHAT | {"response": RESPONSE},
    "response about something else": CHAT | {"response": {"status": 200}},
    "response that repeats the request": {"inputs": REQUEST, "outputs": CHAT},
    "Anthropic": {"request": REQUEST, "response": ANTHROPIC},
    "a reply that the request began": {
        "request": {"messages": [ASK, said("Lo")]},
        "response": ANTHROPIC | {"content": "w."},
    },
    "OpenAI's batch": {"custom_id": "a", "body": REQUEST, "response": {"status_code": 200, "body": RESPONSE}},
    "Anthropic's batch": {"params": REQUEST, "result": {"type": "succeeded", "message": ANTHROPIC}},
    "columns": {"messages": {"role": ["user", "assistant"], "content": ["Tide?", "Low."]}},
    "another key": {"dialog": [ASK, LOW]},
    "a wrapper": {"trajectory": CHAT},
    "a wrapper of a list": {"conversations": [CHAT]},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_conversation(tmp_path, name):
    assert outline(only(tmp_path, LAYOUTS[name])) == ["user: Tide?", "assistant: Low."]


def test_alpaca_has_a_system_prompt_a_history_and_an_input(tmp_path):
    row = {"system": "Add.", "history": [["1+1", "2"]], "instruction": "Sum:", "input": "0+1", "output": "1"}
    expected = ["system: Add.", "user: 1+1", "assistant: 2", "user: Sum:\n0+1", "assistant: 1"]
    assert outline(only(tmp_path, row)) == expected
    assert not only(tmp_path, {"prompt": "0+1", "completion": "1"}).success


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK, HIGH, ASK], "completion": [LOW]},
        {"prompt": [ASK], "completion": [HIGH], "label": False},
        {"instruction": "Tide?", "output": "High.", "kto_tag": False},
        {"messages": [ASK, HIGH], "label": False},
        REQUEST | {"response": {"choices": [{"message": HIGH, "finish_reason": "length"}]}},
        REQUEST | {"response": HIGH | {"stop_reason": "max_tokens"}},
    ],
)
def test_replies_in_a_prompt_bad_examples_and_cut_replies_are_no_targets(tmp_path, row):
    assert [line for line in outline(only(tmp_path, row)) if "masked" in line] == [
        "assistant: (masked) High."
    ]


def test_each_choice_is_an_episode(tmp_path):
    episodes, _ = read(tmp_path, REQUEST | {"response": {"choices": [{"message": LOW}, {"message": HIGH}]}})
    assert [found.messages[-1] for found in episodes] == [LOW, HIGH]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"custom_id": "a", "response": {"body": RESPONSE}}, "without its request"),
        ({"request": REQUEST, "response": {"error": {"code": 429}}}, "the request failed"),
        (REQUEST | {"response": {"choices": [{"delta": {"content": "Lo"}}]}}, "no whole reply"),
        (REQUEST | {"got": RESPONSE}, "unknown key 'got'"),
        ({"sent": REQUEST, "got": RESPONSE}, "unknown key 'got'"),
        ({"prompt": [ASK], "generation": "Low."}, "under 'prompt'"),
        ({"chosen_messages": [ASK, LOW], "rejected_messages": [ASK, HIGH]}, "'rejected_messages'"),
        ({"instruction": "Tide?", "output": "Low.", "history": ["Hi."]}, "list of pairs"),
        ({"name": "Hull"}, "its keys are 'name'"),
    ],
)
def test_a_reply_is_never_dropped_in_silence(tmp_path, row, cause):
    assert cause in fault(tmp_path, row)


def test_a_wrapper_gives_all_its_lists_and_what_only_it_knows(tmp_path):
    episodes, faults = read(
        tmp_path, {"tools": [TIDE], "id": "set", "test": [CHAT], "train": [CHAT, 7, CHAT]}
    )
    assert [found.task.id for found in episodes] == ["log.jsonl:1", "log.jsonl:1#2", "log.jsonl:1#4"]
    assert all(found.tools == [TIDE] for found in episodes) and faults[0].startswith("1#3: ")
    found = only(tmp_path, {"task_id": "t", "resolved": True, "system": "Hi.", "run": CHAT})
    assert (found.task.id, found.success, found.messages[0]["content"]) == ("t", True, "Hi.")


def test_damaged_layouts_are_skipped_or_usable(tmp_path):
    draw = random.Random(0)
    episodes, faults = read(tmp_path, CHAT, *(damage(row, draw) for row in [*LAYOUTS.values()] * 80))
    assert min(len(episodes), len(faults)) > 300
    assert all(isinstance(message["content"], str) for found in episodes for message in found.messages)


def test_a_named_format_settles_a_record_that_has_two_shapes(tmp_path, capsys):
    row = {"request": {"messages": [said("Wind?", "user")]}, "query": "Tide?", "response": "Low."}
    assert outline(only(tmp_path, row))[0] == "user: Wind?"
    episodes, faults = read(tmp_path, row, {"query": "Tide?"}, format="alpaca")
    assert (outline(episodes[0])[0], faults) == ("user: Tide?", ["2: the row has no prompt or no reply"])
    assert main(["loops", str(tmp_path), "--format=ms-swift", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 1
    assert main(["loops", str(tmp_path), "--format=sharegtp"]) == 2
    assert "Did you mean 'sharegpt'" in capsys.readouterr().err


def as_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), path)
    return path


def through_parquet(folder, rows):
    as_parquet(folder / "log.parquet", rows)
    return list(read_episodes(folder / "log.parquet", pytest.fail))


def test_parquet_gives_the_episodes_of_json_lines(tmp_path):
    def row(name, field, value, as_blocks):
        schema = {"type": "object", "properties": {field: {"type": "object"}}}
        reply = calling({"id": "a", "function": {"name": name, "arguments": {field: value}}})
        messages = [ASK, reply, result("low", "a"), said("Low.", weight=0)]
        if as_blocks:
            use = {"type": "tool_use", "id": "a", "name": name, "input": {field: value}}
            answer = {"type": "tool_result", "tool_use_id": "a", "content": "low"}
            messages = [
                said([{"type": "text", "text": "Tide?"}], "user"),
                said([use]),
                said([answer], "user"),
            ]
        return {"id": name, "messages": messages, "tools": [{"name": name, "parameters": schema}]}

    for as_blocks in (False, True):
        rows = [row("tide", "at", {"port": "Hull"}, as_blocks), row("moon", "at", {"day": 3}, as_blocks)]
        rows.append(row("wind", "near", {"x": 1}, as_blocks))
        assert through_parquet(tmp_path, rows) == read(tmp_path, *rows)[0]
    mixed = [{"id": "a", "messages": [ASK, calling(call("Hull"))]}, {"id": "b"} | LAYOUTS["Alpaca"]]
    assert through_parquet(tmp_path, mixed) == read(tmp_path, *mixed)[0]


def test_our_episodes_and_decisions_come_back_from_parquet(tmp_path):
    episodes = [episode("a", False, looped=True), episode("b", True)]
    rows = [one.to_record() for one in episodes]
    for number, (one, row) in enumerate(zip(episodes, rows, strict=True)):
        one.metrics[f"m{number}"] = 1.0
        del row["task"]["data"]  # Parquet cannot hold an object without keys.
    assert through_parquet(tmp_path, rows) == episodes
    rows = [{"state": "s", "options": [one, "c"], "gold": "c", "teacher": {one: 1.0}} for one in "ab"]
    found = decision_records.read(as_parquet(tmp_path / "d.parquet", rows))
    assert [(one.options, one.teacher) for one in found] == [(["a", "c"], [1, 0]), (["b", "c"], [1, 0])]


def test_parquet_is_streamed_and_a_cut_off_file_is_named(tmp_path):
    path = as_parquet(tmp_path / "log.parquet", [CHAT | {"id": f"{i}" + "x" * 10_000} for i in range(1000)])
    tracemalloc.start()
    count = sum(1 for _ in read_episodes(tmp_path, pytest.fail))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 1000 and peak < 4_000_000  # The rows have 10 MB.
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UsageError, match="log.parquet:1: not Parquet, or damaged or cut off"):
        list(read_episodes(path, lambda fault: None))
