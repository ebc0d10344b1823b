"""Trains with agent_rl's GRPO and with TRL's on a reasoning-gym task. docs/results.md describes the method.

make bench-learning ARGS="--seeds 0 1 2 --arms agent_rl:bfloat16 TRL:float32"

Each run's result is kept in --out, so the same command resumes.
"""

import argparse
import dataclasses
import json
import os
import pathlib
import subprocess
import sys
import tempfile

from agent_rl import seeds
from benchmarks.learning import report
from benchmarks.learning.job import Job, Result
from benchmarks.speed import processes

_MODULES = {report.OURS: "ours", report.PEER: "peer_trl"}
_ARMS = ["agent_rl:bfloat16", "TRL:float32"]


def run(system: str, job: Job, folder: pathlib.Path) -> Result:
    """In a process of its own, and with an empty compilation cache."""
    text = json.dumps(vars(job))
    path = folder / f"{system}-{job.dtype}-{job.seed}-{seeds.derive(text):016x}.json"
    if not path.exists():
        log = path.with_suffix(".log")
        print(f"{system} in {job.dtype}, seed {job.seed}; see {log}", file=sys.stderr, flush=True)
        command = [sys.executable, "-m", f"benchmarks.learning.{_MODULES[system]}", text, path]
        with log.open("w") as output, tempfile.TemporaryDirectory() as empty:
            variables = processes.SETTINGS | processes.KEEP_FREED_MEMORY | os.environ
            variables["JAX_COMPILATION_CACHE_DIR"] = empty
            if subprocess.call(command, cwd=processes.ROOT, env=variables, stdout=output, stderr=output):
                raise SystemExit(f"{system} failed. See {log}")
    result = Result(**json.loads(path.read_text()))
    return dataclasses.replace(result, replies={int(step): texts for step, texts in result.replies.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, default=processes.FOLDER / "learning-results")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    choices = [f"{system}:{dtype}" for system in _MODULES for dtype in ("bfloat16", "float32")]
    parser.add_argument("--arms", nargs="+", choices=choices, default=_ARMS)
    fields = [field for field in dataclasses.fields(Job) if field.name not in ("dtype", "seed")]
    for field in fields:
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=field.type, default=field.default)
    flags = parser.parse_args()
    job, folder = Job(**{field.name: getattr(flags, field.name) for field in fields}), flags.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    arms: report.Arms = {}
    for seed in flags.seeds:
        for system, dtype in (arm.split(":") for arm in flags.arms):
            result = run(system, dataclasses.replace(job, dtype=dtype, seed=seed), folder)
            arms.setdefault((system, dtype), []).append(result)
    report.print_tables(job, arms)
    report.plot(job, arms, folder / "learning.svg")
    print(f"\nThe curves are in {folder / 'learning.svg'}")


if __name__ == "__main__":
    main()
