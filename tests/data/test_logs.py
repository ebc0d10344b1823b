"""Reading logs in every format, however they were saved, and `agent-rl loops`."""

import gzip
import json
import random
import subprocess
import sys
import tracemalloc

import pytest

from agent_rl.commands import main
from agent_rl.data import json_stream
from agent_rl.data.logs import chat
from agent_rl.data.logs.reader import read_episodes
from agent_rl.errors import UsageError
from tests.analysis.made_up import append, episode, write_run
from tests.damage import damage

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Today's.", "parameters": SCHEMA}
CALLS = [{"name": "weather", "arguments": {"city": city}} for city in ("Zürich", "東京")]


def openai_call(call_id, call):
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}


def openai(first="call_a", second="call_b"):
    calls = [openai_call(first, CALLS[0]), openai_call(second, CALLS[1])]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": first, "content": "rain"},
        {"role": "tool", "tool_call_id": second, "content": "sun"},
        {"role": "assistant", "content": "Mixed."},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}


ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "tools": [{"name": "weather", "description": "Today's.", "input_schema": SCHEMA}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Weather?"}]},
        {
            "role": "assistant",
            "content": [
                {"type": "tool_use", "id": f"toolu_{i}", "name": "weather", "input": call["arguments"]}
                for i, call in enumerate(CALLS)
            ],
        },
        {
            "role": "user",
            "content": [  # Not in the order of the calls.
                {
                    "type": "tool_result",
                    "tool_use_id": "toolu_1",
                    "content": [{"type": "text", "text": "sun"}],
                },
                {"type": "tool_result", "tool_use_id": "toolu_0", "content": "rain"},
            ],
        },
        {"role": "assistant", "content": [{"type": "text", "text": "Mixed."}]},
    ],
}
SHAREGPT = {
    "system": "Be brief.",
    "tools": json.dumps([TOOL]),
    "conversations": [
        {"from": "human", "value": "Weather?"},
        {"from": "function_call", "value": json.dumps(CALLS)},
        {"from": "observation", "value": "rain"},
        {"from": "observation", "value": "sun"},
        {"from": "gpt", "value": "Mixed."},
    ],
}
HERMES = {
    "tools": [TOOL],
    "conversations": [
        {"from": "system", "value": "Be brief."},
        {"from": "human", "value": "Weather?"},
        {"from": "gpt", "value": "\n".join(f"<tool_call>\n{json.dumps(c)}\n</tool_call>" for c in CALLS)},
        {"from": "tool", "value": "<tool_response>rain</tool_response>\n<tool_response>sun</tool_response>"},
        {"from": "gpt", "value": "Mixed."},
    ],
}
EXPECTED = openai("c00000000", "c00000001")
RECORDS = [openai() | {"id": name} for name in "abc"]


def lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


@pytest.fixture
def read(tmp_path):
    """Saves text or bytes, and gives the episodes in it and the faults."""

    def read(content):
        path, faults = tmp_path / "log.jsonl", []
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        episodes = list(read_episodes(path, faults.append))
        return episodes, [fault.removeprefix(f"{path}:") for fault in faults]

    return read


@pytest.mark.parametrize("record", [openai(), ANTHROPIC, SHAREGPT, HERMES])
def test_every_format_gives_the_same_episode(read, record):
    [found], faults = read(lines([record]))
    assert (found.messages, found.tools, faults) == (EXPECTED["messages"], EXPECTED["tools"], [])
    assert found.messages[2] == next(found.exchanges())[0].to_message(0)
    assert [answers for _, answers in found.exchanges()] == [["rain", "sun"], []]


def test_one_sharegpt_observation_can_answer_several_calls(read):
    turns = SHAREGPT["conversations"]
    joined = [*turns[:2], {"from": "observation", "value": '["rain", "sun"]'}, turns[-1]]
    assert read(lines([SHAREGPT | {"conversations": joined}]))[0][0].messages == EXPECTED["messages"]


