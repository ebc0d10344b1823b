"""agent_rl, through `agent_rl.train` and an ordinary `Env`. Only the ends of replies are taken over."""

import argparse
import contextlib
import json
import logging
import pathlib
import random
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax

import agent_rl
from agent_rl import presets, runtime
from agent_rl.chat import Chat
from agent_rl.chat.transcript import Transcript
from agent_rl.data.skills import FIELDS
from agent_rl.learning import speed
from agent_rl.model import default_dtype, locate
from agent_rl.runs import setup
from agent_rl.runs.display import Display
from benchmarks.speed import workload

LARGEST_PACK, LARGEST_BATCH = 4096, 64
SKILL_WORDS = 20
"""In each of a skill's three fields."""
HINT_TOKENS = 128
"""Holds such a skill whole."""


class Words:
    """Makes texts of a chosen number of tokens."""

    def __init__(self, model: str):
        self.chat = Chat.load(locate(model, weights=False))
        pieces = [(index, self.chat.decode([index])) for index in range(1000, 4000)]
        self._words = [
            piece
            for index, piece in pieces
            if piece[0] == " " and piece[1:].isalpha() and self.chat.encode_text(piece) == [index]
        ]
        transcript, messages = self.chat.transcript(), self.opening("a")
        self._opening = len(transcript.prompt(messages)[0]) - 1
        messages += [
            transcript.reply(self.chat.encode_text("b")).to_message(0),
            {"role": "user", "content": "a"},
        ]
        self._between = len(transcript.prompt(messages)[0]) - 1

    def text(self, tokens: int, *seed: object) -> str:
        if tokens < 2:
            raise SystemExit(f"The chat template leaves no room for text. Add {2 - tokens} tokens or more.")
        rng = random.Random(repr(seed))
        return rng.choice("abcdefghijklmnopqrstuvwxyz") + "".join(rng.choices(self._words, k=tokens - 1))

    @staticmethod
    def opening(text: str) -> list[dict]:
        """All of it is in the first message, or the template's default one would be common to all tasks."""
        return [{"role": "system", "content": text}, {"role": "user", "content": "Go"}]

    def prompt(self, tokens: int, *seed: object) -> list[dict]:
        return self.opening(self.text(tokens - self._opening, *seed))

    def observation(self, tokens: int, *seed: object) -> str:
        return self.text(tokens - self._between, *seed)


def environment(work: workload.Workload, pace: Callable[[random.Random], tuple[int, float]] | None) -> type:
    """`pace` draws an episode's turns and the seconds of one step. Without it, all are alike and instant."""
    words, started = Words(work.model), {}

    class Env:
        def tasks(self, split: str) -> list[agent_rl.Task]:
            return [agent_rl.Task(f"{split}{index}") for index in range(work.tasks * (work.repeats + 1))]

        def reset(self, task: agent_rl.Task) -> agent_rl.Start:
            self.sibling = next(started.setdefault(task.id, iter(range(2**31)))) % work.group_size
            self.seed, self.turn = (task.id, self.sibling), 0
            self.rng = random.Random(repr(self.seed))
            self.turns = pace(self.rng)[0] if pace else work.turns
            return agent_rl.Start(words.prompt(work.prompt, task.id))

        def step(self, action: agent_rl.Action) -> agent_rl.Step:
            self.turn += 1
            time.sleep(pace(self.rng)[1] if pace else 0)
            if self.turn == self.turns:
                return agent_rl.Step(done=True, reward=workload.reward(self.sibling))
            return agent_rl.Step(words.observation(work.observation, self.seed, self.turn))

    return Env


def chat_class(stop_ids: Sequence[int]) -> type[Chat]:
    """Replies end at these ids only, and the template's end marker follows even one that ended with it."""

    class Marked(Transcript):
        def _appended(self, *arguments: Any) -> list[int] | None:
            ids, end = super()._appended(*arguments), self._codec.controls[self._template.ends[0]]
            return [end, *ids] if ids and self._reply.ids[-1] == end else ids

    class Fixed(Chat):
        def __init__(self, *arguments: Any):
            super().__init__(*arguments)
            self.stop_ids = tuple(stop_ids)

        def transcript(self, tools: Sequence = ()) -> Transcript:
            return Marked(self._template, self._codec, self.stop_ids, tools)

    return Fixed


class _Enough(BaseException):
    pass


def run(
    work: workload.Workload,
    overrides: Sequence[str] = (),
    pace: Callable | None = None,
    stop_ids: Sequence[int] = (),
) -> None:
    """Trains on the workload and reports each step. `overrides` are `--config.*` flags."""
    runtime.start()
    logging.getLogger("agent_rl.envs.contract").setLevel(logging.ERROR)  # Siblings are meant to differ.
    reporter, last, out = workload.Reporter(work), None, sys.stdout
    dtype = default_dtype() if work.dtype == "auto" else work.dtype
    pack = max(64, min(work.prompt + work.group_size * (work.length - work.prompt), LARGEST_PACK))

    def on_step(_: Display, row: dict) -> None:
        nonlocal last
        seconds = time.perf_counter() - last if last else row["time/step"]
        update = row["time/update"] + row["time/teacher"]
        assert row["updates"] == 1 and not row["failed"], row
        with contextlib.redirect_stdout(out):
            enough = reporter.step(
                rollout=seconds - update,  # With everything else that the loop does, such as its records.
                update=update,
                tokens=row["episode_tokens"],
                sampled=row["action_tokens"],
                memory=(jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
                row=row,
                dtype=dtype,
                peak=speed.peak(dtype).flops(),
                device=f"{jax.device_count()} × {jax.devices()[0].device_kind}",
            )
        if enough:
            raise _Enough
        last = time.perf_counter()

    with tempfile.TemporaryDirectory() as folder:
        skills = pathlib.Path(folder) / "skills.json"
        env, words = environment(work, pace), Words(work.model)
        entries = [
            {"key": task.id, **{name: words.text(SKILL_WORDS, task.id, name) for name in FIELDS}}
            for task in env().tasks("train")
        ]
        skills.write_text(json.dumps(entries))
        settings = {
            "method": "grpo",
            "steps": work.repeats + 1,
            "model": {"name": work.model, "dtype": dtype, "remat": "products"},
            "rollout": {
                "tasks": work.tasks,
                "group_size": work.group_size,
                "max_turns": work.turns,
                "max_tokens": work.length,
                "max_reply_tokens": work.reply,
                "concurrency": min(work.episodes, LARGEST_BATCH),
            },
            "optimizer": {"learning_rate": workload.LEARNING_RATE, "pack_tokens": pack},
            "skills": {"file": str(skills)},
            "teacher": {"max_hint_tokens": HINT_TOKENS},
            "eval": {"max_validation_tasks": 0, "max_test_tasks": 0},
        }
        with (
            mock.patch.object(setup, "Chat", chat_class(stop_ids)),
            mock.patch.object(Display, "step", on_step),
            contextlib.redirect_stdout(sys.stderr),
            contextlib.suppress(_Enough),
        ):
            agent_rl.train(presets.resolve(settings, overrides), pathlib.Path(folder) / "run", env)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--set", action="append", default=[], help="KEY=VALUE of the config")
    work, flags = workload.parse(parser)
    run(work, [f"--config.{setting}" for setting in flags.set])


if __name__ == "__main__":
    main()
