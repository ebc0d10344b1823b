"""Current families and their settings, as a client or a run meets them."""

import pytest

import agent_rl
from agent_rl.chat.json_calls import JsonList
from agent_rl.commands import main
from tests import small
from tests.chat.families import TOOLS, user


def test_gemma_4s_thought_is_streamed_apart_from_its_text(serve):
    client, _ = serve(["<|channel>thought\nHm, a greeting.\n<channel|>Hello."], family="gemma4_v10")
    chunks = client.chat.completions.create(model="any", messages=[user("Hi")], stream=True)
    deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks]
    texts = ["".join(delta.get(key) or "" for delta in deltas) for key in ("reasoning_content", "content")]
    assert texts == ["Hm, a greeting.", "Hello."]


@pytest.mark.parametrize(
    ("family", "replies"),
    [
        ("gemma4_v10", ["No.", "order:7}<tool_call|>"]),
        ("qwen3_5_nothink", ["No.", "order>\n7\n</parameter>\n</function>"]),
    ],
)
def test_a_demanded_call_is_begun_in_the_familys_syntax(serve, family, replies):
    client, _ = serve(replies, family=family, max_tokens=2048)
    choice = {"type": "function", "function": {"name": "refund"}}
    reply = client.chat.completions.create(
        model="any", messages=[user("Hi")], tools=TOOLS, tool_choice=choice
    )
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("refund", '{"order": 7}')


@pytest.mark.slow
def test_a_run_trains_and_is_tested_with_its_tool_syntax_and_cutoffs(tmp_path, monkeypatch):
    listed, listing = [], JsonList.listing
    monkeypatch.setattr(JsonList, "listing", lambda self: listed.append(1) or listing(self))
    keys = {"method": "sft", "steps": 1, "env__name": "desk", "sft__batch_size": 1}
    keys |= {"model__tool_syntax": "json_list", "rollout__max_tokens": 2048, "rollout__max_reply_tokens": 128}
    agent_rl.train(small.config(**keys), tmp_path / "run")
    assert small.rows(tmp_path / "run")[0]["episode_tokens"] > 700
    listed.clear()
    flags = [f"--model={tmp_path / 'run'}", "--config.eval.max_test_tasks=1", "--config.eval.top_k=1"]
    assert main(["evaluate", *flags, f"--out={tmp_path / 'played.jsonl'}"]) == 0
    cut, greedy = small.rows(tmp_path, "played.jsonl")
    assert listed and cut["messages"] == greedy["messages"]
