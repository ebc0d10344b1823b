"""Draws the desk's tasks.

A task's data holds the `request`, the `records` by id and the `goals`. A goal names a `tool`, the `id` of
its record, the `value` of its second argument, and the order id that the request `quoted`, if any.
"""

import itertools
import random
import zlib
from typing import Any

from agent_rl.envs.desk.catalogue import LEVELS, OWNER, WRITES, Level
from agent_rl.episode import Task
from agent_rl.errors import unknown

SIZES = {"train": 2000, "validation": 128, "test": 256, "shifted": 256}
_LOCKED, _QUOTED, _MISTYPED = 0.4, 0.25, 0.4

_NAMES = (  # noqa: SIM905
    "Ann Ben Dan Sam Tom Tim Jim Joe Bob Max Mark Paul John Mary Jane Jack Alex Adam Anna Carl David Emma "
    "Eric Frank George Henry James Lee Lucy Luke Maria Mike Peter Rose Sarah Ali"
).split()
_SHIFTED_NAMES = "Omar Priya Chen Ines Kofi Yuki Lars Nadia Pablo Zara Ivan Mei".split()  # noqa: SIM905
_ITEMS = "lamp chair kettle rug clock radio mirror tent".split()  # noqa: SIM905

# How a request names an order: without its id, and with it.
_MENTIONS = (
    ("{name}'s {order}", "{name}'s {order} {id}"),
    ("the {order} for {name}", "{order} {id} for {name}"),
)
_SHIFTED_MENTIONS = (("the {order} that {name} placed", "the {order} that {name} placed (number {id})"),)

Records = dict[str, dict[str, Any]]


def _bucket(count: int, *parts: str) -> int:
    return zlib.crc32(" ".join(parts).encode()) % count


def _intents(rng: random.Random, level: Level, shifted: bool) -> list[str]:
    """A quarter of the pairs of intents occur only in the shifted split, and each of its tasks has one."""
    if max(level.requests) == 1:
        return [rng.choice(level.writes)]
    count = rng.choice([count for count in level.requests if count > 1 or not shifted])
    while True:
        intents = rng.sample(level.writes, count)
        if any(_bucket(4, *pair) == 0 for pair in itertools.combinations(sorted(intents), 2)) == shifted:
            return intents


def _records(rng: random.Random, level: Level, names: list[str], split: str) -> Records:
    """A customer and an order id go together in one split only, so no answer can be learnt by heart."""
    records: Records = {}
    home = list(SIZES).index(split)
    for name in names:
        for item in rng.sample(_ITEMS, level.orders_each):
            ids = {"customer": name}
            for kind in level.kinds:
                number = str(rng.randrange(100, 1000))
                while number in records or (kind == "order" and _bucket(len(SIZES), name, number) != home):
                    number = str(rng.randrange(100, 1000))
                ids[kind] = number
                records[number] = {"kind": kind, "owner": ids[OWNER[kind]], "locked": rng.random() < _LOCKED}
            if level.orders_each > 1:
                records[ids["order"]]["item"] = item
    return records


def _mistype(rng: random.Random, number: str, records: Records) -> str:
    """Changes one digit. The result names no record, so using it is an error and never a wrong write."""
    near = (number[:i] + digit + number[i + 1 :] for i in range(3) for digit in "0123456789")
    return rng.choice([typo for typo in near if typo[0] != "0" and typo not in records])


def _owned(records: Records, kind: str, owner: str) -> list[str]:
    return [key for key, record in records.items() if (record["kind"], record["owner"]) == (kind, owner)]


def _record_under(records: Records, order: str, kind: str) -> str:
    return order if kind == "order" else _owned(records, kind, _record_under(records, order, OWNER[kind]))[0]


def _draw(rng: random.Random, level: Level, split: str, task_id: str) -> Task:
    shifted = split == "shifted"
    intents = _intents(rng, level, shifted)
    names = rng.sample(_SHIFTED_NAMES if shifted else _NAMES, len(intents) + 2)
    records = _records(rng, level, names, split)
    sentences, goals, answers = [], [], []
    for intent, name in zip(intents, names, strict=False):
        write = WRITES[intent]
        order = rng.choice(_owned(records, "order", name))
        quoted = None
        if rng.random() < _QUOTED:
            quoted = _mistype(rng, order, records) if rng.random() < _MISTYPED else order
        mention = rng.choice(_SHIFTED_MENTIONS if shifted else _MENTIONS)[quoted is not None].format(
            name=name, id=quoted, order=f"{records[order].get('item', '')} order".strip()
        )
        value = rng.choice(write.argument.values) if write.argument else None
        sentences.append(rng.choice(write.shifted if shifted else write.wordings).format(mention, value))
        target = _record_under(records, order, write.kind)
        goals.append({"tool": intent, "id": target, "value": value, "quoted": quoted})
        if records[target]["locked"]:
            answers.append(f'unlock_{write.kind}("{target}")')
        answers.append(f'{intent}("{target}", "{value}")' if value else f'{intent}("{target}")')
    data = {"request": " ".join(sentences), "records": records, "goals": goals}
    return Task(task_id, data, family=intents[0], privileged=", ".join(answers))


def generate(level: str, split: str) -> list[Task]:
    """The tasks of one split: the same on every call."""
    if split not in SIZES:
        raise unknown("desk split", split, SIZES)
    rng = random.Random(f"{level} {split}")
    return [_draw(rng, LEVELS[level], split, f"{level}-{split}-{index}") for index in range(SIZES[split])]
