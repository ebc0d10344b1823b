import pytest

from tests.data.agent_logs import (
    BOTH,
    HULL,
    SCHEMA,
    TOOLS,
    conversations,
    messages,
    read,
    reply,
    result,
    system,
    user,
)


def event(uuid, parent, kind, content, id=None, **more):
    message = {"role": kind, "content": content, "id": id}
    return {"type": kind, "uuid": uuid, "parentUuid": parent, "sessionId": "s", "message": message, **more}


def said(uuid, parent, text, **more):
    return event(uuid, parent, "assistant", [{"type": "text", "text": text}], f"msg-{uuid}", **more)


def use(id, port):
    return [{"type": "tool_use", "id": id, "name": "tide", "input": {"port": port}}]


def answer(id, text):
    return [{"type": "tool_result", "tool_use_id": id, "content": [{"type": "text", "text": text}]}]


def attachment(uuid, parent, fields, **more):
    return {
        "type": "attachment",
        "uuid": uuid,
        "parentUuid": parent,
        "sessionId": "s",
        "attachment": fields,
        **more,
    }


START = [event("u", None, "user", "Hello."), said("a", "u", "Hi.")]


@pytest.mark.parametrize("order", ["efgh", "ehfg"])
def test_a_reply_is_joined_from_its_events_and_gets_the_results_that_hang_from_each(tmp_path, order):
    parallel = {
        "e": event("e", "d", "assistant", use("x", "Hull"), "m"),
        "f": event("f", "e", "assistant", use("y", "Leith"), "m"),
        "g": event("g", "f", "user", answer("y", "six")),
        "h": event("h", "e", "user", answer("x", "noon")),
    }
    assert conversations(
        tmp_path,
        {"type": "summary", "summary": "Tides", "leafUuid": "z"},
        event("b", None, "user", "Tides?"),
        event("c", "b", "assistant", [{"type": "thinking", "thinking": "Two ports.", "signature": "s"}], "m"),
        event("d", "c", "assistant", [{"type": "text", "text": "Both."}], "m"),
        *map(parallel.get, order),
        {"type": "progress", "uuid": "p", "parentUuid": "h", "sessionId": "s"},
        said("z", "p", "Done."),
        format="claude-code",
    ) == [[*BOTH, reply("Done.")]]


def test_what_the_model_saw_is_kept_and_what_only_the_screen_showed_is_not(tmp_path):
    tools = [{"name": "tide", "schema": {"name": "tide", "description": "The tide.", "input_schema": SCHEMA}}]
    (episode,), faults = read(
        tmp_path,
        event("m", None, "user", "A caveat.", isMeta=True),
        event("u", "m", "user", "Hello."),
        attachment("r", "u", {"type": "date"}, rendered=[{"content": "It is May."}]),
        attachment(
            "p", "r", {"type": "prompt_snapshot", "systemPrompt": ["Be brief.", "Be kind."], "tools": tools}
        ),
        said("e", "p", "API Error: 529", isApiErrorMessage=True),
        {"type": "system", "uuid": "n", "parentUuid": "e", "sessionId": "s", "content": "Retrying."},
        attachment("q", "n", {"type": "queued_command", "prompt": "Hurry."}),
        {"type": "api-request-blob", "hash": "0", "message": user("Hello.")},
        said("a", "q", "Hi."),
    )
    asked = map(user, ["A caveat.", "Hello.", "It is May.", "Hurry."])
    assert messages(episode) == [system("Be brief.\n\nBe kind."), *asked, reply("Hi.")]
    assert (episode.tools, faults) == (TOOLS, [])


def test_a_side_chain_is_its_own_episode(tmp_path):
    side = [event("su", None, "user", "Look.", isSidechain=True), said("sa", "su", "Seen.", isSidechain=True)]
    found = conversations(tmp_path, START[0], *side, START[1], START[1])
    assert found == [[user("Look."), reply("Seen.")], [user("Hello."), reply("Hi.")]]


