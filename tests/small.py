"""A run that takes seconds, and an environment that a random model sometimes solves."""

import json
import pathlib
import string

import jax
import numpy as np

from agent_rl import Action, Start, Step, Task, presets

SETTINGS = {
    "method": "skill_sd",
    "steps": 2,
    "model.name": "scratch",
    "model.dtype": "float32",
    "model.remat": "none",
    "model.scratch.width": 16,
    "model.scratch.mlp_width": 32,
    "model.scratch.layers": 2,
    "model.scratch.vocab_size": 384,
    "env.name": "tests.small:Letters",
    "rollout.tasks": 2,
    "rollout.group_size": 4,
    "rollout.max_turns": 3,
    "rollout.max_tokens": 128,
    "rollout.max_reply_tokens": 6,
    "rollout.concurrency": 8,
    "optimizer.learning_rate": 1e-3,
    "optimizer.pack_tokens": 64,
    "warm_start.learning_rate": 1e-2,
    "sft.batch_size": 4,
    "teacher.weight": 0.1,
    "teacher.max_hint_tokens": 32,
    "skills.per": "family",
    "eval.max_validation_tasks": 0,
    "eval.max_test_tasks": 0,
    "eval.task_seed": None,
}


class Letters:
    """Two turns, each paid for the share of letters in the reply."""

    def tasks(self, split):
        return [Task(f"{split}{n}", {"text": f"{split} {n}"}, "letters", f"say {n}") for n in range(6)]

    def reset(self, task):
        self.shares = []
        return Start([{"role": "user", "content": task.data["text"]}], state_key="start")

    def step(self, action):
        self.shares.append(sum(c in string.ascii_letters for c in action.text) / (len(action.text) + 1))
        done = len(self.shares) == 2
        completion = sum(self.shares) / 2
        return Step("again", done, state_key="again", success=completion > 0.5, completion=completion)

    def expert(self):
        return Action("hello")


def flags(**changes):
    """The settings as `--config.*` flags, with `a__b=1` for `a.b=1`."""
    values = SETTINGS | {key.replace("__", "."): value for key, value in changes.items()}
    return [
        f"--config.{key}={value if isinstance(value, str | pathlib.Path) else json.dumps(value)}"
        for key, value in values.items()
    ]


def config(**changes):
    """The settings as a `Config`, with `a__b=1` for `a.b=1`."""
    return presets.resolve({}, flags(**changes))


def config_file(folder, **changes):
    """The same as a file for `--config`."""
    path = pathlib.Path(folder) / "small.json"
    path.write_text(presets.load_config(config(**changes)).to_json())
    return path


def rows(workdir, name="metrics.jsonl"):
    """A log's rows without their timings."""
    lines = (pathlib.Path(workdir) / name).read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if not k.startswith("time/")} for line in lines]


def flat(tree):
    return np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])
