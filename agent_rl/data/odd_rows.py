"""Finds the rows that a spreadsheet has beside its data: totals, and units below the header."""

import math
import re
from collections.abc import Iterator, Sequence

_NUMBER = re.compile(r"[-+−(]?[$€£¥]?\s?\d[\d.,'\s]*(e[-+]?\d+)?\s?[%$€£¥)]?", re.IGNORECASE)
_TOTAL = re.compile(
    r"((grand |sub-? ?)?total[es]?|sum(me|a)?|gesamt\w*|average|mean|合计|合計|总计|итого)\W*(\(?\d+.*)?",
    re.IGNORECASE,
)
_UNIT = re.compile(r"[(\[].{1,20}[)\]]|\D.{0,11}")


def find(rows: Sequence[dict[str, str]]) -> Iterator[tuple[int, str]]:
    """The index of each such row, with what it seems to hold."""
    if len(rows) < 2:
        return
    if _has_units(rows[0], rows[1:]):
        yield 0, "units"
    for index, row in enumerate(rows):
        if _TOTAL.fullmatch(next(filter(None, row.values()), "")):
            label, *others = filter(None, row.values())
            if all(map(_NUMBER.fullmatch, others)) and (not all(row.values()) or index == len(rows) - 1):
                yield index, "totals"
        elif index == len(rows) - 1 > 1 and not all(row.values()) and _adds_up(row, rows[:-1]):
            yield index, "totals"


def _has_units(first: dict[str, str], rest: Sequence[dict[str, str]]) -> bool:
    """Whether it has short words above columns of numbers, and nothing but blanks or such words elsewhere."""
    filled = {name: cell for name, cell in first.items() if cell}
    counted = [name for name in filled if all(_NUMBER.fullmatch(row[name] or "0") for row in rest)]
    is_sparse = len(filled) < len(first) or len(counted) == len(filled) or len(counted) > 1
    is_short = all(_UNIT.fullmatch(cell) and not _NUMBER.fullmatch(cell) for cell in filled.values())
    return is_short and is_sparse and any(row[name] for name in counted for row in rest)


def _adds_up(last: dict[str, str], above: Sequence[dict[str, str]]) -> bool:
    """Whether each of its cells is the sum of its column, or is one label."""
    sums = []
    for name in filter(last.get, last):
        try:
            sums.append(math.isclose(float(last[name]), sum(float(row[name] or 0) for row in above)))
        except ValueError:
            continue
    return bool(sums) and all(sums) and len(sums) >= sum(map(bool, last.values())) - 1
