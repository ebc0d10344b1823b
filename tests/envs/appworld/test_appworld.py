import concurrent.futures
import contextlib
import json
import subprocess
import sys

import psutil
import pytest

from agent_rl import envs
from agent_rl.envs.appworld import AppWorld, servers
from agent_rl.envs.appworld import env as appworld
from agent_rl.episode import Action, End, Episode, Task
from agent_rl.errors import UsageError

FIRST, LAST = Task("name_1"), Task("name_2")


@pytest.fixture(scope="module", autouse=True)
def stop_idle_servers():
    yield
    servers.POOL.close()


@pytest.fixture
def start(appworld_kwargs):
    with contextlib.ExitStack() as stack:

        def start(task=FIRST, **kwargs):
            env = stack.enter_context(contextlib.closing(AppWorld(**appworld_kwargs, **kwargs)))
            env.reset(task)
            return env

        yield start


@pytest.fixture
def empty_home(tmp_path):
    """Looks set up, but its Python fails."""
    (tmp_path / "data/datasets").mkdir(parents=True)
    (tmp_path / "data/tasks/name_1").mkdir(parents=True)
    (tmp_path / "venv/bin").mkdir(parents=True)
    (tmp_path / "venv/bin/python").write_text("#!/bin/sh\necho No module named appworld >&2; exit 1")
    (tmp_path / "venv/bin/python").chmod(0o755)
    return tmp_path


def run(env, code):
    return env.step(Action(f"Let me see.\n```python\n{code}\n```"))


def answer(env, text):
    return run(env, f"apis.supervisor.complete_task(answer={text!r})")


def process_of(env):
    (process,) = psutil.Process(env._server.keeper.pid).children()
    return process


def assert_gone(processes):
    for process in processes:
        for _ in range(200):
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.05)
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    continue
            break
        else:
            raise AssertionError(f"{process} is still running")


@pytest.mark.slow
def test_it_keeps_the_contract(appworld_kwargs, caplog):
    envs.check("appworld", kwargs=appworld_kwargs, timeout=180)
    assert not caplog.records


@pytest.mark.slow
def test_a_task_is_solved_by_looking_things_up(start):
    env = start()
    assert env.reset(LAST).messages[-1]["content"].endswith("Task: What is my last name?")
    assert "supervisor" in run(env, "print(apis.api_docs.show_app_descriptions())").observation
    listing = run(env, "print(apis.api_docs.show_api_descriptions(app_name='supervisor'))")
    assert "show_profile" in listing.observation
    doc = run(env, "print(apis.api_docs.show_api_doc(app_name='supervisor', api_name='complete_task'))")
    assert json.loads(doc.observation)["api_name"] == "complete_task"
    assert not run(env, "profile = apis.supervisor.show_profile()").done
    # Scoring every turn must leave the world's frozen clock alone.
    assert run(env, "import datetime; print(datetime.datetime.now())").observation == "2023-05-18 12:00:00"
    step = run(env, "apis.supervisor.complete_task(answer=profile['last_name'])")
    assert (step.done, step.success, step.completion) == (True, True, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("count_no_op_tests", "idle", "wrong"), [(False, 0, 1 / 2), (True, 1 / 3, 2 / 3)])
def test_completion_counts_tests_and_shows_no_answer(start, count_no_op_tests, idle, wrong):
    env = start(Task("birthday_1"), count_no_op_tests=count_no_op_tests)
    step = env.step(Action("I do not know."))
    assert (step.observation.startswith("Reply with"), step.done, step.completion) == (True, False, idle)
    step = answer(env, "2000-01-01")
    assert (step.done, step.success, step.completion) == (True, False, wrong)
    assert step.metrics == {"tests_passed": 2 / 3} and "1990" not in str(step)


@pytest.mark.slow
def test_bad_code_gets_an_observation(start):
    env = start(code_seconds=1, max_output_chars=200)
    assert "ZeroDivisionError" in run(env, "1 / 0").observation
    assert "Syntax error" in run(env, "def f(:\0").observation
    assert "timed out after 1 seconds" in run(env, "while True: pass").observation
    long = run(env, "print('a' * 500 + 'z' * 500)").observation
    assert long == f"{'a' * 150}\n[800 characters left out; print less at a time]\n{'z' * 50}"
    assert answer(env, "Test").success


@pytest.mark.slow
def test_a_server_is_reused_with_a_fresh_world(start):
    env = start()
    run(env, "x = 1")
    assert answer(env, "Test").success
    server = env._server
    servers.POOL.close()
    env.close()
    env = start()
    assert env._server is server
    step = env.step(Action("Hello."))
    assert (step.done, step.completion) == (False, 0)
    assert "NameError" in run(env, "print(x)").observation


