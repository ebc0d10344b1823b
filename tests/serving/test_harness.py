import asyncio
import contextlib
import json
import os
import threading
import time

import openai
import psutil
import pytest

from agent_rl import End, Episode, UsageError, train
from agent_rl.rollout.recorded import tokenized
from agent_rl.runs import health, metrics
from agent_rl.runs.tasks import open_environments
from tests import small
from tests.serving.clients import assert_trained_as_sampled

HI, AGAIN = {"role": "user", "content": "hi"}, {"role": "user", "content": "again"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]


def asker(base_url):
    client = openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0)

    def ask(*messages, **options):
        response = client.chat.completions.create(model="any", messages=messages, **options)
        return response.choices[0].message.model_dump(exclude_none=True)

    return ask


def test_respelled_calls_keep_their_sampled_ids(play):
    def run(task, base_url):
        ask = asker(base_url)
        call = ask(HI, tools=TOOLS)["tool_calls"][0]
        arguments = json.dumps(json.loads(call["function"]["arguments"]), sort_keys=True, indent=2)
        mine = {"id": "mine", "type": "function", "function": {"name": "look", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": "mine", "content": [{"type": "text", "text": "seen"}]}
        ask(HI, {"role": "assistant", "content": None, "tool_calls": [mine]}, result, tools=TOOLS)
        return {"success": True, "reward": 3, "metrics": {"cost": 2}}

    (episode,), sampler = play(run, ["look(b=2,a=1)", "Done."])
    first, second = sampler.requests
    sampled = [*first.ids, *episode.turns[0].tokens]
    assert [*second.ids[: len(sampled)]] == sampled
    assert first.episode == second.episode
    assert [(turn.starts_segment, turn.shown) for turn in episode.turns] == [(True, None), (False, None)]
    assert (episode.end, episode.success, episode.reward, episode.metrics) == (End.DONE, True, 3, {"cost": 2})
    assert [answers for _, answers in episode.exchanges()] == [["seen"], []]
    assert_trained_as_sampled(episode, sampler.requests)


def test_a_side_call_and_a_rewritten_history_start_segments(play, chat):
    summarise = {"role": "user", "content": "Summarise."}

    def run(task, base_url):
        ask = asker(base_url)
        first = ask(HI, tools=TOOLS)
        summary = ask(summarise)
        ask(HI, first, AGAIN, tools=TOOLS)
        ask({"role": "user", "content": summary["content"]}, tools=TOOLS)
        return 0.5

    (episode,), sampler = play(run, ["hello", "there"])
    assert [turn.starts_segment for turn in episode.turns] == [True] * 4
    sampled = [*sampler.requests[0].ids, *episode.turns[0].tokens]
    assert [*sampler.requests[2].ids[: len(sampled)]] == sampled
    assert_trained_as_sampled(episode, sampler.requests)
    assert (episode.reward, episode.completion, episode.success) == (0.5, 0.5, False)

    saved = Episode.from_record(json.loads(json.dumps(episode.to_record())))
    taught = tokenized(saved, chat, small.config(rollout__max_tokens=512).rollout)
    assert [chat.decode(turn.context) for turn in taught.turns] == [
        chat.decode(r.ids) for r in sampler.requests
    ]


def test_a_repeated_request_replaces_the_reply_that_was_thrown_away(play):
    def run(task, base_url):
        ask = asker(base_url)
        first = ask(HI)
        return [ask(HI, first, AGAIN)["content"] for _ in range(2)] == ["bad", "good"]

    (episode,), sampler = play(run, ["hello", "bad", "good"])
    assert episode.success
    assert [message["content"] for message in episode.messages] == ["hi", "hello", "again", "good"]
    assert sampler.requests[1].ids == sampler.requests[2].ids
    assert sampler.requests[1].seed != sampler.requests[2].seed
    assert_trained_as_sampled(episode, [sampler.requests[0], sampler.requests[2]])


def test_a_client_that_times_out_and_retries_gets_the_one_reply(play, monkeypatch, scripted):
    sampler_class = type(scripted([], None).sampler)
    advance = sampler_class.advance
    monkeypatch.setattr(sampler_class, "advance", lambda self, _: (time.sleep(0.7), advance(self)))

    def run(task, base_url):
        client = openai.OpenAI(base_url=base_url, api_key="unused", timeout=0.3, max_retries=8)
        raw = client.chat.completions.with_raw_response.create(model="any", messages=[HI])
        return raw.retries_taken > 0 and raw.parse().choices[0].message.content == "hello"

    (episode,), sampler = play(run, ["hello", "there"])
    assert episode.success and len(episode.turns) == len(sampler.requests) == 1


def test_stop_strings_limits_usage_and_streams(play):
    seen = []

    def run(task, base_url):
        completions = openai.OpenAI(base_url=base_url, api_key="unused").chat.completions
        seen.append(completions.create(model="any", messages=[HI], stop="ther", top_p=0.5))
        seen.append(completions.create(model="any", messages=[AGAIN], max_completion_tokens=3))
        options = {"tools": TOOLS, "stream_options": {"include_usage": True}}
        with completions.stream(model="any", messages=[HI], **options) as stream:
            seen.append(stream.get_final_completion())
        seen.append(completions.create(model="any", messages=[AGAIN], tools=TOOLS, parallel_tool_calls=False))
        return True

    two_calls = "hello\nlook(a=1)\nlook(b=2)"
    (episode,), sampler = play(run, ["hello there", "hello", two_calls, two_calls])
    choices = [response.choices[0] for response in seen]
    assert [choice.message.content for choice in choices] == ["hello", "hel", "hello", "hello"]
    assert [choice.finish_reason for choice in choices] == ["stop", "length", "tool_calls", "tool_calls"]
    assert [call.function.arguments for call in choices[2].message.tool_calls] == ['{"a": 1}', '{"b": 2}']
    assert len(choices[3].message.tool_calls) == 1
    counts = [(len(r.ids), len(turn.tokens)) for r, turn in zip(sampler.requests, episode.turns, strict=True)]
    assert [(r.usage.prompt_tokens, r.usage.completion_tokens) for r in seen] == counts


def test_async_episodes_have_their_own_addresses_and_share_batches(play):
    addresses = set()

    async def run(task, base_url, word):
        async with openai.AsyncOpenAI(base_url=base_url, api_key="unused") as client:
            asks = [
                client.chat.completions.create(model="any", messages=[message]) for message in (HI, AGAIN)
            ]
            replies = await asyncio.gather(*asks)
        addresses.add(base_url)
        return all(reply.choices[0].message.content == word for reply in replies)

    episodes, sampler = play(run, count=4, env__kwargs={"word": "hello"})
    assert all(episode.success for episode in episodes) and sampler.batches == [4, 4]
    assert len(addresses) == 4 and all(address.startswith("http://127.0.0.1:") for address in addresses)
    with pytest.raises(openai.NotFoundError, match="ends with it"):
        for _ in range(100):  # An episode closes in the background.
            openai.OpenAI(base_url=min(addresses), api_key="unused").models.list()


@pytest.mark.parametrize(
    ("padding", "end", "code"),
    [(1, End.TURN_CAP, "turn_cap"), (200, End.TOKEN_CAP, "context_length_exceeded")],
)
@pytest.mark.parametrize("manner", ["raises", "returns", "insists"])
def test_a_cap_is_an_outcome_however_the_harness_takes_it(play, padding, end, code, manner):
    codes = set()

    def run(task, base_url):
        ask, messages = asker(base_url), [HI]
        while True:
            try:
                messages += [ask(*messages), {"role": "user", "content": "?" * padding}]
            except openai.BadRequestError as error:
                codes.add(error.code)
                if manner == "raises":
                    raise
                if manner == "returns":
                    return 0.25

    (episode,), _ = play(run)
    assert (episode.end, codes, episode.reward) == (end, {code}, 0.25 if manner == "returns" else 0)
    assert len(episode.turns) == (4 if end == End.TURN_CAP else 3)


def test_a_harness_may_compact_when_the_context_is_full(play):
    def run(task, base_url):
        ask = asker(base_url)
        first = ask(HI)
        with contextlib.suppress(openai.BadRequestError):
            ask(HI, first, {"role": "user", "content": "?" * 600})
        return bool(ask(AGAIN))

    (episode,), sampler = play(run)
    assert episode.end == End.DONE and episode.success
    assert_trained_as_sampled(episode, sampler.requests)


def test_a_harness_that_breaks_is_a_failed_environment(play):
    release = threading.Event()
    replies = ["hang", "raise", "nothing", "nan", "fine"]

    def run(task, base_url):
        said = asker(base_url)(HI)["content"]
        if said == "hang":
            release.wait()
        return {"nothing": None, "nan": float("nan"), "fine": True, "hang": True}[said]

    episodes, _ = play(run, replies, count=5, env__timeout=2.0)
    release.set()
    assert [episode.end for episode in episodes] == [End.ENV_TIMEOUT, *[End.ENV_ERROR] * 3, End.DONE]
    causes = ["no answer in 2 s", "KeyError: 'raise'", "return True or False", "finite number"]
    assert all(cause in episode.error for cause, episode in zip(causes, episodes, strict=False))


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (lambda task, base_url: True, "without calling the model"),
        (lambda task, base_url: task.data["absent"], "KeyError: 'absent'"),
        (lambda task, base_url: asker(base_url)(HI, n=2), "'n' is not supported"),
        (lambda task, base_url, more: True, "missing a required argument: 'more'"),
    ],
)
def test_a_harness_that_never_works_is_refused_before_a_model_loads(tmp_path, run, cause):
    (tmp_path / "tasks.csv").write_text("text\nhi\n")
    with pytest.raises(UsageError, match=cause):
        open_environments(small.config(env__train_tasks=tmp_path / "tasks.csv"), run)


