"""Providers' own forms, logs with few keys, and plain logs whose other keys recall some format."""

import pyarrow
import pyarrow.parquet
import pytest

from agent_rl.data.logs.reader import read_episodes
from tests.data.agent_logs import (
    HULL,
    LEITH,
    SCHEMA,
    TIDE,
    TOOLS,
    conversations,
    messages,
    read,
    reply,
    result,
    system,
    user,
)

ASK, NOON = user("Tide?"), reply("Noon.")
CHAT = {"system": "Be brief.", "messages": [ASK, NOON]}
WHOLE = [system("Be brief."), ASK, NOON]
CACHE = {"cachePoint": {"type": "default"}}


def parts(role, *blocks, key="parts"):
    return {"role": role, key: list(blocks)}


def content(role, *blocks):
    return parts(role, *blocks, key="content")


GEMINI = {
    "systemInstruction": {"parts": [{"text": "Be brief."}]},
    "tools": [{"functionDeclarations": [TIDE | {"parameters": SCHEMA | {"type": "OBJECT"}}]}],
    "contents": [
        parts("user", {"text": "Tide?"}),
        parts("model", {"text": "Hm.", "thought": True}, {"functionCall": {"name": "tide", "args": HULL[1]}}),
        parts("user", {"functionResponse": {"name": "tide", "response": {"at": 12}}}),
    ],
    "response": {"candidates": [{"content": parts("model", {"text": "Noon."}, {"thoughtSignature": "x"})}]},
}
BEDROCK = {
    "system": [{"text": "Be brief."}, CACHE],
    "toolConfig": {
        "tools": [{"toolSpec": TIDE | {"parameters": None, "inputSchema": {"json": SCHEMA}}}, CACHE]
    },
    "messages": [
        content("user", {"guardContent": {"text": {"text": "Tide?"}}}),
        content(
            "assistant",
            {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "x"}}},
            {"toolUse": {"toolUseId": "1", "name": "tide", "input": HULL[1]}},
        ),
        content("user", {"toolResult": {"toolUseId": "1", "content": [{"json": {"at": 12}}]}}, CACHE),
    ],
    "response": {
        "output": {"message": content("assistant", {"citationsContent": {"content": [{"text": "Noon."}]}})}
    },
}
OUTPUT = {"type": "json", "value": {"at": 12}, "providerOptions": {}}
VERCEL = {
    "system": "Be brief.",
    "tools": TOOLS,
    "messages": [
        ASK,
        content(
            "assistant",
            {"type": "reasoning", "text": "Hm."},
            {"type": "tool-call", "toolCallId": "1", "toolName": "tide", "input": HULL[1]},
        ),
        content("tool", {"type": "tool-result", "toolCallId": "1", "toolName": "tide", "output": OUTPUT}),
        NOON,
    ],
}


@pytest.mark.parametrize("record", [GEMINI, BEDROCK, VERCEL])
def test_each_provider_gives_the_same_episode(tmp_path, record):
    (episode,), faults = read(tmp_path, record)
    expected = [system("Be brief."), ASK, reply("", HULL, thought="Hm."), result('{"at": 12}'), NOON]
    assert messages(episode) == expected and episode.tools == TOOLS and not faults


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASK], "response": {"output": {"message": NOON}, "stopReason": "max_tokens"}},
        {"messages": [ASK], "response": {"candidates": [{"content": NOON, "finishReason": "MAX_TOKENS"}]}},
        {"messages": [ASK], "response": {"message": NOON, "done_reason": "length"}},
        {"prompt": [ASK], "completion": [NOON], "label": 0},
    ],
)
def test_cut_replies_and_bad_examples_are_no_targets(tmp_path, record):
    assert conversations(tmp_path, record) == [[ASK, reply("Noon.", weight=0)]]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [ASK, parts("model", {"executableCode": {"code": "1"}})]}, "'executableCode'"),
        ({"messages": [ASK, NOON, ASK], "model_response": "Six."}, "unknown key 'model_response'"),
        ({"messages": [ASK], "output": "Noon."}, "unknown key 'output'"),
        ({"inputs": {"messages": [[ASK]]}, "outputs": {"generations": [[{"text": "Noon."}]]}}, "'outputs'"),
    ],
)
def test_what_may_be_a_reply_is_not_lost_in_silence(tmp_path, record, cause):
    episodes, (fault,) = read(tmp_path, record)
    assert not episodes and cause in fault


@pytest.mark.parametrize(
    "record",
    [
        CHAT | {"trajectory": [{"action": "a", "observation": "o", "response": "r"}]},
        CHAT | {"type": "event_msg", "payload": {}},
        CHAT | {"record_type": "state"},
        CHAT | {"task": "t", "traces": [{"span": 1}]},
        CHAT | {"epoch": 1, "target": "Noon."},
        CHAT | {"task_id": 1, "reward_info": {}},
        CHAT | {"chosen": reply("Six.")},
        CHAT | {"messages": [ASK, NOON | {"channel": "web", "recipient": "guest"}]},
        CHAT | {"tools": [{"name": "tide", "tags": ["sea"]}]},
        {"eval": {"task": "tides"}, "results": [CHAT]},
        {"prompt": "v2", "output": "out.json", "data": [CHAT]},
        {"tools": ["tide"], "data": [CHAT]},
    ],
)
def test_other_keys_do_not_change_a_plain_conversation(tmp_path, record):
    assert conversations(tmp_path, record) == [WHOLE]


