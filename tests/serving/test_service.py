import concurrent.futures
import contextlib
import json
import random

import openai
import pytest

from agent_rl import UsageError, commands
from agent_rl.serving import protocol
from agent_rl.serving.server import Server, is_loopback
from tests import small
from tests.serving.clients import post

HI = {"role": "user", "content": "hi"}


def test_bad_requests_are_named_and_the_server_goes_on(serve):
    client, _ = serve()
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    for change, code, param in [
        ({"n": 129}, "invalid_value", "n"),
        ({"logprobs": True, "top_logprobs": 2}, "unsupported_parameter", "top_logprobs"),
        ({"top_k": 2.5}, "invalid_value", "top_k"),
        ({"top_k": 10**400}, "invalid_value", "top_k"),
        ({"min_p": 1.5}, "invalid_value", "min_p"),
        ({"modalities": ["text", "audio"]}, "unsupported_parameter", "modalities"),
        ({"continue_final_message": True}, "unsupported_parameter", "continue_final_message"),
        ({"reasoning_effort": "high"}, "invalid_value", "reasoning_effort"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "invalid_value", "enable_thinking"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "invalid_value", "chat_template"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "unsupported_parameter", "tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "a"}}}, "invalid_value", "tool_choice"),
        (
            {"messages": [{"role": "assistant", "audio": {"id": "a"}}]},
            "invalid_value",
            "messages[0]",
        ),
        ({"top_p": -0.5}, "invalid_value", "top_p"),
        ({"presence_penalty": 1.5}, "unsupported_parameter", "presence_penalty"),
        ({"temperatur": 1}, "unsupported_parameter", "temperatur"),
        ({"response_format": {"type": "json_object"}}, "unsupported_parameter", "response_format"),
        ({"tool_choice": {"type": "function"}}, "unsupported_parameter", "tool_choice"),
        ({"tool_choice": "required"}, "invalid_value", "tool_choice"),
        ({"temperature": -1}, "invalid_value", "temperature"),
        ({"max_tokens": 0}, "invalid_value", "max_tokens"),
        ({"tools": ["look"]}, "invalid_value", "tools"),
        ({"messages": []}, "invalid_value", "messages"),
        ({"messages": [HI, image]}, "invalid_value", "messages[1]"),
        ({"messages": [{"role": "user", "content": "?" * 300}]}, "context_length_exceeded", "messages"),
        ({"messages": [{"role": "user", "content": "?" * 10**6}]}, "context_length_exceeded", "messages"),
    ]:
        for stream in (False, True):
            status, body = post(client, {"messages": [HI], "stream": stream} | change)
            assert (status, body["error"]["code"], body["error"]["param"]) == (400, code, param)
    assert "holds 'image_url'" in post(client, {"messages": [image]})[1]["error"]["message"]
    assert post(client, b"{")[0] == post(client, b"[" * 10**5)[0] == 400
    assert post(client, {}, "embeddings")[1]["error"]["code"] == "unknown_url"
    with pytest.raises(openai.APIStatusError, match="larger than 4 MiB") as raised:
        huge = {"role": "user", "content": "?" * 2 * protocol.MAX_REQUEST_BYTES}
        client.chat.completions.create(model="any", messages=[huge])
    assert raised.value.status_code == 413
    neutral = {"n": 1, "top_p": 1.0, "stop": None, "user": "me", "messages": [{**HI, "content": "\ud800"}]}
    assert post(client, neutral)[1]["choices"][0]["message"]["content"] == "hello there"


def test_no_damage_to_a_request_gives_a_server_error(serve):
    client, _ = serve()
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    good = {
        "messages": [HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a"}],
        "tools": [{"type": "function", "function": {"name": "look", "parameters": schema}}],
        **{"stop": ["x"], "seed": 1, "max_tokens": 4, "stream_options": {}, "tool_choice": "auto"},
    }
    rng, statuses = random.Random(0), set()
    for _ in range(200):
        inner = body = json.loads(json.dumps(good))
        while inner and isinstance(inner, dict | list) and (inner is body or rng.random() < 0.8):
            outer, key = inner, rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
            inner = outer[key]
        outer[key] = rng.choice([None, 5, -1.5, True, "", "x", [], [5], {}, {"x": []}, 10**30])
        statuses.add(post(client, body)[0])
    assert statuses == {200, 400}


def test_text_streams_as_it_grows_and_never_shows_a_stop_string(serve):
    client, _ = serve(["héllo wörld STOP more"])
    chunks = list(client.chat.completions.create(model="any", messages=[HI], stream=True, stop=["STOP"]))
    pieces = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]
    assert len(pieces) > 5 and "".join(pieces) == "héllo wörld"
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_interleaved_conversations_keep_their_sampled_ids(serve, chat):
    client, sampler = serve()

    def talk(number):
        messages = [{"role": "user", "content": str(number)}]
        first = client.chat.completions.create(model="any", messages=messages, temperature=0.5, seed=3)
        return client.chat.completions.create(model="any", messages=[*messages, first.choices[0].message, HI])

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        usages = [response.usage.prompt_tokens for response in pool.map(talk, range(6))]
    spelled = [index for letter in "hello there" for index in chat.encode_text(letter)]
    firsts = [request for request in sampler.requests if request.temperature == 0.5]
    seconds = [list(request.ids) for request in sampler.requests if request.temperature == 1]
    assert len({request.seed for request in firsts}) == 1 and sorted(usages) == sorted(map(len, seconds))
    for first in firsts:
        assert sum(ids[: len(first.ids) + len(spelled)] == [*first.ids, *spelled] for ids in seconds) == 1


def test_a_key_is_checked(serve):
    client, _ = serve(key="secret")
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert post(client, {"messages": [HI]})[0] == 401
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").chat.completions.create(model="any", messages=[HI])


def test_without_a_key_only_local_names_are_answered(serve):
    client, _ = serve()
    assert post(client, {"messages": [HI]}, Host="localhost:1")[0] == 200
    assert post(client, {"messages": [HI]}, Host="site.invalid")[0] == 403


def test_any_host_but_loopback_demands_a_key(monkeypatch, capsys):
    monkeypatch.delenv("AGENT_RL_API_KEY", raising=False)
    monkeypatch.setattr("agent_rl.serving.server.Server", None)  # Nothing may listen, even if this fails.
    assert commands.main(["serve", "--model=absent", "--host=0.0.0.0"]) == 2
    assert "AGENT_RL_API_KEY" in capsys.readouterr().err
    assert all(map(is_loopback, ["localhost", "127.0.0.1", "::1"])) and not any(map(is_loopback, ["", "::"]))


def test_a_port_in_use_is_named():
    with contextlib.closing(Server("tiny")) as server, pytest.raises(UsageError, match="Cannot listen"):
        Server("tiny", port=int(server.address.rpartition(":")[2]))


def test_an_endpoint_is_collected_through_a_harness(serve, tmp_path):
    replies = ["OK.", 'find_order("A")', "Done."]  # The first answers the check of the endpoint.
    client, sampler = serve(replies, max_tokens=1024)
    settings = {
        "endpoint__url": str(client.base_url),
        "env__harness": "examples.desk_agent:run",
        "env__train_tasks": "examples.desk_agent:tasks",
        "rollout__max_reply_tokens": 40,
    }
    flags = ["--policy=endpoint", "--model=any", "--max-tasks=1", "--keep=all", f"--out={tmp_path}/out.jsonl"]
    assert commands.main(["collect", *flags, *small.flags(**settings)]) == 0
    (episode,) = small.rows(tmp_path, "out.jsonl")
    assert [message["content"] for message in episode["messages"][2:]] == [
        "",
        "Error: no such customer.",
        "Done.",
    ]
    assert [request.max_tokens for request in sampler.requests[1:]] == [20, 20]
