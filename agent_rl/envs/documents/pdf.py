"""Opens PDFs with pdfium and reads their characters."""

import contextlib
import ctypes
import functools
import math
import re
import threading
import unicodedata
from collections.abc import Iterator

import pypdfium2
import pypdfium2.raw as pdfium
from etils import epath

from agent_rl import files
from agent_rl.envs.documents import layout
from agent_rl.errors import UsageError

MAX_BYTES = 100 * files.MIB
MAX_PAGES = 300
MAX_SCANNED_SHARE = 0.7
"""Archives put a typeset cover before a scan, and manuscripts end in pages of figures."""

# pdfium is not thread-safe, even across documents.
_LOCK = threading.Lock()
_ACCENTS = dict(zip("´`¨˜ˆˇ¸˚˘", "\u0301\u0300\u0308\u0303\u0302\u030c\u0327\u030a\u0306", strict=True))
_BOLD = re.compile(r"bold|black|heavy|demi|medi(?!um)|cmbx|[-.]bd?i?(\+|$)", re.IGNORECASE)
_ITALIC = re.compile(r"ital|oblique|cmti|it$|\.b?i(\+|$)", re.IGNORECASE)


def read_bytes(path: epath.PathLike) -> bytes:
    return files.read_bytes(epath.Path(path), MAX_BYTES, "Compress its images.")


def validate(data: bytes) -> None:
    """Raises with the cause if the PDF is encrypted, damaged, scanned or too long."""
    with _opened(data) as document:
        # pdfium opens some cut-off files, and silently drops what is missing.
        if re.search(rb"\d obj\b|\bxref\b", data.rpartition(b"%%EOF")[2]):
            raise UsageError("it is damaged: its end is missing; download it again")
        scanned = 0
        for page in document:
            has_image = any(page.get_objects(filter=[pdfium.FPDF_PAGEOBJ_IMAGE]))
            characters = page.get_textpage().count_chars()
            # A scan often carries a line of real text, such as a download stamp.
            scanned += characters < (200 if has_image else 1)
            page.close()
        if scanned > MAX_SCANNED_SHARE * len(document):
            raise UsageError(
                f"it is probably scanned, as {scanned} of its {len(document)} pages have no text layer; "
                "run OCR on it first"
            )


@functools.lru_cache(maxsize=32)  # The siblings of a group read the same PDF.
def read_pages(data: bytes) -> tuple[str, ...]:
    """The text of each page, under a line that gives its number."""
    pages = []
    with _opened(data) as document:
        for number, page in enumerate(document, 1):
            pages.append("\n".join([f"Page {number}/{len(document)}", *layout.describe(_glyphs(page))]))
            page.close()
    return tuple(pages)


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[pypdfium2.PdfDocument]:
    with _LOCK:
        try:
            with contextlib.closing(pypdfium2.PdfDocument(data)) as document:
                if len(document) > MAX_PAGES:
                    raise UsageError(f"it has {len(document)} pages and the limit is {MAX_PAGES}; split it")
                yield document
        except pypdfium2.PdfiumError as error:
            if error.err_code in (pdfium.FPDF_ERR_PASSWORD, pdfium.FPDF_ERR_SECURITY):
                raise UsageError("it is encrypted; save a copy without the password") from error
            raise UsageError("it is damaged or is not a PDF; download it again") from error


def _glyphs(page: pypdfium2.PdfPage) -> list[layout.Glyph]:
    text = page.get_textpage()
    page_left, page_bottom, _, page_top = page.get_bbox()
    x, y, box = ctypes.c_double(), ctypes.c_double(), pdfium.FS_RECTF()
    glyphs, spaced, last_y = [], True, math.inf
    for index in range(text.count_chars()):
        character = chr(min(pdfium.FPDFText_GetUnicode(text.raw, index), 0x10FFFF))
        if character in "\x02\xad\ufffe":
            character = layout.LINE_END_HYPHEN
        elif character.isspace() or not character.isprintable():
            spaced |= character.isspace()
            continue
        pdfium.FPDFText_GetCharOrigin(text.raw, index, x, y)
        pdfium.FPDFText_GetLooseCharBox(text.raw, index, box)
        if spaced or y.value != last_y:  # Asking once a word saves most of the calls.
            size, style, upright = _font(text, index)
        if upright:
            place = x.value - page_left, box.right - page_left, page_top - y.value
        else:  # A table on its side reads from the bottom up.
            place = y.value - page_bottom, box.top - page_bottom, x.value
        glyphs.append(layout.Glyph(character, spaced, *place, size, style))
        spaced, last_y = False, y.value
    return _with_accents_joined(glyphs)


def _with_accents_joined(glyphs: list[layout.Glyph]) -> list[layout.Glyph]:
    """TeX draws an accent apart from its letter, and pdfium may report it many words later."""
    for index, accent in enumerate(glyphs):
        if accent.text not in _ACCENTS:
            continue
        middle = (accent.left + accent.right) / 2
        for glyph in glyphs[max(0, index - 150) : index + 2]:
            beneath = glyph.left < middle < glyph.right and abs(glyph.y - accent.y) < glyph.size / 2
            if beneath and glyph.text.isalpha():
                glyph.text = unicodedata.normalize(
                    "NFC", glyph.text.replace("ı", "i") + _ACCENTS[accent.text]
                )
                glyph.spaced |= accent.spaced and glyph is glyphs[min(index + 1, len(glyphs) - 1)]
                accent.text = ""
                break
    return [glyph for glyph in glyphs if glyph.text]


def _font(text: pypdfium2.PdfTextPage, index: int) -> tuple[float, str, bool]:
    """A character's size on the page, its style, and whether it runs from left to right."""
    matrix, name = pdfium.FS_MATRIX(), ctypes.create_string_buffer(128)
    pdfium.FPDFText_GetMatrix(text, index, matrix)
    pdfium.FPDFText_GetFontInfo(text, index, name, len(name), None)
    size = abs(pdfium.FPDFText_GetFontSize(text, index)) * math.hypot(matrix.c, matrix.d)
    font = name.value.decode("latin-1")
    style = f"{round(size, 1):g}{'b' if _BOLD.search(font) else ''}{'i' if _ITALIC.search(font) else ''}"
    return size, style, abs(matrix.b) <= abs(matrix.a)