def test_a_stray_event_does_not_claim_a_file_of_conversations(tmp_path):
    episodes, faults = read(tmp_path, {"type": "system", "subtype": "init"}, CHAT, CHAT)
    assert list(map(messages, episodes)) == [WHOLE, WHOLE] and len(faults) == 1


def test_parameters_may_be_listed_by_name(tmp_path):
    listed = [{"name": "port", "type": "string", "required": "true"}]
    (episode,), _ = read(tmp_path, CHAT | {"tools": [TIDE | {"parameters": listed}]})
    assert episode.tools[0]["function"]["parameters"] == SCHEMA | {"required": ["port"]}


def event(role, *blocks, **keys):
    return {"type": role, "message": content(role, *blocks), **keys}


def test_claude_code_joins_a_reply_without_ids_and_reads_references_to_tools(tmp_path):
    found = [{"type": "image", "source": {"data": "AAAA"}}, {"type": "tool_reference", "tool_name": "moon"}]
    events = [
        event("user", {"type": "text", "text": "Tide?"}),
        event("assistant", {"type": "tool_use", "id": "1", "name": "tide", "input": HULL[1]}),
        event("assistant", {"type": "tool_use", "id": "2", "name": "tide", "input": LEITH[1]}),
        event("user", {"type": "tool_result", "tool_use_id": "2", "content": "six"}),
        event("user", {"type": "tool_result", "tool_use_id": "1", "content": found}),
        event("assistant", {"type": "text", "text": "Noon."}),
    ]
    expected = [ASK, reply("", HULL, LEITH), result("[image]\nmoon"), result("six"), NOON]
    assert conversations(tmp_path, *events) == [expected]


def test_the_tail_of_a_session_is_read_and_not_taught(tmp_path):
    asked = event("user", {"type": "text", "text": "Tide?"}, uuid="b", parentUuid="a")
    said = event("assistant", {"type": "text", "text": "Noon."}, uuid="c", parentUuid="b")
    assert conversations(tmp_path, asked, said) == [[ASK, reply("Noon.", weight=0)]]


HANDS = [
    {"id": 0, "source": "user", "action": "message", "args": {"content": "Tide?"}},
    {"id": 1, "source": "agent", "action": "message", "args": {"content": "Noon."}},
]
ITEMS = [{"type": "response_item", "payload": message} for message in (ASK, NOON)]


@pytest.mark.parametrize(
    ("values", "count"),
    [
        (HANDS * 2, 2),
        ([ITEMS[0], {"type": "token_count"}, ITEMS[1]], 1),
        ([{"steps": [{"source": "user", "message": "Tide?"}, {"source": "agent", "message": "Noon."}]}], 1),
        ([{"type": "HumanMessage", "content": "Tide?"}, {"type": "AIMessage", "content": "Noon."}], 1),
        ([ASK | {"parentUuid": None}, NOON | {"parentUuid": "a"}], 1),
    ],
)
def test_logs_with_few_keys(tmp_path, values, count):
    assert conversations(tmp_path, *values) == [[ASK, NOON]] * count


def test_swe_agent_gives_a_thought_its_command(tmp_path):
    step = {"thought": "Let me make it.", "action": "make", "observation": "no rule"}
    said = {"role": "assistant", "content": step["thought"], "thought": step["thought"], "action": "make"}
    expected = [ASK, reply("Let me make it.\n```\nmake\n```")]
    assert conversations(tmp_path, {"trajectory": [step], "history": [ASK, said]}) == [expected]


@pytest.mark.parametrize("key", ["additional_kwargs", "provider_specific_fields"])
def test_reasoning_and_calls_may_be_in_an_inner_object(tmp_path, key):
    inner = {"reasoning_content": "Hm.", "tool_calls": [{"name": "tide", "arguments": HULL[1]}]}
    found = conversations(tmp_path, {"messages": [ASK, reply("Wait.") | {key: inner}]})
    assert found == [[ASK, reply("Wait.", HULL, thought="Hm.")]]


CALLS = [HULL, ("moon", {"day": 3})]


def calls(name, arguments, **keys):
    return [{name: tool, arguments: values, **keys} for tool, values in CALLS]


@pytest.mark.parametrize(
    "rows",
    [
        [
            event("user", {"type": "text", "text": "Tide?"}),
            event("assistant", *calls("name", "input", type="tool_use")),
        ],
        [
            {
                "steps": [
                    {"source": "user", "message": "Tide?"},
                    {"source": "agent", "tool_calls": calls("function_name", "arguments")},
                ]
            }
        ],
        [
            {
                "epoch": 1,
                "target": "",
                "messages": [
                    ASK,
                    {"role": "assistant", "tool_calls": calls("function", "arguments"), "source": "input"},
                ],
            }
        ],
        [
            {
                "messages": [
                    {"type": "human", "content": "Tide?"},
                    {"type": "ai", "tool_calls": calls("name", "args")},
                ]
            }
        ],
    ],
)
def test_an_agents_log_in_parquet_has_no_arguments_of_other_calls(tmp_path, rows):
    pyarrow.parquet.write_table(
        pyarrow.Table.from_struct_array(pyarrow.array(rows)), tmp_path / "log.parquet"
    )
    (episode,) = read_episodes(tmp_path, pytest.fail)
    assert messages(episode)[1]["tool_calls"] == CALLS
