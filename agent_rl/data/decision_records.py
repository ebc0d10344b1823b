"""Files of decisions: JSON Lines or Parquet with the fields of `Decision`."""

import json
import math
import typing
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from etils import epath

from agent_rl.data import records
from agent_rl.episode import Actor, Decision
from agent_rl.errors import UsageError
from agent_rl.text import storable
from agent_rl.versions import check_version, stamped

WHICH_TOOL = "Which tool?"
MAX_DECISIONS = 1_000_000
_ROUNDING = 0.02
"""How far from 1 probabilities may sum. People round them."""
_WORDS: dict[str, dict[str, Any]] = {
    "label_source": {word: word for word in ("answer-key", "model-labelled")},
    "actor": {word: word for word in typing.get_args(Actor)},
    "after_mistake": {"true": True, "false": False, "1": True, "0": False},
}


def spelled(value: Any) -> str:
    """A value as an option shows it."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def to_line(decision: Decision) -> str:
    return json.dumps(stamped(vars(decision))) + "\n"


def read(name: epath.PathLike, needs: Iterable[str] = ("gold",)) -> list[Decision]:
    """All records of a file. The first bad one, or one without what is needed, is refused with its line."""
    path = epath.Path(name).expanduser()
    if not path.exists() or path.is_dir():
        raise UsageError(f"There is no file of decisions {name}. Write one with agent-rl collect.")

    def refuse(message: str) -> NoReturn:
        raise UsageError(f"{message}. Mend or delete that record.")

    decisions = []
    for line, record in records.read(path, refuse):
        try:
            decisions.append(_parse(record, needs))
        except UsageError as error:
            raise UsageError(f"{path}:{line}: {error}") from None
        except ValueError as error:
            refuse(f"{path}:{line}: {error}")
        if len(decisions) > MAX_DECISIONS:
            raise UsageError(f"{name} has more than {MAX_DECISIONS:,} decisions. Use a part of it.")
    if not decisions:
        raise UsageError(f"{name} has no decisions.")
    return decisions


def checked_options(options: Any) -> list[str]:
    """Raises a plain `ValueError`, for the caller to say where."""
    if options is None or (isinstance(options, list | tuple) and not options):
        raise ValueError("it has no options")
    if not isinstance(options, list | tuple):
        raise ValueError(f"options must be a list, not {options!r:.80}")
    texts = [_option("an option", option) for option in options]
    if len(set(texts)) < len(texts):
        raise ValueError(f"the option {next(t for t in texts if texts.count(t) > 1)!r:.80} is there twice")
    return texts


def _option(what: str, value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError(f"{what} must be text or a number, not {value!r:.80}")
    return storable(spelled(value))


def _parse(record: Any, needs: Iterable[str]) -> Decision:
    if not isinstance(record, dict):
        raise ValueError("a decision must be an object with state, question, options and gold")
    given = {key.strip().lower(): value for key, value in record.items() if value is not None}
    check_version(given.get("format_version"), "The record")
    options = checked_options(given.get("options"))
    for name in ("state", *needs):
        if name not in given:
            raise ValueError(f"it has no {name}")
    texts = given["state"], given.get("question", WHICH_TOOL)
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("its state and its question must be text")
    state, question = map(storable, texts)
    values: dict[str, Any] = {"task_id": spelled(given["task_id"]) if given.get("task_id", "") != "" else ""}
    for name in given.keys() & {"gold", "answer"}:
        values[name] = _option(name, given[name])
        if values[name] not in options:
            raise ValueError(f"its {name}, {values[name]!r:.80}, is not among its options {options!r:.200}")
    for name in given.keys() & {"teacher", "probabilities"}:
        values[name] = _probabilities(name, given[name], options)
    for name, meanings in _WORDS.items():
        if given.get(name, "") != "":
            word = spelled(given[name]).strip().lower()
            if word not in meanings:
                raise ValueError(f"{name} must be one of {', '.join(meanings)}, not {given[name]!r:.80}")
            values[name] = meanings[word]
    for name in given.keys() & {"sibling", "turn"}:
        if not (text := spelled(given[name]).strip()).isdecimal():
            raise ValueError(f"{name} must be a whole number, not {given[name]!r:.80}")
        values[name] = int(text)
    return Decision(state, question, options, **values)


def _probabilities(name: str, values: Any, options: list[str]) -> list[float]:
    """From a list in the options' order, or from an object in which an absent option has 0."""
    if isinstance(values, Mapping):
        values = {key: value for key, value in values.items() if value is not None}  # Arrow adds nulls.
        if stray := [key for key in values if key not in options]:
            raise ValueError(f"{name} has a probability for {stray[0]!r:.80}, which is not among its options")
        values = [values.get(option, 0) for option in options]
    if not isinstance(values, list) or len(values) != len(options):
        raise ValueError(
            f"{name} must have a probability for each of its {len(options)} options, not {values!r:.80}"
        )
    if not all(type(value) in (int, float) and 0 <= value <= 1 for value in values):
        raise ValueError(f"the probabilities in {name} must be numbers from 0 to 1, not {values!r:.80}")
    if abs(math.fsum(values) - 1) > _ROUNDING + 1e-9:
        raise ValueError(f"the probabilities in {name} sum to {math.fsum(values):.3g}, not to 1")
    return [float(value) for value in values]
