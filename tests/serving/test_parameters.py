"""What clients send beside their messages is honoured or refused."""

import json
import random

import openai
import pytest

from agent_rl.serving import fields
from tests.serving.clients import post

HI = {"role": "user", "content": "hi"}
NO_THOUGHT = "assistant\n<think>\n\n</think>\n\n"


def tool(name):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def test_values_that_change_nothing_are_accepted(serve):
    client, sampler = serve()
    neutral = {
        **{"modalities": ["text"], "top_logprobs": 0, "reasoning_effort": "none", "top_k": -1, "min_p": 0},
        **{"prompt_cache_key": "a", "prompt_cache_retention": "24h", "prompt_cache_options": {"ttl": "30m"}},
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert post(client, {"messages": [HI]})[0] == post(client, {"messages": [HI], **neutral})[0] == 200
    assert sampler.requests[0].ids == sampler.requests[1].ids


@pytest.mark.parametrize(
    ("path", "off"),
    [
        ("chat/completions", {"messages": [HI], "chat_template_kwargs": {"enable_thinking": False}}),
        ("chat/completions", {"messages": [HI], "reasoning_effort": "none"}),
        ("responses", {"input": "hi", "reasoning": {"effort": "none"}}),
        ("messages", {"messages": [HI], "thinking": {"type": "disabled"}}),
    ],
)
def test_one_request_turns_thinking_off(serve, chat_of, path, off):
    client, sampler = serve(family="qwen3")
    assert post(client, off, path)[0] == post(client, {"messages": [HI]})[0] == 200
    assert [chat_of("qwen3").decode(r.ids).endswith(NO_THOUGHT) for r in sampler.requests] == [True, False]
    status, body = post(serve(family="qwen3_thinking_2507")[0], off, path)
    assert status == 400 and "Thinking cannot be turned off" in body["error"]["message"]


def test_the_shared_inputs(serve, chat_of, test_data):
    client, sampler = serve(family="qwen3")
    assert post(client, (test_data / "inputs/serve-template-kwargs/request.json").read_bytes())[0] == 200
    for name in ("data", "plain"):
        assert post(client, (test_data / f"inputs/reasoning-field/{name}.jsonl").read_bytes())[0] == 200
    unthinking, logged, plain = (chat_of("qwen3").decode(request.ids) for request in sampler.requests)
    assert unthinking.endswith(NO_THOUGHT) and logged == plain and "Two each." in plain


def test_reasoning_reaches_the_prompt_under_either_name(serve, chat_of):
    client, sampler = serve(family="qwen3")
    for key in ("reasoning", "reasoning_content"):
        post(client, {"messages": [HI, {"role": "assistant", "content": "Six.", key: "Two each."}]})
    assert ["Two each." in chat_of("qwen3").decode(r.ids) for r in sampler.requests] == [True, True]


@pytest.mark.parametrize("stream", [False, True])
def test_several_samples_with_their_log_probabilities(serve, chat, stream):
    client, sampler = serve(["hello", "there", "Done."])
    request = {"model": "any", "messages": [HI], "n": 3, "logprobs": True, "seed": 1}
    if stream:
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            response = events.get_final_completion()
    else:
        response = client.chat.completions.create(**request)
    assert [(c.index, c.message.content) for c in response.choices] == [
        *enumerate(["hello", "there", "Done."])
    ]
    entries = response.choices[1].logprobs.content
    assert [(e.token, e.logprob) for e in entries] == [
        (t, -1) for t in [*"there", chat.decode(chat.stop_ids[:1])]
    ]
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (
        len(sampler.requests[0].ids),
        18,
    )
    assert len({r.seed for r in sampler.requests}) == 3 and len({r.group for r in sampler.requests}) == 1


@pytest.mark.parametrize(
    ("family", "lead", "rest"),
    [
        (None, "leave(", "1)"),
        ("qwen3", '</think>\n\n<tool_call>\n{"name": "leave", "arguments": {"', 'a": 1}}'),
        ("llama3_1", '\n\n{"name": "leave", "parameters": {"', 'a": 1}}'),
        ("mistral_medium_3_5", '[TOOL_CALLS]leave[ARGS]{"', 'a": 1}'),
    ],
)
def test_a_named_tool_is_called(serve, chat_of, family, lead, rest):
    client, sampler = serve(["look(1)", rest], max_tokens=4096, family=family)
    choice = {"type": "function", "function": {"name": "leave"}}
    response = client.chat.completions.create(
        model="any", messages=[HI], tools=[tool("look"), tool("leave")], tool_choice=choice
    )
    (call,) = response.choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("leave", '{"a": 1}')
    assert chat_of(family).decode(sampler.requests[1].ids).endswith(lead)


def test_a_required_call_is_made_or_the_request_is_refused(serve):
    request = {
        "model": "any",
        "messages": [HI],
        "tools": [tool("look"), tool("go")],
        "tool_choice": "required",
    }
    client, _ = serve(["hello", "there", "go(1)"])
    assert client.chat.completions.create(**request).choices[0].message.tool_calls[0].function.name == "go"
    with pytest.raises(openai.BadRequestError, match="did not make the call"):
        serve(["hello"])[0].chat.completions.create(**request)


def test_a_wish_that_cannot_be_met_is_named_once(serve, caplog):
    fields.warn_unmet.cache_clear()
    client, _ = serve()
    tools = [{"type": "function", "name": "look", "strict": True}]
    for _ in range(2):
        assert (
            post(client, {"input": "hi", "tools": tools, "text": {"verbosity": "low"}}, "responses")[0] == 200
        )
    assert (caplog.text.count("strict"), caplog.text.count("verbosity")) == (1, 1)


SCHEMA = tool("look")["function"]["parameters"]
GOOD = {
    "messages": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            HI,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm."},
                    {"type": "tool_use", "id": "a", "name": "look", "input": {"a": 1}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "seen"}]},
        ],
        "tools": [{"name": "look", "input_schema": SCHEMA}],
        **{"tool_choice": {"type": "tool", "name": "look"}, "thinking": {"type": "disabled"}},
        **{"stop_sequences": ["x"], "max_tokens": 9, "output_config": {}},
    },
    "responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "seen"},
        ],
        "tools": [{"type": "function", "name": "look", "parameters": SCHEMA}],
        **{"tool_choice": {"type": "function", "name": "look"}, "reasoning": {"effort": "none"}},
        **{"instructions": "Be brief.", "include": [], "text": {"format": {"type": "text"}}, "store": True},
    },
}


