"""What a message means is read, or its record is refused. Nothing is guessed."""

import json

import pytest

from tests.data.made_up import ASK, SCHEMA, TIDE, call, calling, fault, only, outline, result, said

HULL, AYR = '{"port": "Hull"}', '{"port": "Ayr"}'
SPEC, OTHER = ({"name": "tide", "arguments": {"port": port}} for port in ("Hull", "Ayr"))
TAGGED = f"<tool_call>\n{json.dumps(SPEC)}\n</tool_call>"
USE = {"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "Hull"}}


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


def value(kind, text):
    return {"type": kind, "value": text}


@cases(
    {
        "reasoning": [said("Low.", reasoning="Hm.")],
        "a null before it": [said("Low.", reasoning_content=None, thinking="Hm.")],
        "details": [
            said("Low.", reasoning_details=[{"type": "reasoning.text", "text": "Hm.", "signature": "x"}])
        ],
        "LiteLLM": [said("Low.", thinking_blocks=[{"type": "thinking", "thinking": "Hm."}])],
        "tags": [said("<think>\nHm.\n</think>\n\nLow.")],
        "tags and key": [said("<think>Hm.</think>Low.", reasoning_content="Hm.")],
        "value blocks": [said([value("reasoning", "Hm."), value("text", "Lo"), value("text", "w.")])],
        "Mistral": [said([{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "Low."])],
        "Gemini": [{"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "Low."}]}],
        "Bedrock": [said([{"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"text": "Low."}])],
        "a role": [said("Hm.", "reasoning"), said("Low.")],
        "channels": [said("Hm.", channel="analysis"), said("Low.", channel="final")],
        "a wrapper": [{"message": said("Low.", "AI", reasoning="Hm.")}],
        "a whole response": [{"choices": [{"message": said("Low.", reasoning="Hm.")}]}],
    }
)
def test_reasoning_is_kept(tmp_path, case):
    assert outline(only(tmp_path, [ASK, *case])) == ["user: Tide?", "assistant: <Hm.> Low."]


@cases(
    {
        "args": [
            calling({"name": "tide", "args": {"port": "Hull"}, "id": "a", "type": "tool_call"}),
            result("low", "a"),
        ],
        "name as function": [calling({"function": "tide", "arguments": {"port": "Hull"}}), result("low")],
        "as text": [calling(json.dumps(call("Hull", "a"))), result("low", "a")],
        "all as text": [said("", tool_calls=json.dumps([SPEC])), said("low", "ipython")],
        "camel case": [said("", toolCalls=[call("Hull", "a")]), said("low", "toolResult", toolCallId="a")],
        "value blocks": [said([value("tool_call", json.dumps(SPEC))]), said([value("text", "low")], "tool")],
        "block and key": [calling(call("Hull", "a"), content=[USE]), result("low", "a")],
        "tags and key": [calling(call("Hull", "a"), content=TAGGED), result("low", "a")],
        "tags in a call's role": [said(TAGGED, "function_call"), said("low", "function-response")],
        "Gemini": [
            {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": {"port": "Hull"}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": "low"}}]},
        ],
        "Bedrock": [
            said([{"toolUse": {"toolUseId": "a", "name": "tide", "input": {"port": "Hull"}}}]),
            said([{"toolResult": {"toolUseId": "a", "content": [{"text": "low"}]}}], "user"),
        ],
        "Vercel": [
            said([{"type": "tool-call", "toolCallId": "a", "toolName": "tide", "input": {"port": "Hull"}}]),
            said([{"type": "tool-result", "toolCallId": "a", "output": value("text", "low")}], "tool"),
        ],
        "Harmony": [said(HULL, channel="commentary", recipient="functions.tide"), said("low", "tool")],
        "a server's tool": [
            said(
                [
                    USE | {"type": "mcp_tool_use"},
                    {"type": "mcp_tool_result", "tool_use_id": "a", "content": "low"},
                ]
            )
        ],
        "result in the call": [calling(SPEC | {"result": "low"})],
        "result in the reply": [calling(SPEC, tool_responses=[{"name": "tide", "response": "low"}])],
        "result as output": [calling(SPEC), {"role": "tool", "output": "low"}],
        "result as an error": [calling(SPEC), result("", error="low")],
    }
)
def test_a_call_is_read_in_any_form(tmp_path, case):
    assert outline(only(tmp_path, [ASK, *case]))[1:] == [f"assistant: tide{HULL}", f"tool: {HULL} low"]


BOTH = calling(call("Hull", "a"), call("Ayr", "b"))
NAMED = calling(call("Hull"), call("Ayr", name="wind"))


@cases(
    {
        "ids": [BOTH, result("high", "b"), result("low", "a")],
        "an id, then the rest": [BOTH, result("high"), result("low", "a")],
        "lists of ids": [BOTH, said("high", "tool", tool_call_ids=["b"]), said("low", "tool", id="a")],
        "one id twice": [
            calling(call("Hull", "a"), call("Ayr", "a")),
            result("low", "a"),
            result("high", "a"),
        ],
        "names": [NAMED, result("high", name="wind"), result("low", name="tide")],
        "names in tags": [
            NAMED,
            said("<tool_response>high</tool_response>", "tool", name="wind"),
            said("<tool_response>low</tool_response>", "tool", name="tide"),
        ],
        "one name for all": [NAMED, result("low", name="agent"), result("high", name="agent")],
        "order": [NAMED, result("low"), result("high")],
        "split replies": [
            calling(call("Hull", "a")),
            calling(call("Ayr", "b")),
            result("high", "b"),
            result("low", "a"),
        ],
        "split, without ids": [calling(SPEC), calling(OTHER), result("low"), result("high")],
        "ms-swift": [
            *(said(json.dumps(one), "tool_call") for one in (SPEC, OTHER)),
            result("low"),
            result("high"),
        ],
        "abutted": [BOTH, {"from": "observation", "value": "low\n</tool_response>\n<tool_response>\nhigh"}],
    }
)
def test_results_go_to_their_own_calls(tmp_path, case):
    assert outline(only(tmp_path, [ASK, *case]))[2:] == [f"tool: {HULL} low", f"tool: {AYR} high"]


def test_a_missing_result_does_not_shift_the_next_and_a_late_one_finds_its_call(tmp_path):
    start = [ASK, BOTH, result("high", "b"), calling(call("Rye", "c"))]
    assert outline(only(tmp_path, start))[2:4] == [f"tool: {HULL}", f"tool: {AYR} high"]
    found = outline(only(tmp_path, [*start, result("low", "a"), result("ebb", "c")]))
    assert (found[2], found[5]) == (f"tool: {HULL} low", 'tool: {"port": "Rye"} ebb')


def test_calls_without_results_stay_separate_replies(tmp_path):
    assert len(only(tmp_path, [ASK, *[calling(call("Hull", "a"))] * 3, result("low", "a")]).turns) == 3


def test_text_before_a_call_and_after_tagged_results_is_kept(tmp_path):
    answer = said("<tool_response>low</tool_response>Be quick.", "user")
    found = only(
        tmp_path, [ASK, said("Wait."), said(f"<think>Hm.</think>{json.dumps(SPEC)}", "tool_call"), answer]
    )
    assert outline(found)[1:] == [
        f"assistant: <Hm.> Wait. tide{HULL}",
        f"tool: {HULL} low",
        "user: Be quick.",
    ]


@pytest.mark.parametrize(
    "data", [[{"type": "ferry", "at": 9}], [{"type": "file", "path": "a"}], {"text": "x"}, []]
)
def test_what_a_tool_returns_stays_whole(tmp_path, data):
    assert json.loads(only(tmp_path, [ASK, calling(SPEC), result(data)]).messages[2]["content"]) == data


@pytest.mark.parametrize(
    ("key", "no", "yes"),
    [("weight", 0, 1), ("weight", "0", None), ("loss_weight", 0.0, 1.0), ("loss", False, True),
     ("loss_scale", 0, 1), ("train", "False", "True"), ("masked", True, False), ("mask", False, True)],
)  # fmt: skip
def test_a_reply_that_is_no_target_keeps_its_weight(tmp_path, key, no, yes):
    ask = ASK | {key: no}
    found = only(tmp_path, [ask, said("High.", **{key: no}), ask, said("Low.", **{key: yes})])
    assert outline(found)[1::2] == ["assistant: (masked) High.", "assistant: Low."]


@cases(
    {
        "block": ([said([{"type": "dance", "steps": 3}])], "the type 'dance'"),
        "text block": ([said([{"type": "text", "body": "Low."}])], "a text block has no text"),
        "misplaced block": ([said([USE], "user")], "cannot hold one"),
        "nameless call": ([calling({"id": "a", "arguments": {}})], "a call has no name"),
        "empty name": ([calling(call("Hull", name=""))], "a call has no name"),
        "arguments": ([calling({"name": "tide", "with": {"port": "Hull"}})], "unknown key 'with'"),
        "calls": ([said("Wait.", toolInvocations=[SPEC])], "unknown key 'toolInvocations'"),
        "text": ([{"role": "assistant", "utterance": "Low."}], "unknown key 'utterance'"),
        "reasoning": ([said("Low.", reasoning={"steps": "It is noon."})], "unknown key 'steps'"),
        "fraction": ([said("Low.", weight=0.5)], "the weight 0.5"),
        "spans": ([said("Low.", train_detail=[{"train": False}])], "weights for its parts"),
        "mask": ([said("Low.", mask=True)], "may mean either"),
        "foreign id": ([BOTH, result("low", "z")], "the call 'z', which is not open"),
        "foreign name": ([NAMED, result("low", name="moon")], "'moon', and no such call"),
        "an earlier id": (
            [BOTH, result("", "a"), calling(call("Rye", "c")), result("", "a")],
            "'a', which is not",
        ),
        "too many": ([calling(*[SPEC] * 1001), *[result("", name="x")] * 1001], "more than 1,000 calls"),
        "the user's call": ([said("", "user", tool_calls=[SPEC])], "a user message makes calls"),
    }
)
def test_what_is_not_understood_is_refused_with_its_cause(tmp_path, case):
    assert case[1] in fault(tmp_path, [ASK, *case[0]])


def test_notes_on_a_reply_do_no_harm(tmp_path):
    notes = {"id": "m1", "usage": {"tokens": 3}, "created_at": "noon", "annotations": [], "audio": None}
    found = only(tmp_path, [ASK, said("", **notes), ASK, said("I see. Low.", thought="I see.", cost="$1")])
    assert outline(found)[1::2] == ["assistant:", "assistant: I see. Low."]


@pytest.mark.parametrize(
    "reply", [said("tide(Hull", "function_call"), said("<tool_call>{'name'</tool_call>")]
)
def test_a_call_that_is_no_json_is_malformed(tmp_path, reply):
    [(action, answers)] = only(tmp_path, [ASK, reply, result("What?")]).exchanges()
    assert action.calls[0].error and answers == ["What?"]


def test_a_null_that_was_meant_stays(tmp_path):
    def arguments(messages, **fields):
        schema = {"type": "object", "properties": fields, "required": ["port"]}
        found = only(tmp_path, {"messages": messages, "tools": [{"name": "tide", "input_schema": schema}]})
        return found.messages[1]["tool_calls"][0]["function"]["arguments"]

    reply = calling({"name": "tide", "arguments": {"port": None, "day": None, "hour": 3.0}})
    fields = {"port": {"type": ["string", "null"]}, "day": {}, "hour": {"type": "integer"}}
    assert arguments([ASK, reply], **fields) == '{"port": null, "day": null, "hour": 3.0}'
    assert arguments([ASK | {"tool_calls": None}, reply], **fields) == '{"port": null, "hour": 3}'


SAME_TOOL = {"name": "tide", "description": "Looks."}


@cases(
    {
        "each as text": {"tools": [json.dumps(TIDE)]},
        "one alone": {"tools": TIDE},
        "Gemini": {"tools": [{"functionDeclarations": [TIDE["function"]]}]},
        "Bedrock": {"tools": [{"toolSpec": SAME_TOOL | {"inputSchema": {"json": SCHEMA}}}]},
        "MCP": {"tools": [SAME_TOOL | {"inputSchema": json.dumps(SCHEMA)}]},
        "in the system message": {"messages": [said("Hi.", "system", functions=json.dumps([TIDE])), ASK]},
    }
)
def test_tools_are_read_in_any_form(tmp_path, case):
    assert only(tmp_path, {"messages": [ASK]} | case).tools == [TIDE]


def test_a_tool_whose_schema_is_not_found_is_refused(tmp_path):
    assert "unknown key 'takes'" in fault(
        tmp_path, {"messages": [ASK], "tools": [SAME_TOOL | {"takes": SCHEMA}]}
    )