def test_refusals_that_a_harness_swallows_are_counted_and_named(play, caplog):
    def run(task, base_url):
        ask = asker(base_url)
        if ask(HI)["content"] == "hello":
            for options in [{"response_format": {"type": "json_object"}}] * 2 + [{"n": 2}]:
                with contextlib.suppress(openai.BadRequestError):
                    ask(AGAIN, **options)
        return False

    episodes, _ = play(run, ["hello", "there"], count=2)
    assert [episode.metrics["refused/response_format"] for episode in episodes] == [2, 0]
    assert "2 requests in 1 of 2 episodes were refused because of 'response_format'" in caplog.text
    row = metrics.of_episodes(episodes) | {"flat_groups": 1.0, "non_finite_updates": 0}
    assert (row["env/refused/response_format"], row["env/refused/n"]) == (1, 0.5)
    ((_, advice),) = health.Monitor([row] * health.WINDOW).warnings(row)
    assert "response_format" in advice and "warm start" not in advice


def test_a_swallowed_refusal_of_the_first_request_is_named(play):
    def run(task, base_url):
        with contextlib.suppress(openai.BadRequestError):
            asker(base_url)(HI, logit_bias={"1": 5})
        return False

    with pytest.raises(UsageError, match="refused: The parameter 'logit_bias'"):
        play(run)


