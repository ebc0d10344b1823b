"""Async environments and tools, and scorers that set alarms."""

import asyncio
import contextlib
import signal
import sys
import threading

import anyio
import pytest

from agent_rl import Action, Start, Step, Task, ToolCall
from agent_rl.envs import ToolError, alarms, check, tool_env
from agent_rl.envs.runners import EnvError, EnvTimeout, make_runner

TASK = Task("t", {"prompt": "go"})


class Connected:
    """Holds a task group from `reset` to `close`, as MCP's client does."""

    log = []

    async def reset(self, task):
        self.stack = contextlib.AsyncExitStack()
        self.group = await self.stack.enter_async_context(anyio.create_task_group())
        return Start([{"role": "user", "content": "go"}])

    async def step(self, action):
        if action.text == "hang":
            try:
                await asyncio.Event().wait()
            finally:
                self.log.append("cancelled")
        if action.text == "exit":
            sys.exit(1)
        if action.text == "crash later":
            self.group.start_soon(self.crash)
            return Step()
        await asyncio.sleep(0)
        return Step(done=True, completion=float(action.text == "right"))

    async def crash(self):
        raise RuntimeError("the connection broke")

    async def expert(self):
        return Action("right")

    async def close(self):
        await self.stack.aclose()
        self.log.append("closed")


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_an_async_environment_is_played_and_closed_in_one_task(isolation, caplog):
    with make_runner(Connected, isolation) as runner:
        for _ in range(2):
            session = runner.open()
            session.call("reset", TASK)
            assert session.call("step", session.call("expert").result()).result().completion == 1
            session.close()
    check(Connected, [TASK])
    assert not caplog.records


def test_a_hung_coroutine_is_cancelled_and_its_environment_closed(caplog):
    Connected.log.clear()
    with make_runner(Connected, timeout=0.3) as runner:
        session = runner.open()
        session.call("reset", TASK)
        assert isinstance(session.call("step", Action("hang")).exception(), EnvTimeout)
    assert Connected.log == ["cancelled", "closed"] and not caplog.records


def test_an_exit_or_a_failed_background_task_harms_no_other_episode():
    with make_runner(Connected, timeout=5) as runner:
        exits, crashes, fine = sessions = [runner.open() for _ in range(3)]
        for session in sessions:
            session.call("reset", TASK).result()
        with pytest.raises(EnvError, match="step raised SystemExit"):
            exits.call("step", Action("exit")).result()
        crashes.call("step", Action("crash later")).result()
        assert fine.call("step", Action("right")).result().done
        assert not isinstance(crashes.call("step", Action("right")).exception(), EnvTimeout)


def test_async_tools_of_all_episodes_run_at_once_on_one_loop():
    everyone = asyncio.Barrier(4)

    async def meet(name: str, state: dict) -> str:
        await everyone.wait()
        if name != "me":
            raise ToolError("who?")
        return state["greeting"]

    def plain() -> bool:
        return threading.current_thread().name == "environment"

    async def state(task):
        return {"greeting": "hello"}

    async def score(task, state, reply):
        return reply == state["greeting"]

    calls = (ToolCall("meet", {"name": "me"}), ToolCall("meet", {"name": "x"}), ToolCall("plain"))
    with make_runner(tool_env([meet, plain], score, state=state), timeout=10) as runner:
        sessions = [runner.open() for _ in range(4)]
        steps = [(s.call("reset", TASK), s.call("step", Action(calls=calls)))[1] for s in sessions]
        assert [step.result().observation for step in steps] == [["hello", "Error: who?", "true"]] * 4
        assert sessions[0].call("step", Action("hello")).result().success


class Alarmed:
    def reset(self, task):
        return Start([{"role": "user", "content": "go"}])

    def step(self, action):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        except Exception:
            return Step(done=True, completion=0.0)
        return Step(done=True, completion=1.0)


def test_a_swallowed_alarm_earns_a_warning_whose_cure_works(caplog):
    alarms._warn.cache_clear()
    check(Alarmed, [TASK])
    (record,) = caplog.records
    assert "test_async.py:" in record.message and "env.isolation=process" in record.message
    with make_runner(Alarmed, "process") as runner:
        assert runner.open().call("step", Action("x")).result().completion == 1
