import collections
import contextlib
import ctypes
import os
import random
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import psutil
import pytest

from agent_rl import Action, Start, Step, Task, UsageError
from agent_rl.envs.runners import EnvError, EnvTimeout, make_runner

BOTH = ["thread", pytest.param("process", marks=pytest.mark.slow)]
TASK = Task("t", {"seen": []})


def obedient():
    """A class that no other process can import, like one from a notebook. It does what a reply says."""

    class Obedient:
        def reset(self, task):
            self.task = task
            task.data["seen"].append(1)
            return Start([{"role": "user", "content": str(task.data["seen"])}])

        def step(self, action):
            return Step(str(eval(action.text, {"os": os, "sys": sys, "time": time, "env": self})))

        def spawn(self, detached):
            return subprocess.Popen(["sleep", "60"], start_new_session=detached).pid

        def segfault(self):
            ctypes.string_at(0)

        def hold_the_interpreter(self):
            ctypes.PyDLL(None).sleep(60)

        def close(self):
            if path := self.task.data.get("closed"):
                open(path, "w").close()

    return Obedient


def start(runner, task=TASK):
    session = runner.open()
    session.call("reset", task).result()
    return session


def do(session, code):
    return session.call("step", Action(code)).result(timeout=30).observation


def all_end(pids):
    def alive(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 15
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(alive, pids))


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize("isolation", BOTH)
def test_each_episode_has_its_own_environment_and_task_and_is_closed(isolation, tmp_path):
    task = Task("t", {"seen": [], "closed": str(tmp_path / "closed")})
    with make_runner(obedient(), isolation) as runner:
        for _ in range(2):
            session = runner.open()
            opening = session.call("reset", task)
            steps = [session.call("step", Action(str(n))) for n in range(5)]
            session.close()
            assert opening.result().messages[0]["content"] == "[1]"
            assert [step.result().observation for step in steps] == list("01234")
            with pytest.raises(EnvError, match="closed"):
                do(session, "1")
    assert task.data["seen"] == []
    assert (tmp_path / "closed").exists()


@pytest.mark.parametrize("isolation", BOTH)
def test_an_exception_is_an_error_with_its_cause_and_never_a_result(isolation):
    with make_runner(obedient(), isolation) as runner:
        with pytest.raises(EnvError, match=r"step raised ZeroDivisionError: division by zero \(.*:1\)"):
            do(start(runner), "1 / 0")
        with pytest.raises(EnvError, match="SystemExit: 3"):
            do(start(runner), "sys.exit(3)")
    with make_runner(lambda: 1 / 0, isolation) as runner, pytest.raises(EnvError, match="constructor raised"):
        start(runner)


@pytest.mark.parametrize("isolation", BOTH)
def test_a_hang_fails_its_own_calls_and_no_others(isolation):
    with make_runner(obedient(), isolation, timeout=1) as runner:
        stuck, other = start(runner), start(runner)
        hang, queued = stuck.call("step", Action("time.sleep(60)")), stuck.call("step", Action("1"))
        assert do(other, "2") == "2"
        for future in (hang, queued, stuck.call("step", Action("1"))):
            with pytest.raises(EnvTimeout, match="step gave no answer in 1 s"):
                future.result(timeout=30)
        assert do(other, "3") == "3"


@pytest.mark.parametrize("isolation", BOTH)
def test_a_tenth_of_the_episodes_fail_and_the_rest_finish(isolation):
    faults = {"time.sleep(60)": "EnvTimeout", "1 / 0": "EnvError"}
    if isolation == "process":
        faults |= {"os._exit(1)": "EnvError", "env.hold_the_interpreter()": "EnvTimeout"}
    plan = [*faults, *map(str, range(9 * len(faults)))]
    random.Random(0).shuffle(plan)
    outcomes = []
    with make_runner(obedient(), isolation, timeout=1.5) as runner:
        for offset in range(0, len(plan), 2):
            sessions = [start(runner) for _ in range(2)]
            futures = [s.call("step", Action(code)) for s, code in zip(sessions, plan[offset:], strict=False)]
            outcomes += [
                type(f.exception()).__name__ if f.exception() else f.result().observation for f in futures
            ]
            for session in sessions:
                session.close()
    assert outcomes == [faults.get(code, code) for code in plan]


@pytest.mark.slow
def test_a_crash_is_named_and_takes_the_environments_children_along():
    with make_runner(obedient(), "process") as runner:
        session = start(runner)
        child = do(session, "env.spawn(False)")
        with pytest.raises(EnvError, match="died in step .signal 11"):
            do(session, "env.segfault()")
        assert all_end([child])
        with pytest.raises(EnvError, match="exit status 7"):
            do(start(runner), "os._exit(7)")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["1", "time.sleep(60)"])
def test_children_that_left_the_process_group_end_too(ending):
    with make_runner(obedient(), "process", timeout=1) as runner:
        session = start(runner)
        child = do(session, "env.spawn(True)")
        with contextlib.suppress(EnvError):
            do(session, ending)
    assert all_end([child])


@pytest.mark.slow
def test_concurrent_episodes_share_no_globals_and_later_ones_reuse_the_processes():
    pids = collections.Counter()
    with make_runner(obedient(), "process") as runner:
        for _ in range(3):
            sessions = [start(runner), start(runner)]
            for index, session in enumerate(sessions):
                do(session, f"setattr(sys, 'mark', {index})")
            assert [do(session, "sys.mark") for session in sessions] == ["0", "1"]
            pids.update(do(session, "os.getpid()") for session in sessions)
            for session in sessions:
                session.close()
    assert list(pids.values()) == [3, 3]
    assert not hasattr(sys, "mark")


SCRIPT = """
    import os, sys, time
    from agent_rl import Action, Start, Task
    from agent_rl.envs.runners import make_runner

    class Hangs:
        def reset(self, task):
            return Start([{"role": "user", "content": f"{os.getpid()} {'jax' in sys.modules}"}])

        def step(self, action):
            time.sleep(600)

    session = make_runner(Hangs, sys.argv[1], timeout=600).open()
    opening = session.call("reset", Task("t")).result()
    session.call("step", Action())
    print(opening.messages[0]["content"], flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("isolation", "killed"), [("thread", False), ("process", False), ("process", True)])
def test_a_hung_environment_neither_blocks_exit_nor_outlives_its_program(isolation, killed):
    command = [sys.executable, "-c", textwrap.dedent(SCRIPT), isolation]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
        pid, has_jax = program.stdout.readline().split()
        family = [pid, *(child.pid for child in psutil.Process(program.pid).children(recursive=True))]
        program.kill() if killed else program.stdin.close()
        assert program.wait(30) == (-9 if killed else 0)
    assert has_jax == "False"
    assert all_end(family)


def test_results_become_plain_values_that_can_be_stored():
    class Numpy:
        def step(self, action):
            return Step("a\udc80", np.True_, np.float32(0.5), metrics={"n": np.int64(2)}, completion=True)

    with make_runner(Numpy) as runner:
        step = runner.open().call("step", Action()).result()
    assert repr(step) == repr(Step("a?", True, 0.5, metrics={"n": 2.0}, completion=1.0))


def test_bad_settings_are_refused():
    with pytest.raises(UsageError, match="Did you mean 'process'"):
        make_runner(obedient(), "processes")
    with pytest.raises(UsageError, match="positive"):
        make_runner(obedient(), timeout=0)
    lock = threading.Lock()
    with pytest.raises(UsageError, match="cannot be sent to a worker process"):
        make_runner(lambda: lock, "process")