def test_a_tools_schema_is_read_or_fails_only_its_episode(play, chat):
    def run(task, base_url):
        ask = asker(base_url)
        inner = {
            "type": "object",
            "required": True,
            "properties": {"c": {"type": "integer", "required": True}},
        }
        field = inner if ask(HI)["content"] == "hello" else {"anyOf": [{}] * 20_000}
        ask(
            AGAIN,
            tools=[
                {"type": "function", "function": {"name": "look", "parameters": {"properties": {"a": field}}}}
            ],
        )
        return True

    (good, bad), sampler = play(run, ["hello", "there"], count=2)
    assert good.success and "look(a: {c: int})" in chat.decode(sampler.requests[-1].ids)
    assert bad.end == End.ENV_ERROR and "20,000" in bad.error


def test_a_demanded_call_is_led_into_and_only_sampled_tokens_are_trained(play, chat_of):
    tools = [*TOOLS, {"type": "function", "function": {"name": "leave", "parameters": SCHEMA}}]

    def run(task, base_url):
        ask = asker(base_url)
        first = ask(HI, tools=tools, tool_choice="required")
        result = {"role": "tool", "tool_call_id": first["tool_calls"][0]["id"], "content": "seen"}
        ask(HI, first, result, tools=tools)
        return first["tool_calls"][0]["function"] == {"name": "look", "arguments": '{"a": 1}'}

    chat = chat_of("qwen2_5")
    replies = ["hello", 'ook", "arguments": {"a": 1}}', "Done."]
    (episode,), sampler = play(run, replies, family="qwen2_5", rollout__max_tokens=2048)
    assert episode.success and [turn.starts_segment for turn in episode.turns] == [True, False]
    assert chat.decode(episode.turns[0].context).endswith('assistant\n<tool_call>\n{"name": "l')
    assert_trained_as_sampled(episode, sampler.requests[1:])