@pytest.mark.parametrize("path", GOOD)
def test_no_damage_to_a_request_gives_a_server_error(serve, caplog, path):
    client, _ = serve(["look(1)"])
    rng, statuses = random.Random(0), set()
    assert post(client, GOOD[path], path)[0] == 200
    for _ in range(300):
        inner = body = json.loads(json.dumps(GOOD[path]))
        while inner and isinstance(inner, dict | list) and (inner is body or rng.random() < 0.8):
            outer, key = inner, rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
            inner = outer[key]
        outer[key] = rng.choice([None, 5, -1.5, True, "", "x", [], [5], {}, {"x": []}, 10**30])
        statuses.add(post(client, body, path)[0])
    assert statuses == {200, 400} and "Traceback" not in caplog.text


def test_loose_spellings_mean_the_same(serve):
    client, sampler = serve()
    function = {"name": "look", "arguments": '{"a": 1}'}
    plain = {"role": "assistant", "content": "So.", "tool_calls": [{"id": "a", "function": function}]}
    for reply, change in [
        (plain, {}),
        (plain, {"n": 1.0, "logprobs": 0, "tools": [tool("look") | {"type": "tool"}]}),
        (plain | {"function_call": function, "audio": {"id": "a"}}, {}),
        ({"role": "assistant", "content": "So.", "function_call": function}, {}),
    ]:
        status, body = post(client, {"messages": [HI, reply, HI], "tools": [tool("look")]} | change)
        assert status == 200 and [choice["logprobs"] for choice in body["choices"]] == [None]
    assert [request.ids for request in sampler.requests] == [sampler.requests[0].ids] * 4


@pytest.mark.parametrize("family", ["mistral_v2", "mistral_medium_3_5"])
def test_a_late_system_message_reaches_a_template_that_refuses_one(serve, chat_of, family):
    client, sampler = serve(family=family, max_tokens=4096)
    items = [HI, {"role": "assistant", "content": "So."}, {"role": "developer", "content": "Hurry."}, HI]
    client.responses.create(model="any", instructions="Be brief.", input=items)
    prompt = chat_of(family).decode(sampler.requests[0].ids)
    assert "Be brief." in prompt and "Hurry.\n\nhi" in prompt
