"""Converts pages.txt to article.xml by rules about layout and wording. It runs on its own as a script."""

import collections
import dataclasses
import re
from xml.sax.saxutils import escape

ABSTRACT = r"(?i)(a ?b ?s ?t ?r ?a ?c ?t|resumo|resumen|résumé|zusammenfassung)\b[\s:.—–-]*"
KEYWORDS = r"(?i)(key ?words?|index terms|palavras.?chaves?|palabras.?claves?|mots.?clés)\b[\s:.—–-]*"
REFERENCES = r"(?i)[\d. ]*(refer[eêé]nc[ei]a?s|références|bibliogra\w+|(literature|works) cited)( \w+)?:?$"
BACK = r"(?i)(acknowledg|agradec|(conflicts? of|competing) interest|funding|authors?.{0,3} contrib)"
FLOAT = r"(?i)(fig(ure|ura)?\.?|tab(le|ela|la)|quadro|cuadro) ?([A-Z]?\d+|[IVX]+)"
CAPTION = FLOAT + r"(\s*[.:|–-]\s*|$|\s(?=(?-i:[A-Z])))"
PLACE = r"(?i)univer|institu|depart|school|college|hospital|cent(er|re|ro)\b|laborat|facul|academy|\binc\b"
NOTICE = r"(?i)©|copyright|creative commons|correspond(ence|ing author)|^(received|accepted|published|doi)\b"
NAME = r"(?:[^\W\d_][\w.'’-]* ){1,5}[^\W\d_][\w.'’-]+"
SUPERSCRIPT = r"\^\{[^}]*\}"


@dataclasses.dataclass(eq=False)
class Block:
    page: int
    x: int
    y: int
    size: float
    style: str
    text: str


