"""Anthropic's Messages API, through Anthropic's own client."""

import pytest

from agent_rl import End
from tests.serving.clients import assert_trained_as_sampled

anthropic = pytest.importorskip("anthropic", reason="pip install anthropic")

HI = {"role": "user", "content": "hi"}
ASK = {"model": "any", "max_tokens": 64, "messages": [HI]}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"name": "look", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}]


def connect(base_url, api_key="unused"):
    """The client checks each answer against the API's types."""
    return anthropic.Anthropic(
        base_url=str(base_url), api_key=api_key, max_retries=0, _strict_response_validation=True
    )


def streamed(client, **request):
    with client.messages.stream(**request) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("create", [lambda client, **request: client.messages.create(**request), streamed])
def test_calls_keep_their_sampled_ids_even_if_malformed(play, create):
    seen = []

    def run(task, base_url):
        client, request = connect(base_url), ASK | {"system": "Be brief.", "tools": TOOLS}
        seen.append(client.messages.count_tokens(**{k: v for k, v in request.items() if k != "max_tokens"}))
        seen.append(first := create(client, **request))
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": "seen"} for use in first.content[1:]
        ]
        answer = {"role": "user", "content": [*results, {"type": "text", "text": "again"}]}
        seen.append(
            create(
                client,
                **request | {"messages": [HI, {"role": "assistant", "content": first.content}, answer]},
            )
        )
        return True

    (episode,), sampler = play(run, ["hello\nlook(b=2,a=1)\nlook(a=", "Done."])
    count, first, second = seen
    assert [first.content[0].text, *(use.input for use in first.content[1:])] == [
        "hello",
        {"b": 2, "a": 1},
        {"INVALID_JSON": "look(a="},
    ]
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")
    assert [count.input_tokens, second.usage.input_tokens] == [
        len(request.ids) for request in sampler.requests
    ]
    assert [m["role"] for m in episode.messages] == [
        "system",
        "user",
        "assistant",
        "tool",
        "tool",
        "user",
        "assistant",
    ]
    assert [(turn.starts_segment, turn.shown) for turn in episode.turns] == [(True, None), (False, None)]
    assert_trained_as_sampled(episode, sampler.requests)


def test_a_thought_streams_first_and_returns_to_the_prompt(serve, chat_of):
    served, sampler = serve(
        ["<think>Two legs for each hen.</think>Six legs. END more"], family="qwen3", max_tokens=2048
    )
    client = connect(served.base_url)
    request = ASK | {
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "stop_sequences": ["never", "END"],
    }
    with client.messages.stream(**request) as stream:
        kinds = [event.type for event in stream if event.type in ("thinking", "signature", "text")]
        reply = stream.get_final_message()
    assert kinds.count("thinking") > 3 and kinds.count("text") > 3
    assert kinds == sorted(kinds, key=["thinking", "signature", "text"].index)
    assert (reply.content[0].thinking, reply.content[1].text) == ("Two legs for each hen.", "Six legs.")
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "END")

    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]}
    history = [HI, {"role": "assistant", "content": [reply.content[0], use]}, result]
    assert client.messages.create(**ASK | {"messages": history, "max_tokens": 2}).stop_reason == "max_tokens"
    assert "<think>\nTwo legs for each hen.\n</think>" in chat_of("qwen3").decode(sampler.requests[1].ids)


def test_tool_choice(serve):
    client = connect(serve(["hello", "a=1)\nlook(a=2)"])[0].base_url)
    choice = {"type": "any", "disable_parallel_tool_use": True}
    assert [use.input for use in client.messages.create(**ASK, tools=TOOLS, tool_choice=choice).content] == [
        {"a": 1}
    ]


def test_refusals_have_anthropics_shape(serve):
    client = connect(serve()[0].base_url)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    for change, cause in [
        ({"messages": [HI, {"role": "assistant", "content": "{"}]}, "cannot be prefilled"),
        ({"messages": [{"role": "user", "content": [image]}]}, "not 'image'"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {}}}}, "output_config.format"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "Thinking cannot be turned on"),
        ({"tool_choice": {"type": "tool", "name": "absent"}}, "not in tools"),
        ({"extra_body": {"top_k": -5}}, "top_k"),
        ({"messages": [{"role": "user", "content": "?" * 300}]}, "prompt is too long"),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=cause) as raised:
            client.messages.create(**ASK | change)
        assert anthropic.types.ErrorResponse(**raised.value.body).error.type == "invalid_request_error"


def test_the_key_is_checked_at_either_address(serve):
    address = str(serve(key="secret")[0].base_url)
    for base_url in (address, address.removesuffix("/v1/")):
        assert connect(base_url, "secret").beta.messages.create(**ASK).content[0].text == "hello there"
        assert [model.id for model in connect(base_url, "secret").models.list()] == ["tiny"]
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            connect(base_url, "wrong").messages.create(**ASK)


def test_a_cap_is_an_outcome(play):
    def run(task, base_url):
        client, history = connect(base_url), [HI]
        while True:
            history += [
                {"role": "assistant", "content": streamed(client, **ASK | {"messages": history}).content},
                HI,
            ]

    (episode,), _ = play(run, ["", "hello"])
    assert episode.end == End.TURN_CAP and [t.starts_segment for t in episode.turns] == [
        True,
        False,
        False,
        False,
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_trains_in_one_segment_without_refusals(play, stream):
    @anthropic.beta_tool
    def look(a: int):
        """Looks."""
        return [{"type": "text", "text": f"seen {6 // a}"}]

    def run(task, base_url):
        runner = connect(base_url).beta.messages.tool_runner(**ASK, tools=[look], stream=stream)
        return runner.until_done().content[0].text == "Done."

    (episode,), sampler = play(run, ["look(2)", "look(0)", "look(3)", "Done."])
    first, failed, last = (message["content"] for message in episode.messages if message["role"] == "tool")
    assert (first, last) == ("seen 3", "seen 2") and "ZeroDivisionError" in failed
    assert episode.success and episode.metrics == {}
    assert [turn.starts_segment for turn in episode.turns] == [True, False, False, False]
    assert_trained_as_sampled(episode, sampler.requests)


def test_a_thread_gives_the_model_the_whole_conversation(serve, chat):
    served, sampler = serve()
    thread = connect(served.base_url).beta.messages.thread(model="any", max_tokens=64)
    for text in ("first", "second", "third"):
        thread.send({"role": "user", "content": text})
    prompt = chat.decode(sampler.requests[-1].ids)
    assert len(sampler.requests) == 3 and "first" in prompt and prompt.count("hello there") == 2


def test_a_failure_without_text_does_not_look_like_a_success(serve, chat):
    served, sampler = serve()
    for failed in (False, True):
        result = {"type": "tool_result", "tool_use_id": "a", "is_error": failed}
        connect(served.base_url).messages.create(
            **ASK | {"messages": [{"role": "user", "content": [result]}]}
        )
    assert ["Error" in chat.decode(request.ids) for request in sampler.requests] == [False, True]
