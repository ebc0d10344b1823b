"""Typesets a generated article as a PDF, in one of several layouts."""

import dataclasses
import io
import threading
from collections.abc import Iterator
from xml.sax.saxutils import escape

from reportlab import platypus
from reportlab.graphics.shapes import Drawing, Rect
from reportlab.lib import colors, enums, pagesizes
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfgen.canvas import Canvas

from agent_rl.envs.documents.jats import Element

_LOCK = threading.Lock()  # reportlab registers fonts in globals on first use.
_MARGIN, _GUTTER, _FRONT_HEIGHT = 72, 18, 260


@dataclasses.dataclass(frozen=True)
class Layout:
    font: str
    bold: str
    size: int
    title_size: int
    columns: int = 1
    centred: bool = False
    indented: bool = False
    """Whether a paragraph starts with an indent, and not with space above it."""
    numbered: bool = False
    """Whether sections and references have numbers."""
    page_numbers: bool = False


LAYOUTS = (
    Layout("Times-Roman", "Times-Bold", 11, 18, centred=True, indented=True),
    Layout("Helvetica", "Helvetica-Bold", 10, 20, page_numbers=True),
    Layout("Times-Roman", "Times-Bold", 9, 16, columns=2, centred=True, indented=True, numbered=True),
    Layout("Helvetica", "Helvetica-Bold", 9, 17, columns=2, page_numbers=True),
    Layout("Courier", "Courier-Bold", 10, 14, numbered=True),
)


def typeset(article: Element, layout: Layout) -> bytes:
    """The PDF, which is the same on every call and has nothing of the article in its metadata."""
    width, height = pagesizes.A4
    text_width, text_height = width - 2 * _MARGIN, height - 2 * _MARGIN
    column = (text_width + _GUTTER) / layout.columns - _GUTTER

    def frames(tall: float) -> list[platypus.Frame]:
        lefts = [_MARGIN + index * (column + _GUTTER) for index in range(layout.columns)]
        return [platypus.Frame(left, _MARGIN, column, tall, 0, 0, 0, 0) for left in lefts]

    def decorate(canvas: Canvas, _: object) -> None:
        canvas.setFont(layout.font, 8)
        if canvas.getPageNumber() > 1:
            canvas.drawString(_MARGIN, height - 45, "Journal of Generated Studies")
        if layout.page_numbers:
            canvas.drawCentredString(width / 2, 40, str(canvas.getPageNumber()))

    with _LOCK:
        first, story = frames(text_height), [platypus.NextPageTemplate("later"), *_front(article, layout)]
        if layout.columns > 1:
            top = platypus.Frame(
                _MARGIN, height - _MARGIN - _FRONT_HEIGHT, text_width, _FRONT_HEIGHT, 0, 0, 0, 0
            )
            first = [top, *frames(text_height - _FRONT_HEIGHT)]
            story.append(platypus.FrameBreak())
        templates = [
            platypus.PageTemplate("first", first, onPage=decorate),
            platypus.PageTemplate("later", frames(text_height), onPage=decorate),
        ]
        output = io.BytesIO()
        document = platypus.BaseDocTemplate(
            output, pageTemplates=templates, pagesize=pagesizes.A4, invariant=1
        )
        document.build([*story, *_body(article, layout)])
    return output.getvalue()


def _text(markup: str, font: str, size: int, **style: float) -> platypus.Paragraph:
    style = {"spaceBefore": 0.7 * size, **style}
    return platypus.Paragraph(
        markup, ParagraphStyle("", fontName=font, fontSize=size, leading=1.2 * size, **style)
    )


def _content(element: Element, path: str) -> str:
    return escape(element.xpath(f"string({path})"))


def _front(article: Element, layout: Layout) -> Iterator[platypus.Flowable]:
    font, size, alignment = layout.font, layout.size, enums.TA_CENTER if layout.centred else enums.TA_LEFT
    yield _text(_content(article, ".//article-title"), layout.bold, layout.title_size, alignment=alignment)
    if article.find(".//contrib") is None:
        return
    authors = (
        f"{_content(c, './/given-names')}&nbsp;{_content(c, './/surname')}"
        f"<super>{_content(c, 'xref')}</super>"
        for c in article.iter("contrib")
    )
    yield _text(", ".join(authors), font, size + 1, alignment=alignment, spaceBefore=12)
    for aff in article.iter("aff"):
        place = f"<super>{_content(aff, 'label')}</super>{_content(aff, 'text()')}"
        yield _text(place, font, size - 1, alignment=alignment)
    yield _text("Abstract", layout.bold, size + 1)
    yield _text(_content(article, ".//abstract"), font, size)
    yield _text(
        f"<b>Keywords:</b> {'; '.join(_content(kwd, '.') for kwd in article.iter('kwd'))}", font, size
    )


def _body(article: Element, layout: Layout) -> Iterator[platypus.Flowable]:
    font, size = layout.font, layout.size
    prose = (
        {"firstLineIndent": 14, "spaceBefore": 0, "alignment": enums.TA_JUSTIFY} if layout.indented else {}
    )
    sections = 0
    for element in article.xpath("body/p | body/sec/*"):
        if element.tag == "title":
            sections += 1
            number = f"{sections}. " if layout.numbered else ""
            yield _text(number + _content(element, "."), layout.bold, size + 2, spaceAfter=4, keepWithNext=1)
        elif element.tag == "p":
            yield _text(_content(element, "."), font, size, **prose)
        else:
            yield _float(element, layout)
    for index, reference in enumerate(article.iter("ref"), 1):
        if index == 1:
            yield _text("References", layout.bold, size + 2, keepWithNext=1)
        entry = (f"[{index}] " if layout.numbered else "") + _content(reference, ".")
        yield _text(entry, font, size - 1, leftIndent=14, firstLineIndent=-14, spaceBefore=3)


def _float(element: Element, layout: Layout) -> platypus.Flowable:
    words = f"<b>{_content(element, 'label')}.</b> {_content(element, 'caption')}"
    caption = _text(words, layout.font, layout.size - 1, spaceAfter=8)
    if element.tag == "fig":
        chart = Drawing(160, 70)
        for index, letter in enumerate(words[-8:]):
            chart.add(Rect(20 * index, 0, 14, 10 + ord(letter) * 7 % 50, fillColor=colors.grey))
        return platypus.KeepTogether([chart, caption])
    style = [
        ("FONT", (0, 0), (-1, -1), layout.font, layout.size - 1),
        ("LINEBELOW", (0, 0), (-1, 0), 1, "black"),
    ]
    rows = [[cell.text for cell in row] for row in element.iter("tr")]
    return platypus.KeepTogether([caption, platypus.Table(rows, style=style, spaceAfter=8)])
