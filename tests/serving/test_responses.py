"""OpenAI's Responses API, through OpenAI's own client and its agent framework."""

import openai
import pytest

from agent_rl.serving import items
from tests.serving.clients import assert_trained_as_sampled

HI = {"role": "user", "content": "hi"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "name": "look", "parameters": SCHEMA, "strict": False}]


def connect(base_url):
    """The client checks each answer against the API's types."""
    return openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0, _strict_response_validation=True)


def streamed(client, **request):
    with client.responses.stream(**request) as stream:
        return stream.get_final_response()


@pytest.mark.parametrize("chain", [False, True])
@pytest.mark.parametrize("create", [lambda client, **request: client.responses.create(**request), streamed])
def test_replies_keep_their_sampled_ids_even_if_malformed_or_empty(play, create, chain):
    seen = []

    def run(task, base_url):
        client, history = connect(base_url), [HI]
        request = {"model": "any", "instructions": "Be brief.", "tools": TOOLS}
        for _ in range(3):
            seen.append(reply := create(client, **request, input=history))
            calls = [item for item in reply.output if item.type == "function_call"]
            new = [
                {"type": "function_call_output", "call_id": c.call_id, "output": "seen"} for c in calls
            ] or [HI]
            history = new if chain else [*history, *reply.output, *new]
            request |= {"previous_response_id": reply.id} if chain else {}
        return True

    (episode,), sampler = play(run, ["hello\nlook(b=2,a=1)\nlook(a=", "", "Done."])
    assert [reply.output_text for reply in seen] == ["hello", "", "Done."]
    assert [call.arguments for call in seen[0].output[1:]] == ['{"b": 2, "a": 1}', "look(a="]
    assert [reply.usage.input_tokens for reply in seen] == [len(request.ids) for request in sampler.requests]
    assert [(t.starts_segment, t.shown) for t in episode.turns] == [
        (True, None),
        (False, None),
        (False, None),
    ]
    assert_trained_as_sampled(episode, sampler.requests)


def test_a_thought_streams_first_and_returns_to_the_prompt(serve, chat_of):
    served, sampler = serve(["<think>Two legs for each hen.</think>Six legs."], family="qwen3")
    client = connect(served.base_url)
    with client.responses.stream(model="any", input="hi", include=["message.output_text.logprobs"]) as stream:
        events, reply = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == [*range(len(events))]
    for kind, text in [("reasoning_text", "Two legs for each hen."), ("output_text", "Six legs.")]:
        deltas = [event.delta for event in events if event.type == f"response.{kind}.delta"]
        assert len(deltas) > 3 and "".join(deltas) == text
    assert [item.type for item in reply.output] == ["reasoning", "message"]
    assert len(reply.output[1].content[0].logprobs) == reply.usage.output_tokens

    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    history = [HI, reply.output[0], call, {"type": "function_call_output", "call_id": "a", "output": "seen"}]
    cut = client.responses.create(model="any", input=history, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert "<think>\nTwo legs for each hen.\n</think>" in chat_of("qwen3").decode(sampler.requests[1].ids)


def test_only_the_latest_responses_are_stored_and_without_their_instructions(serve, chat, monkeypatch):
    monkeypatch.setattr(items, "MAX_STORED_CHARACTERS", 200)
    client, sampler = serve()
    stores = [True, True, True, False]
    ids = [
        client.responses.create(model="any", input="hi", instructions="Be brief.", store=s).id for s in stores
    ]
    for gone in (ids[0], ids[3]):
        with pytest.raises(openai.BadRequestError, match="not among the latest stored"):
            client.responses.create(model="any", input="again", previous_response_id=gone)
    client.responses.create(model="any", input="again", previous_response_id=ids[1])
    prompt = chat.decode(sampler.requests[-1].ids)
    assert "hello there" in prompt and "Be brief." not in prompt


def test_refusals_name_the_parameter(serve):
    client, _ = serve()
    for change, param in [
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]},
            "input[0]",
        ),
        ({"input": [HI, {"type": "item_reference", "id": "a"}]}, "input[1]"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"text": {"format": {"type": "json_object"}}}, "text.format"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": []}}, "tool_choice"),
        ({"truncation": "auto"}, "truncation"),
        ({"background": True}, "background"),
        ({"conversation": "a"}, "conversation"),
        ({"top_p": 1.5}, "top_p"),
    ]:
        with pytest.raises(openai.BadRequestError) as raised:
            client.responses.create(**{"model": "any", "input": "hi"} | change)
        assert raised.value.param == param


@pytest.mark.parametrize("stream", [False, True])
def test_the_agents_sdk_runs_with_its_default_model_and_settings(play, stream):
    agents = pytest.importorskip("agents", reason="pip install openai-agents")
    agents.set_tracing_disabled(True)

    async def run(task, base_url):
        cancelled = []

        @agents.function_tool
        def cancel_order(order_id: str) -> str:
            """Cancels an order."""
            cancelled.append(order_id)
            return "OK."

        agent = agents.Agent("Desk", instructions="You run an order desk.", tools=[cancel_order])
        async with openai.AsyncOpenAI(base_url=base_url, api_key="unused") as client:
            provider = agents.OpenAIProvider(openai_client=client)
            assert isinstance(provider.get_model(None), agents.OpenAIResponsesModel)
            config = agents.RunConfig(model_provider=provider)
            if stream:
                result = agents.Runner.run_streamed(agent, "Cancel order 100.", run_config=config)
                assert [event async for event in result.stream_events()]
            else:
                result = await agents.Runner.run(agent, "Cancel order 100.", run_config=config)
        return (cancelled, result.final_output) == (["100"], "Done.")

    (episode,), sampler = play(run, ['cancel_order("100")', "Done."])
    assert episode.success and [turn.starts_segment for turn in episode.turns] == [True, False]
    assert_trained_as_sampled(episode, sampler.requests)