def test_our_episodes_come_back_whole(read):
    original = episode("a", False, looped=True, graded=True)
    assert read(lines([original.to_record() | {"stage": "grpo"}])) == ([original], [])


def test_reasoning_images_old_function_calls_and_malformed_calls(read):
    thinking = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "A cat."}]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "What?"}, {"type": "image", "source": {}}]},
        {"role": "assistant", "content": thinking},
        {"role": "assistant", "content": None, "function_call": {"name": "get", "arguments": '{"id": '}},
        {"role": "function", "name": "get", "content": "Bad JSON."},
    ]
    [found], _ = read(lines([messages]))
    (first, _), (second, answers) = found.exchanges()
    assert (found.messages[0]["content"], first.text, first.reasoning) == ("What?\n[image]", "A cat.", "Hm.")
    assert (second.calls[0].raw, answers) == ('{"id": ', ["Bad JSON."]) and second.calls[0].error


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({}, ("log.jsonl:1", False, 0, 0)),
        ({"id": 0, "success": "True"}, ("0", True, 1, 1)),
        ({"metadata": {"task_id": "t", "resolved": False, "score": "0.25"}}, ("t", False, 0, 0.25)),
        ({"completion": "The model's reply.", "success": True}, ("log.jsonl:1", True, 1, 1)),
    ],
)
def test_outcomes_are_read_where_a_log_has_them(read, fields, outcome):
    [found], _ = read(lines([openai() | fields]))
    assert (found.task.id, found.success, found.completion, found.reward) == outcome


SAVED = {
    "Windows": lines(RECORDS).replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lines(RECORDS).encode("utf-16"),
    "joined files": b"".join(lines([record]).encode("utf-8-sig") for record in RECORDS),
    "blank lines": "\n" + lines(RECORDS).replace("\n", "\n \n").rstrip(),
    "gzip": gzip.compress(lines(RECORDS).encode()),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "array of lines": "[\n" + ",\n".join(map(json.dumps, RECORDS)) + "\n]",
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped": json.dumps({"version": 2, "data": RECORDS}, indent=2),
    "bare lists": lines([openai()["messages"]] * 3),
    "array of bare lists": json.dumps([openai()["messages"]] * 3),
    "messages as text": lines([{"messages": json.dumps(openai()["messages"])}] * 3),
}


@pytest.mark.parametrize("chunk", [50, 2**20])
@pytest.mark.parametrize("name", SAVED)
def test_files_read_alike_however_they_were_saved(read, monkeypatch, name, chunk):
    monkeypatch.setattr(json_stream, "_CHUNK", chunk)
    episodes, faults = read(SAVED[name])
    assert ([found.messages for found in episodes], faults) == ([EXPECTED["messages"]] * 3, [])
    assert len({found.task.id for found in episodes}) == 3


