"""Watches a run from outside, to see whether its memory or its folder grows with the steps.

    python -m benchmarks.memory [--steps=500] [--config.KEY=VALUE ...]

The run is a small Skill-SD with validation, so that anything kept for each step stands out. Programs are
compiled as their shapes first occur, so the first fifth is not judged. The exit status is 1 if anything
keeps growing.
"""

import argparse
import contextlib
import json
import os
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile

import psutil

from tests import small

PARTS = 5
ALLOWED = {"memory_mib": 10, "threads": 2, "open_files": 2, "checkpoints": 2, "episode_files": 0}
"""How far the last part may lie above the second. Each kept checkpoint may bring its own best."""


def measure(process, workdir):
    return {
        "memory_mib": process.memory_info().rss / 2**20,
        "threads": process.num_threads(),
        "open_files": process.num_fds(),
        "checkpoints": len(list(workdir.glob("checkpoints/*"))),
        "episode_files": len(list(workdir.glob("episodes/*.jsonl"))),
    }


def watch(steps, overrides, workdir):
    """The measures after each step."""
    flags = small.flags(steps=steps, eval__max_validation_tasks=2, eval__every=20,
                        records__checkpoint_every=20, records__keep_episodes=4)  # fmt: skip
    command = [sys.executable, "-u", "-m", "agent_rl", "train", f"--workdir={workdir}"]
    (base := workdir.with_suffix(".json")).write_text("{}")
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # Compiling would take longest.
    samples = []
    with psutil.Popen([*command, f"--config={base}", *flags, *overrides], stdout=subprocess.PIPE) as process:
        for line in process.stdout:
            if re.match(rb"\w+ \d+/\d+ ", line):
                with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
                    samples.append(measure(process, workdir))
    if process.returncode:
        raise RuntimeError(f"The run ended with status {process.returncode}.")
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    arguments, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        samples = watch(arguments.steps, overrides, pathlib.Path(folder, "run"))
    parts = [samples[n * len(samples) // PARTS : (n + 1) * len(samples) // PARTS] for n in range(PARTS)]
    medians = {key: [round(statistics.median(s[key] for s in part), 1) for part in parts] for key in ALLOWED}
    growing = [key for key, values in medians.items() if values[-1] - values[1] > ALLOWED[key]]
    peaks = {key: round(max(sample[key] for sample in samples), 1) for key in ALLOWED}
    print(
        json.dumps(
            {"steps": len(samples), "median_of_each_fifth": medians, "peak": peaks, "growing": growing}
        )
    )
    return bool(growing)


if __name__ == "__main__":
    sys.exit(main())
