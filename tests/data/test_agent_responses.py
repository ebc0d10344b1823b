import json

import pytest

from tests.data.agent_logs import (
    BOTH,
    HULL,
    TIDE,
    TOOLS,
    conversations,
    messages,
    outcome,
    read,
    reply,
    result,
    system,
    user,
)


def text(role, content):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": content}]}


def function_call(id, port):
    return {
        "type": "function_call",
        "id": "fc",
        "call_id": id,
        "name": "tide",
        "arguments": json.dumps({"port": port}),
    }


def line(kind, **payload):
    return {"timestamp": "2026-01-01T00:00:00Z", "type": kind, "payload": payload}


def rollout(*items):
    return [line("response_item", **item) for item in items]


ITEMS = [
    text("user", "Tides?"),
    {
        "type": "reasoning",
        "summary": [{"type": "summary_text", "text": "Two ports."}],
        "encrypted_content": "x",
    },
    text("assistant", "Both."),
    function_call("x", "Hull"),
    function_call("y", "Leith"),
    {"type": "function_call_output", "call_id": "y", "output": [{"type": "input_text", "text": "six"}]},
    {"type": "function_call_output", "call_id": "x", "output": "noon"},
]
REQUEST = {"instructions": "Be brief.", "input": ITEMS, "tools": [{"type": "function", **TIDE}]}
RESPONSE = {"object": "response", "status": "completed", "output": [text("assistant", "Done.")]}
META = line("session_meta", id="s", base_instructions={"text": "Be brief."})


@pytest.mark.parametrize(
    "record",
    [
        REQUEST | RESPONSE,
        REQUEST | {"response": RESPONSE},
        {"request": REQUEST, "response": RESPONSE},
        {"body": REQUEST, "response": {"status_code": 200, "body": RESPONSE}},
        {"messages": [system("Be brief."), *ITEMS, *RESPONSE["output"]], "tools": REQUEST["tools"]},
    ],
)
def test_a_request_with_its_response(tmp_path, record):
    (episode,), faults = read(tmp_path, record | {"task_id": "t", "success": True, "reward": 2})
    assert messages(episode) == [system("Be brief."), *BOTH, reply("Done.")]
    assert (episode.tools, outcome(episode), faults) == (TOOLS, ("t", True, 2), [])


@pytest.mark.parametrize(
    "lines", [ITEMS, [ITEMS], [{"id": "s", "timestamp": "0"}, {"record_type": "state"}, *ITEMS]]
)
def test_bare_items(tmp_path, lines):
    assert conversations(tmp_path, *lines, format="responses") == [BOTH]


def test_other_kinds_of_calls(tmp_path):
    assert conversations(
        tmp_path,
        user("Go."),
        {"type": "custom_tool_call", "call_id": "x", "name": "patch", "input": "+ a"},
        {"type": "local_shell_call", "call_id": "y", "action": {"command": ["ls"]}},
        function_call("z", "Hull") | {"namespace": "sea"},
        {"type": "custom_tool_call_output", "call_id": "x", "output": "patched"},
        {"type": "local_shell_call_output", "id": "y", "output": "a.txt"},
        {"type": "function_call_output", "call_id": "z", "output": "noon"},
        {"type": "web_search_call", "id": "w", "action": {"query": "tide"}},
        text("assistant", "Done."),
    ) == [
        [
            user("Go."),
            reply(
                "", ("patch", {"input": "+ a"}), ("local_shell", {"command": ["ls"]}), ("sea.tide", HULL[1])
            ),
            *map(result, ["patched", "a.txt", "noon"]),
            reply("", ("web_search", {"query": "tide"}), weight=0),
            result("[web_search_call]"),
            reply("Done."),
        ]
    ]


def test_a_reply_that_was_cut_off_or_follows_an_encrypted_summary_is_not_taught(tmp_path):
    cut = RESPONSE | {"input": "Go.", "status": "incomplete"}
    sealed = RESPONSE | {"input": [user("Go."), {"type": "compaction", "encrypted_content": "x"}]}
    done = reply("Done.", weight=0)
    assert conversations(tmp_path, cut, sealed) == [
        [user("Go."), done],
        [user("Go."), user("[compaction]"), done],
    ]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (RESPONSE, "a response without its request"),
        (REQUEST | {"previous_response_id": "r"}, "its context is missing"),
        (RESPONSE | {"input": [{"type": "item_reference", "id": "i"}]}, "the type 'item_reference'"),
        ({"type": "thread.started", "thread_id": "t"}, "read ~/.codex/sessions"),
    ],
)
def test_what_lacks_its_context_is_refused(tmp_path, record, cause):
    episodes, (fault,) = read(tmp_path, record)
    assert not episodes and cause in fault


def test_a_codex_rollout_without_its_events_for_the_screen(tmp_path):
    echo = line("event_msg", type="agent_message", message="Both.")
    lines = [META, line("turn_context", cwd="/"), *rollout(*ITEMS, {"type": "ghost_snapshot"}), echo]
    assert conversations(tmp_path, *lines, *lines, format="codex") == [[system("Be brief."), *BOTH]] * 2


@pytest.mark.parametrize("history", [None, [text("user", "Hello."), text("user", "So far:\nWe met.")]])
def test_codex_compacts_into_a_new_episode_and_its_summary_is_no_reply(tmp_path, history):
    assert conversations(
        tmp_path,
        META,
        *rollout(text("user", "Hello."), text("assistant", "Hi."), ITEMS[1], text("assistant", "We met.")),
        line("compacted", message="So far:\nWe met.", replacement_history=history),
        *rollout(text("assistant", "Going.")),
    ) == [
        [system("Be brief."), user("Hello."), reply("Hi.")],
        [system("Be brief."), user("Hello."), user("So far:\nWe met."), reply("Going.")],
    ]


def test_codex_rolls_back_the_turns_of_a_person(tmp_path):
    aborted = text("user", "<turn_aborted>\nStopped.\n</turn_aborted>")
    _, second = conversations(
        tmp_path,
        *rollout(text("user", "Hello."), text("assistant", "Hi."), text("user", "Left."), ITEMS[3], aborted),
        line("event_msg", type="thread_rolled_back", num_turns=1),
        *rollout(text("user", "Right."), text("assistant", "Going.")),
    )
    assert second == [user("Hello."), reply("Hi.", weight=0), user("Right."), reply("Going.")]


def test_an_unknown_item_loses_only_its_own_codex_session(tmp_path):
    lines = [META, *rollout(ITEMS[0], {"type": "hologram_call"}), META, *rollout(*ITEMS)]
    (episode,), faults = read(tmp_path, *lines)
    assert messages(episode) == [system("Be brief."), *BOTH]
    assert faults == ["3: an item has the type 'hologram_call', which cannot be read"]


def test_an_item_in_an_unknown_envelope_is_not_passed_over(tmp_path):
    lines = [META, line("world_state", files=1), *rollout(ITEMS[0]), line("parcel", **ITEMS[3])]
    assert read(tmp_path, *lines) == ([], ["4: an item has the type 'parcel', which cannot be read"])


def test_items_that_went_through_arrow(tmp_path):
    nulls = dict.fromkeys(key for item in ITEMS for key in item)
    assert conversations(tmp_path, {"messages": [nulls | item for item in ITEMS]}) == [BOTH]