@pytest.mark.parametrize("save", [lines, json.dumps, lambda messages: json.dumps(messages, indent=1)])
def test_a_file_of_messages_is_one_conversation(read, save):
    assert [found.messages for found in read(save(openai()["messages"]))[0]] == [EXPECTED["messages"]]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"messages": [', "not valid JSON"),
        (b'[{"role": "user", "conte', "not valid JSON"),
        (b"17", "not a conversation"),
        (b'{"messages": []}', "is empty"),
        (b'{"messages": ["hi"]}', "a list of objects"),
        (b'{"messages": [{"role": "narrator", "content": ""}]}', "the role 'narrator'"),
        (b'{"messages": [{"role": "user", "content": "caf\xe9"}]}', "not UTF-8"),
        (b'{"messages":' + b"[" * 100_000, "nested too deeply"),
        (json.dumps(episode("a", True).to_record() | {"format_version": 99}).encode(), "Upgrade"),
        (json.dumps(episode("a", True).to_record() | {"reward": "high"}).encode(), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_skipped(read, line, reason):
    good = lines([openai()["messages"]]).encode()
    episodes, faults = read(line + b"\n" + good + line + b"\n" + good)
    assert len(episodes) == 2
    assert [fault[:2] for fault in faults] == ["1:", "3:"] and all(reason in fault for fault in faults)


def test_a_cut_off_array_keeps_what_came_before(read):
    episodes, [fault] = read(json.dumps(RECORDS, indent=2)[:-50])
    assert len(episodes) == 2 and "the rest of the file is skipped" in fault


def test_a_cut_off_gzip_file_keeps_what_came_before(read):
    packed = gzip.compress(lines(openai() | {"id": i} for i in range(300)).encode())
    episodes, [fault] = read(packed[: len(packed) // 2])
    assert 50 < len(episodes) < 300 and "cut off" in fault


def test_limits(read, monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_RECORD_CHARACTERS", 2000)
    episodes, faults = read(lines([openai() | {"padding": "x" * 5000}, openai()]))
    assert (len(episodes), faults) == (1, ["1: longer than the limit of 2,000 characters"])
    with pytest.raises(UsageError, match="The first 1,000 lines"):
        read("a,b\n" * 5000)
    monkeypatch.setattr(chat, "MAX_EVENTS", 5)
    with pytest.raises(UsageError, match="more than 5 messages"):
        read(lines(openai()["messages"]))


def test_damaged_records_are_skipped_or_usable(tmp_path, capsys):
    draw = random.Random(0)
    originals = [openai(), ANTHROPIC, SHAREGPT, HERMES, episode("a", True).to_record()]
    append(tmp_path / "log.jsonl", *(damage(record, draw) for record in originals * 600))
    assert main(["loops", str(tmp_path), "--json"]) == 0
    counts = json.loads(capsys.readouterr().out)
    assert (
        counts["episodes"] + counts["bad_lines"] == 3000
        and min(counts["episodes"], counts["bad_lines"]) > 500
    )
    for found in read_episodes(tmp_path, lambda fault: None):
        assert all(isinstance(message["content"], str) for message in found.messages)
        assert len(list(found.exchanges())) == len(found.turns)


@pytest.mark.parametrize("save", [lines, json.dumps])
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, save):
    monkeypatch.setattr(json_stream, "_CHUNK", 10_000)
    (tmp_path / "log.json").write_text(save([openai() | {"padding": "x" * 10_000}] * 400), encoding="utf-8")
    tracemalloc.start()
    count = sum(1 for _ in read_episodes(tmp_path / "log.json", pytest.fail))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 400 and peak < 1_000_000  # The file has 4 MB.


def test_of_a_study_only_the_episodes_are_read(tmp_path):
    for seed in range(2):
        write_run(tmp_path / f"grpo/seed_{seed}", seed=seed, tasks=2)
    assert len(list(read_episodes(tmp_path, pytest.fail))) == 2 * 11 * 2


def test_the_command_counts_loops_and_bad_lines(tmp_path, capsys):
    path = tmp_path / "log.jsonl"
    append(path, episode("red \x1b[31m", False, looped=True).to_record(), "junk", ANTHROPIC, SHAREGPT, HERMES)
    assert main(["loops", str(path), "--json"]) == 0
    out, err = capsys.readouterr()
    expected = {"format_version": 1, "episodes": 4, "loop_rate": 0.25, "longest_run": 6, "bad_lines": 1}
    assert expected.items() <= json.loads(out).items() and f"{path}:2:" in err
    assert main(["loops", str(path)]) == 0
    assert r"6 x refund(id=71)  [red \x1b[31m]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("names", "message"), [([], "Name a log"), (["absent"], "There is no file"), (["."], "holds no episodes")]
)
def test_the_command_explains_bad_input(tmp_path, capsys, names, message):
    assert main(["loops", *(str(tmp_path / name) for name in names)]) == 2
    assert message in capsys.readouterr().err


def test_analysis_does_not_import_jax():
    code = "import sys, agent_rl.commands.loops, agent_rl.commands.report; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