def test_each_branch_with_a_reply_is_an_episode_and_a_shared_reply_is_taught_once(tmp_path):
    left = [event("l", "a", "user", "Left."), said("la", "l", "Going left.")]
    right = [event("r", "a", "user", "Right."), said("ra", "r", "Going right.")]
    assert conversations(tmp_path, *START, event("t", "a", "user", "Typo"), *left, *right) == [
        [user("Hello."), reply("Hi.", weight=0), user("Left."), reply("Going left.")],
        [user("Hello."), reply("Hi."), user("Right."), reply("Going right.")],
    ]


def test_a_last_branch_without_a_reply_does_not_take_the_shared_replies_away(tmp_path):
    left = [event("l", "a", "user", "Left."), said("la", "l", "Going left.")]
    found = conversations(tmp_path, *START, *left, event("t", "a", "user", "Never mind."))
    assert found == [[user("Hello."), reply("Hi."), user("Left."), reply("Going left.")]]


@pytest.mark.parametrize("parent", ["summary", "a"])
def test_compaction_starts_an_episode_from_the_summary_and_the_kept_messages(tmp_path, parent):
    segment = {"headUuid": "a", "tailUuid": "a", "anchorUuid": "summary"}
    boundary = {
        "type": "system",
        "subtype": "compact_boundary",
        "uuid": "c",
        "parentUuid": None,
        "sessionId": "s",
    }
    assert conversations(
        tmp_path,
        *START,
        boundary | {"compactMetadata": {"preservedSegment": segment}},
        event("summary", "c", "user", "We met.", isCompactSummary=True),
        event("v", parent, "user", "Go on."),
        said("w", "v", "Going."),
    ) == [
        [user("Hello."), reply("Hi.")],
        [user("We met."), reply("Hi.", weight=0), user("Go on."), reply("Going.")],
    ]


def test_stream_json_lacks_the_prompt_so_its_replies_are_not_taught(tmp_path):
    def streamed(kind, content, session="s", parent=None):
        return {
            "type": kind,
            "message": {"content": content},
            "session_id": session,
            "parent_tool_use_id": parent,
        }

    assert conversations(
        tmp_path,
        {"type": "system", "subtype": "init", "session_id": "s", "tools": ["tide"]},
        {"type": "stream_event", "event": {"type": "message_start"}, "session_id": "s"},
        streamed("assistant", use("x", "Hull")),
        streamed("user", "Look.", parent="x"),
        streamed("assistant", use("y", "Hull"), parent="x"),
        streamed("user", "Hello.", session="t"),
        streamed("user", answer("x", "noon")),
        streamed("assistant", "Hi.", session="t"),
        {"type": "result", "subtype": "success", "session_id": "s"},
    ) == [
        [reply("", HULL, weight=0), result("noon")],
        [user("Look."), reply("", HULL, weight=0)],
        [user("Hello."), reply("Hi.")],
    ]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (event("x", "lost", "user", "Hm."), "follows the event 'lost', which is not in the file"),
        (event("x", None, "user", [{"type": "hologram", "data": "?"}]), "'hologram'"),
        (event("x", None, "narrator", "Hm."), "unknown type 'narrator'"),
        (event("x", None, "user", "Hm.") | {"message": {}}, "a damaged event (KeyError('content'))"),
    ],
)
def test_a_bad_event_is_named_and_loses_only_its_own_conversation(tmp_path, bad, cause):
    episodes, (fault,) = read(tmp_path, *START, bad, said("y", "x", "Yes."))
    assert [messages(episode) for episode in episodes] == [[user("Hello."), reply("Hi.")]]
    assert fault.startswith("3: ") and cause in fault


def test_events_in_a_circle_are_refused(tmp_path):
    faults = read(tmp_path, event("u", "a", "user", "Hello."), said("a", "u", "Hi."))[1]
    assert faults == ["2: the events follow each other in a circle"]


def test_a_message_in_an_unknown_event_without_a_uuid_is_not_passed_over(tmp_path):
    lines = [{"type": "User", "message": user("Hello.")}, {"type": "assistant", "message": reply("Hi.")}]
    assert read(tmp_path, *lines) == ([], ["1: a message is in an event of the unknown type 'User'"])
