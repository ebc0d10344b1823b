import contextlib
import importlib.util
import os
import pathlib
import random
import socket
import subprocess
import sys
import threading

import pytest

from agent_rl import envs
from agent_rl.episode import Action, Task, ToolCall
from agent_rl.errors import UsageError

pytest.importorskip("websockets", reason="pip install '.[openenv]' in the checkout")

from agent_rl.envs import openenv

TASK = Task("seven", {"seed": 7})
NUMBER = random.Random(7).randint(1, 100)


@pytest.fixture(scope="module")
def url():
    if not importlib.util.find_spec("openenv"):
        pytest.skip("pip install openenv")
    quiet = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off", "HF_HUB_OFFLINE": "1"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, pathlib.Path(__file__).with_name("serve.py"), str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], env=os.environ | quiet)
        port = listener.getsockname()[1]
    yield f"http://127.0.0.1:{port}"
    server.kill()
    server.wait()


@pytest.fixture
def start(url):
    with contextlib.ExitStack() as stack:

        def start(path, task=TASK, **kwargs):
            env = stack.enter_context(contextlib.closing(openenv.OpenEnv(url + path, **kwargs)))
            return env, env.reset(task)

        yield start


def calls(*arguments, name="act"):
    return Action(calls=tuple(ToolCall(name, each) for each in arguments))


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/guess", "/single", "/walk", "/mcp"])
def test_it_keeps_the_contract(url, path, caplog):
    envs.check("openenv", kwargs={"url": url + path})
    assert not caplog.records


@pytest.mark.slow
def test_the_reply_fills_a_lone_text_field_and_sessions_are_separate(start):
    env, opening = start("/guess", instructions="Be brief.")
    other, other_opening = start("/guess/ws/", Task("small", {"top": 1}))
    assert [message["content"] for message in opening.messages] == ["Be brief.", "Guess a number up to 100."]
    assert other_opening.messages == [{"role": "user", "content": "Guess a number up to 1."}]
    assert not opening.tools
    step = env.step(Action(str(NUMBER - 1)))
    assert (step.observation, step.done, step.reward, step.success) == ("higher", False, 0, False)
    assert other.step(Action("1")).success
    step = env.step(Action(str(NUMBER)))
    assert (step.observation, step.done, step.reward, step.completion) == ("right", True, 1, 1)


@pytest.mark.slow
def test_a_structured_action_is_a_tool_and_bad_calls_get_an_answer(start):
    env, opening = start("/walk", success_reward=4)
    function = opening.tools[0]["function"]
    assert (function["name"], function["description"]) == ("act", "Walk along the line.")
    assert list(function["parameters"]["properties"]) == ["direction", "steps"]
    assert opening.messages[0]["content"] == "position: 0\ngoal: 4"
    assert env.step(Action("right")).observation == "Act by calling a tool."
    step = env.step(calls({"direction": "up"}, {"speed": 1}, {"direction": "right"}))
    assert step.observation[0] == "Error: direction: Input should be 'left' or 'right'"
    assert "direction: Field required; speed: Extra inputs" in step.observation[1]
    assert (step.observation[2], step.completion) == ("position: 1\ngoal: 4", 0.25)
    step = env.step(calls({"direction": "right"}, {"direction": "right", "steps": 2}, {"direction": "left"}))
    assert (step.reward, step.success, step.observation[2]) == (3, True, "Not run: the episode is over.")


@pytest.mark.slow
def test_mcp_tools_are_the_agents_tools(start):
    env, opening = start("/mcp")
    assert [tool["function"]["description"] for tool in opening.tools] == ["Adds two numbers."]
    good, bad = env.step(calls({"a": 2, "b": 3}, {"a": 2}, name="add")).observation
    assert good == "5" and bad.startswith("Error:")
    assert "Did you mean 'add'?" in env.step(calls({}, name="ad")).observation[0]


@pytest.mark.slow
def test_observation_fields_hide_the_rest(start):
    assert start("/walk", observation_fields=["position"])[1].messages[0]["content"] == "0"
    with pytest.raises(UsageError, match="Did you mean 'position'"):
        start("/walk", observation_fields=["positon"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "message"),
    [("raise", "the dice fell off"), ("invalid", "hint: Input should be"), ("sleep", "silent for 1 s")],
)
def test_the_servers_own_faults_fail_the_episode(start, reply, message):
    start("/guess")  # Waits until the server is up.
    env, _ = start("/guess", timeout=1)
    with pytest.raises(openenv.ServerError, match=message):
        env.step(Action(reply))


@pytest.mark.slow
def test_a_full_server_is_waited_for_and_then_named(start, monkeypatch):
    first, _ = start("/single")
    threading.Timer(0.3, first.close).start()
    assert start("/single")[0].step(Action(str(NUMBER))).success
    monkeypatch.setattr(openenv, "CAPACITY_SECONDS", 0.2)
    with pytest.raises(UsageError, match="at most 1 episodes at once.*rollout.concurrency"):
        start("/single")


@pytest.mark.slow
def test_a_wrong_path_is_named(start):
    with pytest.raises(UsageError, match="Found no OpenEnv server at .*/absent .*404"):
        start("/absent")


def test_a_server_that_is_down_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match="Found no OpenEnv server .* Start it"):
            openenv.OpenEnv(f"ws://127.0.0.1:{unused.getsockname()[1]}/ws").reset(TASK)


def test_an_address_without_a_scheme_is_refused():
    with pytest.raises(UsageError, match="must look like http://"):
        openenv.OpenEnv("localhost:8000")


def test_without_the_extra_the_install_command_is_given(monkeypatch):
    monkeypatch.delitem(sys.modules, "agent_rl.envs.openenv")
    monkeypatch.setitem(sys.modules, "websockets.exceptions", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[openenv\]'"):
        envs.check("openenv")
