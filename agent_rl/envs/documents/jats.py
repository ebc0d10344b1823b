"""Parses JATS safely and lists the text of each scored field."""

import html.entities
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection
from typing import TypeAlias

from etils import epath
from lxml import etree

from agent_rl import files
from agent_rl.errors import UsageError

MAX_BYTES = 10 * files.MIB
MAX_ELEMENTS = 200_000
MAX_ITEMS = 5_000

Element: TypeAlias = etree._Element

_PARTS = ("front", "body", "back", "floats-group", "floats-wrap")
_FLOATS = ("fig", "fig-group", "table-wrap", "supplementary-material", "media")
_NOT_PARAGRAPH = (*_FLOATS, "caption", "table", "ref-list", "fn")
# Text that is never printed, or that repeats what is.
_UNPRINTED = ("object-id", "alt-text", "tex-math", "annotation", "institution-id", "contrib-id")


def read_bytes(path: epath.PathLike) -> bytes:
    return files.read_bytes(epath.Path(path), MAX_BYTES)


def parse(data: bytes) -> Element:
    """The `<article>`, without comments or entity references. No DTD or outside entity is loaded."""
    if len(data) > MAX_BYTES:
        raise UsageError(f"the XML is larger than {MAX_BYTES // files.MIB} MiB")
    parser = etree.XMLParser(
        resolve_entities=False, load_dtd=False, no_network=True, remove_comments=True, remove_pis=True
    )
    try:
        root = etree.fromstring(data, parser)
    except etree.XMLSyntaxError as error:
        raise UsageError(f"the XML is not well-formed: {error.msg}") from error
    if root.xpath("count(//*)") > MAX_ELEMENTS:
        raise UsageError(f"the XML has more than {MAX_ELEMENTS:,} elements")
    _replace_entities(root)
    if etree.QName(root).localname == "pmc-articleset" and len(root) == 1:  # As PubMed Central serves it.
        root = root[0]
    if etree.QName(root).localname != "article":
        raise UsageError(f"the root element is <{etree.QName(root).localname}> and must be <article>")
    if namespace := etree.QName(root).namespace:
        for element in root.iter(f"{{{namespace}}}*"):
            element.tag = etree.QName(element).localname
    return root


def _replace_entities(root: Element) -> None:
    """Writes out character entities. JATS takes their names from the same ISO sets as HTML."""
    subset = root.getroottree().docinfo.internalDTD
    declared = {entity.name: entity.content or "" for entity in subset.iterentities()} if subset else {}
    for entity in root.iter(etree.Entity):
        text = declared.get(entity.name, html.entities.html5.get(f"{entity.name};", ""))
        entity.tail = text[:200] + (entity.tail or "")
    etree.strip_elements(root, etree.Entity, with_tail=False)


def letters(text: str) -> str:
    """Only the letters and digits, in lower case, so that spacing and hyphenation never matter."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())


def fields(article: Element) -> dict[str, list[str]]:
    """The items of each field. Sub-articles, such as reviews and translations, are left out."""

    # Not XPath: libxml2 takes quadratic time to merge what it finds under many parents.
    def find(tag: str, *parts: str, keep: Callable[[Element], bool] = lambda _: True) -> list[Element]:
        elements = (element for part in article.iterchildren(*parts or _PARTS) for element in part.iter(tag))
        found = list(itertools.islice(filter(keep, elements), MAX_ITEMS + 1))
        if len(found) > MAX_ITEMS:
            raise UsageError(f"the XML has more than {MAX_ITEMS:,} <{tag}> elements")
        return found

    titles = find("article-title", "front", keep=lambda title: title.getparent().tag == "title-group")
    headings = find("title", "body", keep=lambda title: title.getparent().tag == "sec")
    paragraphs = find("p", "body", keep=lambda p: not _inside(p, *_NOT_PARAGRAPH))
    abstracts = find("abstract", "front") + find("trans-abstract", "front")
    items = {
        "title": [_text(title, ["xref", "fn"]) for title in titles],
        "authors": [_name(contrib) for contrib in find("contrib", "front", keep=_is_author)],
        "affiliations": [_affiliation(aff) for aff in find("aff", "front")],
        "abstract": [
            _text(abstract, ["title", "label", "abstract", "trans-abstract"]) for abstract in abstracts
        ],
        "keywords": [_text(keyword) for keyword in find("kwd", "front")],
        "section_titles": [_unnumbered(_text(title, ["sec"])) for title in headings],
        "paragraphs": [_text(p, _NOT_PARAGRAPH) for p in paragraphs],
        "captions": [_text(caption, _NOT_PARAGRAPH) for caption in find("caption")],
        "tables": ["\t".join(_text(cell, ["tr"]) for cell in row) for row in find("tr")],
        "references": [_reference(reference) for reference in find("ref")],
    }
    return {field: [text for text in texts if letters(text)] for field, texts in items.items()}


def _inside(element: Element, *tags: str) -> bool:
    return next(element.iterancestors(*tags), None) is not None


def _is_author(contrib: Element) -> bool:
    return contrib.get("contrib-type", "author") == "author" and not _inside(contrib, "journal-meta")


def _text(element: Element, skip: Collection[str] = ()) -> str:
    """An element nested in one of its own kind is an item itself, so its text is left out."""
    return " ".join("".join(_pieces(element, {element.tag, *skip, *_UNPRINTED})).split())


def _pieces(element: Element, skip: Collection[str]) -> list[str]:
    pieces = [element.text or ""]
    for child in element:
        tag = child.tag.rpartition("}")[2]
        internal_id = tag == "pub-id" and child.get("pub-id-type") != "doi"
        if tag not in skip and not internal_id:
            pieces += _pieces(child, skip)
        pieces.append(child.tail or "")
    return pieces


def _unnumbered(title: str) -> str:
    """Publishers put a section's number in its title or in a label."""
    return title.lstrip("0123456789. ") or title


def _name(contrib: Element) -> str:
    name = next(contrib.iter("name", "string-name", "collab"), contrib)
    if name.find("surname") is None:
        return _text(name, ["xref", "aff", "contrib", "email", "bio"])
    return " ".join(_text(part) for tag in ("given-names", "surname", "suffix") for part in name.findall(tag))


def _affiliation(aff: Element) -> str:
    printed = aff.find("institution[@content-type='original']")
    return _text(aff if printed is None else printed, ["label", "sup", "email"])


def _reference(reference: Element) -> str:
    printed = reference.find(".//mixed-citation")
    return _text(reference if printed is None else printed, ["label", "ref"])
