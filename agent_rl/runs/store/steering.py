"""Which keys may change on resuming, how a change is recorded, and what to do about the others."""

import dataclasses
import itertools
import json
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from etils import epath

from agent_rl import presets
from agent_rl.config import Config
from agent_rl.data.runs import Row
from agent_rl.errors import UsageError
from agent_rl.runs.store.checkpoints import CheckpointId, Checkpoints

CARRYING_OUT = (
    "steps", "profile", "mesh.", "records.", "model.remat", "optimizer.pack_tokens", "rollout.concurrency",
    "rollout.cache_tokens", "env.isolation", "env.timeout", "skills.deadline", "endpoint.url",
    "endpoint.key_variable", "endpoint.timeout", "endpoint.retries", "endpoint.concurrency",
    "env.outage_seconds", "give_up_after", "rewards.isolation", "rollout.answer_delay", "rollout.devices",
)  # fmt: skip
"""Keys, and sections, that change how a run is carried out but not what it is."""
_TUNING = {
    "optimizer.learning_rate", "optimizer.warmup_steps", "optimizer.schedule", "optimizer.weight_decay",
    "optimizer.max_grad_norm", "optimizer.minibatches", "optimizer.epochs", "warm_start.learning_rate",
    "grpo.weight", "grpo.clip_low", "grpo.clip_high", "grpo.importance_cap", "grpo.step_weight",
    "grpo.discount", "grpo.kl", "teacher.weight", "teacher.sync_every", "decision.brier_weight", "eval.every",
    "judge.max_tokens", "grpo.dual_clip", "grpo.entropy", "teacher.decay", "teacher.probe_every",
    "routes.imitation", "rollout.lag",
}  # fmt: skip
_CAPS = {
    "rollout.max_turns", "rollout.max_tokens", "rollout.max_reply_tokens", "rollout.max_observation_chars",
    "rollout.capped", "rollout.cut_is_capped",
}  # fmt: skip
_CUTOFFS = {"eval.top_k", "eval.top_p", "eval.min_p"}
VALIDATING = _CAPS | _CUTOFFS | {"eval.max_validation_tasks", "eval.validation_temperature"}
TESTING = _CAPS | _CUTOFFS | {"eval.max_test_tasks", "eval.temperatures", "eval.samples"}
"""Scores from before and after a change of one of these do not compare."""


def _values(config: Config) -> dict[str, Any]:
    return presets.flatten(dataclasses.asdict(config))


def identity(config: Config) -> dict[str, Any]:
    """The keys and values that a run's results depend on."""
    return {key: value for key, value in _values(config).items() if not key.startswith(CARRYING_OUT)}


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    before = _values(old)
    return {key: (before[key], value) for key, value in _values(new).items() if value != before[key]}


def changes_at(mark: CheckpointId, old: Config, new: Config) -> list[Row]:
    """What `config.json` records. A change holds from the step after `mark`."""
    place = {"stage": mark.stage, "step": mark.step}
    return [{**place, "key": key, "old": a, "new": b} for key, (a, b) in differences(old, new).items()]


def undone(config: Config, changes: Sequence[Row]) -> Config:
    return presets.resolve(_values(config) | {change["key"]: change["old"] for change in reversed(changes)})


def as_text(value: Any) -> str:
    """As a flag takes it."""
    return value if isinstance(value, str) else json.dumps(value)


def describe(keys: Iterable[str], old: Config, new: Config) -> str:
    pairs = differences(old, new)
    return "; ".join(f"{key} was {pairs[key][0]!r} and is now {pairs[key][1]!r}" for key in [*keys][:5])


def check_keys(workdir: epath.Path, old: Config, new: Config) -> None:
    """A decision run stores the questions of its validation and test, so what shaped those is fixed."""
    free = _TUNING if old.decides else _TUNING | VALIDATING | TESTING
    if fixed := [key for key in differences(old, new) if key not in free and key in identity(new)]:
        cause = f"{workdir} holds a run with another config: {describe(fixed, old, new)}."
        raise refusal(f"{cause} That cannot change within a run.", workdir, old, new)


def refusal(cause: str, workdir: epath.Path, old: Config, new: Config) -> UsageError:
    """It ends in the command that trains `new` in another folder, from this run's weights if it can."""
    keys = {key: value for key, (_, value) in differences(old, new).items()}
    if keys.keys() & {"env.name", "env.harness"}:  # Either flag clears the stored arguments.
        keys["env.kwargs"] = new.env.kwargs
    if "method" in keys and new.method_kwargs:
        keys["method_kwargs"] = new.method_kwargs
    other_model = any(key.startswith(("model.name", "model.scratch.")) for key in keys)
    if inherits := not other_model and bool(Checkpoints(workdir).marks()):
        keys = {"model.name": str(workdir)} | ({"warm_start.steps": 0} if old.warm_start.steps else {}) | keys
    folders = (workdir.parent / f"{workdir.name}-{number}" for number in itertools.count(2))
    target = next(path for path in folders if not path.exists())
    command = ["agent-rl", "train", f"--config={workdir / 'config.json'}", f"--workdir={target}"]
    command += [f"--config.{key}={as_text(value)}" for key, value in keys.items()]
    return UsageError(f"{cause} This starts a new run{' from its weights' * inherits}: {shlex.join(command)}")
