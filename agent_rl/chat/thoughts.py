"""How a chat template marks a thought."""

import os

from agent_rl.chat.replies import THOUGHT_TAGS, split_thought


class Thoughts:
    """The tags in a template's `source`. They are empty if it knows no thoughts."""

    def __init__(self, source: str):
        self._opening, self._closing = next(
            (tags for tags in THOUGHT_TAGS.items() if tags[1] in source), ("", "")
        )

    def opened_by(self, prompt: str) -> bool:
        """Qwen3.5 opens a thought in every prompt, and Gemma 4 only after a tool's result."""
        return bool(self._opening) and prompt.rstrip().endswith(self._opening)

    def held_by(self, text: str) -> bool:
        return bool(self._closing) and self._closing in text

    def split(self, prompt: str, reply: str) -> tuple[str | None, str]:
        """A reply's reasoning, or None if it has no thought, and the rest."""
        return split_thought(reply, self._opening, self.opened_by(prompt))

    def reply_in(self, whole: str, prompt: str) -> str:
        """What `whole` has in place of the reply to `prompt`, whose own thought it may leave out."""
        start, tag = len(os.path.commonprefix([whole, prompt])), prompt.rfind(self._opening)
        return whole[tag if 0 <= tag < start < tag + len(self._opening) else start :]

    def closed(self, reply: str, reasoning: str) -> str:
        """A reply that ends the thought which its prompt has opened."""
        return reply if self.held_by(reply) else f"{reasoning}\n{self._closing}\n\n{reply}"

    def continued(self, reply: str) -> str:
        """A reply that was rendered to open its own thought, for a prompt that has done so."""
        return reply.removeprefix(self._opening).lstrip() if self.held_by(reply) else self._closing + reply
