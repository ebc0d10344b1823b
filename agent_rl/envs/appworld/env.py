"""The AppWorld environment: code in, printed text out, scored by each task's unit tests."""

import ast
import collections
import contextlib
import os
import pathlib
import re
import statistics
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from agent_rl.envs.appworld.servers import POOL, START_SECONDS, Installation, Server, ServerError
from agent_rl.envs.protocol import Start, Step
from agent_rl.episode import Action, Episode, Task
from agent_rl.errors import UsageError, unknown
from agent_rl.files import MAX_SETTINGS_BYTES, read_text

HOME_VARIABLE = "AGENT_RL_APPWORLD"
GRACE_SECONDS = 60.0
"""How long a server may stay silent beyond the time that the agent's code is allowed."""

_SETUP = "python -m agent_rl.envs.appworld.setup"
_DATASET_OF_SPLIT = {"validation": "dev", "test": "test_normal"}
_HINT = "Reply with one block of Python code, between ```python and ```."
_RULES = f"""\
You do a task for your supervisor by writing Python that calls their apps through `apis`.
{_HINT} You then see what it printed. Variables are kept between turns.
Look up what you need, and invent no ids or passwords:
- apis.api_docs.show_app_descriptions() lists the apps.
- apis.api_docs.show_api_descriptions(app_name=...) lists an app's APIs.
- apis.api_docs.show_api_doc(app_name=..., api_name=...) explains one.
- The supervisor app has their profile and account passwords.
Nobody can answer questions. When you are finished, call apis.supervisor.complete_task(), with answer=... \
if the task asks for one: just the name or number."""
_FENCE = re.compile(r"```(?:[ \t]*\w*[ \t]*\r?\n|python\b)?(.*?)(?:```|\Z)", re.DOTALL)