def test_a_model_that_never_makes_the_demanded_call_has_an_outcome(play):
    tools = [*TOOLS, {"type": "function", "function": {"name": "go"}}]

    def run(task, base_url):
        return bool(asker(base_url)(HI, tools=tools, tool_choice="required"))

    (episode,), sampler = play(run, ["!"])
    assert (episode.failed, episode.reward, episode.metrics, len(sampler.requests)) == (False, 0, {}, 8)
    assert_trained_as_sampled(episode, sampler.requests[-1:])


def test_a_harness_needs_tasks():
    with pytest.raises(UsageError, match="env.train_tasks"):
        open_environments(small.config(env__harness="examples.desk_agent:run"))


@pytest.mark.parametrize(("observation", "end"), [("again", End.DONE), ("other", End.DIVERGED)])
def test_a_prefix_is_replayed_through_the_harness(play, observation, end):
    def run(task, base_url):
        ask = asker(base_url)
        first = ask(HI)
        return [first["content"], ask(HI, first, AGAIN)["content"]] == ["recorded", "hello"]

    prefix = [{"role": "assistant", "content": "recorded"}, {"role": "user", "content": observation}]
    (episode,), sampler = play(run, task={"id": "one", "prefix": prefix})
    assert episode.end == end
    assert episode.success == len(episode.turns) == len(sampler.requests) == (end == End.DONE)


@pytest.mark.slow
def test_both_kinds_of_distillation_train_through_a_harness(tmp_path):
    def run(task, base_url):
        ask = asker(base_url)
        ask(HI, ask(HI), AGAIN)
        return False  # No reward, so all of the gradient is the teacher's.

    (tmp_path / "tasks.csv").write_text("text,privileged\na,say hello\nb,say hello\n")
    settings = {"steps": 1, "env__train_tasks": tmp_path / "tasks.csv"}
    for method, more in [("opsd", {}), ("opd", {"seed": 1, "teacher__model": tmp_path / "opsd"})]:
        train(small.config(method=method, **settings, **more), tmp_path / method, env=run)
        (row,) = small.rows(tmp_path / method)
        assert (row["failed"], row["turns"]) == (0, 2) and row["sampler_gap"] < 1e-4
        assert row["teacher_kl"] > 0 and row["grad_norm"] > 0
    played = small.rows(tmp_path / "opsd/episodes", "opsd-train-000001.jsonl")
    assert {episode["teacher_text"] for episode in played} == {"say hello"}
    train(small.config(method="opsd", **settings | {"steps": 3}, rollout__lag=1), tmp_path / "lag", env=run)
    rows = small.rows(tmp_path / "lag")
    assert [row.get("lag", 0) for row in rows] == [0, 1, 1] and all(row["grad_norm"] > 0 for row in rows)


def test_the_agents_sdk_runs_unchanged(play):
    pytest.importorskip("agents", reason="pip install openai-agents")
    from examples import framework_agent

    task = framework_agent.tasks("train")[0]
    (episode,), sampler = play(framework_agent.run, ['cancel_order("100")', "Done."], task)
    assert episode.success and [turn.starts_segment for turn in episode.turns] == [True, False]
    assert_trained_as_sampled(episode, sampler.requests)

    (episode,), _ = play(framework_agent.run, ['cancel_order("7")'], task)
    assert (episode.failed, episode.success, len(episode.turns)) == (False, False, 4)


@pytest.mark.slow
def test_process_isolation_kills_a_harness_that_hangs(play, tmp_path):
    def run(task, base_url):
        client = openai.OpenAI(base_url=base_url, api_key="unused")
        reply = client.chat.completions.create(model="any", messages=[{"role": "user", "content": "hi"}])
        if reply.choices[0].message.content == "hang":
            (tmp_path / "pid").write_text(str(os.getpid()))
            time.sleep(600)
        return True

    episodes, _ = play(run, ["hang", "fine"], count=2, env__isolation="process", env__timeout=12.0)
    assert [episode.end for episode in episodes] == [End.ENV_TIMEOUT, End.DONE]
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
