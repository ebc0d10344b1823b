"""The text of a growing conversation, at the cost of its new messages.

An exchange is a reply with the messages that answer it. For a local template (see `locality.py`), new
exchanges change the text of the whole conversation just as they change that of an excerpt: the opening, the
exchange with the last user message, and the last one. So only the excerpt is rendered, before and after.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence

from agent_rl.chat.template import Template
from agent_rl.episode import Message, Tool

_SPARE_MESSAGES = 4
"""An excerpt may grow by so many before it is cut down, which takes a rendering of its own."""


@dataclasses.dataclass(frozen=True)
class Rendering:
    """Shaped messages and their prompt. It starts without any."""

    template: Template
    listed: str | Sequence[Tool]
    shaped: Sequence[Message] = ()
    text: str = ""
    _starts: Sequence[int] = ()
    """Where each exchange starts."""
    _query: int | None = None
    """The last exchange with a user message."""
    _regular: bool = True
    """Whether `Template.prompt` reshapes each exchange without regard to the others."""
    _excerpt: tuple[Sequence[int], str] = ((), "")
    """The indexes of the messages that were last rendered, and their text."""

    def changed(self, kept: int, new: Sequence[Message]) -> "Rendering":
        """With the first `kept` messages, and then `new`."""
        if kept and not (kept == len(self.shaped) and new and new[0]["role"] == "assistant"):
            return Rendering(self.template, self.listed).changed(0, [*self.shaped[:kept], *new])
        shaped = [*self.shaped[:kept], *new]
        starts = [index for index in range(kept, len(shaped)) if shaped[index]["role"] == "assistant"]
        exchanges = [shaped[start:stop] for start, stop in itertools.pairwise([*starts, len(shaped)])]
        opening = new[: starts[0]] if starts else new
        regular = (self._regular if kept else any(message["role"] == "user" for message in opening)) and (
            all(len(exchange) > 1 for exchange in exchanges)
            and all(message["role"] != "system" for message in new[1:])
        )
        earlier = self._starts if kept else ()
        queries = [
            number
            for number, exchange in enumerate(exchanges, len(earlier))
            if any(message["role"] == "user" for message in self.template.with_roles(exchange))
        ]
        shown = self._needed(bool(queries)) if kept and regular else range(kept)
        if len(shown) == kept:
            text = self.template.prompt(shaped, self.listed)
            excerpt: tuple[Sequence[int], str] = range(len(shaped)), text
        else:
            text, excerpt = self._spliced(shaped, shown)
        query = queries[-1] if queries else self._query if kept else None
        return Rendering(
            self.template, self.listed, shaped, text, [*earlier, *starts], query, regular, excerpt
        )

    def _needed(self, new_query: bool) -> Sequence[int]:
        """The indexes of the present messages that must be rendered with the new ones."""
        count, starts, rendered = len(self.shaped), self._starts, self._excerpt[0]
        if len(starts) <= _SPARE_MESSAGES // 2 or (leading := self.template.leading_exchanges) is None:
            return range(count)
        needed = {*range(starts[leading]), *range(starts[-1], count)}
        if new_query:  # Every message since the last one moves from after it to before it.
            needed.update(range(0 if self._query is None else starts[self._query], count))
        elif self._query is not None and self._query + 1 < len(starts):
            needed.update(range(starts[self._query], starts[self._query + 1]))
        if len(rendered) <= len(needed) + _SPARE_MESSAGES and needed.issubset(rendered):
            return rendered
        return sorted(needed)

    def _spliced(
        self, shaped: Sequence[Message], shown: Sequence[int]
    ) -> tuple[str, tuple[Sequence[int], str]]:
        """The text of `shaped`, by the change in that of the messages `shown`, and the new excerpt."""
        rendered, before = self._excerpt
        if shown is not rendered:
            before = self.template.prompt([shaped[index] for index in shown], self.listed)
        shown = [*shown, *range(len(self.shaped), len(shaped))]
        after = self.template.prompt([shaped[index] for index in shown], self.listed)
        same = len(before)
        if not after.startswith(before):
            same = bisect.bisect(range(same), False, key=lambda end: not after.startswith(before[: end + 1]))
        return self.text[: len(self.text) - len(before) + same] + after[same:], (shown, after)
