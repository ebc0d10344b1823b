"""Finds where an agent repeats itself: the same action, a short cycle of actions, or a span of text."""

import dataclasses
import itertools
import json
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from agent_rl.episode import Action, Episode, Message

MIN_REPEATS = 4
MAX_CYCLE = 3
MIN_TEXT_LOOP_CHARACTERS = 60
WORST_LOOPS = 10
_COMMANDS = (
    ("```", "```"), ("<function=", "</function>"), ("<command>", "</command>"),
    ("<mswea_bash_command>", "</mswea_bash_command>"),
)  # fmt: skip
_DECODER = json.JSONDecoder()


@dataclasses.dataclass(frozen=True)
class Span:
    """A call loop or a cycle. A viewer can hide `messages[fold:stop]`, which only repeat."""

    actions: tuple[str, ...]
    """What is repeated: one action in a call loop, two or three in a cycle."""
    repeats: int
    start: int
    fold: int
    stop: int


@dataclasses.dataclass(frozen=True)
class TextLoop:
    """`text[start:stop]` is the same `period` characters over and over."""

    start: int
    stop: int
    period: int


@dataclasses.dataclass(frozen=True)
class Loops:
    """The repetition in one episode."""

    longest_run: int
    """The most identical actions in a row: 1 if none repeats, 0 if the agent never acted."""
    spans: tuple[Span, ...]
    text_loops: tuple[int, ...]
    """The index of each message that has a text loop."""

    @property
    def looped(self) -> bool:
        """Whether there is a call loop. Cycles and text loops are counted separately."""
        return self.longest_run >= MIN_REPEATS

    @property
    def cycled(self) -> bool:
        return any(len(span.actions) > 1 for span in self.spans)

    @property
    def text_looped(self) -> bool:
        return bool(self.text_loops)


class _Move(NamedTuple):
    """One call, or one reply without calls. It and its answers are `messages[start:stop]`."""

    action: dict[str, Any] | str
    key: tuple[object, ...]
    start: int
    stop: int


