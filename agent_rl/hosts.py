"""What the hosts of a pod tell each other. Every host must make the same calls in the same order.

Messages go through the key-value store of `jax.distributed`. Device collectives would time out while a
host waits for a slow environment, and could not carry the news that a host has failed.
"""

import contextlib
import dataclasses
import json
import os
import re
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
from jax._src import distributed  # The store has no public name.

from agent_rl.errors import UsageError
from agent_rl.text import printable

GRACE_SECONDS = 15.0
"""How long a host may go on after another has failed, before its process is ended."""
_JOIN_SECONDS = 900
_POLL_SECONDS = 0.5
_GONE = "agent_rl/gone/"
"""A host that gave up waiting for the others says so here, since they may still fail and count it in."""


@dataclasses.dataclass
class _Place:
    """Where this host is in the conversation. A failure that all hosts survive starts a new one."""

    conversation: int = 0
    sent: int = 0
    watched: bool = False
    interrupt: Callable[[], None] | None = None
    hurried: int | None = None
    """The conversation in which this host asked the others to hurry."""

    def key(self, topic: int | str, host: int | str = "") -> str:
        return f"agent_rl/{self.conversation}/{topic}/{host}"


_place = _Place()


def connect() -> None:
    """Joins the other hosts if `AGENT_RL_COORDINATOR` is set, unless the program has joined them itself."""
    coordinator = os.environ.get("AGENT_RL_COORDINATOR")
    if not coordinator or jax.distributed.is_initialized():
        return
    arguments = {} if coordinator == "auto" else _named_cluster(coordinator)
    arguments["local_device_ids"] = _own_gpus()
    jax.config.update("jax_enable_preemption_service", False)  # Its handler would swallow SIGTERM.
    try:
        jax.distributed.initialize(initialization_timeout=_JOIN_SECONDS, **arguments)
    except (ValueError, RuntimeError) as error:
        raise UsageError(
            f"Cannot join the other hosts with AGENT_RL_COORDINATOR={coordinator}: {error}"
        ) from error


def _named_cluster(coordinator: str) -> dict[str, Any]:
    address = re.fullmatch(r"(\S+):(\d{1,5})", coordinator)
    if not address or not 0 < int(address[2]) < 2**16:
        raise UsageError(
            f"AGENT_RL_COORDINATOR is {coordinator!r}. Give the first host's NAME:PORT, or auto."
        )
    count, index = (os.environ.get(name, "") for name in ("AGENT_RL_HOST_COUNT", "AGENT_RL_HOST_INDEX"))
    if not (count.isdecimal() and index.isdecimal() and int(index) < int(count)):
        raise UsageError(
            f"AGENT_RL_HOST_COUNT is {count!r} and AGENT_RL_HOST_INDEX is {index!r}. Set the first to the "
            "number of hosts, and the second to this host's number, counted from 0."
        )
    return {
        "coordinator_address": coordinator,
        "num_processes": int(count),
        "process_id": int(index),
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": coordinator if address[1] in ("127.0.0.1", "localhost") else None,
    }


