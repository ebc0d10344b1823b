"""Kills a run at random moments, resumes it each time, and compares its end with an unbroken run's.

    python -m benchmarks.kills [--kills=20] [--seed=0]

The run is a warm start and then Skill-SD, with a lagging teacher, validation and tests. Every second kill is
aimed at a save. The exit status is 1 if anything differs.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import pathlib
import random
import sys
import tempfile
import time

from tests import small
from tests.training import pod

WARM_START = 3


def train(settings, workdir):
    from agent_rl.training import run

    with contextlib.redirect_stdout(io.StringIO()):
        run.train(small.config(**settings), workdir)


def start(settings, workdir):
    """The fork server imports the libraries once, and never starts a device."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["agent_rl.training.run"])
    process = context.Process(target=train, args=(settings, workdir), daemon=True)
    process.start()
    return process


def finish(settings, workdir):
    process = start(settings, workdir)
    process.join()
    if process.exitcode:
        raise RuntimeError(f"The run in {workdir} ended with status {process.exitcode}.")


def logged(workdir):
    path = workdir / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def unfinished_saves(workdir):
    """Each with when it began, which tells a new one from what an earlier kill left."""
    saves = set()
    with contextlib.suppress(FileNotFoundError):
        for path in (workdir / "checkpoints").glob("*/arrays*tmp*"):
            saves.add((path, path.parent.stat().st_mtime_ns))
    return saves


def kill(settings, workdir, step, in_save, generator):
    """Sends SIGKILL soon after `step` is logged, or in the save after it. Returns whether it cut a save."""
    old, began = unfinished_saves(workdir), time.time()
    process = start(settings, workdir)

    def wait_for(condition):
        while not condition():
            if not process.is_alive():
                raise RuntimeError(f"The run ended with status {process.exitcode} before it could be killed.")
            time.sleep(0.002)

    metrics = workdir / "metrics.jsonl"
    wait_for(lambda: metrics.exists() and metrics.stat().st_mtime > began and logged(workdir) >= step)
    if in_save:
        wait_for(lambda: unfinished_saves(workdir) - old)
    time.sleep(generator.uniform(0, 0.05 if in_save else 0.3))
    process.kill()
    process.join()
    return bool(unfinished_saves(workdir) - old)


def contents(workdir):
    """Everything that a run leaves, but for its timings and the pages made from its logs."""
    from agent_rl.training.models import load_model

    files = ["skills.json", "episodes/*", "checkpoints/*/state.json"]
    return {
        "weights": small.flat(load_model(workdir, step="last").variables).tobytes(),
        "checkpoints": sorted(path.name for path in (workdir / "checkpoints").iterdir()),
        **{name: small.rows(workdir, name) for name in ("metrics.jsonl", "evals.jsonl")},
        **{str(p.relative_to(workdir)): p.read_bytes() for pattern in files for p in workdir.glob(pattern)},
    }


def measure(kills, seed, folder):
    generator, steps = random.Random(seed), kills + 8
    settings = pod.SETTINGS | {
        "steps": steps,
        "warm_start__steps": WARM_START,
        "teacher__sync_every": 3,
        "skills__delay": 2,
        "records__keep_episodes": 3,
    }
    finish(settings, folder / "unbroken")
    cut = 0
    for number, step in enumerate(sorted(generator.randrange(WARM_START + kills) for _ in range(kills))):
        cut += kill(settings, folder / "killed", step, number % 2, generator)
        print(f"Kill {number + 1} came after {logged(folder / 'killed')} logged steps.", file=sys.stderr)
    finish(settings, folder / "killed")
    unbroken, killed = contents(folder / "unbroken"), contents(folder / "killed")
    return {
        "kills": kills,
        "during_a_save": cut,
        "steps": WARM_START + steps,
        "checkpoints": killed["checkpoints"],
        "compared": len(unbroken),
        "differences": sorted(name for name in unbroken | killed if unbroken.get(name) != killed.get(name)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        result = measure(arguments.kills, arguments.seed, pathlib.Path(folder))
    print(json.dumps(result))
    return bool(result["differences"])


if __name__ == "__main__":
    sys.exit(main())
