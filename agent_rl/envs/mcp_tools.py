"""Gives an environment of `tool_env` the tools of an MCP server."""

import contextlib
import dataclasses
import importlib.util
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

from agent_rl.awaiting import Awaiter
from agent_rl.envs.functions import tool_env
from agent_rl.envs.protocol import Env, Start, Step
from agent_rl.episode import Action, Task, Tool, ToolCall
from agent_rl.errors import UsageError, missing_extra, unknown

Server = Mapping[str, Any]
_KEYS = {"command": ("command", "args", "env", "cwd", "type"), "url": ("url", "headers", "type")}
_INVALID_PARAMS = -32602
_LOG_CHARACTERS = 500


def _wire(result: Any) -> dict[str, Any]:
    """In the protocol's names, which every release of the package has."""
    return result.model_dump(mode="json", by_alias=True, exclude_none=True)


async def _connect(server: Server, stack: contextlib.AsyncExitStack, log: IO[str]) -> Any:
    from mcp import ClientSession, StdioServerParameters, stdio_client
    from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client

    if "url" in server:
        http = await stack.enter_async_context(create_mcp_http_client(headers=server.get("headers")))
        transport: Any = streamable_http_client(server["url"], http_client=http)
    else:
        settings = json.loads(json.dumps({key: server[key] for key in server if key != "type"}, default=str))
        transport = stdio_client(StdioServerParameters(**settings), errlog=log)  # type: ignore[arg-type]
    read, write, *_ = await stack.enter_async_context(transport)
    session = await stack.enter_async_context(ClientSession(read, write))
    await session.initialize()
    return session


async def _tools(session: Any) -> dict[str, Tool]:
    from mcp.types import PaginatedRequestParams

    tools, page = {}, _wire(await session.list_tools())
    while True:
        for tool in page["tools"]:
            function = {"name": tool["name"], "description": tool.get("description", "")}
            tools[tool["name"]] = {
                "type": "function",
                "function": function | {"parameters": tool["inputSchema"]},
            }
        if not page.get("nextCursor"):
            return tools
        page = _wire(await session.list_tools(params=PaginatedRequestParams(cursor=page["nextCursor"])))


async def _call(session: Any, call: ToolCall) -> str:
    try:
        result = _wire(await session.call_tool(call.name, dict(call.arguments)))
    except Exception as error:
        if getattr(getattr(error, "error", None), "code", None) != _INVALID_PARAMS:
            raise
        return f"Error: {error}"
    blocks = [(block.get("resource", block), block["type"]) for block in result["content"]]
    text = "\n".join(block.get("text", block.get("uri", f"[{kind} left out]")) for block, kind in blocks)
    if not blocks and "structuredContent" in result:
        text = json.dumps(result["structuredContent"], ensure_ascii=False)
    return f"Error: {text}" if result.get("isError") and not text.startswith("Error") else text or "OK."


def _checked(server: Any) -> Server:
    kind = next((kind for kind in _KEYS if isinstance(server, Mapping) and kind in server), None)
    if kind is None or server.get("type") == "sse":
        raise UsageError(
            'An MCP server is {"command": ..., "args": [...]}, or {"url": ...} of streamable HTTP.'
        )
    for key in sorted(server.keys() - set(_KEYS[kind])):
        raise unknown("key of an MCP server", key, _KEYS[kind])
    return server


def mcp_env(
    server: Server | Callable[[Any], Server],
    score: Callable[[Task, Any, str], Any],
    *,
    only: Sequence[str] | None = None,
    tools: Sequence[Callable[..., Any]] = (),
    **options: Any,
) -> type[Env]:
    """Makes an environment class from an MCP server's tools. Each episode has its own session.

    Args:
        server: A dict with `command` and optionally `args`, `env` and `cwd`, or with `url` and optionally
            `headers`. It may also be a function that makes such a dict from the episode's state.
        score: As for `tool_env`.
        only: The names of the server's tools to offer. The default is all.
        tools: Python functions to offer as further tools.
        options: The other arguments of `tool_env`.
    """
    if not importlib.util.find_spec("mcp"):
        raise missing_extra("mcp_env", "mcp")
    if not callable(server):
        _checked(server)
    base: Any = tool_env(tools, score, **options)

    class McpEnv(base):
        def __init__(self) -> None:
            super().__init__()
            self._task_of_session, self._stack = Awaiter(), contextlib.AsyncExitStack()

        def reset(self, task: Task) -> Start:
            start = super().reset(task)
            spec = _checked(server(self._state) if callable(server) else server)
            self._session, found = self._task_of_session.wait(self._open(spec))
            for name in sorted(set(only or ()) - found.keys()):
                raise unknown("tool of the MCP server", name, found)
            self._remote = found if only is None else {name: found[name] for name in only}
            self._local = {tool["function"]["name"] for tool in start.tools}
            for name in sorted(self._remote.keys() & self._local):
                raise UsageError(f"The MCP server has a tool {name!r} too. Rename the function.")
            return dataclasses.replace(start, tools=[*start.tools, *self._remote.values()])

        def step(self, action: Action) -> Step:
            return (
                Step([self._answer(call) for call in action.calls]) if action.calls else super().step(action)
            )

        def close(self) -> None:
            with contextlib.ExitStack() as stack:
                stack.callback(super().close)
                awaiter = stack.enter_context(contextlib.closing(self._task_of_session))
                awaiter.cancel()  # A call that hangs.
                awaiter.wait(self._stack.aclose())

        async def _open(self, spec: Server) -> tuple[Any, dict[str, Tool]]:
            log = self._stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
            try:
                async with (
                    contextlib.AsyncExitStack() as stack
                ):  # Leaving it raises the transport's own error.
                    session = await _connect(spec, stack, log)
                    found = await _tools(session)
                    self._stack.push_async_exit(stack.pop_all())
                    return session, found
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                log.seek(0)
                said = log.read().strip()[-_LOG_CHARACTERS:]
                raise UsageError(f"The MCP server did not answer: {error!r}. {said}".strip()) from None

        def _answer(self, call: ToolCall) -> str:
            if call.error or call.name in self._local:
                return super().step(Action(calls=(call,))).observation[0]
            if call.name not in self._remote:
                return f"Error: {unknown('tool', call.name, [*self._local, *self._remote])}"
            return self._task_of_session.wait(_call(self._session, call))

    return McpEnv
