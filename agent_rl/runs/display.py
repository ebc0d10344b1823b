"""What a person sees of a run in a terminal or a notebook."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from agent_rl import hosts
from agent_rl.analysis.comparison import COLUMNS, DECISION_COLUMNS
from agent_rl.analysis.statistics import COSTS, reward_columns
from agent_rl.episode import Action, Episode
from agent_rl.rollout.environments import Environments
from agent_rl.text import printable

_MESSAGES, _CHARS = 14, 160
_SECONDS_BETWEEN_LINES = 10.0


def _text(text: str, style: str = "") -> Text:
    """Neither markup nor a terminal's escape codes work in it."""
    return Text(printable(text), style)


def _cell(row: dict[str, Any], key: str) -> str:
    if row.get(key) is None:
        return "-"
    if key in COSTS:
        return f"{row[key]:.2f}"
    if key.startswith("reward"):
        bounds = [f"{end:z.3g}" for end in row.get(f"{key}_interval") or ()]
        return f"{row[key]:z.4g}" + (f" ({' to '.join(bounds)})" if bounds else "")
    low, high = row[f"{key}_interval"]
    return f"{100 * row[key]:.0f} ({100 * low:.0f}-{100 * high:.0f})"


def score(row: dict[str, Any]) -> str:
    """An evaluation's row in a few words."""
    if row["success"] is None:
        return "no episode could be scored"
    parts = [f"success {row['success']:.0%}"]
    parts += [f"{key.removeprefix('reward/')} {row[key]:.3f}" for key in reward_columns(row)]
    if cut := row.get("truncated_replies"):
        parts.append(f"{cut:.1%} of replies cut short")
    return ", ".join(parts)


class Display:
    """A progress bar where the output can be redrawn, and a line a step where it cannot."""

    def __init__(self, stderr: bool = False) -> None:
        self._console = Console(stderr=stderr, quiet=not hosts.is_first(), highlight=False)
        self._live = self._console.is_terminal or self._console.is_jupyter
        self._bar: progress.Progress | None = None
        self._warned: set[str] = set()

    def say(self, text: str, style: str = "") -> None:
        self._console.print(_text(text, style), soft_wrap=True)

    def warn(self, kind: str, text: str) -> None:
        """Each kind of warning is given once in a stage. The metrics have the rest."""
        if kind not in self._warned:
            self._warned.add(kind)
            self.say(f"Warning: {text}", "yellow")

    @contextlib.contextmanager
    def stage(self, name: str, done: int, steps: int) -> Iterator[None]:
        self._warned.clear()
        with self._bars(transient=False) as bars:
            bars.add_task(name, total=steps, completed=done, status="")
            yield

    @contextlib.contextmanager
    def playing(self, title: str, envs: Environments) -> Iterator[None]:
        """Shows how many of the episodes that `envs` plays meanwhile have ended."""
        start = said = time.monotonic()

        def show(done: int, total: int) -> None:
            nonlocal said
            bars.update(task, completed=done, total=total)
            if not self._live and time.monotonic() - said >= _SECONDS_BETWEEN_LINES:
                said = time.monotonic()
                self.say(f"{title} {done}/{total} episodes  {said - start:.0f} s")

        with contextlib.nullcontext(self._bar) if self._bar else self._bars(transient=True) as bars:
            task = bars.add_task(title, total=None, status="episodes")
            try:
                with envs.watched(show):
                    yield
            finally:
                bars.remove_task(task)

    @contextlib.contextmanager
    def _bars(self, transient: bool) -> Iterator[progress.Progress]:
        columns = (progress.BarColumn(24), progress.MofNCompleteColumn(), "{task.fields[status]}")
        self._bar = progress.Progress(
            "{task.description}",
            *columns,
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            speed_estimate_period=3600,
            refresh_per_second=1,
            disable=not self._live,
            transient=transient,
        )
        try:
            with self._bar if self._live else contextlib.nullcontext():
                yield self._bar
        finally:
            self._bar = None

    def step(self, row: dict[str, Any]) -> None:
        assert self._bar
        shown = ("reward", "success") if row.get("reward") is not None else ("loss",)
        status = "  ".join(f"{key} {row[key]:.3f}" for key in shown)
        task = self._bar.tasks[0]
        self._bar.update(task.id, completed=row["step"], status=status)
        if not self._live:
            left = "" if task.time_remaining is None else f"  {task.time_remaining:.0f} s left"
            self.say(f"{row['stage']} {row['step']}/{task.total:.0f}  {status}{left}")

    def tested(self, rows: Sequence[dict[str, Any]]) -> None:
        for row in rows:
            how = f"at temperature {row['temperature']:g}" if row["temperature"] else "greedy"
            self.say(f"Test of {row['stage']}, {how}: {score(row)}")

    def results(self, title: str, rows: Sequence[dict[str, Any]]) -> None:
        decides = any("executor_calls" in row for row in rows)
        self._table(title, DECISION_COLUMNS if decides else COLUMNS, rows)
        self._table("Their mean reward", reward_columns(key for row in rows for key in row), rows)

    def _table(self, title: str, columns: dict[str, str], rows: Sequence[dict[str, Any]]) -> None:
        table = Table(title=_text(title), title_justify="left", box=box.SIMPLE_HEAD)
        table.add_column("Stage")
        for header in ("Step", "Temp.", *columns.values()):
            table.add_column(_text(header), justify="right")
        for row in rows:
            cells = (_cell(row, key) for key in columns)
            table.add_row(row["stage"], str(row["step"]), f"{row['temperature']:g}", *cells)
        self._console.print(table)

    def episode(self, title: str, episode: Episode) -> None:
        outcome = "solved" if episode.success else f"not solved, {episode.end}"
        self.say(f"\n{title} ({outcome})", "bold")
        messages = [message for message in episode.messages if message["role"] != "system"]
        for message in messages[:_MESSAGES]:
            action = Action.from_message(message)
            text = " ".join(" ".join([action.text, *map(str, action.calls)]).split())
            text = text if len(text) <= _CHARS else text[:_CHARS] + "..."
            self.say(f"  {message['role']:>9}: {text}", "cyan" if message["role"] == "assistant" else "")
        if len(messages) > _MESSAGES:
            self.say(f"  ... and {len(messages) - _MESSAGES} more messages")
