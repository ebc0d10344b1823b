"""What do rollouts cost the host when sampling costs nothing? python -m benchmarks.host_work

Episodes go through the real scheduler, runner, agent and chat template. Only the engine is replaced, by one
that answers at once. Times are CPU seconds of the whole process. The digest covers every id of every turn,
so two versions of the code that print the same one have made the same transcripts.
"""

import argparse
import array
import dataclasses
import functools
import hashlib
import itertools
import json
import pathlib
import random
import re
import shutil
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Sequence

from tokenizers import AddedToken, Tokenizer

from agent_rl import Action, Environments, Start, Step, Task, ToolCall
from agent_rl.chat import Chat
from agent_rl.model.hub import locate
from agent_rl.rollout.policies import Job, ModelPolicy
from agent_rl.sampling import Request, Sample, SampleFuture

REPLY_WORDS, OBSERVATION_WORDS, PROMPT_WORDS = 60, 125, 200
GROUP_SIZE = 8
_TEXTS = 512
_TAG = r"<\|\w+\|?>|<\w+\|>|</?(?:think|tool_call|tool_response|\w+_of_turn)>"
"""What the tokenizer that belongs to another template would have as one token."""
_SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
_TOOLS = [
    {"type": "function", "function": {"name": "search", "description": "Finds.", "parameters": _SCHEMA}}
]


class FreeEngine:
    """Answers each request with one of `replies`."""

    def __init__(self, replies: Sequence[list[int]]):
        self._replies = replies
        self._waiting: list[tuple[Request, SampleFuture]] = []

    def submit(self, request: Request) -> SampleFuture:
        self._waiting.append((request, SampleFuture()))
        return self._waiting[-1][1]

    def advance(self, meanwhile: object) -> None:
        waiting, self._waiting = self._waiting, []
        for request, future in waiting:
            ids = self._replies[request.seed % len(self._replies)]
            future.set_result(Sample(list(ids), [-1.0] * len(ids), truncated=False))

    def release(self, episode: int) -> None:
        pass


@dataclasses.dataclass
class Library:
    """Answers every action with a text that the episode has not seen, until `turns` are played."""

    texts: Sequence[str]
    tools: list[dict]
    turns: int

    def reset(self, task: Task) -> Start:
        self._turn = 0
        opening = [{"role": "system", "content": task.data["prompt"]}, {"role": "user", "content": "Go."}]
        return Start(opening, self.tools)

    def step(self, action: Action) -> Step:
        self._turn += 1
        return Step(self.texts[self._turn % len(self.texts)], done=self._turn == self.turns)


def harness(task: Task, base_url: str, texts: Sequence[str], tools: list[dict], turns: int) -> float:
    """Plays a `Library` through the chat API."""
    env = Library(texts, tools, turns)
    messages = list(env.reset(task).messages)
    for _ in range(turns):
        body = json.dumps({"model": "any", "messages": messages, "tools": tools or None}).encode()
        request = urllib.request.Request(
            f"{base_url}/chat/completions", body, {"Content-Type": "application/json"}
        )
        with _opener().open(request) as response:
            reply = json.load(response)["choices"][0]["message"]
        answer = {"role": "user", "content": env.step(Action()).observation}
        if calls := reply.get("tool_calls"):
            answer |= {"role": "tool", "tool_call_id": calls[0]["id"]}
        messages += [reply, answer]
    return 0.0


