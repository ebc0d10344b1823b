"""Usage: agent-rl preview [--config=NAME_OR_FILE] [--config.sft.data=FILE] [--config.KEY=VALUE ...]

Prints episodes of sft.data, or else the expert's, in the model's chat template with the target tokens marked.
Then it counts what was skipped, cut or masked. It loads the tokenizer, and no weights.
"""

import collections
import contextlib
import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from absl import flags as absl_flags

from agent_rl import presets
from agent_rl.errors import UsageError
from agent_rl.text import printable

if TYPE_CHECKING:
    from agent_rl.methods.sft.preview import Preview
    from agent_rl.runs.targets import Marked

_OPEN, _CLOSE = "⟦", "⟧"
_SPELLED = {ord(mark): ascii(mark)[1:-1] for mark in (_OPEN, _CLOSE)}  # So that no text can pose as a target.
_PLACE = re.compile(r"(.*?(?::|, item )\d+): (.*)", re.DOTALL)
_NAMED_CAUSES = 10


def define(flags: absl_flags.FlagValues) -> None:
    names = ", ".join(presets.preset_files())
    absl_flags.DEFINE_string("config", None, f"A config file, or a preset: {names}.", flag_values=flags)
    absl_flags.DEFINE_integer("episodes", 3, "How many to print.", lower_bound=0, flag_values=flags)
    absl_flags.DEFINE_integer(
        "count", 1000, "How many episodes of sft.data to tokenise for the counts.", 1, flag_values=flags
    )


def run(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> None:
    if not flags.config and not arguments:
        raise UsageError("Name a config: agent-rl preview --config=quickstart --config.sft.data=logs.jsonl.")
    config = presets.resolve(flags.config or {}, arguments)
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # A run may be using the accelerator.
    from agent_rl.methods.sft.preview import Preview  # Importing JAX takes seconds.

    with contextlib.ExitStack() as stack:
        preview = Preview(config, stack)
        try:
            _print(preview, flags.episodes, flags.count)
        except BrokenPipeError:  # As with `| head`. Python flushes once more when it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print(preview: "Preview", shown: int, counted: int) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    print(f"Targets stand between {_OPEN} and {_CLOSE}. The rest is context.\n")
    for episode in preview.episodes(shown, counted):
        print(*_episode_lines(episode, colour), sep="\n", end="\n\n", flush=True)
    for count, text in _counts(preview):
        print(f"{count:>9,}  {' '.join(printable(text).split())}", flush=True)


def _episode_lines(episode: "Marked", colour: bool) -> Iterator[str]:
    on, off = ("\x1b[32m", "\x1b[0m") if colour else ("", "")
    yield f"=== {episode.task!r}: {episode.targets:,} of {episode.tokens:,} tokens are targets"
    for index, segment in enumerate(episode.segments):
        if index:
            repeat = f", with the first {segment.repeated:,} tokens of the last" if segment.repeated else ""
            yield f"--- A new sequence starts here{repeat}"
        runs = ((printable(text).translate(_SPELLED), is_target) for text, is_target in segment.runs)
        yield "".join(f"{on}{_OPEN}{text}{_CLOSE}{off}" if is_target else text for text, is_target in runs)


def _counts(preview: "Preview") -> Iterator[tuple[int, str]]:
    tally = preview.tally
    yield len(tally.faults), "bad lines skipped"
    places = collections.defaultdict(list)
    for fault in tally.faults:
        place, cause = match.groups() if (match := _PLACE.fullmatch(fault)) else ("", fault)
        places[cause].append(place)
    for cause in sorted(places, key=lambda cause: -len(places[cause]))[:_NAMED_CAUSES]:
        yield len(places[cause]), _detail(cause, places[cause][0])
    yield tally.episodes, "episodes read"
    for title, counter in (("episodes skipped", tally.skipped), ("replies masked", tally.masked)):
        yield counter.total(), title
        for cause, count in counter.most_common():
            yield count, _detail(cause, tally.first.get(cause))
    left = tally.episodes - tally.skipped.total() - preview.tokenized
    yield (
        preview.tokenized,
        "episodes tokenised" + (f"; a higher --count takes {left:,} more" if left else ""),
    )
    for text, count in preview.lost.most_common(_NAMED_CAUSES):
        yield count, f"- {text}"
    yield preview.taught, "of them are taught"
    yield preview.targets, f"of their {preview.tokens:,} tokens are targets"


def _detail(cause: str, first: str | None) -> str:
    return f"- {cause} (first in {first})" if first else f"- {cause}"
