"""Starts training processes on loopback, and a run whose episodes differ in length from host to host."""

import contextlib
import dataclasses
import functools
import json
import os
import pathlib
import socket
import subprocess
import sys
import tempfile

from jax._src.lib import _jax

from agent_rl import Step
from tests import small

ROOT = pathlib.Path(__file__).parents[2]
SETTINGS = {
    "method": "skill_sd",
    "steps": 4,
    "env__name": "tests.training.pod:Uneven",
    "rollout__tasks": 3,
    "records__checkpoint_every": 2,
    "eval__every": 4,
    "eval__max_validation_tasks": 1,  # So that one host has nothing to play.
    "eval__max_test_tasks": 2,
    "eval__temperatures": [0.0],
}


class Uneven(small.Letters):
    """A task takes one, two or three turns."""

    def reset(self, task):
        self.turns = 1 + int(task.id[-1]) % 3
        return super().reset(task)

    def step(self, action):
        super().step(action)
        completion = sum(self.shares) / self.turns
        return Step("again", len(self.shares) == self.turns, success=completion > 0.5, completion=completion)


@dataclasses.dataclass
class Ended:
    status: int
    out: str
    err: str

    def __repr__(self):
        return f"status {self.status}\n{self.out[-1500:]}\n{self.err[-3000:]}"

    @property
    def bank(self):
        return json.loads(self.out.partition("BANK ")[2].partition("\n")[0])


def stay_on_loopback():
    """Gloo would listen on the machine's own address, and JAX has no setting for that."""
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")


def cluster(count):
    """The variables with which each of so many hosts finds the others."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        common = {
            "AGENT_RL_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}",
            "AGENT_RL_HOST_COUNT": str(count),
        }
    return [common | {"AGENT_RL_HOST_INDEX": str(index)} if count > 1 else {} for index in range(count)]


def train(config, workdir, *mishaps, environment=None, timeout=600):
    """A process for each of `mishaps`, with two devices in all. Returns how each ended."""
    places = cluster(len(mishaps))
    command = [sys.executable, "-m", "tests.training.host", "train", f"--config={config}"]
    with contextlib.ExitStack() as stack:
        started = []
        for index, mishap in enumerate(mishaps):
            variables = {"MISHAP": json.dumps(mishap), "JAX_NUM_CPU_DEVICES": str(2 // len(mishaps))}
            variables |= places[index]
            out, err = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2))
            process = subprocess.Popen(
                [*command, f"--workdir={str(workdir).format(host=index)}"],
                env={**(environment or os.environ), **variables},
                cwd=ROOT,
                stdout=out,
                stderr=err,
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            started.append((process, out, err))
        return [Ended(process.wait(timeout), _text(out), _text(err)) for process, out, err in started]


def _text(file):
    file.seek(0)
    return file.read()
