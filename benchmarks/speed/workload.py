"""The work that every system does, and how each reports it. Peers import this, so it needs only Python."""

import argparse
import dataclasses
import json
import random
import resource
import sys
import time

LEARNING_RATE = 1e-6
MARK = "STEP "
"""Starts each line of a system's output that reports a step."""


@dataclasses.dataclass(frozen=True)
class Workload:
    """A synchronous step: every episode is a prompt, then replies with an observation between each two."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    dtype: str = "auto"
    tasks: int = 4
    group_size: int = 8
    turns: int = 6
    prompt: int = 256
    reply: int = 16
    observation: int = 32
    repeats: int = 3
    """Steps to time after the first."""
    patience: float = 900.0
    """Seconds after which a system starts no further repeat. It always does one."""

    @property
    def episodes(self) -> int:
        return self.tasks * self.group_size

    @property
    def length(self) -> int:
        return self.prompt + self.turns * self.reply + (self.turns - 1) * self.observation

    @property
    def action_mask(self) -> list[int]:
        """1 for each token after the prompt that the model sampled."""
        return (([1] * self.reply + [0] * self.observation) * self.turns)[: self.length - self.prompt]

    def flags(self) -> list[str]:
        return [f"{_flag(name)}={value}" for name, value in vars(self).items()]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse(parser: argparse.ArgumentParser) -> tuple[Workload, argparse.Namespace]:
    """Adds a flag for each field of the workload, and reads the command line."""
    fields = dataclasses.fields(Workload)
    for field in fields:
        parser.add_argument(_flag(field.name), type=type(field.default), default=field.default)
    flags = parser.parse_args()
    for field in fields:
        if isinstance(field.default, int) and getattr(flags, field.name) < 1:
            parser.error(f"{_flag(field.name)} must be 1 or more")
    if flags.group_size < 2:
        parser.error("--group-size must be 2 or more, or no episode has an advantage")
    return Workload(**{field.name: getattr(flags, field.name) for field in fields}), flags


def ordinary_ids(count: int, *seed: object) -> list[int]:
    """Ids that are no control token in any supported vocabulary."""
    return random.Random(repr(seed)).choices(range(1000, 30000), k=count)


def reward(sibling: int) -> float:
    """No sibling gets its group's mean, so every episode needs a backward pass."""
    return float(sibling == 0)


class Reporter:
    """Prints each step, and says when there have been enough."""

    def __init__(self, work: Workload):
        self._work, self._steps, self._since = work, 0, 0.0

    def step(self, **values: object) -> bool:
        """`values` hold the seconds of `rollout` and `update`, and the counts `tokens` and `sampled`."""
        rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(MARK + json.dumps(values | {"memory": values.get("memory") or rss}), flush=True)
        self._steps += 1
        self._since = self._since or time.monotonic()
        late = self._steps > 1 and time.monotonic() - self._since > self._work.patience
        return late or self._steps > self._work.repeats