def _own_gpus() -> list[int] | None:
    """A Slurm task's share of its node. JAX would give it one GPU, or in a named cluster all of them."""
    variables = os.environ
    visible = variables.get("CUDA_VISIBLE_DEVICES")
    if not visible or "SLURM_STEP_NUM_TASKS" not in variables or "JAX_LOCAL_DEVICE_IDS" in variables:
        return None
    gpus = len(visible.split(","))
    if gpus == 1 or "SLURM_GPUS_PER_TASK" in variables:  # Slurm has shared them out already.
        return list(range(gpus))
    tasks = -(-int(variables["SLURM_STEP_NUM_TASKS"]) // int(variables["SLURM_STEP_NUM_NODES"]))
    if gpus % tasks:
        raise UsageError(f"{tasks} tasks cannot share a node's {gpus} GPUs evenly. Change --ntasks-per-node.")
    first = int(variables["SLURM_LOCALID"]) * gpus // tasks
    return list(range(first, first + gpus // tasks))


def is_first() -> bool:
    """Whether this host writes the run folder and the console."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every host's JSON value, by host. It waits for the slowest, however long that takes."""
    if jax.process_count() == 1:
        return [value]
    topic, values = _place.sent, []
    _send({"value": value})
    for host in range(jax.process_count()):
        message = json.loads(zlib.decompress(_receive(_place.key(topic, host))))
        if "failure" in message:
            raise OtherHostFailed(message["failure"])
        values.append(message["value"])
    if topic:  # Whoever has sent this message has read the one before.
        _store().key_value_delete(_place.key(topic - 1, jax.process_index()))
    return values


def wait() -> None:
    """Waits for all hosts. It belongs between work that takes each its own time and a device collective."""
    gather(None)


def on_first(action: Callable[[], Any]) -> None:
    """Runs `action` on the first host while the others wait. Its `UsageError` is raised on all."""
    if jax.process_count() == 1:
        action()
        return
    problem = None
    try:
        if is_first():
            action()
    except UsageError as error:
        problem = str(error)
    if problem := gather(problem)[0]:
        raise UsageError(problem)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """A block that all hosts leave together. If one raises, the others raise at their next exchange.

    A host that is inside a collective cannot be interrupted. So unless all have left the block within
    `GRACE_SECONDS` of a failure, each prints the cause and ends its process.
    """
    if jax.process_count() == 1 or _place.watched:
        yield
        return
    left = threading.Event()
    watcher = threading.Thread(target=_watch, args=(left,), name="hosts", daemon=True)
    watcher.start()
    _place.watched, failure = True, None
    try:
        yield
        wait()
    except BaseException as error:
        failure = error
        raise
    finally:
        left.set()
        watcher.join()
        _place.watched = False
        if failure:
            regroup(failure)


@contextlib.contextmanager
def on_failure(interrupt: Callable[[], None]) -> Iterator[None]:
    """Meanwhile, a thread calls `interrupt` again and again once a host has failed or called `hurry`."""
    _place.interrupt = interrupt
    try:
        yield
    finally:
        _place.interrupt = None


def hurry() -> None:
    """Has the other hosts interrupted soon. It does not wait, so a signal's handler may call it."""
    _place.hurried = _place.conversation


class OtherHostFailed(UsageError):
    pass


def _store() -> Any:
    return distributed.global_state.client


def _send(message: dict[str, Any]) -> None:
    data = zlib.compress(json.dumps(message).encode(), 1)
    _store().key_value_set_bytes(_place.key(_place.sent, jax.process_index()), data)
    _place.sent += 1


def _receive(key: str) -> bytes:
    """In short waits, since Python handles no signal during one."""
    while True:
        try:
            return _store().blocking_key_value_get_bytes(key, int(1000 * _POLL_SECONDS))
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise


def _failures() -> list[str]:
    return [json.loads(text) for _, text in _store().key_value_dir_get(_place.key("failed"))]


def _head_start() -> float:
    """The first host goes last: it serves the store, and JAX ends the others as soon as that is gone."""
    return 3 if is_first() else 0


def _deadline() -> float:
    return time.monotonic() + GRACE_SECONDS + _head_start()


def _watch(left: threading.Event) -> None:
    deadlines: dict[int, float] = {}
    while not left.wait(_POLL_SECONDS):
        if gone := _store().key_value_dir_get(_GONE):
            time.sleep(_head_start())
            _end_process(f"Error: {json.loads(gone[0][1])}")
        conversation = _place.conversation
        if _place.hurried == conversation:
            _store().key_value_set(_place.key("hurry", jax.process_index()), "", allow_overwrite=True)
        failures, hurries = _failures(), _store().key_value_dir_get(_place.key("hurry"))
        if conversation != _place.conversation:
            continue
        if failures and time.monotonic() > deadlines.setdefault(conversation, _deadline()):
            _end_process(f"Error: {failures[0]}")
        if (failures or hurries) and (interrupt := _place.interrupt):
            interrupt()


def news(error: BaseException) -> str:
    """What the other hosts say of this one's error."""
    cause = (
        str(error) if isinstance(error, UsageError) else traceback.format_exception_only(error)[-1].strip()
    )
    return cause if isinstance(error, OtherHostFailed) else f"Host {jax.process_index()} stopped: {cause}"


def regroup(error: BaseException) -> None:
    """Within `together`, tells the other hosts of an error. It returns once they have all failed too."""
    if jax.process_count() == 1:
        return
    deadline = _deadline()
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # The store may have gone with its host.
        _send({"failure": news(error)})
        _store().key_value_set(_place.key("failed", jax.process_index()), json.dumps(news(error)))
        while time.monotonic() < deadline:
            if len(_failures()) == jax.process_count():
                _place.conversation, _place.sent = _place.conversation + 1, 0
                return
            time.sleep(_POLL_SECONDS)
        _store().key_value_set(f"{_GONE}{jax.process_index()}", json.dumps(news(error)))
    expected = isinstance(error, UsageError)
    report = f"Error: {error}\n" if expected else "".join(traceback.format_exception(error))
    _end_process(f"{report}Another host is busy or has died, so this one ends without it.")


def _end_process(message: str) -> NoReturn:
    """An ordinary exit would wait for the other hosts."""
    sys.stdout.flush()
    print(printable(message), file=sys.stderr, flush=True)
    os._exit(1)
