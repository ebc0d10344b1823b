"""Groups a page's characters into blocks of text with layout hints.

A block is one line of output, `[x,y size] text`: the position of its first word in points from the top
left, and its font size, followed by `b` for bold and `i` for italic. A tab stands for a wide gap, as
between table cells, and `^{...}` for a superscript.
"""

import collections
import dataclasses
import itertools
import re
import unicodedata

LINE_END_HYPHEN = "\x02"


@dataclasses.dataclass(slots=True)
class Glyph:
    text: str
    spaced: bool
    """Whether a space comes before it."""
    left: float
    right: float
    y: float
    size: float
    style: str


class _Line:
    def __init__(self, glyphs: list[Glyph]) -> None:
        self.styles = collections.Counter(glyph.style for glyph in glyphs)
        self.style = self.styles.most_common(1)[0][0]
        usual = [glyph for glyph in glyphs if glyph.style == self.style]
        self.y, self.size = max(glyph.y for glyph in usual), usual[0].size
        self.left, self.right = glyphs[0].left, max(glyph.right for glyph in glyphs)
        gaps = [0.0, *((b.left - a.right) / self.size for a, b in itertools.pairwise(glyphs))]
        spaces = [gap for gap in gaps if gap > 0.2]
        # Justified text in a narrow column has wide gaps too, but they are all alike.
        justified = len(spaces) > 1 and max(spaces) < min(3, 1.15 * min(spaces))
        self.text, raised = "", False
        for glyph, gap in zip(glyphs, gaps, strict=True):
            was_raised, raised = raised, glyph.size < 0.9 * self.size and glyph.y < self.y - 0.15 * self.size
            self.text += "}" if was_raised and not raised else ""
            if gap > 1.1 and not justified:
                self.text += "\t"
            elif gap > 0.2 or (glyph.spaced and gap > 0.08):
                self.text += " "
            self.text += ("^{" if raised and not was_raised else "") + glyph.text
        self.text += "}" if raised else ""


def describe(glyphs: list[Glyph]) -> list[str]:
    """The page's blocks, in the order in which the PDF draws them: nearly always the reading order."""
    rows: list[list[Glyph]] = []
    for glyph in (glyph for glyph in glyphs if glyph.size > 0):
        last = rows[-1][-1] if rows else None
        em = max(glyph.size, last.size) if last else 0
        if last and abs(glyph.y - last.y) < 0.7 * em and glyph.left > last.right - 3 * em:
            rows[-1].append(glyph)
        else:
            rows.append([glyph])
    return [_render(block) for block in _blocks([_Line(row) for row in _without_line_numbers(rows)])]


def _without_line_numbers(rows: list[list[Glyph]]) -> list[list[Glyph]]:
    """Manuscripts count their lines in the margin, which would make each line look like a table's row."""
    texts = [_Line(row).text if row[0].text.isdigit() else "" for row in rows]
    numbers = [re.fullmatch(r"([0-9]{1,4})(\t[^\t]+)?", text) for text in texts]
    counted = [int(number[1]) for number in numbers if number]
    if sum(b == a + 1 for a, b in itertools.pairwise(counted)) < max(5, 0.6 * len(rows)):
        return rows
    trimmed = (row[len(number[1]) :] if number else row for row, number in zip(rows, numbers, strict=True))
    return [row for row in trimmed if row]


def _blocks(lines: list[_Line]) -> list[list[_Line]]:
    steps = collections.defaultdict(list)
    for above, below in itertools.pairwise(lines):
        if above.style == below.style and 0.9 * below.size < below.y - above.y < 3 * below.size:
            steps[below.style].append(below.y - above.y)
    # The usual distance between lines, so that double-spaced manuscripts keep their paragraphs.
    leading = {style: sorted(found)[len(found) // 3] for style, found in steps.items() if len(found) > 5}
    blocks: list[list[_Line]] = []
    for line in lines:
        if blocks and _continues(blocks[-1], line, leading.get(line.style, 1.3 * line.size)):
            blocks[-1].append(line)
        else:
            blocks.append([line])
    return blocks


def _continues(block: list[_Line], line: _Line, leading: float) -> bool:
    last, em = block[-1], line.size
    if not 0 < line.y - last.y < 1.2 * leading or line.left > last.right or line.right < last.left:
        return False
    if line.style != last.style:
        emphasis = line.style.rstrip("bi") == last.style.rstrip("bi")
        if not emphasis or (
            len(line.styles) == 1 and len(last.styles) == 1 and "b" in line.style + last.style
        ):
            return False
    if "\t" in line.text or "\t" in last.text[6:] or line.text.startswith("^{"):
        return False
    shifted = abs(line.left - last.left) > 0.5 * em
    if shifted and abs(line.left + line.right - last.left - last.right) < 0.5 * em:  # Centred text.
        return True
    if shifted and len(block) > 1:  # Only a block's first line is indented or hangs.
        return False
    room = max(line.right, *(other.right for other in block)) - last.right
    first_word = (line.right - line.left) * len(line.text.split(" ")[0]) / len(line.text)
    return room < first_word + 2 * em or (em > 13 and not shifted) or line.text[0].islower()


def _render(block: list[_Line]) -> str:
    text = " ".join(line.text for line in block)
    text = text.replace(f"{LINE_END_HYPHEN} ", "").replace(LINE_END_HYPHEN, "-")
    text = re.sub("[\ufb00-\ufb06]", lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text)
    style = sum((line.styles for line in block), collections.Counter[str]()).most_common(1)[0][0]
    return f"[{block[0].left:.0f},{block[0].y:.0f} {style}] {text}"