@pytest.mark.slow
def test_parallel_episodes_of_one_task_are_apart_on_loopback_and_without_secrets(start, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pair = list(pool.map(start, [FIRST, FIRST]))
        assert [step.success for step in pool.map(answer, pair, ["Test", "Other"])] == [True, False]
    for process in map(process_of, pair):
        assert {connection.laddr.ip for connection in process.net_connections()} == {"127.0.0.1"}
        assert "HF_TOKEN" not in process.environ()


@pytest.mark.slow
def test_a_server_that_dies_or_falls_silent_fails_only_its_episode(start, monkeypatch):
    monkeypatch.setattr(appworld, "GRACE_SECONDS", 0.5)
    dying, silent = start(), start(code_seconds=1)
    processes = process_of(dying), process_of(silent)
    processes[0].kill()
    processes[1].suspend()
    with pytest.raises(servers.ServerError, match="died on /execute"):
        run(dying, "x = 1")
    with pytest.raises(servers.ServerError, match="silent for 1.5 s on /execute"):
        run(silent, "x = 1")
    assert_gone(processes)


@pytest.mark.slow
def test_an_idle_server_that_fell_silent_is_replaced(start, monkeypatch):
    env = start()
    servers.POOL.close()
    process, scratch = process_of(env), env._server.scratch
    env.close()
    process.suspend()
    monkeypatch.setattr(servers, "HEALTH_SECONDS", 1.0)
    assert answer(start(), "Test").success
    assert_gone([process])
    assert not scratch.exists()


@pytest.mark.slow
def test_a_500_names_its_cause(start):
    env = start()
    with pytest.raises(servers.ServerError, match="answered 500 to /initialize. .*absent_1"):
        env._server.request("/initialize", {"task_id": "absent_1"}, 60)


@pytest.mark.slow
def test_idle_servers_stop_by_themselves(start, monkeypatch):
    monkeypatch.setattr(servers, "IDLE_SECONDS", 0.1)
    env = start()
    process = process_of(env)
    env.close()
    assert_gone([process])


@pytest.mark.slow
def test_no_server_outlives_a_killed_owner(appworld_kwargs):
    code = (
        "from agent_rl.envs.appworld import AppWorld; "
        f"env = AppWorld(**{appworld_kwargs!r}); env.reset(env.tasks('train')[0]); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        assert owner.stdout.readline() == b"\n"
        family = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert len(family) == 2
    assert_gone(family)


@pytest.mark.slow
def test_setting_up_again_changes_nothing(appworld_kwargs):
    command = [sys.executable, "-m", "agent_rl.envs.appworld.setup", appworld_kwargs["home"], "--nodownload"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.startswith("AppWorld is ready") and "export AGENT_RL_APPWORLD=" in printed


def test_a_server_that_cannot_start_names_its_cause(empty_home):
    with pytest.raises(servers.ServerError, match="No module named appworld"):
        AppWorld(str(empty_home)).reset(FIRST)


def test_splits_are_read_as_people_save_them(empty_home):
    (empty_home / "data/datasets/dev.txt").write_bytes(b"\xef\xbb\xbfa1_1\r\n\r\n a1_2:tag\r\nb2_1")
    env = AppWorld(str(empty_home))
    assert [(task.id, task.family) for task in env.tasks("validation")] == [
        ("a1_1", "a1"),
        ("a1_2", "a1"),
        ("b2_1", "b2"),
    ]
    assert env.tasks("dev") == env.tasks("validation")
    with pytest.raises(UsageError, match="Unknown AppWorld split 'test_normal'.*dev"):
        env.tasks("test")


def test_mistakes_are_named_before_a_server_starts(empty_home, monkeypatch):
    monkeypatch.delenv("AGENT_RL_APPWORLD", raising=False)
    for kwargs, message in [
        ({}, "not set up. Run `python -m agent_rl.envs.appworld.setup DIR`"),
        ({"home": str(empty_home / "other")}, "not installed in .*other"),
        ({"home": str(empty_home), "data": str(empty_home)}, "holds no AppWorld tasks"),
        ({"home": str(empty_home), "code_seconds": 0}, "code_seconds must be"),
    ]:
        with pytest.raises(UsageError, match=message):
            AppWorld(**kwargs)
    for name in ("name_9", "../tasks/name_1"):
        with pytest.raises(UsageError, match="Unknown AppWorld task.*name_1"):
            AppWorld(str(empty_home)).reset(Task(name))


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("First:\n```python\nx = 1\n```\nThen:\n```python\ny = 2\n```", "x = 1"),
        ("```py\r\nprint(1)\r\n```", "print(1)"),
        ("```\n  if x:\n      y()\n", "if x:\n    y()"),
        ("```python print(1)```", "print(1)"),
        ("print(1)", "print(1)"),
        ("Done", ""),
        ("I will look (briefly) at it.", ""),
        ("(" * 9999, ""),
    ],
    ids=range(8),
)
def test_the_code_of_a_reply(reply, code):
    assert appworld.find_code(reply) == code


def test_goal_completion_by_task_and_scenario():
    solved = {"a_1": True, "a_2": True, "b_1": True, "b_2": False, "c_1": True}
    episodes = [Episode(Task(name), success=success) for name, success in solved.items()]
    episodes += [Episode(Task("c_2"), end=End.ENV_ERROR), Episode(Task("a_1"), sibling=1)]
    assert AppWorld.summarize(episodes) == {"task_goal_completion": 4 / 6, "scenario_goal_completion": 1 / 3}
    assert AppWorld.summarize([]) == {}
