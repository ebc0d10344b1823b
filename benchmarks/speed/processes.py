"""Runs each system in a process of its own, and each peer in its own virtual environment."""

import dataclasses
import json
import os
import pathlib
import shutil
import statistics
import subprocess
import sys
from collections.abc import Sequence

from benchmarks.speed.workload import MARK

ROOT = pathlib.Path(__file__).parents[2]
FOLDER = ROOT / "build" / "bench"
SETTINGS = {
    # No library may ask a metadata server or send telemetry on a benchmark's account.
    "NO_GCE_CHECK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
KEEP_FREED_MEMORY = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
"""agent_rl has glibc do this to save page faults, so the peers may too. Tunix would outgrow 24 GB with it."""


class Unavailable(Exception):
    """A system cannot run here. The message says why."""


@dataclasses.dataclass(frozen=True)
class Steps:
    """What a system reported. The first step includes compilation, so medians leave it out."""

    steps: list[dict]

    def median(self, *keys: str) -> float | None:
        """Of the sum of these values. A key with a slash is one of the run's own metrics."""
        values = [[step["row"][key] if "/" in key else step[key] for key in keys] for step in self.steps[1:]]
        return None if None in values[0] else statistics.median(map(sum, values))

    @property
    def first(self) -> float:
        return self.steps[0]["rollout"] + (self.steps[0]["update"] or 0)

    @property
    def gigabytes(self) -> float:
        return self.steps[-1]["memory"] / 1e9


def environment(name: str, python: str, requirements: Sequence[str]) -> pathlib.Path:
    """The interpreter of a virtual environment with `requirements`, which are installed in this order."""
    folder = FOLDER / name
    stamp, interpreter = folder / ".installed", folder / "bin" / "python"
    if not stamp.exists() or stamp.read_text() != " ".join(requirements):
        print(f"Installing {' '.join(requirements)} in {folder}", file=sys.stderr)
        if not shutil.which(python):
            raise Unavailable(f"there is no {python} to install it with")
        commands = [[python, "-m", "venv", "--clear", folder]]
        commands += [[interpreter, "-m", "pip", "install", "--no-compile", one] for one in requirements]
        for command in commands:
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise Unavailable(f"installing failed: {_last_line(done.stderr)}")
        stamp.write_text(" ".join(requirements))
    return interpreter


def run(name: str, python: os.PathLike | str, module: str, flags: Sequence[str], **variables: str) -> Steps:
    """Runs a module of this package. All that it prints goes to a log, and its steps to standard error."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    path, steps = FOLDER / f"{''.join(c if c.isalnum() else '_' for c in name)}.log", []
    command = [python, "-m", f"benchmarks.speed.{module}", *flags]
    env = SETTINGS | ({} if module == "peer_tunix" else KEEP_FREED_MEMORY) | os.environ | variables
    with (
        path.open("w", buffering=1) as log,
        subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        for line in process.stdout:
            log.write(line)
            if line.startswith(MARK):
                steps.append(step := json.loads(line.removeprefix(MARK)))
                times = (f"{key} {step[key]:.1f} s" for key in ("rollout", "update") if step[key] is not None)
                print(f"{name}, step {len(steps)}: {', '.join(times)}", file=sys.stderr, flush=True)
    if process.returncode or len(steps) < 2:
        raise Unavailable(f"it exited with {process.returncode}: {_last_line(path.read_text())} (see {path})")
    return Steps(steps)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:200]


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """As Markdown."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, ["-" * width for width in widths], *rows):
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|")
