"""The formats of logs. The first that claims a shape reads it, so the general ones come last."""

from agent_rl.data.logs import (
    atif,
    chat,
    claude_code,
    codex,
    inspect_ai,
    langchain,
    openhands,
    own,
    pairs,
    requests,
    responses,
    swe_agent,
    tau2,
    verifiers,
)
from agent_rl.data.logs.interface import Format

FORMATS: tuple[Format, ...] = (
    own.FORMAT,
    atif.FORMAT,
    swe_agent.FORMAT,
    swe_agent.MINI,
    openhands.ROWS,
    inspect_ai.FORMAT,
    tau2.FORMAT,
    verifiers.FORMAT,
    verifiers.TRACES,
    langchain.FORMAT,
    responses.FORMAT,
    claude_code.FORMAT,
    codex.FORMAT,
    openhands.EVENTS,
    langchain.LOOSE_MESSAGES,
    responses.ITEMS,
    requests.FORMAT,
    chat.FORMAT,
    chat.LOOSE_MESSAGES,
    pairs.PROMPT_COMPLETION,
    pairs.ALPACA,
)
