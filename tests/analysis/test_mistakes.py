import dataclasses
import json

import pytest

from agent_rl import Action, Episode, Task, ToolCall, Turn, commands
from agent_rl.analysis.mistakes import cut
from agent_rl.analysis.statistics import summarize
from agent_rl.data.tasks import load_tasks
from agent_rl.rollout.prefix import exchanges


def conversation(names):
    """A call of each tool in `names`, answered with its name in capitals."""
    messages = [{"role": "user", "content": "Go."}]
    for index, name in enumerate(names):
        reply = Action(calls=(ToolCall(name),)).to_message(index)
        messages += [reply, {"role": "tool", "tool_call_id": f"c{index:05d}000", "content": name.upper()}]
    return messages


def episode(names, **fields):
    return Episode(
        **{"task": Task("t"), "messages": conversation(names), "turns": [Turn()] * len(names)} | fields
    )


def spelled(task):
    return task and "".join(action.calls[0].name + answers[0] for action, answers in exchanges(task))


@pytest.mark.parametrize(
    ("names", "kept"), [("abbbbcccc", "aAbB"), ("abcbcbcbc", "aAbBcC"), ("aabbbb", "aAaAbB"), ("abbb", None)]
)
def test_the_cut_is_just_before_the_first_repeat(names, kept):
    assert spelled(cut(episode(names))) == kept


def test_a_cut_leaves_out_the_prompts_examples_and_keeps_an_earlier_prefix():
    task = Task("t", prefix=conversation("xa")[3:])
    assert spelled(cut(episode("xabbbb", task=task, turns=[Turn()] * 4))) == "aAbB"


def test_the_command_writes_each_named_mistake_once(tmp_path, capsys):
    own = Task("own", {"level": 2}, "family", "secret")
    rows = [
        {"task_id": 7, "messages": conversation("abbbb")},
        {"task_id": 7, "messages": conversation("abbbbb")},
        {"task_id": 7, "messages": conversation("cccc")},
        {"task_id": 8, "messages": conversation("abc")},
        {"messages": conversation("aaaa")},
        episode("aaaa", task=own).to_record(),
    ]
    log, out = tmp_path / "log.jsonl", tmp_path / "new/stuck.jsonl"
    log.write_text("\n".join(map(json.dumps, rows)))
    assert commands.main(["loops", str(log), f"--tasks-out={out}", "--json"]) == 0
    counts = json.loads(capsys.readouterr().out)
    assert (counts["looped"], counts["tasks_written"], counts["unnamed_loops"]) == (5, 3, 1)
    tasks = load_tasks(str(out), "train", None)
    assert [spelled(task) for task in tasks] == ["aAbB", "cC", "aA"]
    assert [dataclasses.replace(task, prefix=[]) for task in tasks] == [Task("7"), Task("7"), own]

    before = log.read_text()
    assert commands.main(["loops", str(log), f"--tasks-out={log}"]) == 2
    assert "a new file" in capsys.readouterr().err and log.read_text() == before


def test_recovery_is_reported_apart():
    task = Task("t", prefix=conversation("a")[1:])
    replayed = [episode(names, task=task, success=names == "ab") for names in ("ab", "aaaa", "aaaa", "ac")]
    summary = summarize([episode("ab", success=True), *replayed])
    assert [summary[key] for key in ("success", "loop_rate", "recovery_rate", "relapse_rate")] == [
        1,
        0,
        0.25,
        0.5,
    ]
    assert summarize(replayed)["success"] == 0.25 and "recovery_rate" not in summarize([episode("ab")])
