import pypdfium2
import pytest
from lxml import etree

from agent_rl.envs.documents import Documents, articles, checks, jats, pdf, typeset


def lines(*texts, step=14):
    def page(canvas):
        for index, text in enumerate(texts):
            for left, cell in zip((40, 72, 300), text.split("\t"), strict=False):
                canvas.drawString(left, 700 - step * index, cell)

    return page


def test_a_page_shows_place_size_style_gaps_and_superscripts(draw):
    def page(canvas):
        canvas.setFont("Times-Bold", 20)
        canvas.drawString(72, 700, "On bees")
        canvas.setFont("Times-Italic", 10)
        canvas.drawString(72, 600, "Rao")
        canvas.setFont("Times-Italic", 6)
        canvas.drawString(89, 604, "1")
        canvas.setFont("Times-Italic", 10)
        canvas.drawString(300, 600, "Berg")

    first, second = pdf.read_pages(draw(page, lines("Next"), pagesize=(600, 800)))
    assert first.splitlines() == ["Page 1/2", "[72,100 20b] On bees", "[72,200 10i] Rao^{1}\tBerg"]
    assert second == "Page 2/2\n[40,100 12] Next"


def test_line_numbers_are_dropped_and_numbered_rows_are_not(draw):
    numbered = lines(*(f"{n}\tbees fly over the field" for n in range(7, 15)), step=28)
    table = lines(*(f"{n}\tbees\t4.5" for n in range(7, 15)))
    manuscript, rows = pdf.read_pages(draw(numbered, table))
    assert manuscript.partition("] ")[2] == " ".join(["bees fly over the field"] * 8)
    assert "] 14\tbees\t4.5" in rows


def test_generation_is_seeded():
    fresh = articles.generate.__wrapped__
    assert fresh(7) == fresh(7)
    assert fresh(7)[1] != fresh(8)[1]


def test_the_held_out_set_has_100_articles_in_every_layout_and_titles_of_its_own():
    test = Documents(level="easy").tasks("test")
    assert len(test) == 100
    assert len({task.family for task in test}) == len(set(typeset.LAYOUTS)) == 5
    numbers = [number for split in articles.SPLITS.values() for number in split]
    assert len({articles._article(n, "easy").findtext(".//article-title") for n in numbers}) == len(numbers)


@pytest.mark.parametrize("number", range(200, 205))
def test_a_generated_pdf_prints_all_of_its_truth_and_hides_none_in_its_metadata(number):
    document, truth = articles.generate(number)
    root, pages = jats.parse(truth), pdf.read_pages(document)
    printed = jats.letters(
        "".join(page.get_textpage().get_text_range() for page in pypdfium2.PdfDocument(document))
    )
    for text in root.itertext():
        # A running head may interrupt a paragraph once.
        assert jats.letters(text)[:20] in printed or jats.letters(text)[-20:] in printed
    assert checks.check(truth, pages, None).coverage > 0.9
    assert root.findtext(".//article-title").encode() not in document


def test_generated_articles_are_valid_jats(test_data):
    dtd = etree.DTD(checks.find_dtd(str(test_data / "jats-dtd")))
    for level in ("easy", "standard"):
        for number in range(200, 220):
            dtd.assertValid(articles._article(number, level))
