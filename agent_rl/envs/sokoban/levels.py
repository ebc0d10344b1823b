"""Reads Sokoban level files as they are found in the wild."""

import re
from collections.abc import Iterator

from etils import epath

from agent_rl import files
from agent_rl.envs.sokoban.board import MAX_SIDE, Board
from agent_rl.errors import UsageError

SUFFIXES = (".xsb", ".sok", ".txt")
MAX_FILE_BYTES = 32 * files.MIB
_MAX_LINE = MAX_SIDE * (MAX_SIDE + 1)

_SPELLINGS = str.maketrans("pPbB\u00a0", "@+$* ")  # The .sok format allows letters.
_ROW = re.compile(r"[ \-_]*[#*]([#@+$*.\-_ ]*[#*])?[ \-_]*")
_RUN_LENGTH_LINE = re.compile(r"[#@+$*.\-_ 0-9()|]*")
_RUN = re.compile(r"([0-9]+)([^0-9()|])")
_GROUP = re.compile(r"([0-9]*)\(([^()]*)\)")
_COMMENT = re.compile(r"\s*comments?(?:(?P<end>[-_ ]?end)\s*(?::|$)|\s*:)", re.IGNORECASE)


def read_levels(path: epath.Path) -> dict[str, list[Board]]:
    """The boards of a file, or of every level file under a folder, by file name."""
    if not path.exists():
        raise UsageError(f"There is no level file or folder at {path}.")
    levels = {}
    found = (file for file in files.walk(path) if file.suffix.lower() in SUFFIXES)
    for file in found if path.is_dir() else [path]:
        # Boards are ASCII, so a wrong encoding garbles only the prose.
        text, _ = files.decode(files.read_bytes(file, MAX_FILE_BYTES, "Split it."))
        if boards := parse_levels(text, str(file)):
            levels[file.name if file == path else file.relative_to(path).as_posix()] = boards
    if not levels:
        raise UsageError(
            f"Found no Sokoban level in {path}. Levels are drawn with # @ + $ * . and spaces, in files that "
            f"end in {', '.join(SUFFIXES)}."
        )
    return levels


def parse_levels(text: str, source: str) -> list[Board]:
    """The boards in `text`. Everything around them is skipped. `source` is for messages."""
    lines = _without_comments(re.split(r"\r*\n|\r", re.sub("[\ufeff\x1a]", "", text)))
    boards = []
    for number, rows in _blocks(lines, source):
        if re.search(r"[@+$.]", "".join(rows)):  # Lines of only # or * are decoration.
            try:
                boards.append(Board.from_rows(rows))
            except UsageError as error:
                raise UsageError(f"{source}, line {number}: {error}.") from None
    return boards


def _blocks(lines: list[str], source: str) -> Iterator[tuple[int, list[str]]]:
    """Each run of board rows, with the number of its first line."""
    first = 0
    block: list[str] = []
    for number, line in enumerate([*lines, ""], 1):
        rows = _rows(line)
        if not rows and _is_broken_row(line):
            raise UsageError(
                f"{source}, line {number}: cannot read the row {line[:80]!r}. Use only # @ + $ * . and "
                f"space, - or _, between walls, in at most {MAX_SIDE} columns."
            )
        first = first if block else number
        block += rows
        # A run-length level goes on in the next line only after a closing bar.
        if block and (not rows or (len(rows) > 1 and not line.rstrip().endswith("|"))):
            yield first, block
            block = []


def _without_comments(lines: list[str]) -> list[str]:
    """Blanks `;` comments and comment blocks. A `Comment:` with no `Comment-End:` covers only its line."""
    kept = [line.partition(";")[0] for line in lines]
    start = None
    for index, line in enumerate(lines):
        if match := _COMMENT.match(line):
            if match["end"] and start is not None:
                kept[start:index] = [""] * (index - start)
            start = None if match["end"] else index
    return kept


def _rows(line: str) -> list[str]:
    """The board rows that a line spells, which are none for prose."""
    line = line.translate(_SPELLINGS).expandtabs().rstrip()
    if len(line) > _MAX_LINE or not _RUN_LENGTH_LINE.fullmatch(line):
        return []
    line, found = _RUN.sub(_repeat, line), 1
    while found and len(line) <= _MAX_LINE:
        line, found = _GROUP.subn(_repeat, line)
    rows = line.rstrip("|").split("|")
    return rows if len(line) <= _MAX_LINE and all(_ROW.fullmatch(row) for row in rows) else []


def _repeat(match: re.Match[str]) -> str:
    # Anything longer is refused as too large later, so a huge count need not be spelled out.
    count = min(int((match[1] or "1")[:4]), MAX_SIDE + 1)
    return (match[2] * count)[: _MAX_LINE + 1]


def _is_broken_row(line: str) -> bool:
    """Whether a line that is no row was meant as one. Skipping it could lose a level without a word."""
    starts_with_wall = re.match(r"[\s\-_0-9(]*#", line)
    return bool(starts_with_wall and re.search(r"[@$]", line) and not re.search(r"[^\W\d_]{2}", line))