@functools.cache
def _opener() -> urllib.request.OpenerDirector:
    return urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Workload:
    def __init__(self, chat: Chat, thinking: bool | None, tools: bool, through_harness: bool):
        self._chat, self._tools, self._through_harness = chat, _TOOLS if tools else [], through_harness
        pieces = (chat.decode([index]) for index in range(1000, 4000))
        self._words = [piece for piece in pieces if piece[0] == " " and piece[1:].isalpha()]
        self._texts = [self._text(OBSERVATION_WORDS, "observation", index) for index in range(_TEXTS)]
        self._replies = []
        for index in range(_TEXTS):
            text = self._text(REPLY_WORDS - 20 * tools, "reply", index)
            calls = (ToolCall("search", {"query": text}),) if tools else ()
            action = Action("" if tools else text, calls, "Let me see." if thinking else "")
            transcript = chat.transcript(self._tools)
            transcript.prompt([{"role": "user", "content": "Go."}])
            self._replies.append(transcript.force(action.to_message(0)))

    def _text(self, words: int, *seed: object) -> str:
        return "".join(random.Random(repr(seed)).choices(self._words, k=words)).strip()

    def play(self, episodes: int, turns: int) -> dict:
        groups = range(-(-episodes // GROUP_SIZE))
        tasks = [Task(str(group), {"prompt": self._text(PROMPT_WORDS, "task", group)}) for group in groups]
        jobs = [
            Job(tasks[seed // GROUP_SIZE], seed % GROUP_SIZE, seed, 1.0, seed // GROUP_SIZE)
            for seed in range(episodes)
        ]
        env = harness if self._through_harness else Library
        kwargs = {"texts": self._texts, "tools": self._tools, "turns": turns}
        with Environments(env, kwargs, max_turns=turns, max_tokens=2**20) as envs:
            policy = ModelPolicy(self._chat, FreeEngine(self._replies), envs.limits)
            start, own_start = time.process_time(), time.thread_time()
            played = envs.play(jobs, policy)
            seconds, own = time.process_time() - start, time.thread_time() - own_start
        if any(episode.failed or len(episode.turns) != turns for episode in played):
            raise SystemExit(f"An episode ended early: {[episode.error for episode in played]}")
        digest = hashlib.sha256()
        for turn in itertools.chain.from_iterable(episode.turns for episode in played):
            digest.update(array.array("i", [turn.starts_segment, *turn.context, *turn.tokens]))
        tokens = 0
        for turn in played[0].turns:
            tokens = len(turn.context) + len(turn.tokens) + (0 if turn.starts_segment else tokens)
        return {
            "seconds": seconds,
            "rollout_thread": own,
            "tokens": tokens,
            "segments": sum(turn.starts_segment for turn in played[0].turns),
            "digest": digest.hexdigest()[:12],
        }


def load(model: str, template: pathlib.Path | None, thinking: bool | None) -> Chat:
    folder = locate(model, weights=False)
    if template is None:
        return Chat.load(folder, thinking)
    with tempfile.TemporaryDirectory() as changed:
        Chat.load(folder).save(changed)
        shutil.copy(template, f"{changed}/chat_template.jinja")
        tokenizer = Tokenizer.from_file(f"{changed}/tokenizer.json")
        tags = sorted(set(re.findall(_TAG, template.read_text(encoding="utf-8"))))
        tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
        tokenizer.save(f"{changed}/tokenizer.json")
        return Chat.load(changed, thinking)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--template", type=pathlib.Path, help="a file to replace the model's chat template")
    parser.add_argument("--thinking", action=argparse.BooleanOptionalAction)
    parser.add_argument("--tools", action="store_true", help="every reply calls a tool")
    parser.add_argument("--harness", action="store_true", help="play through the chat API")
    parser.add_argument("--episodes", type=int, default=512)
    parser.add_argument("--turns", type=int, nargs="+", default=[4, 40])
    parser.add_argument("--repeats", type=int, default=1, help="the median of these is shown")
    options = parser.parse_args()

    chat = load(options.model, options.template, options.thinking)
    workload = Workload(chat, options.thinking, options.tools, options.harness)
    workload.play(1, 40)  # Whatever happens once in a process is left out.
    runs = [
        [workload.play(options.episodes, turns) for turns in options.turns] for _ in range(options.repeats)
    ]
    print("| Turns | Tokens | Segments | CPU seconds | On the rollout's thread | Times the first | Digest |")
    print("|---:|---:|---:|---:|---:|---:|---|")
    first = statistics.median(run[0]["seconds"] for run in runs)
    for turns, results in zip(options.turns, zip(*runs, strict=True), strict=True):
        seconds, own = (statistics.median(r[key] for r in results) for key in ("seconds", "rollout_thread"))
        print(
            f"| {turns} | {results[0]['tokens']:,} | {results[0]['segments']} | {seconds:.2f} | {own:.2f} "
            f"| {seconds / first:.1f} | {results[0]['digest']} |"
        )


if __name__ == "__main__":
    main()
