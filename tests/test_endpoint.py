import concurrent.futures
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request

import pytest

from agent_rl import Action, ToolCall, UsageError
from agent_rl.commands import main
from agent_rl.config import EndpointConfig
from agent_rl.rollout import endpoint
from agent_rl.rollout.endpoint import ContextFull, Endpoint, EndpointError
from tests import small
from tests.fake_endpoint import FakeEndpoint, completion

pytest.importorskip("openai", reason="install the endpoint extra")
HELLO = [{"role": "user", "content": "Hello"}]
PLAIN = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def serve(monkeypatch):
    """Gives a fake server and its client. A list holds the answers in turn."""
    monkeypatch.setattr(endpoint, "FIRST_WAIT", 0.001)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with contextlib.ExitStack() as stack:

        def start(answers, **settings):
            server = stack.enter_context(
                FakeEndpoint(answers if callable(answers) else lambda _: answers.pop(0))
            )
            client = Endpoint(EndpointConfig(server.url, "m", **settings))
            stack.callback(client.close)
            return server, client

        yield start


def submit(client, messages=HELLO, **more):
    return client.submit(messages, max_tokens=8, temperature=0.0, **more)


def test_calls_reasoning_and_malformed_arguments_are_read(serve):
    calls = [{"id": "x", "function": {"name": "f", "arguments": text}} for text in ('{"a": 1}', '{"a": ')]
    server, client = serve([completion(None, tool_calls=calls, reasoning="Hm."), completion("ok")])
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    action = submit(client, tools=tools, stop=["\n"], seed=2**40 + 5).result().action
    assert action.calls[0] == ToolCall("f", {"a": 1})
    assert (action.calls[1].raw, action.reasoning) == ('{"a": ', "Hm.")
    expected = {"messages": HELLO, "model": "m", "max_tokens": 8, "temperature": 0.0, "seed": 5}
    assert server.requests[0] == expected | PLAIN | {"tools": tools, "stop": ["\n"]}

    submit(client, [*HELLO, action.to_message(0)]).result()
    sent = server.requests[1]["messages"][1]["tool_calls"]
    assert [json.loads(call["function"]["arguments"]) for call in sent] == [{"a": 1}, {}]


@pytest.mark.parametrize(
    ("body", "text", "truncated"),
    [
        (completion(None), "", False),
        (completion("", "length"), "", True),
        (completion("cut \ud83d", "length"), "cut ?", True),
        (completion([{"type": "text", "text": "parts"}]), "parts", False),
    ],
)
def test_empty_and_truncated_replies_are_the_models_own(serve, body, text, truncated):
    assert submit(serve([body])[1]).result() == endpoint.Reply(Action(text), truncated)


def test_passing_faults_are_tried_again(serve):
    faults = [(500, {}), (429, {}), None, "<html>", {"choices": []}, {"choices": [{"message": None}]}]
    server, client = serve([*faults, completion("at last")], retries=6)
    assert submit(client).result().action.text == "at last"
    server, client = serve(lambda _: (503, {"error": "busy"}), retries=2)
    with pytest.raises(EndpointError, match=r"503.*busy.*3 of 3"):
        submit(client).result()
    assert len(server.requests) == 3


def test_the_servers_wait_is_kept(serve):
    start = time.monotonic()
    submit(serve([(429, {}, {"retry-after": "0.3"}), completion("ok")])[1]).result()
    assert time.monotonic() - start >= 0.3


@pytest.mark.parametrize(
    ("status", "text", "kind", "message"),
    [
        (401, "no", EndpointError, "OPENAI_API_KEY"),
        (404, "no", EndpointError, "endpoint.model"),
        (400, "bad role \x1b[2J", EndpointError, "bad role"),
        (400, "This model's maximum context length is 8 tokens", ContextFull, "maximum context"),
        (400, "the request exceeds the available context size", ContextFull, "context size"),
        (400, "The prompt has 9 tokens, but the model takes at most 8 (`--max-model-len`)", ContextFull, "9"),
    ],
)
def test_refusals_are_final(serve, status, text, kind, message):
    server, client = serve([(status, text)])
    error = submit(client).exception()
    assert type(error) is kind and message in str(error) and str(error).isprintable()
    assert len(server.requests) == 1


def test_a_silent_or_trickling_server_times_out(serve):
    def trickle():
        while not server.closing.wait(0.02):
            yield " "

    server, client = serve(
        lambda _: trickle() if server.requests[1:] else server.hang(), timeout=0.3, retries=1
    )
    with pytest.raises(EndpointError, match=r"endpoint.timeout=0.3 s \(try 2"):
        submit(client).result()


def test_refused_parameters_are_respelled_once(serve):
    def answer(request):
        if "max_tokens" in request:
            return 400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        return (400, 'Unknown name "seed"') if "seed" in request else completion("ok")

    server, client = serve(answer, retries=0)
    assert [submit(client).result().action.text for _ in range(2)] == ["ok", "ok"]
    assert len(server.requests) == 4 and server.requests[-1]["max_completion_tokens"] == 8


@pytest.mark.parametrize(
    ("complaint", "kept"),
    [
        ("Unknown parameter: '{}'.", {"top_p"}),
        ("Extra inputs are not permitted", {"top_p"}),
        ("`top_p` must be < 1.0, and {} is not known", set()),
    ],
)
def test_plain_sampling_is_asked_for_as_far_as_the_server_takes_it(serve, complaint, kept):
    def answer(request):
        refused = sorted(request.keys() & PLAIN.keys() - kept)
        return (400, complaint.format(refused[0])) if refused else completion("ok")

    server, client = serve(answer, retries=0)
    assert submit(client).result().action.text == "ok"
    before = len(server.requests)
    submit(client).result()
    assert [request.keys() & PLAIN.keys() for request in server.requests[before:]] == [kept]


