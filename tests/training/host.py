"""`agent-rl` as one host of a pod on loopback: `python -m tests.training.host train ...`.

`MISHAP` is a JSON object of what befalls this host, each at a step: `{"kill": 3}`.
"""

import json
import os
import signal
import sys
import threading
import time

import jax

from agent_rl import commands, hosts
from agent_rl.learning import programs
from agent_rl.methods.skill_sd.library import Library
from agent_rl.rollout.environments import Environments
from agent_rl.runs import loop, steps
from agent_rl.runs.store import locks
from tests.training import pod

MISHAP = json.loads(os.environ.get("MISHAP", "{}"))
now = {"step": None}


def before(owner, name):
    def install(hook):
        method = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: hook(*args) or method(*args, **kwargs))

    return install


def due(name):
    return name in MISHAP and MISHAP[name] == now["step"]


@before(loop.Loop, "step")
def note_step(loop, stage, mark, monitor):
    now["step"] = mark.step


@before(Environments, "_attempt")
def while_playing(*_):
    if due("sleep"):
        time.sleep(MISHAP["seconds"])
        del MISHAP["sleep"]
    for name, number in (("kill", signal.SIGKILL), ("terminate", signal.SIGTERM)):
        if due(name):
            os.kill(os.getpid(), number)
    if due("raise"):
        raise RuntimeError("the simulator is gone")


@before(Environments, "_score")
def while_scoring(*_):
    if due("hang"):
        time.sleep(3600)
    if due("terminate_later"):  # By then it waits for the other host.
        threading.Timer(2, os.kill, [os.getpid(), signal.SIGTERM]).start()
        del MISHAP["terminate_later"]


@before(steps, "learn")
def before_the_first_batch(*_):
    if due("raise_in_update"):
        raise RuntimeError("out of memory")


@before(programs, "accumulate")
def while_the_other_is_in_a_collective(*_):
    if due("raise_in_collective"):
        raise RuntimeError("out of memory")


@before(Library, "close")
def show_bank(library):
    print("BANK", json.dumps(library.state()["bank"]))


def main():
    pod.stay_on_loopback()
    hosts.GRACE_SECONDS, locks.RENEW_SECONDS = 8.0, 0.5
    if "heartbeat" in MISHAP:  # As a user may, with JAX's own SIGTERM handler left on.
        address = os.environ["AGENT_RL_COORDINATOR"]
        jax.distributed.initialize(
            address,
            2,
            int(os.environ["AGENT_RL_HOST_INDEX"]),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
            heartbeat_timeout_seconds=MISHAP["heartbeat"],
        )
    return commands.main()


if __name__ == "__main__":
    sys.exit(main())
