from tests.data.agent_logs import (
    BOTH,
    TOOLS,
    call,
    conversations,
    messages,
    outcome,
    read,
    reply,
    result,
    system,
    user,
)

REPLY = reply("Both.", call("x", "tide", port="Hull"), call("y", "tide", port="Leith"), thought="Two ports.")


def action(id, kind, source="agent", **args):
    return {"id": id, "source": source, "action": kind, "args": args}


def observation(id, kind, cause, content, **extras):
    return {
        "id": id,
        "source": "agent",
        "observation": kind,
        "cause": cause,
        "content": content,
        "extras": extras,
    }


def about(call_id):
    return {
        "tool_call_metadata": {"tool_call_id": call_id, "model_response": {"choices": [{"message": REPLY}]}}
    }


CLASSIC = [
    action(0, "system", content="Be brief.", tools=TOOLS),
    action(1, "message", "user", content="Tides?"),
    action(2, "recall", "user", query="Tides?"),
    observation(3, "agent_state_changed", None, "", agent_state="running"),
    action(4, "call_tool_mcp", name="tide") | about("x"),
    action(5, "call_tool_mcp", name="tide") | about("y"),
    observation(6, "mcp", 5, "six") | about("y"),
    observation(7, "mcp", 4, "noon") | about("x"),
]


def test_an_evaluation_row_gives_the_calls_that_the_model_wrote(tmp_path):
    row = {
        "instance_id": "t",
        "history": CLASSIC,
        "report": {"resolved": True},
        "metadata": {"max_iterations": 9},
    }
    (episode,), faults = read(tmp_path, row, format="openhands")
    assert messages(episode) == [system("Be brief."), *BOTH]
    assert (episode.tools, outcome(episode), faults) == (TOOLS, ("t", True, 1), [])


def test_events_are_put_in_the_order_of_their_ids(tmp_path):
    assert conversations(tmp_path, *reversed(CLASSIC)) == [[system("Be brief."), *BOTH]]


def test_an_action_without_the_models_reply_is_a_call_unless_the_user_made_it(tmp_path):
    pairs = [
        [action(0, "run", "user", command="pwd"), observation(1, "run", 0, "/")],
        [
            action(2, "run", command="ls", thought="Look."),
            observation(3, "run", 2, "a", metadata={"exit_code": 0}),
        ],
    ]
    assert conversations(tmp_path, {"history": pairs}) == [
        [
            user("User executed the command:\npwd"),
            user("/"),
            reply("Look.", ("run", {"command": "ls"})),
            result("a\n[Command finished with exit code 0]"),
        ]
    ]


def test_a_condensation_starts_an_episode_without_the_forgotten_events(tmp_path):
    forget = {"forgotten_events_start_id": 2, "forgotten_events_end_id": 7, "summary_offset": 2}
    _, second = conversations(
        tmp_path,
        *CLASSIC,
        action(8, "message", content="Noon."),
        action(9, "condensation", summary="I asked.", **forget),
        action(10, "message", content="And six."),
    )
    assert second == [
        system("Be brief."),
        user("Tides?"),
        user("I asked."),
        reply("Noon.", weight=0),
        reply("And six."),
    ]


def test_no_action_is_dropped_or_given_to_the_wrong_side(tmp_path):
    done = action(1, "message", content="Seen.")
    assert conversations(tmp_path, action(0, "read", "user", path="a"), done) == [
        [user('User ran the action read:\n{"path": "a"}'), reply("Seen.")]
    ]
    assert "the source 'Agent'" in read(tmp_path, action(0, "run", "Agent", command="ls"), done)[1][0]


def test_one_event_and_mixed_conversations_are_refused(tmp_path):
    assert "give their folder" in read(tmp_path, CLASSIC[4])[1][0]
    assert read(tmp_path, *CLASSIC, *CLASSIC[1:]) == (
        [],
        ["1: event ids repeat, so this is more than one conversation"],
    )


def text(content):
    return [{"type": "text", "text": content, "cache_prompt": False}]


def event(id, kind, **fields):
    return {"id": id, "kind": kind, "source": "agent", **fields}


def said(id, role, content, **fields):
    return event(id, "MessageEvent", llm_message={"role": role, "content": text(content)}, **fields)


def acted(id, port, **fields):
    made = {"id": id, "name": "tide", "arguments": f'{{"port": "{port}"}}', "origin": "completion"}
    return event(id, "ActionEvent", tool_call=made, llm_response_id="r", **fields)


SDK = [
    event("s", "SystemPromptEvent", system_prompt=text("Be brief.")[0], tools=TOOLS),
    said("u", "user", "Tides?"),
    acted(
        "x", "Hull", thought=text("Both."), thinking_blocks=[{"type": "thinking", "thinking": "Two ports."}]
    ),
    event("c", "ConversationStateUpdateEvent", key="status", value="running"),
    acted("y", "Leith", thought=[]),
    event(
        "o",
        "ObservationEvent",
        tool_call_id="y",
        observation={"kind": "TideObservation", "content": text("six")},
    ),
    event("e", "AgentErrorEvent", tool_call_id="x", error="noon"),
]


def test_the_sdks_actions_of_one_response_are_one_reply(tmp_path):
    (episode,), faults = read(tmp_path, *SDK)
    assert (messages(episode), episode.tools, faults) == ([system("Be brief."), *BOTH], TOOLS, [])


def test_the_sdks_condensations_and_branches(tmp_path):
    forget = event(
        "f", "Condensation", forgotten_event_ids=list("xyoe"), summary="I asked.", summary_offset=2
    )
    start = [system("Be brief."), user("Tides?")]
    assert conversations(
        tmp_path,
        *SDK,
        forget,
        said("a", "assistant", "Noon."),
        said("b", "assistant", "No idea.", parent_id="u"),
    ) == [
        [system("Be brief."), *BOTH],
        [*start, user("I asked."), reply("Noon.")],
        [*start, reply("No idea.")],
    ]


def test_an_unknown_event_of_the_sdk_is_refused(tmp_path):
    faults = read(tmp_path, *SDK, event("h", "HologramEvent"))[1]
    assert faults == ["1: an event has the kind 'HologramEvent', which cannot be read"]
