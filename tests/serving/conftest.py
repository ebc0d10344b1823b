"""A real chat template, server and scheduler around a sampler that says what a test tells it to."""

import contextlib
import functools
import json
import pathlib
import subprocess
import sys
import threading

import pytest

from agent_rl.chat import Chat, train_tokenizer
from agent_rl.rollout.policies import Job, ModelPolicy
from agent_rl.runs.tasks import open_environments
from agent_rl.sampling import SampleFuture
from agent_rl.sampling.engine import Sample
from tests import small
from tests.chat.families import make_folder

pytest.importorskip("fastapi", reason="pip install '.[serve]' in the checkout")
openai = pytest.importorskip("openai", reason="pip install '.[endpoint]' in the checkout")


class Scripted:
    """Spells its replies letter by letter, which no tokenizer would: ids that were encoded again show."""

    def __init__(self, chat, replies):
        self.chat, self.replies = chat, replies
        self.requests, self.batches, self._waiting = [], [], []

    def submit(self, request):
        self._waiting.append((request, SampleFuture(), self.replies[len(self.requests) % len(self.replies)]))
        self.requests.append(request)
        return self._waiting[-1][1]

    def advance(self, meanwhile=None):
        waiting, self._waiting = self._waiting, []
        self.batches.append(len(waiting))
        for request, future, text in waiting:
            whole = [index for letter in text for index in self.chat.encode_text(letter)]
            ids, stopped = [], False
            for index in [*whole, self.chat.stop_ids[0]][: request.max_tokens]:
                ids.append(index)
                if stopped := index in self.chat.stop_ids or (request.stopped and request.stopped(ids)):
                    break
            future.set_result(Sample(ids, [-1.0] * len(ids), not stopped))

    def release(self, episode):
        pass


@pytest.fixture(scope="session")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    train_tokenizer(['hello there again look(b=2, a=1) cancel_order("100") Done.'] * 8, 400, folder)
    return Chat.load(folder)


@pytest.fixture(scope="session")
def chat_of(chat, tmp_path_factory):
    """The chat of a family of real models, or else the tiny one."""
    return functools.cache(
        lambda name: Chat.load(make_folder(name, tmp_path_factory.mktemp(name))) if name else chat
    )


@pytest.fixture
def scripted(chat_of):
    return lambda replies, rollout, family=None: ModelPolicy(
        chat_of(family), Scripted(chat_of(family), replies), rollout
    )


@pytest.fixture
def serve(scripted):
    """Serves scripted replies, and returns a client and the sampler."""
    from agent_rl.rollout.service import Service
    from agent_rl.serving.server import Server

    with contextlib.ExitStack() as stack:

        def serve(replies=("hello there",), key=None, max_tokens=256, family=None):
            rollout = small.config(rollout__max_tokens=max_tokens, rollout__max_reply_tokens=64).rollout
            policy, service = scripted(replies, rollout, family), Service()
            server = stack.enter_context(contextlib.closing(Server("tiny", key=key)))
            server.routes[""] = service.submit
            threading.Thread(target=service.run, args=(policy,), daemon=True).start()
            stack.callback(service.stop)
            client = openai.OpenAI(base_url=f"{server.address}/v1", api_key=key or "unused", max_retries=0)
            return stack.enter_context(client), policy.sampler

        yield serve


@pytest.fixture
def play(scripted, tmp_path):
    """Plays a harness on one task. It returns the episodes and the sampler."""

    def play(harness, replies=("hello",), task=None, count=1, family=None, **changes):
        path = tmp_path / "tasks.jsonl"
        path.write_text(json.dumps(task or {"id": "one", "text": "hi"}))
        limits = {"rollout__max_tokens": 512, "rollout__max_reply_tokens": 40, "rollout__max_turns": 4}
        config = small.config(**limits | {"env__train_tasks": path} | changes)
        policy = scripted(replies, config.rollout, family)
        with open_environments(config, harness, ["train"]) as envs:
            jobs = [Job(envs.tasks["train"][0], sibling) for sibling in range(count)]
            return envs.play(jobs, policy), policy.sampler

    return play


@pytest.fixture
def serving():
    """Starts `agent-rl serve` and returns its address."""
    with contextlib.ExitStack() as stack:

        def start(*flags, **options):
            command = [sys.executable, "-m", "agent_rl", "serve", *flags, "--port=0"]
            process = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)
            )
            stack.callback(process.kill)
            line = process.stdout.readline()
            assert line.startswith("Serving"), line
            return line.split()[-1]

        yield start


@pytest.fixture(scope="session")
def root():
    return pathlib.Path(__file__).parents[2]
