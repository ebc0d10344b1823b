"""The task and the settings that both systems get, and what each reports."""

import argparse
import dataclasses
import functools
import json
import pathlib
import re

import reasoning_gym

TASK = "chain_sum"
HELD_OUT = 256
_SUMS = {"min_terms": 2, "max_terms": 2, "min_digits": 2, "max_digits": 2}
_SIZES = {"test": HELD_OUT, "validation": HELD_OUT, "train": 2048}


@dataclasses.dataclass(frozen=True)
class Job:
    """GRPO with one AdamW update a step, at a constant rate, with no KL term and no weight decay."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    dtype: str = "bfloat16"
    seed: int = 0
    steps: int = 12
    every: int = 4
    """Steps between greedy evaluations."""
    tasks: int = 4
    group_size: int = 8
    reply_tokens: int = 24
    learning_rate: float = 1e-5
    split: str = "test"
    """The held-out questions. Choose settings on `validation`."""


@dataclasses.dataclass
class Result:
    rewards: list[float] = dataclasses.field(default_factory=list)
    """The mean of each step's episodes."""
    seconds: list[float] = dataclasses.field(default_factory=list)
    """Each step's, with any compilation and without evaluation."""
    replies: dict[int, list[str]] = dataclasses.field(default_factory=dict)
    """The greedy reply to each held-out question, by step."""


@functools.cache
def questions() -> dict[str, list[dict]]:
    """The generator repeats itself, so each distinct question goes into one split only."""
    made = reasoning_gym.create_dataset(TASK, size=8192, seed=0, **_SUMS)
    distinct = iter({entry["question"]: entry for entry in made}.values())
    return {split: [next(distinct) for _ in range(size)] for split, size in _SIZES.items()}


def training_questions(job: Job) -> list[dict]:
    """Each seed has its own stretch, which both systems take in the same order."""
    train, count = questions()["train"], job.steps * job.tasks
    return [train[(job.seed * count + n) % len(train)] for n in range(count)]


def reward(reply: str, entry: dict) -> float:
    """reasoning-gym's scorer wants a bare answer, so it is given the reply's last number."""
    numbers = re.findall(r"-?\d+(?:[.,]\d+)*", reply)
    return float(bool(numbers) and reasoning_gym.get_score_answer_fn(TASK)(numbers[-1], entry) == 1)


def read() -> tuple[Job, pathlib.Path]:
    """A system's command line: its job as JSON, and the file for its result."""
    parser = argparse.ArgumentParser()
    parser.add_argument("job", type=json.loads)
    parser.add_argument("out", type=pathlib.Path)
    flags = parser.parse_args()
    return Job(**flags.job), flags.out