class AppWorld:
    """AppWorld, played on a server from the pool.

    Args:
        home: The folder given to the set-up command. Defaults to `$AGENT_RL_APPWORLD`.
        data: The folder with `tasks/` and `datasets/`. Defaults to `data` in `home`.
        max_output_chars: Longer output loses its middle.
        code_seconds: How long one block of code may run.
        count_no_op_tests: Whether tests that pass when the agent does nothing earn completion.
    """

    def __init__(
        self,
        home: str | None = None,
        data: str | None = None,
        max_output_chars: int = 4000,
        code_seconds: int = 20,
        count_no_op_tests: bool = False,
    ) -> None:
        if not (home := home or os.environ.get(HOME_VARIABLE)):
            raise UsageError(f"AppWorld is not set up. Run `{_SETUP} DIR` and set {HOME_VARIABLE}=DIR.")
        folder = pathlib.Path(home).expanduser().resolve()
        self._installation = Installation(
            folder / "venv/bin/python", pathlib.Path(data or folder / "data").expanduser().resolve()
        )
        if not self._installation.python.exists():
            raise UsageError(f"AppWorld is not installed in {folder}. Run `{_SETUP} {folder}`.")
        if not (self._installation.data / "datasets").is_dir():
            raise UsageError(
                f"{self._installation.data} holds no AppWorld tasks. Download them with `{_SETUP} {folder}`, "
                "or give their folder as `data` in the environment's kwargs."
            )
        for name, value in {"max_output_chars": max_output_chars, "code_seconds": code_seconds}.items():
            if not isinstance(value, int) or value < 1:
                raise UsageError(f"AppWorld's {name} must be a whole number above 0, not {value!r}.")
        self._max_output_chars = max_output_chars
        self._code_seconds = code_seconds
        self._count_no_op_tests = count_no_op_tests
        self._server: Server | None = None

    def tasks(self, split: str) -> list[Task]:
        """`validation` is AppWorld's `dev` and `test` its `test_normal`. Its own names work too."""
        files = {file.stem: file for file in (self._installation.data / "datasets").glob("*.txt")}
        name = _DATASET_OF_SPLIT.get(split, split)
        if name not in files:
            raise unknown("AppWorld split", name, files)
        lines = read_text(epath.Path(files[name]), MAX_SETTINGS_BYTES).splitlines()
        ids = [line.partition(":")[0].strip() for line in lines if line.strip()]  # A tag may follow a colon.
        return [Task(id_, {"task_id": id_}, family=id_.partition("_")[0]) for id_ in ids]

    def reset(self, task: Task) -> Start:
        self.close()
        self._task_id = str(task.data.get("task_id", task.id))
        folder = self._installation.data / "tasks"
        if not re.fullmatch(r"[\w-]+", self._task_id) or not (folder / self._task_id).is_dir():
            raise unknown("AppWorld task", self._task_id, (path.name for path in folder.glob("*")))
        self._server = POOL.acquire(self._installation)
        # A server's first world also imports every app.
        world = self._call("/initialize", START_SECONDS, timeout_seconds=self._code_seconds)
        request = (
            "I am {first_name} {last_name}. My email is {email} and my phone number is {phone_number}."
        ).format_map(world["supervisor"])
        request += f" It is now {world['datetime']}.\nTask: {world['instruction']}"
        return Start([{"role": "system", "content": _RULES}, {"role": "user", "content": request}])

    def step(self, action: Action) -> Step:
        code = find_code(action.text)
        output = self._call("/execute", self._code_seconds + GRACE_SECONDS, code=code) if code else _HINT
        done = self._call("/task_completed", GRACE_SECONDS)
        # Any turn may be the last before a cap. Only counts leave the report: its traces hold the answers.
        report = self._call("/evaluate", GRACE_SECONDS, suppress_errors=True)
        passed = len(report["passes"]) / report["num_tests"]
        return Step(
            observation=_shorten(output.rstrip(), self._max_output_chars),
            done=done,
            metrics={"tests_passed": passed},
            success=report["success"],
            completion=passed if self._count_no_op_tests else _earned_share(report),
        )

    def close(self) -> None:
        if server := self._server:
            with contextlib.suppress(ServerError):  # The episode has its outcome, and the server is stopped.
                self._call("/close", GRACE_SECONDS)
                self._server = None
                POOL.release(server)

    def _call(self, route: str, seconds: float, **body: Any) -> Any:
        # Held only between requests: a server that failed or is still busy never returns to the pool.
        server, self._server = self._server, None
        if server is None:
            raise ServerError("This episode has no AppWorld server: it failed, or was never reset.")
        output = server.request(route, {"task_id": self._task_id, **body}, seconds)
        self._server = server
        return output

    @staticmethod
    def summarize(episodes: Iterable[Episode]) -> dict[str, float]:
        """The share of tasks solved, and of scenarios with all their tasks solved.

        Each sibling index is a separate attempt. A failed episode has no outcome, so it is left out, and so
        is that attempt at its scenario.
        """
        attempts = collections.defaultdict(list)
        for episode in episodes:
            attempts[episode.task.family or episode.task.id.partition("_")[0], episode.sibling].append(
                episode
            )
        outcomes = {
            "task_goal_completion": [e.success for group in attempts.values() for e in group if not e.failed],
            "scenario_goal_completion": [
                all(e.success for e in group)
                for group in attempts.values()
                if not any(e.failed for e in group)
            ],
        }
        return {name: statistics.fmean(values) for name, values in outcomes.items() if values}


def find_code(reply: str) -> str:
    """The first fenced block, closed or not, or a reply that is all code. Empty if there is none."""
    # The server answers 500 to these characters, which would turn a bad action into a failed episode.
    reply = re.sub("[\0\ud800-\udfff]", "\ufffd", reply)
    if fence := _FENCE.search(reply):
        return textwrap.dedent(fence[1]).strip()
    try:
        ast.parse(code := textwrap.dedent(reply).strip())
    except (SyntaxError, RecursionError, MemoryError):
        return ""
    return code if "(" in code or "=" in code else ""  # A lone word is valid Python too.


def _earned_share(report: Mapping[str, Any]) -> float:
    """The share of tests passed, where a test that passes for doing nothing counts only if it fails."""
    earned = sum(test["label"] != "no_op_pass" for test in report["passes"])
    return 1.0 if report["success"] else earned / max(1, earned + len(report["failures"]))


def _shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    tail = limit // 4
    note = f"[{len(text) - limit} characters left out; print less at a time]"
    return f"{text[: limit - tail]}\n{note}\n{text[len(text) - tail :]}"
