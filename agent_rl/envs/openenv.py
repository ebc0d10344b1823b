"""An adapter for OpenEnv servers. An episode is a WebSocket session: their HTTP routes keep no state."""

import contextlib
import json
import time
import urllib.parse
import urllib.request
from collections.abc import Mapping, Sequence
from typing import Any

from agent_rl.envs import adapting
from agent_rl.envs.protocol import Start, Step
from agent_rl.episode import Action, Task, Tool, ToolCall
from agent_rl.errors import UsageError, missing_extra, unknown

try:
    from websockets.exceptions import ConnectionClosed, WebSocketException
    from websockets.sync.client import ClientConnection, connect
except ImportError as error:
    raise missing_extra("The OpenEnv adapter", "openenv") from error

MAX_MESSAGE_BYTES = 64 << 20
CAPACITY_SECONDS = 5.0
"""How long to wait for a free session. One whose episode has just ended may still be closing."""
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class ServerError(RuntimeError):
    """The server reported an error, hung up or fell silent."""

    def __init__(self, problem: str, report: Mapping[str, Any] | None = None) -> None:
        super().__init__(f"The OpenEnv server {problem}")
        self.report = report or {}


class OpenEnv:
    """Plays the environment of a running OpenEnv server.

    The server's action schema decides how the agent acts. With one required text field, the reply is that
    field. An MCP environment's tools are the agent's tools. Any other action is one tool, `act`.

    Args:
        url: The server's address, such as `http://127.0.0.1:8000`.
        instructions: A system message.
        observation_fields: The fields that the agent sees. The default is all but `metadata`.
        success_reward: The summed reward that counts as success.
        timeout: Seconds that the server may take to answer.
        train_seeds, validation_seeds, test_seeds: How many tasks each split has.
    """

    def __init__(
        self,
        url: str,
        instructions: str | None = None,
        observation_fields: Sequence[str] | None = None,
        success_reward: float = 1.0,
        timeout: float = 120.0,
        train_seeds: int = 1000,
        validation_seeds: int = 64,
        test_seeds: int = 128,
    ) -> None:
        parts = urllib.parse.urlsplit(str(url).strip())
        if parts.scheme not in ("http", "https", "ws", "wss") or not parts.hostname:
            raise UsageError(f"The OpenEnv url must look like http://127.0.0.1:8000, not {url!r}.")
        path = parts.path.rstrip("/").removesuffix("/ws")
        self._url = f"{parts.scheme.replace('ws', 'http')}://{parts.netloc}{path}"
        self._direct = parts.hostname in _LOOPBACK  # A proxy cannot reach this machine's loopback.
        self._instructions = instructions
        self._fields = [observation_fields] if isinstance(observation_fields, str) else observation_fields
        self._score = adapting.Score(success_reward)
        self._timeout = timeout
        self._counts = {"train": train_seeds, "validation": validation_seeds, "test": test_seeds}
        self._socket: ClientConnection | None = None
        self._connection = contextlib.ExitStack()

    def tasks(self, split: str) -> list[Task]:
        return adapting.seed_tasks(split, self._counts)

    def reset(self, task: Task) -> Start:
        """The task's fields are the arguments of the server's `reset`."""
        self._score.total = 0.0
        first = self._open({**task.data, "seed": adapting.seed_of(task)})
        self._text_field, self._tools = None, []
        required, properties = self._schema.get("required", []), self._schema.get("properties", {})
        self._mcp = not properties or properties.get("type", {}).get("const") in ("call_tool", "list_tools")
        if self._mcp:
            listed = self._exchange("step", {"type": "list_tools"})["observation"]["tools"]
            self._tools = [_tool(tool["name"], tool["description"], tool["input_schema"]) for tool in listed]
        elif len(required) == 1 and _is_free_text(properties[required[0]]):
            self._text_field = required[0]
        else:
            self._tools = [_tool("act", self._schema.get("description", "Take an action."), self._schema)]
        return adapting.opening(self._instructions, self._show(first["observation"]), self._tools)

    def step(self, action: Action) -> Step:
        if self._text_field:
            results = [self._act({self._text_field: action.text})]
        else:
            results = []
            for call in action.calls:
                over = any(result.get("done") for result in results)
                results.append({"text": "Not run: the episode is over."} if over else self._call(call))
        texts = [result["text"] for result in results]
        info = {k: v for r in results for k, v in (r.get("observation", {}).get("metadata") or {}).items()}
        return self._score.step(
            texts[0] if self._text_field else texts or "Act by calling a tool.",
            sum(float(result.get("reward") or 0) for result in results),
            any(result.get("done") for result in results),
            info,
        )

    def close(self) -> None:
        socket, self._socket = self._socket, None
        if socket:
            # The server hangs up once it has freed the session.
            with self._connection, contextlib.suppress(ConnectionClosed, TimeoutError):
                socket.send(json.dumps({"type": "close"}))
                socket.recv(CAPACITY_SECONDS)

    def _open(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Resets a new session."""
        deadline = time.monotonic() + CAPACITY_SECONDS
        while True:
            self._connect()
            try:
                return self._exchange("reset", arguments)
            except ServerError as error:
                if error.report.get("code") != "CAPACITY_REACHED":
                    raise
                if time.monotonic() > deadline:
                    raise UsageError(
                        f"The OpenEnv server plays at most {error.report.get('max_sessions')} episodes at "
                        "once. Raise its max_concurrent_envs, or lower rollout.concurrency."
                    ) from None
                time.sleep(0.1)

    def _connect(self) -> None:
        self.close()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if self._direct else None))
        try:
            with opener.open(f"{self._url}/schema", timeout=self._timeout) as response:
                self._schema = json.load(response)["action"]
            self._schema.get("properties", {}).pop("metadata", None)
            connection = connect(
                f"ws{self._url.removeprefix('http')}/ws",
                proxy=None if self._direct else True,
                open_timeout=self._timeout,
                ping_interval=None,  # A server that is busy with a long step answers no pings.
                max_size=MAX_MESSAGE_BYTES,
            )
            self._socket = self._connection.enter_context(connection)
        except (OSError, ValueError, KeyError, WebSocketException) as error:
            raise UsageError(
                f"Found no OpenEnv server at {self._url} ({error}). Start it, or correct the url."
            ) from error

    def _exchange(self, kind: str, data: Mapping[str, Any]) -> dict[str, Any]:
        assert self._socket, "reset comes first"
        try:
            with contextlib.suppress(ConnectionClosed):  # Its reason for hanging up may be waiting.
                self._socket.send(json.dumps({"type": kind, "data": data}))
            answer = json.loads(self._socket.recv(self._timeout))
        except ConnectionClosed as error:
            raise ServerError(f"hung up during {kind}: {error}") from error
        except TimeoutError:
            raise ServerError(f"was silent for {self._timeout:g} s during {kind}.") from None
        if answer["type"] == "error":
            report = answer["data"]
            raise ServerError(f"failed in {kind}: {report['message']} {_mistakes(report)}".strip(), report)
        return answer["data"]

    def _call(self, call: ToolCall) -> dict[str, Any]:
        names = [tool["function"]["name"] for tool in self._tools]
        if call.error or call.name not in names:
            return {"text": f"Error: {call.error or unknown('tool', call.name, names)}"}
        arguments = dict(call.arguments)
        return self._act(
            {"type": "call_tool", "tool_name": call.name, "arguments": arguments} if self._mcp else arguments
        )

    def _act(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """The server's result, with the `text` that the agent sees."""
        try:
            result = self._exchange("step", data)
        except ServerError as error:
            # An environment that builds a bad observation gives the same code, but names other fields.
            own = {*data, *self._schema.get("properties", ())}
            places = [mistake["loc"] for mistake in error.report.get("errors", ())]
            if places and all(not place or place[0] in own for place in places):
                return {"text": f"Error: {_mistakes(error.report)}"}
            raise
        return {**result, "text": self._show(result["observation"])}

    def _show(self, observation: Mapping[str, Any]) -> str:
        if self._mcp and "tool_name" in observation:
            return _tool_result(observation)
        for name in self._fields or ():
            if name not in observation and not self._mcp:  # MCP environments reset with another type.
                raise unknown("observation field", name, observation)
        names = self._fields or [name for name in observation if name != "metadata"]
        shown = {name: _text(observation[name]) for name in names if observation.get(name) not in (None, "")}
        return "\n".join(text if len(names) == 1 else f"{name}: {text}" for name, text in shown.items())


def _is_free_text(schema: Mapping[str, Any]) -> bool:
    return schema.get("type") == "string" and not {"enum", "const"} & schema.keys()


def _tool(name: str, description: str, schema: Mapping[str, Any]) -> Tool:
    parameters = {key: value for key, value in schema.items() if key not in ("title", "description")}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def _tool_result(observation: Mapping[str, Any]) -> str:
    if observation.get("error"):
        return f"Error: {observation['error']['message']}"
    result = observation.get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return "\n".join(part.get("text", f"[{part.get('type')}]") for part in result["content"])
    return _text(result)


def _mistakes(report: Mapping[str, Any]) -> str:
    return "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in report.get("errors", ()))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
