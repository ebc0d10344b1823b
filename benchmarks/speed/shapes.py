"""agent_rl on ragged work, on long work, and as the work grows. docs/performance.md describes each.

python -m benchmarks.speed.shapes [ragged] [long] [growth]
"""

import argparse
import dataclasses
import json
import random
import shutil
import sys

import numpy as np
import safetensors.numpy

from agent_rl.model import locate, read_architecture
from agent_rl.model.weights import base_weights
from benchmarks.speed import ours, processes
from benchmarks.speed.workload import Workload

MODEL = processes.FOLDER / "small_model"
_SHAPE = {
    "num_hidden_layers": 4,
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
}
_STOP_IDS = range(0, 49152, 16)
"""A random model then ends a reply after 16 tokens on average."""
_SCHEDULES = {
    "answer_delay=0": ("rollout.answer_delay=0",),
    "default": (),
    "lag=1": ("rollout.lag=1", "steps=3"),  # The last step would have nothing to play.
    "answer_delay=16": ("rollout.answer_delay=16",),
    "answer_delay=16, lag=1": ("rollout.answer_delay=16", "rollout.lag=1", "steps=3"),
    "lockstep=false": ("rollout.lockstep=false",),
}


@dataclasses.dataclass(frozen=True)
class Case:
    work: Workload
    settings: tuple[str, ...] = ()
    uneven_replies: bool = False
    uneven_episodes: bool = False


def _cases() -> dict[str, dict[str, Case]]:
    base = Workload(str(MODEL), tasks=2, group_size=4, turns=3, repeats=1)
    ragged = dataclasses.replace(base, tasks=8, group_size=8, turns=20, reply=48)
    long = dataclasses.replace(base, tasks=1, group_size=8, turns=30, prompt=4000, reply=48)

    def grown(*settings: str, **changes: int) -> Case:
        return Case(dataclasses.replace(base, **changes), settings)

    return {
        "ragged": {
            name: Case(ragged, ("rollout.concurrency=32", *settings), True, True)
            for name, settings in _SCHEDULES.items()
        },
        "long": {"30 turns": Case(long, ("optimizer.pack_tokens=16384",), True)},
        "growth": {
            "base": grown(),
            "10× turns": grown(turns=30),
            "10× episodes": grown(tasks=20),
            "10× episodes, cache for 8": grown(f"rollout.cache_tokens={8 * base.length}", tasks=20),
            "10× prompt": grown(prompt=2560),
        },
    }


def write_model() -> None:
    """Random weights in a small Llama, with the default model's tokenizer."""
    shutil.copytree(
        locate(Workload.model, weights=False),
        MODEL,
        ignore=shutil.ignore_patterns("model.*"),
        dirs_exist_ok=True,
    )
    (MODEL / "config.json").write_text(json.dumps(json.loads((MODEL / "config.json").read_text()) | _SHAPE))
    rng, tensors = np.random.default_rng(0), {}
    for weight in base_weights(read_architecture(MODEL)).values():
        for name in weight.tensor_names:
            tensors[name] = rng.normal("norm" in name, 0.02, weight.tensor_shape).astype(np.float32)
    safetensors.numpy.save_file(tensors, MODEL / "model.safetensors")


def pace(rng: random.Random) -> tuple[int, float]:
    return rng.randint(1, 20), rng.uniform(0, 2)


def measure(kind: str, name: str) -> list[str]:
    result = processes.run(name, sys.executable, "shapes", [kind, f"--case={name}"])
    step, waiting = result.median("time/step"), result.median("time/environments")
    device = result.median("time/sampling", "time/teacher", "time/update")
    times = (
        result.median("time/sampling"),
        result.median("time/host"),
        waiting,
        result.median("update"),
        step,
    )
    return [
        name,
        f"{result.median('tokens'):,.0f}",
        *(f"{seconds:.1f}" for seconds in times),
        f"{result.median('time/useful_tokens'):.0%}",
        f"{device / step:.0%}",
        f"{result.gigabytes:.1f}",
    ]


def main() -> None:
    cases, parser = _cases(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(cases), help=", ".join(cases))
    parser.add_argument("--case", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if unknown := set(flags.kinds) - set(cases):
        parser.error(f"there is no workload {min(unknown)}")
    if flags.case:
        case = cases[flags.kinds[0]][flags.case]
        overrides = [f"--config.{setting}" for setting in case.settings]
        stop_ids = _STOP_IDS if case.uneven_replies else ()
        return ours.run(case.work, overrides, pace if case.uneven_episodes else None, stop_ids)
    write_model()
    for kind in flags.kinds:
        header = [
            kind,
            "Tokens",
            "Sampling",
            "Host",
            "Waiting",
            "Update",
            "Step",
            "Useful",
            "Device",
            "Peak GB",
        ]
        processes.print_table(header, [measure(kind, name) for name in cases[kind]])
        print(flush=True)


if __name__ == "__main__":
    main()
