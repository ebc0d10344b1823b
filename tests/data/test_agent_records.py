"""The formats in which one object holds a whole run."""

import json
import shutil

import pytest

from agent_rl.analysis.loops import count_loops
from agent_rl.data.logs.reader import read_episodes
from tests.data.agent_logs import (
    BOTH,
    HULL,
    SCHEMA,
    TIDE,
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

LOOPING = [
    "inspect-calls",
    "anthropic-events",
    "responses-items",
    "atif",
    "swe-agent-traj",
    "openhands-events",
    "prompt-completion",
]
CALLS = [call("x", "tide", port="Hull"), call("y", "tide", port="Leith")]
RESULTS = [result("six") | {"tool_call_id": "y"}, result("noon") | {"tool_call_id": "x"}]
PORTS = {"x": {"port": "Hull"}, "y": {"port": "Leith"}}


def counts(path):
    found = count_loops(read_episodes(path, pytest.fail))
    return found["episodes"], found["looped"], found["longest_run"]


@pytest.mark.parametrize("name", [*LOOPING, "langchain-args"])
def test_the_samples(test_data, name):
    assert counts(test_data / "inputs" / name) == ((1, 1, 5) if name in LOOPING else (1, 0, 1))


def test_a_folder_of_all_the_samples(test_data, tmp_path):
    for name in [*LOOPING, "langchain-args"]:
        shutil.copytree(test_data / "inputs" / name, tmp_path / name, copy_function=shutil.copyfile)
    assert counts(tmp_path) == (8, 7, 5)


def atif(*steps, **fields):
    return {"schema_version": "ATIF-v1.7", "agent": {"tool_definitions": TOOLS}, "steps": steps, **fields}


def step(source, message, *results, **fields):
    return {"source": source, "message": message, "observation": {"results": results}, **fields}


def test_atif(tmp_path):
    calls = [{"tool_call_id": id, "function_name": "tide", "arguments": port} for id, port in PORTS.items()]
    results = [{"source_call_id": r["tool_call_id"], "content": r["content"]} for r in RESULTS]
    both = step("agent", "Both.", *results, tool_calls=calls, reasoning_content="Two ports.")
    asked = step("user", [{"type": "text", "text": "Tides?"}])
    (episode,), faults = read(
        tmp_path, atif(asked, both, extra={"task_id": "t", "reward": 0.5}), format="atif"
    )
    assert (messages(episode), episode.tools, outcome(episode), faults) == (
        BOTH,
        TOOLS,
        ("t", False, 0.5),
        [],
    )


def test_one_observation_of_several_atif_calls_is_given_to_none_of_them(tmp_path):
    calls = [{"tool_call_id": id, "function_name": "tide", "arguments": port} for id, port in PORTS.items()]
    both = step("agent", "Both.", {"content": "A screen."}, tool_calls=calls, reasoning_content="Two ports.")
    assert conversations(tmp_path, atif(step("user", "Tides?"), both)) == [[*BOTH[:2], user("A screen.")]]


def test_atif_boundaries_copied_steps_and_subagents(tmp_path):
    boundary = {"context_management": {"type": "compaction", "boundary": "replace"}}
    trajectory = atif(
        step("user", "Go."),
        step("agent", "ls", {"content": "a.txt"}),
        step("system", "Compacted.", {"content": "We looked."}, extra=boundary),
        step("agent", "ls", is_copied_context=True),
        step("user", "Go on."),
        step("agent", "Done."),
        subagent_trajectories=[atif(step("user", "Look."), step("agent", "Seen."))],
    )
    assert conversations(tmp_path, trajectory) == [
        [user("Go."), reply("ls"), user("a.txt")],
        [user("We looked."), reply("ls", weight=0), user("Go on."), reply("Done.")],
        [user("Look."), reply("Seen.")],
    ]


def test_swe_agent_teaches_neither_demonstrations_nor_its_own_last_words(tmp_path):
    history = [
        user("An example.") | {"is_demo": True},
        reply("Like so.") | {"is_demo": True},
        user("Tides?"),
        reply("Hull.", CALLS[0])
        | {"thought": "Hull.", "thinking_blocks": [{"type": "thinking", "thinking": "Hm."}]},
        result([{"type": "text", "text": "noon"}]) | {"tool_call_ids": ["x"]},
        reply("Exit due to cost limit") | {"action": "", "tool_calls": None},
    ]
    run = {
        "trajectory": [{"action": "tide Hull", "response": "Hull.", "observation": "noon"}],
        "history": [entry | {"agent": "main"} for entry in history],
        "info": {"exit_status": "submitted"},
        "replay_config": json.dumps({"problem_statement": {"id": "t"}}),
    }
    episodes, faults = read(tmp_path, run | {"attempts": [run, run | {"history": None}]}, format="swe-agent")
    assert [messages(episode) for episode in episodes] == [
        [
            *(user("An example."), reply("Like so.", weight=0), user("Tides?")),
            *(reply("Hull.", HULL, thought="Hm."), result("noon"), reply("Exit due to cost limit", weight=0)),
        ],
        [reply("Hull.\n```\ntide Hull\n```", weight=0), user("noon")],
    ]
    assert (outcome(episodes[0]), faults) == (("t", False, 0), [])


def test_mini_swe_agent_on_either_api(tmp_path):
    extra = {"response": {"choices": [{"message": {"reasoning_content": "Two ports."}}]}}
    items = [{"type": "function_call", "call_id": c["id"], **c["function"]} for c in CALLS]
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Two ports."}]}
    outputs = [
        {"type": "function_call_output", "call_id": r["tool_call_id"], "output": r["content"]}
        for r in RESULTS
    ]
    for turn in (
        [reply("Both.", *CALLS) | {"extra": extra}, *RESULTS],
        [{"object": "response", "output": [thought, reply("Both."), *items]}, *outputs],
    ):
        logged = [user("Tides?"), *turn, {"role": "exit", "content": "a patch"}]
        run = {"trajectory_format": "mini-swe-agent-1.1", "instance_id": "t", "messages": logged}
        (episode,), faults = read(tmp_path, run, format="mini-swe-agent")
        assert (messages(episode), episode.task.id, faults) == (BOTH, "t", [])


def sample(*logged, **fields):
    return {"id": 7, "epoch": 1, "target": "noon", "messages": logged, **fields}


def test_inspect_reads_every_sample_and_a_bad_one_loses_no_other(tmp_path):
    content = [
        {"type": "reasoning", "reasoning": "sealed", "redacted": True, "summary": "Two ports."},
        {"type": "text", "text": "Both."},
    ]
    calls = [
        {"id": id, "function": "tide", "arguments": port, "type": "function"} for id, port in PORTS.items()
    ]
    good = sample(
        user("attachment://1"),
        reply(content, *calls),
        *(r | {"function": "tide"} for r in RESULTS),
        attachments={"1": "Tides?", "2": "The tide."},
        events=[{"event": "model", "tools": [TIDE | {"description": "attachment://2"}]}],
    )
    samples = [
        good | {"scores": {"a": {"value": {"b": 1}}, "c": {"value": value}}} for value in ("C", "P", "I", 7)
    ]
    samples.insert(1, good | {"attachments": {}})
    episodes, faults = read(tmp_path, {"eval": {"task": "tides"}, "samples": samples}, format="inspect")
    assert [(messages(episode), episode.tools) for episode in episodes] == [(BOTH, TOOLS)] * 4
    assert list(map(outcome, episodes)) == [
        ("7", True, 1),
        ("7", False, 0.5),
        ("7", False, 0),
        ("7", False, 7),
    ]
    assert faults == ["1#2: the sample lacks 'attachment://1'"]


def test_inspect_teaches_neither_examples_nor_calls_that_it_could_not_parse(tmp_path):
    broken = {"id": "x", "function": "tide", "arguments": {}, "parse_error": "Bad JSON"}
    failed = result("") | {"tool_call_id": "x", "error": {"type": "parsing", "message": "Bad JSON"}}
    logged = sample(user("1?"), reply("1.") | {"source": "input"}, user("2?"), reply("", broken), failed)
    assert conversations(tmp_path, logged) == [
        [
            user("1?"),
            reply("1.", weight=0),
            user("2?"),
            reply("", ("tide", {}), weight=0),
            result("Error: Bad JSON"),
        ]
    ]


@pytest.mark.parametrize(
    "dump",
    [
        lambda kind, name, fields: {
            "lc": 1,
            "type": "constructor",
            "id": ["langchain", "schema", "messages", name],
            "kwargs": fields,
        },
        lambda kind, name, fields: {"type": kind, "data": fields},
        lambda kind, name, fields: {"type": kind, "additional_kwargs": {}, **fields},
    ],
)
def test_langchain(tmp_path, dump):
    calls = [{"name": "tide", "args": port, "id": id, "type": "tool_call"} for id, port in PORTS.items()]
    copy = {"type": "tool_use", "id": "x", "name": "tide", "input": {}}
    content = [{"type": "reasoning", "reasoning": "Two ports."}, "Both.", copy]
    logged = [
        dump("system", "SystemMessage", {"content": "Be brief."}),
        dump("human", "HumanMessage", {"content": "Tides?"}),
        dump("ai", "AIMessage", {"content": content, "tool_calls": calls}),
        *(dump("tool", "ToolMessage", {k: r[k] for k in ("content", "tool_call_id")}) for r in RESULTS),
    ]
    for lines in ([{"messages": logged}], [logged], logged):
        assert conversations(tmp_path, *lines) == [[system("Be brief."), *BOTH]]


def test_langchains_invalid_call_is_kept_as_it_was_written_and_not_taught(tmp_path):
    invalid = {
        "type": "ai",
        "content": "",
        "invalid_tool_calls": [{"name": "tide", "args": "{po", "id": "x"}],
    }
    (episode,), _ = read(tmp_path, {"messages": [user("Tides?"), invalid]}, format="langchain")
    assert episode.messages[1]["tool_calls"][0]["function"] == {"name": "tide", "arguments": "{po"}
    assert episode.messages[1]["weight"] == 0


def test_verifiers_teaches_only_the_completion(tmp_path):
    row = {
        "example_id": 0,
        "prompt": [user("1?"), reply("1."), user("Tides?")],
        "completion": [reply("Both.", *map(json.dumps, CALLS), thought="Two ports."), *RESULTS],
        "trajectory": [{"prompt": [user("Tides?")], "completion": []}],
        "tool_defs": [TIDE],
        "reward": 0.25,
    }
    (episode,), faults = read(tmp_path, row, row | {"completion": None}, format="verifiers")
    assert messages(episode) == [user("1?"), reply("1.", weight=0), *BOTH]
    assert (episode.tools, outcome(episode), faults) == (
        TOOLS,
        ("0", False, 0.25),
        ['2: "completion" is empty'],
    )


def test_verifiers_traces_have_an_episode_for_each_branch(tmp_path):
    both = reply("Both.", *({"id": c["id"], **c["function"]} for c in CALLS), thought="Two ports.")
    path = [user("Tides?"), both, *RESULTS, reply("Noon.")]
    nodes = [
        {"message": m, "sampled": m["role"] == "assistant", "parent": i - 1 if i else None}
        for i, m in enumerate(path)
    ]
    nodes.append({"message": reply("Six."), "sampled": True, "parent": 3})
    rewards = {"right": {"score": 1, "weight": 2}, "brief": {"score": 0.5, "weight": 1}, "late": None}
    trace = {"task": {"key": "t"}, "nodes": nodes, "tools": [TIDE], "rewards": rewards}
    (first, second), faults = read(tmp_path, {"task": {}, "traces": [trace]})
    assert messages(first) == [BOTH[0], BOTH[1] | {"weight": 0}, *BOTH[2:], reply("Noon.")]
    assert messages(second) == [*BOTH, reply("Six.")]
    assert (first.tools, outcome(first), faults) == (TOOLS, ("t", False, 2.5), [])


def test_tau2_hides_the_calls_of_the_simulated_user(tmp_path):
    calls = [
        {"id": id, "name": "tide", "arguments": port, "requestor": "assistant"} for id, port in PORTS.items()
    ]
    logged = [
        reply("Hi!"),
        user(None) | {"tool_calls": [{"id": "u", "name": "reboot", "arguments": {}, "requestor": "user"}]},
        result("rebooted") | {"id": "u", "requestor": "user"},
        user("Tides?") | {"tool_calls": None},
        reply("Both.", *calls) | {"raw_data": {"message": {"reasoning_content": "Two ports."}}},
        *(result(r["content"]) | {"id": r["tool_call_id"], "requestor": "assistant"} for r in RESULTS),
    ]
    simulation = {"id": "uuid", "task_id": "t", "termination_reason": "user_stop", "messages": logged}
    environment = {"policy": "Be brief.", "tool_defs": {"tide": {"doc": "The tide.", "params": SCHEMA}}}
    simulations = [simulation | {"reward_info": {"reward": reward}} for reward in (1.0, 0.0)]
    results = {"info": {"environment_info": environment}, "tasks": [], "simulations": simulations}
    episodes, faults = read(tmp_path, results, simulations[0], format="tau2")
    seen = [reply("Hi!", weight=0), *BOTH]
    assert list(map(messages, episodes)) == [[system("Be brief."), *seen], [system("Be brief."), *seen], seen]
    assert list(map(outcome, episodes)) == [("t", True, 1), ("t", False, 0), ("t", True, 1)]
    assert (episodes[0].tools, faults) == (TOOLS, [])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (atif(step("user", "Go."), schema_version="ATIF-v2.0"), "only version 1 of ATIF"),
        (atif(step("narrator", "Go.")), "the source 'narrator'"),
        ({"trajectory": [], "history": [result("a") | {"tool_call_ids": ["x", "y"]}]}, "answers 2 calls"),
        ({"eval": {"task": "tides"}, "status": "error"}, "an Inspect log without samples"),
        (
            sample(reply([{"type": "tool_use", "tool_type": "web_search", "name": "search"}])),
            "ran the tool 'search'",
        ),
        (
            {"messages": [{"type": "human", "content": "Go."}, {"type": "remove", "id": "1"}]},
            "the type 'remove'",
        ),
        ({"simulations": [{"task_id": "t", "ticks": [{}], "messages": None}]}, "full-duplex"),
    ],
)
def test_what_cannot_be_read_is_counted_with_its_cause(tmp_path, record, cause):
    episodes, (fault,) = read(tmp_path, record)
    assert not episodes and fault.startswith("1: ") and cause in fault
