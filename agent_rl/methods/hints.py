"""The text that a teacher sees and its student does not: a skill, or a task's privileged text."""

from agent_rl.chat import Chat
from agent_rl.config import Config

_JOINING_TOKENS = 2
"""What the whitespace before a hint may add to it."""
_ROW_MULTIPLE = 128
"""Keeps the full row one that a TPU's attention kernel takes."""


def in_use(config: Config) -> bool:
    return config.method in ("skill_sd", "opsd")


def shown_to_actor(config: Config) -> bool:
    return in_use(config) and (config.teacher.acts or config.skills.in_student_prompt)


def pack_tokens(config: Config) -> int:
    """The teacher's micro-batch has room for a hint, so that what fits one of the student's fits it too."""
    room = -(-config.teacher.max_hint_tokens // _ROW_MULTIPLE) * _ROW_MULTIPLE
    return config.optimizer.pack_tokens + room * in_use(config)


def fitted(text: str, chat: Chat, config: Config) -> str:
    """As much of `text` as takes `teacher.max_hint_tokens`. The hint gives way, never the episode."""
    limit = config.teacher.max_hint_tokens - _JOINING_TOKENS
    while text and (tokens := len(chat.encode_text(f"{text}\n\n"))) > limit:
        text = text[: max(0, len(text) * limit // tokens)]
    return text
