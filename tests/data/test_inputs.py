"""The sample inputs in the folder of test data give their right results."""

import json

import pytest

from agent_rl import Action
from agent_rl.chat import Chat
from agent_rl.config import RolloutConfig
from agent_rl.data.logs.reader import read_episodes
from agent_rl.data.tasks import load_tasks
from agent_rl.rollout.recorded import tokenized
from tests.chat.families import make_folder
from tests.data.test_layouts import as_parquet


@pytest.fixture
def inputs(test_data):
    if not (test_data / "inputs").is_dir():
        pytest.skip("the folder in AGENT_RL_TEST_DATA has no inputs/")
    return test_data / "inputs"


def read(path):
    return list(read_episodes(path, pytest.fail))


@pytest.mark.parametrize(
    ("folder", "template"),
    [
        ("inline-think", "qwen3"),
        ("reasoning-field", "qwen3"),
        ("value-blocks", "qwen2_5"),
        ("xml-calls", "qwen2_5"),
        ("split-parallel-calls", "qwen2_5"),
        ("arrow-nulls", "qwen2_5"),
        ("schema-ref", "smollm2"),
    ],
)
def test_a_log_trains_on_the_tokens_of_its_plain_form(inputs, tmp_path, folder, template):
    chat = Chat.load(make_folder(template, tmp_path))
    found, plain = (
        tokenized(read(inputs / folder / name)[0], chat, RolloutConfig(max_tokens=10_000)).turns
        for name in ("data.jsonl", "plain.jsonl")
    )
    assert found == plain and plain and all(turn.tokens for turn in plain)


def test_weights_lists_responses_and_arguments(inputs):
    assert [m.get("weight") for m in read(inputs / "weight-zero")[0].messages] == [None, 0, None, None]
    assert [found.task.id for found in read(inputs / "two-lists")] == ["v", "t0", "t1", "t2"]
    [found] = read(inputs / "request-response")
    assert [action for action, _ in found.exchanges()] == [Action("5"), Action("4")]
    [found] = read(inputs / "langchain-args")
    assert [action.calls[0].arguments["id"] for action, _ in found.exchanges()] == [0, 1, 2, 3, 4]


def test_tasks(inputs, tmp_path):
    rows = inputs / "verl-parquet/rows.json"
    table = as_parquet(tmp_path / "rows.parquet", json.loads(rows.read_text()))
    expected = load_tasks(str(rows), "train", object)
    assert load_tasks(str(table), "train", object) == expected and len(expected) == 2
    path = inputs / "tsv-quotes/quotes.tsv"
    found = [[task.id, *task.data.values()] for task in load_tasks(str(path), "train", object)]
    assert found == [line.split("\t") for line in path.read_text().splitlines()[1:]]
