"""Soaks a run in random faults, resumes it after each, and compares its end with an unbroken run's.

    python -m benchmarks.kills [--faults=100] [--seed=0] [--only-kills] [--hosts=1] [--set KEY=VALUE]...

The run is a warm start and then Skill-SD, with two updates a step, a lagging teacher, environments in worker
processes, validation and tests. The exit status is 1 if anything is lost, left behind or different.
"""

import argparse
import collections
import contextlib
import json
import multiprocessing
import os
import pathlib
import random
import resource
import signal
import sys
import tempfile
import time

import psutil

from benchmarks.troubled import FOLDER_VARIABLE
from tests import small
from tests.training import pod

SETTINGS = pod.SETTINGS | {
    "env__name": "benchmarks.troubled:Troubled",
    "env__reward": "benchmarks.troubled:reward",
    "env__isolation": "process",
    "env__outage_seconds": 2.5,
    "rollout__concurrency": 4,
    "optimizer__minibatches": 2,
    "warm_start__steps": 6,
    "teacher__sync_every": 3,
    "skills__delay": 2,
    "records__checkpoint_every": 5,
    "records__keep_episodes": 3,
}
STATUSES = {
    "SIGKILL": -signal.SIGKILL,
    "SIGKILL in a save": -signal.SIGKILL,
    "full disk": 2,
    "SIGTERM": 0,
    "SIGHUP": 129,
    "SIGINT": 130,
    "closed output": 1,
    "environment hangs": 0,
    "reward hangs": 0,
    "environment raises for good": 2,
    "reward raises for good": 2,
    "environment raises": None,
    "reward raises": None,
}
"""How a run ends after each fault. With None it goes on. A hang is ended by SIGTERM."""
MAY_LOSE_STEPS = ("SIGKILL", "SIGKILL in a save", "full disk")
_PATIENCE_SECONDS = 300


def train(arguments, output, variables):
    from agent_rl.commands import main

    os.environ.update(variables)
    pod.stay_on_loopback()
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would ignore these two.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    sys.exit(main(arguments))


class Run:
    """`agent-rl train` in a process for each host. The fork server imports the libraries once."""

    def __init__(self, workdir, steps, troubles, options):
        self.workdir, self.said, self.hosts = workdir, "", []
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["agent_rl.runs.training"])
        self.output, writer = context.Pipe(duplex=False)
        config = small.config_file(workdir.parent, **SETTINGS | {"steps": steps})
        arguments = ["train", f"--config={config}", f"--workdir={workdir}"]
        arguments += [f"--config.{setting}" for setting in options.set]
        for place in pod.cluster(options.hosts):
            variables = place | {FOLDER_VARIABLE: str(troubles)}
            self.hosts.append(context.Process(target=train, args=(arguments, writer, variables), daemon=True))
            self.hosts[-1].start()
        self.process = self.hosts[0]
        writer.close()

    def kill(self):
        for host in self.hosts:
            host.kill()

    def wait_for(self, condition):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            alive = self.process.is_alive()
            while (
                not self.output.closed
                and self.output.poll()
                and (text := os.read(self.output.fileno(), 2**16))
            ):
                self.said += text.decode(errors="replace")
            if condition():
                return
            if not alive or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(
                    f"The run is stuck or ended with {self.process.exitcode}:\n{self.said[-4000:]}"
                )
            time.sleep(0.002)

    def wait_for_a_step(self):
        lines = self.said.count("/")
        self.wait_for(lambda: self.said.count("/") > lines and "  " in self.said.splitlines()[-1])

    def end(self):
        self.wait_for(lambda: not self.process.is_alive())
        for host in self.hosts:
            host.join()
        return self.process.exitcode


def last_logged(workdir):
    row = json.loads((workdir / "metrics.jsonl").read_text().rpartition("\n")[0].rpartition("\n")[2])
    return row["stage"], row["step"]


def is_saved(workdir):
    stage, step = last_logged(workdir)
    return (workdir / f"checkpoints/{stage}-{step:06d}/state.json").exists()


def unfinished_saves(workdir):
    """Each with when it began, which tells a new one from what an earlier kill left."""
    saves = set()
    with contextlib.suppress(FileNotFoundError):
        for path in (workdir / "checkpoints").glob("*/arrays*tmp*"):
            saves.add((path, path.parent.stat().st_mtime_ns))
    return saves


