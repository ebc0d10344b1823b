"""The writer that needs no model: it composes a skill from an episode's own calls, errors and outcome."""

import itertools
import re
from collections.abc import Iterator

from agent_rl.episode import Action, End, Episode

_ERROR = re.compile(r"\W*(\w*error|\w*exception|traceback|invalid|failed|execution failed)\b", re.IGNORECASE)
_MOST_STEPS, _MOST_MISTAKES, _LONGEST_QUOTE = 40, 3, 100
_ENDS = {End.TURN_CAP: "Ran out of turns.", End.TOKEN_CAP: "Ran out of tokens."}


def _quote(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 3] + "..."


def _steps(episode: Episode, arguments: bool) -> Iterator[tuple[str, str | None]]:
    """What was done at each step, and what went wrong with it if anything did."""
    last = None
    for action, answers in episode.exchanges():
        done = [(str(c), str(c) if arguments or c.error else c.name, c.error) for c in action.calls]
        # A harness never sends the result of its last call, so nobody knows whether that one worked.
        done = [call for index, call in enumerate(done) if index < len(answers) or call[2]]
        if not episode.tools and not action.calls:
            done = [(action.text, action.text, None)]
        for (exact, shown, malformed), answer in zip(done, [*answers, *[""] * len(done)], strict=False):
            if malformed or _ERROR.match(answer):
                yield _quote(shown), f'gave "{_quote(answer or malformed or "").rstrip(".")}"'
            else:
                yield _quote(shown), "was repeated to no effect" if (exact, answer) == last else None
            last = exact, answer


def erring_turns(episode: Episode) -> list[bool]:
    """For each turn, whether it had a malformed call or was answered with an error."""
    return [
        any(call.error for call in action.calls) or any(map(_ERROR.match, answers))
        for action, answers in episode.exchanges()
    ]


def shown(action: Action) -> str:
    """An action as a workflow lists it."""
    return ", ".join(_quote(str(call)) for call in action.calls) or _quote(action.text)


def is_error_free(episode: Episode) -> bool:
    """Whether nothing went wrong: no error, no malformed call, and no repeat without effect."""
    return not episode.failed and not any(fault for _, fault in _steps(episode, arguments=True))


def write(episode: Episode, arguments: bool = True) -> dict[str, str]:
    """A skill's fields. Without `arguments` it names only tools, so that it suits a task's whole family."""
    steps = list(_steps(episode, arguments))
    worked = [done for done, fault in steps if not fault][:_MOST_STEPS]
    mistakes: dict[str, str] = {}
    for (done, fault), (following, failed_too) in itertools.pairwise([*steps, ("", "the end")]):
        if fault:
            cure = "" if failed_too else f", then {following} worked"
            mistakes[f"{done} {fault}"] = f"{done} {fault}{cure}."
    notes = list(mistakes.values())[:_MOST_MISTAKES]
    if not episode.success:
        notes.append(_ENDS.get(episode.end, "Ended before the task was solved."))
    return {
        "success_analysis": "Solved." if episode.success else f"{episode.completion:.0%} of the task.",
        "mistake_analysis": " ".join(notes),
        "golden_workflow": ", ".join(worked) if episode.success or episode.completion > 0 else "",
    }