def read_blocks(pages: str) -> list[Block]:
    """All blocks but page numbers, running heads and running feet."""
    blocks, page = [], 0
    for line in pages.splitlines():
        page += line.startswith("Page ")
        if match := re.match(r"\[(-?\d+),(-?\d+) ([\d.]+)(\w*)\] (.+)", line):
            blocks.append(Block(page, int(match[1]), int(match[2]), float(match[3]), match[4], match[5]))
    seen = collections.defaultdict(set)
    keys = [(block.y // 8, re.sub(r"[\W\d]", "", block.text)) for block in blocks]
    for block, key in zip(blocks, keys, strict=True):
        if not 75 < block.y < 720:
            seen[key].add(block.page)
    return [b for b, key in zip(blocks, keys, strict=True) if len(seen[key]) < 2 and not b.text.isdigit()]


def usual_size(blocks: list[Block]) -> float:
    sizes: collections.Counter[float] = collections.Counter()
    for block in blocks:
        sizes[block.size] += len(block.text) * ("\t" not in block.text)
    return max(sizes, key=lambda size: sizes[size], default=10)


def is_heading(block: Block, size: float) -> bool:
    text = block.text
    stands_out = block.size > size + 0.4 or (block.size > size - 0.6 and bool(block.style or text.isupper()))
    shaped = re.match(r"[\d.\s]*[^\W\d_][^\t]{2,120}$", text) and not re.search(r"[.,;]$", text)
    return bool(stands_out and shaped and not text[0].islower() and not re.match(CAPTION, text))


def tag(name: str, text: str) -> str:
    text = re.sub(r"\^\{([^}]*)\}", r"<sup>\1</sup>", escape(" ".join(text.split())))
    return f"<{name}>{text}</{name}>"


def wrap(name: str, parts: list[str]) -> str:
    return f"<{name}>{''.join(parts)}</{name}>" if any(parts) else ""


def names_in(text: str) -> list[str]:
    """The names in a line of authors, or nothing if it is another kind of line."""
    parts = re.split(rf"{SUPERSCRIPT}|[,;&·•\t\d*∗†‡¶]|\b(?:and|y|e) ", text)
    parts = [part.strip() for part in parts if len(part.strip()) > 4]
    names = [p for p in parts if re.fullmatch(NAME, p) and p[0].isupper() and p.split()[-1][0].isupper()]
    return names if len(names) > 0.6 * len(parts) and not re.search(PLACE, text) else []


def front(blocks: list[Block], size: float) -> tuple[str, list[Block]]:
    """The article's metadata, and the blocks that are left."""
    first = [block for block in blocks if block.page == blocks[0].page]
    title = max(first, key=lambda block: (len(block.text.split()) > 2, block.size))
    start = blocks.index(title) + 1
    while start < len(blocks) and (blocks[start].size, blocks[start].style) == (title.size, title.style):
        title.text, start = f"{title.text} {blocks[start].text}", start + 1
    rest = [block for block in blocks[: blocks.index(title)] if block.y > title.y] + blocks[start:]
    early = [block for block in rest if block.page <= title.page + 2]
    opening = r"(?i)[\d.\s]*(introdu\w+|background)$|1\.?\s+[A-Z][^,]*$"
    starts = [b for b in early if is_heading(b, size) and re.match(opening, b.text)]
    starts = starts or [
        a
        for a, b in zip(early, early[1:], strict=False)
        if is_heading(a, size) and b.size == size and len(b.text) > 150 and not re.match(ABSTRACT, a.text)
    ]
    starts = starts or [b for b in early if b.size == size and len(b.text) > 150]
    end = rest.index(starts[0]) if starts else 0
    authors: list[str] = []
    places, abstracts, keywords = [], [], []
    state = ""
    for block in rest[:end]:
        text = block.text
        if match := re.match(ABSTRACT, text):
            state = "abstract"
            abstracts.append([text[match.end() :]])
        elif (match := re.match(KEYWORDS, text)) or state == "keywords":
            text = text[match.end() :] if match else text
            keywords += [word for word in re.split(r"[;,·•\t]|\.(?: |$)", text) if word.strip()]
            state = "" if text else "keywords"
        elif re.search(NOTICE, text):
            state = ""
        elif state == "abstract" and not text.startswith("^{"):
            abstracts[-1].append(text)
        elif re.search(PLACE, text) and (len(text) < 300 or re.match(r"\^\{|\d", text)):
            places += [p for p in re.split(rf"{SUPERSCRIPT}|(?:^| )\d\d? (?=[A-Z])", text) if len(p) > 12]
        elif state == "authors" or not authors:
            authors += names_in(text)
            state = "authors" if names_in(text) else ""
    longest = max((block.text for block in rest[:end]), key=len, default="")
    if not abstracts and len(longest) > 300 and not re.match(r"\^\{|\d", longest):
        abstracts = [[longest]]
    parts = [
        wrap("title-group", [tag("article-title", re.sub(SUPERSCRIPT, "", title.text))]),
        wrap("contrib-group", [wrap("contrib", [tag("string-name", name)]) for name in authors]),
        *(tag("aff", place) for place in places),
        *(wrap("abstract", [tag("p", text) for text in texts if text]) for texts in abstracts),
        wrap("kwd-group", [tag("kwd", word) for word in keywords]),
    ]
    return wrap("front", [wrap("article-meta", parts)]), rest[end:]


def floats(blocks: list[Block], size: float) -> tuple[list[str], list[Block]]:
    """The figures and tables, and the blocks that are left."""
    found, rest, index = [], [], 0
    while index < len(blocks):
        block, index = blocks[index], index + 1
        match = re.match(CAPTION, block.text)
        if not match:
            rest.append(block)
            continue
        text = block.text[match.end() :]
        if not text and index < len(blocks):
            text, index = blocks[index].text, index + 1
        rows = []
        while index < len(blocks) and match[1][0] not in "Ff":
            row = blocks[index]
            is_prose = "\t" not in row.text and (row.size > size or (row.size == size and len(row.text) > 60))
            if row.page != block.page or is_prose or re.match(CAPTION, row.text):
                break
            if "\t" in row.text:
                rows.append(wrap("tr", [tag("td", cell) for cell in row.text.split("\t")]))
            index += 1
        parts = [tag("label", match[0].strip()), wrap("caption", [tag("p", text)]), wrap("table", rows)]
        found.append(wrap("fig" if match[1][0] in "Ff" else "table-wrap", parts))
    return found, rest


def body(blocks: list[Block], size: float) -> str:
    sections: list[tuple[str, list[str]]] = [("", [])]
    for block in blocks:
        text, paragraphs = block.text, sections[-1][1]
        if is_heading(block, size):
            sections.append((text, []))
        elif abs(block.size - size) > 0.4 or text.count("\t") > 1:
            continue
        elif run_in := re.match(r"(\d+(?:\.\d+)+\.? [A-Z][^.]{2,90})\. (.+)", text):
            sections.append((run_in[1], [run_in[2]]))
        elif item := re.match(r"([•▪◦–]|\d\d?\.|\(\w{1,3}\))\s", text):
            paragraphs.append(text[item.end() :])
        elif paragraphs and (
            text[0].islower() or not re.search(rf"([.?!:][)”\"]?|{SUPERSCRIPT})$", paragraphs[-1])
        ):
            paragraphs[-1] += f" {text}"
        else:
            paragraphs.append(text)
    parts = []
    for title, paragraphs in sections:
        content = [tag("p", text) for text in paragraphs]
        if not re.match(BACK, title):
            parts += [wrap("sec", [tag("title", title), *content])] if title else content
    return wrap("body", parts)


def references(blocks: list[Block]) -> str:
    size = usual_size(blocks[:8])
    texts = [block.text for block in blocks if abs(block.size - size) < 0.4]
    entries: list[str] = []
    if texts and re.match(r"\[1\]|1\.?\s", texts[0]):
        rest = "\n" + "\n".join(texts)
        while match := re.search(rf"\[{len(entries) + 1}\]|(\n|\. ){len(entries) + 1}\.?\s", rest):
            entries.append(rest[: match.start()])
            rest = rest[match.end() :]
        entries = [*entries[1:], rest]
    else:
        # Entries of one line each can look like a paragraph.
        texts = re.split(r"\n|(?<=\d\.) (?=[^\W\d][\w'’-]+, [A-Z]\.)", "\n".join(texts))
        for text in texts:
            complete = entries and re.search(r"\b(19|20)\d\d|n\.d\.", entries[-1])
            if not entries or (complete and re.match(r"[^\W\d][^.:\d]{1,40}(,|\. \(| [A-Z]{1,3}\b)", text)):
                entries.append(text)
            else:
                entries[-1] += f" {text}"
    return wrap("ref-list", [wrap("ref", [tag("mixed-citation", entry)]) for entry in entries if entry])


def convert(pages: str) -> str:
    blocks = read_blocks(pages)
    if not blocks:
        return "<article/>"
    cut = max((i for i, block in enumerate(blocks) if i and re.match(REFERENCES, block.text)), default=0)
    if not cut:  # With no heading, the list starts at the first of the entries like "Name, A. (2020)."
        entry = r"[^\W\d][^.]{1,40}, [A-Z]\..{0,400}\((19|20)\d\d\w?\)\."
        cut = next((i for i, b in enumerate(blocks) if i > 3 and re.match(entry, b.text)), len(blocks))
    main, cited = blocks[:cut], [b for b in blocks[cut:] if not re.match(REFERENCES, b.text)]
    size = usual_size(sorted(main, key=lambda block: block.size)[:-1])
    metadata, main = front(main, size)
    figures, main = floats(main, size)
    late_figures, cited = floats(cited, size)
    back = wrap("back", [references(cited)])
    return wrap("article", [metadata, body(main, size), back, wrap("floats-group", figures + late_figures)])


if __name__ == "__main__":
    with open("pages.txt", encoding="utf-8") as source, open("article.xml", "w", encoding="utf-8") as output:
        output.write(re.sub(r"(</(p|title|ref|tr|aff|contrib)>)", "\\1\n", convert(source.read())))