def inflict(fault, run, troubles, generator):
    """Returns when the fault is in place, or for a passing one when it is over."""
    pid, trouble = run.process.pid, troubles / " ".join(fault.split()[:2])
    if fault == "SIGKILL in a save":
        old = unfinished_saves(run.workdir)
        run.wait_for(lambda: unfinished_saves(run.workdir) - old)
    if fault.startswith("SIGKILL"):
        run.kill()
    elif fault.startswith("SIG"):
        os.kill(pid, getattr(signal, fault.split()[0]))
    elif fault == "full disk":  # No file may grow any more.
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, 0))
    elif fault == "closed output":
        run.output.close()
    else:
        trouble.touch()
    if fault.endswith("hangs"):
        run.wait_for((troubles / "hanging").exists)
        os.kill(pid, signal.SIGTERM)
    if fault.endswith("raises"):
        run.said = ""
        run.wait_for(lambda: "Every episode is failing" in run.said)
        time.sleep(generator.uniform(0, 1.5))
        trouble.unlink()
        run.wait_for(lambda: "The outage has ended" in run.said)


def left_behind(processes):
    alive = psutil.wait_procs(processes, timeout=10)[1]
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
    return left_behind(alive)


def contents(workdir):
    """All that a run leaves, but for timings, older checkpoints and the pages made from its logs."""
    from agent_rl.runs.models import load_model

    files = ["skills.json", "episodes/*", "checkpoints/{}-{:06d}/state.json".format(*last_logged(workdir))]
    return {
        **{step: small.flat(load_model(workdir, step=step).variables).tobytes() for step in ("last", "best")},
        **{name: small.rows(workdir, name) for name in ("metrics.jsonl", "evals.jsonl")},
        **{str(p.relative_to(workdir)): p.read_bytes() for pattern in files for p in workdir.glob(pattern)},
    }


def measure(options, folder):
    generator, workdir, troubles = random.Random(options.seed), folder / "soaked", folder / "troubles"
    troubles.mkdir()
    kinds = ["SIGKILL"] if options.only_kills else [*STATUSES]
    rounds = range(-(-options.faults // len(kinds)))
    faults = [fault for _ in rounds for fault in generator.sample(kinds, len(kinds))][: options.faults]
    problems, slowest, run = [], 0.0, None
    for number, fault in enumerate(faults, 1):
        run = run or Run(workdir, 10**6, troubles, options)
        # With kills alone, a run gets anywhere only if some of its lives reach a checkpoint.
        for _ in range(generator.randint(1, 8) if options.only_kills else 1):
            run.wait_for_a_step()
        time.sleep(generator.uniform(0, 0.3))
        helpers = [child for host in run.hosts for child in psutil.Process(host.pid).children(recursive=True)]
        inflict(fault, run, troubles, generator)
        if STATUSES[fault] is not None:
            began = time.monotonic()
            status = run.end()
            if fault.startswith("SIG") or fault.endswith("hangs"):
                slowest = max(slowest, time.monotonic() - began)
            found = {
                f"ended with status {status}: {run.said[-1500:]}": status != STATUSES[fault],
                f"gave a traceback: {run.said[-1500:]}": "Traceback" in run.said,
                "lost a step": fault not in MAY_LOSE_STEPS and not is_saved(workdir),
                "left a process": left_behind(helpers),
            }
            problems += [f"Fault {number}, {fault}, {problem}" for problem, is_so in found.items() if is_so]
            run = None
            for path in troubles.iterdir():
                path.unlink()
        print(
            f"Fault {number}: {fault}, at {last_logged(workdir)}; {len(problems)} problems", file=sys.stderr
        )
    if run:
        run.process.terminate()
        run.end()
    if last_logged(workdir)[0] == "warm_start":
        problems.append("No fault came after the warm start. Ask for more of them.")
    steps = last_logged(workdir)[1] + 8
    for path in (workdir, folder / "unbroken"):
        if (run := Run(path, steps, troubles, options)).end():
            raise RuntimeError(f"The run in {path} failed:\n{run.said[-4000:]}")
    unbroken, soaked = contents(folder / "unbroken"), contents(workdir)
    return {
        "faults": collections.Counter(faults),
        "steps": steps,
        "slowest_stop_seconds": round(slowest, 1),
        "checkpoints": sorted(path.name for path in (workdir / "checkpoints").iterdir()),
        "compared": len(unbroken),
        "problems": problems,
        "differences": sorted(name for name in unbroken | soaked if unbroken.get(name) != soaked.get(name)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only-kills", action="store_true", help="Every fault is a SIGKILL of all hosts.")
    parser.add_argument("--hosts", type=int, default=1)
    parser.add_argument("--set", action="append", default=[], help="KEY=VALUE of the config")
    options = parser.parse_args()
    if options.hosts > 1 and not options.only_kills:
        parser.error("several hosts need --only-kills")
    with tempfile.TemporaryDirectory() as folder:
        result = measure(options, pathlib.Path(folder))
    print(json.dumps(result))
    return bool(result["problems"] or result["differences"])


if __name__ == "__main__":
    sys.exit(main())
