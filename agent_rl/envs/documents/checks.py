"""What the `check` tool says about an article. Nothing here sees the ground truth."""

import dataclasses
import functools
import pathlib
import re
from collections.abc import Sequence

from etils import epath
from lxml import etree

from agent_rl import files
from agent_rl.envs.documents import jats
from agent_rl.errors import UsageError

MIN_COVERAGE = 0.7
MAX_PARAGRAPH_LETTERS = 6_000
SHOWN = 5

# The first of these in a folder is used: Archiving accepts the most.
_DTD_NAMES = ("JATS-archivearticle*mathml3.dtd", "JATS-archivearticle*.dtd", "JATS-journalpublishing*.dtd")
_RULES = {
    "body/descendant::sec[not(title or label)]": "<sec> has no <title>",
    "//p[not(normalize-space() or *)]": "<p> is empty",
    "//contrib[not(.//name or .//string-name or .//collab or anonymous)]": (
        "<contrib> has no <name> or <string-name>"
    ),
    "//ref[not(.//mixed-citation or .//element-citation or nlm-citation or citation or note)]": (
        "<ref> has no <mixed-citation> or <element-citation>"
    ),
    "//*[self::body or self::sec][text()[normalize-space()]]": "text must be inside a <p>",
    f"//p[string-length(normalize-space()) > {MAX_PARAGRAPH_LETTERS}][not(.//p or .//table)]": (
        "<p> is too long to be one paragraph"
    ),
}


@dataclasses.dataclass(frozen=True)
class Report:
    passed: bool
    coverage: float
    text: str


@functools.cache  # Each episode's constructor asks.
def find_dtd(path: str) -> pathlib.Path:
    """The DTD to validate with, given its file or the folder of a JATS distribution."""
    given = pathlib.Path(path).expanduser()
    found = [given] if given.is_file() else [p for name in _DTD_NAMES for p in sorted(given.rglob(name))]
    if not found:
        raise UsageError(
            f"There is no JATS DTD at {path}. Name a .dtd file, or the unpacked folder from "
            "https://jats.nlm.nih.gov/archiving/."
        )
    files.check_size(epath.Path(found[0]), files.MAX_SETTINGS_BYTES)
    try:
        declared = {element.name for element in etree.DTD(str(found[0])).iterelements()}
    except etree.DTDParseError as error:
        raise UsageError(
            f"Cannot read the DTD {found[0]}: {error}. Unpack the whole distribution."
        ) from error
    if not {"article", "p"} <= declared:
        raise UsageError(f"{found[0]} is not a complete JATS DTD. Unpack the whole distribution.")
    return found[0].resolve()


def check(xml: bytes, pages: Sequence[str], dtd: pathlib.Path | None) -> Report:
    """DTD errors are only warnings, since many published articles have some."""
    try:
        article = jats.parse(xml)
        fields = jats.fields(article)
    except UsageError as error:
        return Report(False, 0.0, f"error: {error}\nFAILED")
    errors = []
    if len(fields["title"]) != 1:
        errors.append("there must be one front/article-meta/title-group/article-title")
    if not fields["paragraphs"]:
        errors.append("<body> has no <p> with text")
    for path, problem in _RULES.items():
        errors += _first([f"line {element.sourceline}: {problem}" for element in article.xpath(path)])
    coverage, missing = _coverage(article, pages)
    if coverage < MIN_COVERAGE:
        errors.append(f"less than {MIN_COVERAGE:.0%} of the PDF's text is in the XML")
    lines = ["well-formed: yes", f"coverage: {coverage:.0%} of the PDF's text", *_first(missing)]
    lines += [f"error: {error}" for error in errors]
    lines += [f"warning: {warning}" for warning in _first(_validate(article, dtd))] if dtd else []
    return Report(not errors, coverage, "\n".join([*lines, "FAILED" if errors else "PASSED"]))


def _first(lines: list[str]) -> list[str]:
    return lines[:SHOWN] + ([f"and {len(lines) - SHOWN} more like that"] if len(lines) > SHOWN else [])


def _words(text: str) -> list[str]:
    return [jats.letters(word) for word in re.findall(r"[^\W\d_]{2,}", text)]


def _coverage(article: jats.Element, pages: Sequence[str]) -> tuple[float, list[str]]:
    """The share of the PDF's words that stand next to the same word in the XML, and the worst blocks."""
    words = _words(" ".join(article.itertext()))
    written = {*zip(words, words[1:], strict=False), *zip(words, strict=True)}
    covered, total, missing = 0, 0, []
    for number, page in enumerate(pages, 1):
        for block in page.splitlines()[1:]:
            text = block.partition("] ")[2]
            words = _words(text)
            spans = (
                [tuple(words[max(0, i - 1) : i + 1]), tuple(words[i : i + 2])] for i in range(len(words))
            )
            found = sum(any(s in written for s in pair if len(s) == min(2, len(words))) for pair in spans)
            covered, total = covered + found, total + len(words)
            if found < len(words) / 2:
                missing.append((len(words) - found, f"missing from page {number}: {text[:70]}"))
    return covered / max(total, 1), [line for _, line in sorted(missing, key=lambda pair: -pair[0])]


def _validate(article: jats.Element, path: pathlib.Path) -> list[str]:
    dtd = etree.DTD(str(path))  # Not shared between episodes, since it keeps the errors of its last use.
    dtd.validate(article)
    # libxml2 spells out the whole content model, which can run to thousands of characters.
    messages = ((e.line, re.sub(r"expecting .*, got", "got", e.message)) for e in dtd.error_log)
    return [f"line {line}: {message[:200]}" for line, message in messages]
