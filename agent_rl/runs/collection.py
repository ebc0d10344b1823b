"""Records episodes in whole parts, from which the output is written. That is what lets it resume."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from etils import epath

from agent_rl import hosts, presets, seeds
from agent_rl.data import datasets, storage
from agent_rl.episode import Episode, Task, Turn
from agent_rl.errors import UsageError
from agent_rl.rollout.policies import Job
from agent_rl.runs import inference
from agent_rl.runs.display import Display
from agent_rl.runs.inference import Inference
from agent_rl.runs.store import locks

_SETTINGS = (
    "seed", "model.thinking", "model.tool_syntax", "env.name", "env.harness", "env.kwargs", "env.reward",
    "rollout.max_", "rollout.stop", "rollout.history_turns", "rollout.capped",
    "rollout.cut_is_capped", "rewards.weights", "judge.rubric", "judge.model", "judge.mode",
)  # fmt: skip
"""The keys, and beginnings of keys, that decide what an episode is."""
_DECISION_SETTINGS = ("endpoint.model",) + tuple(
    f"decision.{key}"
    for key in (
        "executor",
        "error_rate",
        "finish_reply",
        "spans",
        "max_spans",
        "collect",
        "mistakes",
        "replay_rate",
        "teacher",
    )
)
_TOKEN_FIELDS = ("context", "starts_segment", "tokens", "logprobs", "pieces", "teacher_gaps")


def collect(
    player: Inference,
    out: str,
    max_tasks: int | None,
    samples: int,
    temperature: float,
    keep: Callable[[Episode], bool],
) -> None:
    """Plays what is missing of `samples` episodes of the first `max_tasks`, and writes those to `keep`."""
    config, target = player.config, datasets.location(out)
    flat = presets.flatten(dataclasses.asdict(config))
    settings = {"the player": player.name, "--temperature": temperature}
    keys = _SETTINGS + _DECISION_SETTINGS * config.decides
    settings |= {key: value for key, value in flat.items() if key.startswith(keys)}
    if config.decides and not out.endswith(".jsonl"):
        raise UsageError(f"Decisions go to FILE.jsonl, not to {out}.")
    with player.envs("train") as envs, contextlib.closing(_Parts(target, settings)) as parts:
        hosts.on_first(parts.claim)
        display = Display()
        jobs = {
            _key(task, n): Job(task, n, seeds.derive(config.seed, "collect", task.id, n), temperature, group)
            for group, task in enumerate(envs.tasks["train"][:max_tasks])
            for n in range(samples)
        }
        failed = {_key(episode.task, episode.sibling): episode.failed for episode in parts}
        # Those that failed before come last, so that they cannot hold up the others.
        missing = sorted((key for key in jobs if failed.get(key, True)), key=failed.__contains__)
        hosts.wait()
        try:
            if missing:
                with player.playing(envs) as play:
                    hosts.on_first(parts.begin)
                    size, done = config.rollout.concurrency, len(jobs) - len(missing)
                    for start in range(0, len(missing), size):
                        episodes = play([jobs[key] for key in missing[start : start + size]])
                        hosts.on_first(functools.partial(parts.add, episodes))
                        done += len(episodes)
                        display.say(f"Played {done} of {len(jobs)} episodes.")
                        for warning in inference.warnings(episodes, config):
                            display.say(f"Warning: {warning}", "yellow")
        except (UsageError, KeyboardInterrupt):
            if hosts.is_first() and any(map(keep, parts.finished(jobs))):
                display.say(f"{_write(parts, jobs, keep, out, player)} The same command resumes.")
            raise
        hosts.on_first(lambda: display.say(_write(parts, jobs, keep, out, player)))


def _key(task: Task, sibling: int) -> int:
    return seeds.derive(task.id, json.dumps([dict(task.data), task.prefix], sort_keys=True), sibling)


def _write(
    parts: "_Parts", jobs: dict[int, Job], keep: Callable[[Episode], bool], out: str, player: Inference
) -> str:
    kept = [keep(episode) for episode in parts.finished(jobs)]
    if not any(kept):
        raise UsageError(
            f"None of the {len(kept)} episodes passes --keep, so {out} was not written. They are stored: "
            "choose another --keep, or play more --samples."
        )
    left = f" {len(jobs) - len(kept)} failed or are still to play." if len(kept) < len(jobs) else ""
    return player.write(out, lambda: filter(keep, parts.finished(jobs)), len(kept)) + left


class _Parts:
    """A hidden folder beside the output, with every episode that was played for it."""

    def __init__(self, target: epath.Path, settings: dict[str, Any]):
        self._target, self._settings = target, json.loads(json.dumps(settings))
        self._folder = target.with_name(f".{target.name}.parts")
        self._header = self._folder / "settings.json"
        self._lock = (locks.Lease if storage.is_remote(target) else locks.DiskLock)(self._folder)

    def begin(self) -> None:
        self._lock.hold()
        self.claim()  # Another process may have begun here while the model loaded.
        storage.write_document(self._header, {"settings": self._settings})

    def add(self, episodes: Sequence[Episode]) -> None:
        """Tokens are left out: a student makes its own from the text."""
        empty = {name: getattr(Turn(), name) for name in _TOKEN_FIELDS}
        plain = (
            dataclasses.replace(e, turns=[dataclasses.replace(t, **empty) for t in e.turns]) for e in episodes
        )
        number = max((int(path.stem) for path in self._files()), default=0) + 1
        lines = (storage.json_line(episode.to_record()) for episode in plain)
        storage.replace(self._folder / f"{number:08d}.jsonl", "".join(lines))

    def __iter__(self) -> Iterator[Episode]:
        for path in self._files():
            try:
                episodes = [Episode.from_record(json.loads(line)) for line in path.read_bytes().splitlines()]
            except (ValueError, KeyError, TypeError) as error:
                raise UsageError(f"{path} cannot be read ({error}). Delete it to play it again.") from None
            yield from episodes

    def finished(self, jobs: dict[int, Job]) -> Iterator[Episode]:
        return (e for e in self if not e.failed and _key(e.task, e.sibling) in jobs)

    def close(self) -> None:
        self._lock.release()

    def _files(self) -> list[epath.Path]:
        return sorted(self._folder.glob("[0-9]*.jsonl")) if self._folder.exists() else []

    def claim(self) -> None:
        """Refuses an output that is someone else's file, or was collected with other settings."""
        if not self._files():
            if self._target.exists():
                raise UsageError(
                    f"{self._target} exists, and is no collection to resume. Choose a new --out."
                )
            return
        self._lock.hold()
        try:
            old = storage.read_document(self._header)["settings"]
        except (ValueError, KeyError, OSError) as error:
            raise UsageError(f"{self._header} cannot be read ({error}). Choose a new --out.") from None
        if changed := [key for key, value in self._settings.items() if old.get(key, value) != value]:
            changes = "; ".join(
                f"{key} was {old[key]!r} and is now {self._settings[key]!r}" for key in changed
            )
            raise UsageError(
                f"{self._target} was collected otherwise: {changes}. Choose a new --out, or delete it and "
                f"{self._folder} to start again."
            )
