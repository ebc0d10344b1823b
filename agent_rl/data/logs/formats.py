"""The formats of logs. The first that claims a shape reads it, so the general ones come last."""

from agent_rl.data.logs import chat, own
from agent_rl.data.logs.interface import Format

FORMATS: tuple[Format, ...] = (
    own.FORMAT,
    chat.FORMAT,
    chat.LOOSE_MESSAGES,
)
