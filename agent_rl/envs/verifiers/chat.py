"""A harness of verifiers that chats and calls the task's tools within this process.

verifiers' own `null` harness does the same, but installs packages and starts a Python for every exchange.
"""

import contextlib
import json
from typing import Any

import openai
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

from agent_rl.errors import unknown

__all__ = ["Chat"]
CAPS = ("turn_cap", "context_length_exceeded")


async def _result(function: Any, servers: Any, dispatch: Any) -> Any:
    if function.name not in dispatch:
        return f"Error: {unknown('tool', function.name, dispatch)}"
    try:
        arguments = json.loads(function.arguments or "{}")
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        return "Error: the arguments are not a JSON object."
    return await call_mcp(servers, dispatch, function.name, arguments)


class Chat(vf.Harness[vf.HarnessConfig]):
    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
    ) -> vf.ProgramResult:
        system, prompt = self.resolve_prompt(data)
        messages: list[Any] = [{"role": "system", "content": system}] if system else []
        messages += (
            [{"role": "user", "content": prompt}]
            if isinstance(prompt, str)
            else map(message_to_wire, prompt or ())
        )
        specs = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        async with contextlib.AsyncExitStack() as stack:
            tools, dispatch, servers = await connect_mcp({"mcpServers": specs}, stack)
            client = openai.AsyncOpenAI(base_url=endpoint, api_key=secret, timeout=None, max_retries=0)
            stack.push_async_callback(client.close)
            while True:
                try:
                    reply = await client.chat.completions.create(
                        model=ctx.model, messages=messages, tools=tools or openai.omit
                    )
                except openai.APIStatusError as error:
                    if any(code in str(error) for code in CAPS):
                        trace.stop("cap")  # What was played so far is scored.
                    return vf.ProgramResult(exit_code=1, stdout="", stderr=str(error))
                messages.append((message := reply.choices[0].message).model_dump(exclude_none=True))
                if not message.tool_calls:
                    return vf.ProgramResult(exit_code=0, stdout="", stderr="")
                for call in message.tool_calls:
                    content = await _result(call.function, servers, dispatch)  # type: ignore[union-attr]
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
