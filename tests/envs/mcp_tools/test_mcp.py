import contextlib
import pathlib
import socket
import subprocess
import sys

import psutil
import pytest

from agent_rl import Action, Task, ToolCall, UsageError
from agent_rl.chat.compact import Compact
from agent_rl.envs import mcp_env
from agent_rl.envs.faults import EnvError, EnvTimeout
from agent_rl.envs.runners import make_runner

pytest.importorskip("mcp", reason="pip install '.[mcp]' in the checkout")
pytestmark = pytest.mark.slow
SERVER = pathlib.Path(__file__).with_name("server.py")


def local(state):
    return {"command": sys.executable, "args": [SERVER, state["file"]]}


def score(task, state, reply):
    return pathlib.Path(state["file"]).read_text() == "5"


def hint() -> str:
    return "Five."


@contextlib.contextmanager
def episode(env, file="unused", timeout=60):
    with make_runner(env, "thread", timeout) as runner, contextlib.closing(runner.open()) as session:

        def step(*calls):
            return session.call("step", Action("Done.", tuple(ToolCall(*call) for call in calls))).result()

        yield session.call("reset", Task("a", {"prompt": "Count to 5.", "file": str(file)})).result(), step


def test_each_episode_has_its_own_server_beside_functions(tmp_path):
    env = mcp_env(local, score, tools=[hint])
    with episode(env, tmp_path / "a") as (start, one), episode(env, tmp_path / "b") as (_, other):
        assert [tool["function"]["name"] for tool in start.tools] == [
            "hint",
            "add-up",
            "picture",
            "misbehave",
        ]
        (call,) = Compact(start.tools).parse("add-up(amount=2)")[1]
        assert one((call.name, call.arguments), ("hint",), ("add-up", {"amount": 3})).observation == [
            "2",
            "Five.",
            "5",
        ]
        assert other(("add-up", {"amount": 1}), ("picture",)).observation == ["1", "[image left out]"]
        wrong, unknown, malformed = other(
            ("add-up", {"amount": "x"}), ("add",), ("add-up", {}, "not closed")
        ).observation
        assert wrong.startswith("Error") and "amount" in wrong
        assert "Did you mean 'add-up'" in unknown and malformed == "Error: not closed."
        server = psutil.Process(int(one(("misbehave", {"how": "not"})).observation[0]))
        assert (one().success, other().success) == (True, False)
    assert not psutil.wait_procs([server], 10)[1]


def test_a_server_is_reached_by_http_and_only_some_tools_are_offered():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", listener.fileno()
        process = subprocess.Popen([sys.executable, SERVER, str(fd)], pass_fds=[fd])
        try:
            with episode(mcp_env({"url": url}, score, only=["add-up"])) as (start, step):
                added, hidden = step(("add-up", {"amount": 2}), ("picture",)).observation
            assert (len(start.tools), added) == (1, "2") and "Unknown tool" in hidden
            with (
                pytest.raises(EnvError, match="Did you mean 'add-up'"),
                episode(mcp_env({"url": url}, score, only=["add"])),
            ):
                pass
        finally:
            process.kill()
            process.wait()


@pytest.mark.parametrize(("how", "error"), [("die", EnvError), ("hang", EnvTimeout)])
def test_a_server_that_dies_or_hangs_fails_the_episode_and_is_ended(how, error):
    with episode(mcp_env(local, score), timeout=15) as (_, step):
        server = psutil.Process(int(step(("misbehave", {"how": "not"})).observation[0]))
        with pytest.raises(error) as raised:
            step(("misbehave", {"how": how}))
        assert isinstance(raised.value, EnvTimeout) == (how == "hang")
    assert not psutil.wait_procs([server], 15)[1]


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"command": "no-such-server"}, "No such file"),
        ({"command": sys.executable, "args": ["-c", "raise SystemExit('No database.')"]}, "No database."),
    ],
)
def test_a_server_that_does_not_start_says_why(server, message):
    with pytest.raises(EnvError, match=f"did not answer.*{message}"), episode(mcp_env(server, score)):
        pass


@pytest.mark.parametrize(
    "server", ["python server.py", {"command": "python", "arg": []}, {"url": "", "type": "sse"}]
)
def test_a_wrong_description_is_refused(server):
    with pytest.raises(UsageError, match="MCP server"):
        mcp_env(server, score)