def test_a_refusal_that_only_quotes_the_request_changes_no_later_one(serve):
    server, client = serve(
        lambda r: completion("ok") if r["messages"] == HELLO else (400, f"Bad role in {r}")
    )
    assert "Bad role" in str(submit(client, [{"role": "user", "content": "?"}]).exception())
    submit(client).result()
    assert server.requests[-1].items() >= PLAIN.items() and "seed" in server.requests[-1]


@pytest.mark.parametrize(("reason", "tries"), [("abort", 2), ("error", 2), ("content_filter", 1)])
def test_a_reply_that_the_server_broke_off_is_a_failed_request(serve, reason, tries):
    server, client = serve(lambda _: completion("Half an", reason), retries=1)
    with pytest.raises(EndpointError, match=f"finish_reason '{reason}'"):
        submit(client).result()
    assert len(server.requests) == tries


def test_reasoning_is_read_beside_an_empty_reasoning_content(serve):
    _, client = serve([completion("Six.", reasoning="Two each.", reasoning_content=None)])
    assert submit(client).result().action == Action("Six.", reasoning="Two each.")


def test_what_a_harness_demands_is_passed_on(serve):
    server, client = serve([completion("ok")])
    submit(client, must_call="f", template={"reasoning_effort": "none", "enable_thinking": False}).result()
    (request,) = server.requests
    assert request["tool_choice"] == {"type": "function", "function": {"name": "f"}}
    assert (request["reasoning_effort"], request["chat_template_kwargs"]) == (
        "none",
        {"enable_thinking": False},
    )


def test_concurrency_is_bounded_and_used(serve):
    barrier, active, most = threading.Barrier(3), [], []

    def answer(request):
        active.append(1)
        barrier.wait(30)
        time.sleep(0.02)
        most.append(len(active))
        active.pop()
        return completion(request["messages"][0]["content"])

    client = serve(answer, concurrency=3)[1]
    futures = [submit(client, [{"role": "user", "content": str(n)}]) for n in range(9)]
    assert [future.result().action.text for future in futures] == [*"012345678"]
    assert max(most) == 3


def test_cancelling_frees_the_slot_and_closing_waits_for_nothing(serve):
    arrived = threading.Event()

    def answer(request):
        arrived.set()
        return server.hang() if request["seed"] else completion("ok")

    server, client = serve(answer, concurrency=1)
    hung = submit(client, seed=1)
    assert arrived.wait(30) and hung.cancel()
    assert submit(client).result(30).action.text == "ok"
    hung = submit(client, seed=1)
    client.close()
    with pytest.raises(concurrent.futures.CancelledError):
        hung.result(30)


def test_the_key_is_sent_and_never_shown(serve, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-secret\n")
    server, client = serve([(401, "Incorrect key sk-secret")], key_variable="MY_KEY")
    assert "Incorrect key [key]" in str(submit(client).exception())
    assert server.keys == ["Bearer sk-secret"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": None}, "endpoint.url and endpoint.model"),
        ({"url": "127.0.0.1:8000"}, "such as"),
        ({"url": "http://127.0.0.1:port/v1"}, "such as"),
        ({"url": "http://me:secret@127.0.0.1/v1"}, "no password"),
        ({"url": "http://127.0.0.1/v1?key=secret"}, "no query"),
        ({"key_variable": "sk-secret"}, "not the key itself"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UsageError, match=message) as error:
        Endpoint(EndpointConfig(**{"url": "http://127.0.0.1/v1", "model": "m", **settings}))
    assert "secret" not in str(error.value)


def test_without_the_extra_the_install_command_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[endpoint\]'"):
        Endpoint(EndpointConfig("http://127.0.0.1/v1", "m"))


@pytest.fixture
def real_server(tmp_path):
    """`transformers serve` with a cached model: its address, and the model's name there."""
    for package in ("torch", "fastapi", "uvicorn", "accelerate"):
        pytest.importorskip(package, reason="install transformers[serving]")
    import huggingface_hub

    weights = huggingface_hub.try_to_load_from_cache(MODEL, "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip(f"run: hf download {MODEL}")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folder, log = os.path.dirname(weights), tmp_path / "server.log"
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", folder, "--host=127.0.0.1"]
    command += [f"--port={port}", "--device=cpu", "--dtype=float32", "--max-model-len=256"]
    variables = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        "OMP_NUM_THREADS": "1",
    }
    with log.open("w") as file, subprocess.Popen(command, env=variables, stdout=file, stderr=file) as server:
        try:
            deadline = time.monotonic() + 240
            while True:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1", folder
        finally:
            server.kill()


@pytest.mark.slow
def test_a_real_server_answers_and_plays(real_server, capsys, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    url, model = real_server
    with contextlib.closing(Endpoint(EndpointConfig(url, model))) as client:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        whole, cut = (client.submit(question, max_tokens=n, temperature=0.0).result() for n in (12, 3))
        assert "Paris" in whole.action.text
        assert cut.truncated and whole.action.text.startswith(cut.action.text)
        with pytest.raises(ContextFull):
            submit(client, [{"role": "user", "content": "word " * 300}]).result()
    flags = small.flags(eval__max_test_tasks=2, endpoint__url=url, rollout__max_reply_tokens=3)
    assert main(["evaluate", "--policy=endpoint", f"--model={model}", "--json", *flags]) == 0
    for row in json.loads(capsys.readouterr().out)["results"]:
        assert (row["episodes"], row["failed"], row["turns"]) == (2, 0, 2)
        assert row["completion"] > 0
