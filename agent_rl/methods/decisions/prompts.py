"""A decision as a prompt: the state, the question, and each option with its letter."""

import functools
import json
import os
import string
from collections.abc import Iterable, Iterator

from agent_rl.chat import Chat
from agent_rl.episode import Decision
from agent_rl.errors import UsageError

LETTERS = string.ascii_uppercase + string.ascii_lowercase
INSTRUCTION = "Answer with the letter after the best option.\n"
_CACHED_TEXTS = 2**14


def option_text(option: str) -> str:
    """What comes before a letter. In this order, the letter's position has already seen its option."""
    ambiguous = "=" in option or not option.isprintable()  # It could pass for several options.
    return f" {json.dumps(option, ensure_ascii=False) if ambiguous else option}="


def _parts(decision: Decision) -> list[str]:
    return [INSTRUCTION, decision.state, f"\n{decision.question}", *map(option_text, decision.options)]


def quiz_text(decision: Decision, letters: str = LETTERS) -> str:
    """The usual multiple-choice layout, for a teacher that was not trained on a chooser's prompts."""
    options = (o if o.isprintable() else json.dumps(o, ensure_ascii=False) for o in decision.options)
    lines = "".join(f"{letter}. {option}\n" for letter, option in zip(letters, options, strict=False))
    question = f"What should the agent do next? {decision.question}"
    return f"{decision.state}\n\n{question}\n{lines}Answer with the letter of the best option."


def vocabulary_texts(decisions: Iterable[Decision]) -> Iterator[str]:
    """What a vocabulary from scratch is trained on."""
    return (part for decision in decisions for part in _parts(decision))


class Prompts:
    """The ids of prompts of at most `max_tokens`. The answer is the first token of the reply.

    Each part is encoded alone, so a letter is the same token in the prompt as in the answer.
    """

    def __init__(self, chat: Chat, name: str, max_tokens: int):
        self.max_tokens = max_tokens
        self._encode = functools.lru_cache(_CACHED_TEXTS)(chat.encode_text)
        encoded = {letter: chat.encode_text(letter) for letter in LETTERS}
        self._names = "".join(c for c, ids in encoded.items() if len(ids) == 1 and chat.decode(ids) == c)
        self.letters = [encoded[letter][0] for letter in self._names]
        """The letters that are one token each. A knockout makes up for any others."""
        if len(self.letters) < 2:
            raise UsageError(
                f"The tokenizer of {name} has no single tokens for the letters A to Z and a to z, so one "
                "forward pass cannot score options. Choose another model."
            )
        first, second = (chat.transcript().prompt([{"role": "user", "content": text}])[0] for text in "xy")
        self._head = os.path.commonprefix([first, second])  # type: ignore[type-var]
        self._tail = os.path.commonprefix([first[::-1], second[::-1]])[::-1]  # type: ignore[type-var]

    def ids(self, decision: Decision) -> list[int] | None:
        """None if the prompt is too long. There must be a letter for each option."""
        ids = [*self._head, *self._message(decision), *self._tail]
        return ids if len(ids) <= self.max_tokens else None

    def _message(self, decision: Decision) -> list[int]:
        instruction, state, question, *options = map(self._encode, _parts(decision))
        ids = [*instruction, *state, *question]
        for option, letter in zip(options, self.letters[: len(options)], strict=True):
            ids += [*option, letter]
        return ids


class QuizPrompts(Prompts):
    """The same for `quiz_text`."""

    def _message(self, decision: Decision) -> list[int]:
        return self._encode(quiz_text(decision, self._names))
