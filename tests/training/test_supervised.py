import json

import numpy as np
import pytest

from agent_rl import UsageError
from agent_rl.commands import main
from agent_rl.rollout.policies import ExpertPolicy, Job
from agent_rl.runs.models import load_model
from agent_rl.runs.tasks import open_environments
from agent_rl.runs.training import train
from tests import small
from tests.training.batches import sft_batches

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
FORMS = {
    "openai": {
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
        "messages": [
            {"role": "user", "content": "Cold?"},
            {
                "role": "assistant",
                "tool_calls": [{"id": "1", "function": CALL | {"arguments": '{"city":"Oslo"}'}}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "minus five"},
            {"role": "assistant", "content": "Yes."},
        ],
    },
    "anthropic": {
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Cold?"}]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": "minus five"}],
            },
            {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]},
        ],
    },
    "sharegpt": {
        "tools": json.dumps([{"name": "weather", "parameters": SCHEMA}]),
        "conversations": [
            {"from": "human", "value": "Cold?"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "minus five"},
            {"from": "gpt", "value": "Yes."},
        ],
    },
}


def chat_log(*texts, first=0):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts, first)]}


@pytest.fixture
def lessons(tmp_path):
    """Gives the chat, and the episodes and metrics of the first steps on some records."""

    def make(records, steps=1, **changes):
        lines = (record if isinstance(record, str) else json.dumps(record) for record in records)
        (tmp_path / "logs.jsonl").write_text("\n".join(lines))
        settings = {"sft__data": tmp_path / "logs.jsonl", "sft__batch_size": 1, "env__shuffle": False}
        config = small.config(method="sft", **settings | changes)
        chat, batches = sft_batches(config, steps)
        return chat, [batch.episodes[0] for batch in batches]

    return make


def test_each_form_of_log_trains_on_the_same_tokens_and_only_on_replies(lessons):
    chat, episodes = lessons(FORMS.values(), steps=3)
    assert episodes[0].turns == episodes[1].turns == episodes[2].turns
    call, answer = episodes[0].turns
    assert str(chat.transcript(episodes[0].tools).reply(call.tokens).calls[0]) == 'weather(city="Oslo")'
    assert chat.decode(answer.tokens[:-1]) == "Yes." and answer.tokens[-1] in chat.stop_ids
    assert "minus five" in chat.decode(answer.context)


def test_untidy_logs_cost_only_their_own_lines(lessons, caplog):
    records = [
        "{cut off",
        chat_log("no reply"),
        chat_log("half \ud83d", "of \ud83d"),
        chat_log("Welcome!", "Hi", "Hello", first=1),
        chat_log("x y " * 500, "too long"),
        chat_log("a", "fits", "x y " * 500, "does not"),
    ]
    chat, episodes = lessons(records, steps=4)
    replies = [[chat.decode(turn.tokens[:-1]) for turn in episode.turns] for episode in episodes]
    assert replies == [["of ?"], ["Hello"], ["fits"], ["fits"]]
    assert "logs.jsonl:1" in caplog.text


@pytest.mark.parametrize(
    ("record", "message"),
    [(chat_log("no reply"), "no episode with"), (chat_log("x y " * 500, "a"), "max_tokens=128")],
)
def test_logs_with_nothing_to_learn_are_refused(lessons, record, message):
    with pytest.raises(UsageError, match=message):
        lessons([record])


def test_held_out_episodes_are_refused(tmp_path):
    out = tmp_path / "test.jsonl"
    assert main(["evaluate", "--policy=expert", f"--out={out}", *small.flags(eval__max_test_tasks=2)]) == 0
    with pytest.raises(UsageError, match="held-out task 'test0'"):
        train(small.config(method="sft", sft__data=out, eval__max_test_tasks=2), tmp_path / "run")


def test_a_collected_file_teaches_what_the_live_expert_does(tmp_path):
    out = tmp_path / "expert.jsonl"
    assert main(["collect", "--policy=expert", f"--out={out}", *small.flags()]) == 0
    train(small.config(method="sft"), tmp_path / "live")
    train(small.config(method="sft", sft__data=out), tmp_path / "file")
    live, file = (small.flat(load_model(tmp_path / name).variables) for name in ("live", "file"))
    np.testing.assert_array_equal(live, file)
    assert small.rows(tmp_path / "file")[1]["loss"] < small.rows(tmp_path / "file")[0]["loss"]


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize("error_free", [False, True])
def test_error_free_fills_batches_with_episodes_that_met_no_error(tmp_path, from_file, error_free):
    data = {"sft__data": tmp_path / "desk.jsonl"} if from_file else {}
    settings = {"env__name": "desk", "rollout__max_turns": 6, "rollout__max_tokens": 1024}
    config = small.config(method="sft", sft__error_free=error_free, sft__batch_size=8, **settings | data)
    with open_environments(config) as envs:
        played = envs.play([Job(task) for task in envs.tasks["train"][:40]], ExpertPolicy())
        (tmp_path / "desk.jsonl").write_text("\n".join(json.dumps(e.to_record()) for e in played))
    episodes = [episode for batch in sft_batches(config, 2)[1] for episode in batch.episodes]
    assert len({episode.task.id for episode in episodes}) == 16
    assert any("Error" in str(episode.messages) for episode in episodes) != error_free