def find_loops(messages: Sequence[Message], *, same_observation: bool = False) -> Loops:
    """The loops in a conversation.

    Calls are identical if tool and arguments are, whatever the key order or spacing. A reply without calls
    repeats only if its observation does too, since four moves to the left can all be good ones. If it ends
    with a command in a block, the words before that do not count.
    `same_observation` holds calls to that rule as well.
    """
    replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    moves: list[_Move] = []
    text_loops = []
    for start, stop in itertools.pairwise([*replies, len(messages)]):
        reply, answers = messages[start], [message.get("content") for message in messages[start + 1 : stop]]
        text, calls = reply.get("content") or "", reply.get("tool_calls") or ()
        texts = [text, reply.get("reasoning_content")]
        if not calls:
            command = _command(text.strip())
            moves.append(_Move(command, (command.split(), answers), start, stop))
        for index, call in enumerate(calls):
            answer = answers[index] if len(answers) == len(calls) else answers
            raw = call["function"]["arguments"]
            if (arguments := _object(raw)) is None:
                texts.append(raw)
            key = (call["function"]["name"], "".join(raw.split()) if arguments is None else arguments)
            moves.append(_Move(call, (*key, answer) if same_observation else key, start, stop))
        if any(map(find_text_loop, filter(None, texts))):
            text_loops.append(start)
    keys = [move.key for move in moves]
    longest_run = max((len(list(run)) for _, run in itertools.groupby(keys)), default=0)
    periods = range(1, min(MAX_CYCLE, len(moves) // MIN_REPEATS) + 1)
    spans = [span for period in periods for span in _spans(moves, keys, period)]
    return Loops(longest_run, tuple(sorted(spans, key=lambda span: span.start)), tuple(text_loops))


def _command(text: str) -> str:
    """A reply that ends with a block of code or a tagged command, from the first such on. Else all of it."""
    for opening, closing in _COMMANDS:
        if text.endswith(closing) and (start := text.find(opening, 0, -len(closing))) >= 0:
            return text[start:]
    return text


def _object(raw: str) -> dict[str, Any] | None:
    """A call's arguments, unless it is malformed. Making each reply an `Action` would take twice as long."""
    raw = raw.strip() if raw else "{}"
    try:
        value, end = _DECODER.raw_decode(raw)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) and end == len(raw) else None


def _shown(action: dict[str, Any] | str) -> str:
    return action if isinstance(action, str) else str(Action.from_message({"tool_calls": [action]}).calls[0])


def count_loops(episodes: Iterable[Episode], *, same_observation: bool = False) -> dict[str, Any]:
    """How many of a stream of episodes loop, and the worst loops among them, as a JSON object."""
    total = looped = cycled = text_looped = longest_run = 0
    worst: list[dict[str, Any]] = []
    for episode in episodes:
        loops = find_loops(episode.messages, same_observation=same_observation)
        total += 1
        looped += loops.looped
        cycled += loops.cycled
        text_looped += loops.text_looped
        longest_run = max(longest_run, loops.longest_run)
        if loops.spans:
            span = max(loops.spans, key=lambda span: span.repeats)
            action = " -> ".join(span.actions)[:120]
            worst.append({"task": episode.task.id, "repeats": span.repeats, "action": action})
            worst = sorted(worst, key=lambda loop: -loop["repeats"])[:WORST_LOOPS]
    return {
        "episodes": total,
        "looped": looped,
        "loop_rate": looped / max(total, 1),
        "cycled": cycled,
        "cycle_rate": cycled / max(total, 1),
        "text_looped": text_looped,
        "text_loop_rate": text_looped / max(total, 1),
        "longest_run": longest_run,
        "worst": worst,
    }


def _spans(moves: Sequence[_Move], keys: Sequence[object], period: int) -> Iterator[Span]:
    """Each stretch in which the same `period` moves come round at least `MIN_REPEATS` times."""
    first = 0
    for echoed, stretch in itertools.groupby(map(operator.eq, keys, keys[period:])):
        length = len(list(stretch))
        repeats, unit = length // period + 1, moves[first : first + period]
        if echoed and repeats >= MIN_REPEATS:
            is_call_loop = all(move.key == unit[0].key for move in unit)
            if is_call_loop == (period == 1):
                last = moves[first + repeats * period - 1]
                actions = tuple(_shown(move.action) for move in unit)
                yield Span(actions, repeats, unit[0].start, unit[-1].stop, last.stop)
        first += length


def find_text_loop(text: str) -> TextLoop | None:
    """A span that comes four or more times in a row over at least 60 characters, if there is one.

    A regular expression would take quadratic time. Instead, periods of up to 15, 30, 60, ... characters
    are tried in turn. A sample of that size is taken often enough that one must fall inside any loop,
    where its next occurrence gives the period.
    """
    size = MIN_TEXT_LOOP_CHARACTERS // MIN_REPEATS
    shortest_period = size
    while shortest_period * MIN_REPEATS <= len(text):
        stride = (MIN_REPEATS - 1) * shortest_period - size + 1
        last_start = len(text) - MIN_REPEATS * shortest_period
        for at in range(stride - 1, last_start + stride, stride):
            again = text.find(text[at : at + size], at + 1, at + 2 * size)
            if again > 0:
                loop = _extend(text, at, again - at)
                if loop.stop - loop.start >= max(MIN_TEXT_LOOP_CHARACTERS, MIN_REPEATS * loop.period):
                    return loop
        shortest_period, size = size + 1, 2 * size
    return None


def _extend(text: str, at: int, period: int) -> TextLoop:
    """The longest stretch around `at` that has this period."""
    start, stop = at, at + period
    while start > 0 and text[start - 1] == text[start - 1 + period]:
        start -= 1
    while stop < len(text) and text[stop] == text[stop - period]:
        stop += 1
    return TextLoop(start, stop, period)
