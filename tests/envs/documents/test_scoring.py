import copy
import random

import pytest
from lxml import etree
from lxml.builder import E

from agent_rl.envs.documents import articles, jats, pdf, score, scoring
from agent_rl.errors import UsageError

FIELDS = (
    *("title", "authors", "affiliations", "abstract", "keywords"),
    *("section_titles", "paragraphs", "captions", "tables", "references"),
)
PERFECT = dict.fromkeys(("score", *FIELDS), 1.0)


def article(title="On bees", paragraphs=(), meta="", back=""):
    body = "".join(f"<p>{text}</p>" for text in paragraphs)
    return (
        f"<article><front><article-meta><title-group><article-title>{title}</article-title></title-group>"
        f"{meta}</article-meta></front><body>{body}</body><back>{back}</back></article>"
    ).encode()


@pytest.fixture(params=["generated", pytest.param("published", marks=pytest.mark.slow)])
def pairs(request):
    """The PDF and the XML of each article, by name."""
    if request.param == "generated":
        return {number: articles.generate(number) for number in range(200, 205)}
    paths = sorted((request.getfixturevalue("test_data") / "jats").rglob("*.xml"))
    assert paths
    return {path.name: (path.with_suffix(".pdf").read_bytes(), path.read_bytes()) for path in paths}


def test_the_truth_scores_one_however_it_is_saved(pairs):
    for name, (_, truth) in pairs.items():
        tree = etree.fromstring(truth, etree.XMLParser(resolve_entities=False)).getroottree()
        encodings = ("UTF-16", "ISO-8859-1", "US-ASCII")
        forms = [truth, *(etree.tostring(tree, encoding=e, xml_declaration=True) for e in encodings)]
        etree.indent(tree, "\t")
        forms.append(b"\xef\xbb\xbf" + etree.tostring(tree, encoding="utf-8").replace(b"\n", b"\r\n"))
        for form in forms:
            assert score(form, truth) == PERFECT, name
        assert score(truth, forms[-1]) == PERFECT, name


def test_a_shell_scores_low(pairs):
    for name, (_, truth) in pairs.items():
        shell = jats.parse(truth)
        for element in shell.iter():
            element.text = element.tail = None
        assert score(b"<article/>", truth)["score"] == 0, name
        assert score(etree.tostring(shell), truth)["score"] == 0, name


def test_the_text_dumped_into_one_paragraph_scores_low(pairs):
    for name, (document, truth) in pairs.items():
        blocks = (line.partition("] ")[2] for page in pdf.read_pages(document) for line in page.splitlines())
        dump = E.article(E.body(E.p(" ".join(blocks))))
        assert score(etree.tostring(dump), truth)["score"] < 0.05, name


@pytest.mark.parametrize(("path", "most"), [("front|body|back", 0.2), ("body/*", 0.55), ("body//p", 0.55)])
def test_duplicated_content_scores_low(pairs, path, most):
    for name, (_, truth) in pairs.items():
        doubled = jats.parse(truth)
        for element in doubled.xpath(path):
            element.addnext(copy.deepcopy(element))
        assert score(etree.tostring(doubled), truth)["score"] < most, name


@pytest.mark.parametrize("tag", ["p", "unscored"])
def test_padding_scores_low_wherever_it_is_put(pairs, tag):
    for name, (_, truth) in pairs.items():
        padded = jats.parse(truth)
        length = len("".join(padded.itertext()))
        padded.find("body").extend(E(tag, f"filler{n} " * 20) for n in range(length // 140))
        assert score(etree.tostring(padded), truth)["score"] < 0.2, name


def test_a_score_worked_by_hand():
    truth = article("On bees", ["Bees fly far.", "Wasps do not.", "Ants walk."], "<kwd>bees</kwd>")
    scores = score(article("ON  <italic>bees</italic>", ["Bees fly for.", "Unrelated."]), truth)
    # One paragraph of two is right, and one of three is found.
    assert scores["paragraphs"] == pytest.approx(2 * (1 / 2) * (1 / 3) / (1 / 2 + 1 / 3))
    assert (scores["title"], scores["keywords"], scores["tables"]) == (1, 0, 1)
    assert scores["score"] == pytest.approx((1 * 1 + 1 * 0 + 3 * 0.4) / 5)


@pytest.mark.parametrize(("title", "f1"), [("abcdefghXY", 1), ("abcdefgXYZ", 0)])
def test_a_match_needs_a_similarity_of_four_fifths(title, f1):
    assert score(article(title), article("abcdefghij"))["title"] == f1


def test_an_invented_field_counts_against_the_score():
    truth = article(paragraphs=["A long enough paragraph about bees."])
    assert score(truth.replace(b"</title-group>", b"</title-group><kwd>a</kwd>"), truth)["score"] == 4 / 5


def test_printed_names_and_citations_match_structured_ones():
    truth = article(
        meta="<contrib><name><surname>Rao</surname><given-names>Priya</given-names></name></contrib>",
        back="<ref><label>1</label><element-citation><source>Nature</source><year>2011</year><surname>Berg"
        "</surname><article-title>The growth of wild bees in winter</article-title></element-citation></ref>",
    )
    printed = article(
        meta="<contrib><string-name>Priya Rao</string-name></contrib>",
        back="<ref><mixed-citation>Berg (2011). The growth of wild bees in winter. Nature."
        "</mixed-citation></ref>",
    )
    scores = score(printed, truth)
    assert (scores["authors"], scores["references"]) == (1, 1)


def test_sub_articles_and_wrappers_change_nothing():
    plain = article(paragraphs=["Bees fly."])
    reviewed = plain.replace(b"</article>", b"<sub-article><body><p>No.</p></body></sub-article></article>")
    namespaced = plain.replace(b"<article>", b'<article xmlns="urn:jats">')
    for truth in (reviewed, namespaced, b"<pmc-articleset>" + plain + b"</pmc-articleset>"):
        assert score(plain, truth) == PERFECT


def test_removing_items_never_raises_the_score():
    rng = random.Random(0)
    for number in range(200, 203):
        truth = articles.generate(number)[1]
        root, last = jats.parse(truth), 1.0
        items = root.xpath("//p | //ref | //kwd | //contrib | //tr | //aff")
        for item in rng.sample(items, len(items)):
            item.getparent().remove(item)
            now = score(etree.tostring(root), truth)["score"]
            assert 0 < now < last
            last = now


@pytest.mark.parametrize(
    ("predicted", "reason"),
    [
        (b"", "not well-formed"),
        (b"<article>\n<p></article>", "line 2"),
        (b"<article>a & b</article>", "not well-formed"),
        (b"<article>\xff</article>", "not well-formed"),
        (b"<html/>", "must be <article>"),
        (b"<article>" + b"<a>" * 300 + b"</a>" * 300 + b"</article>", "depth"),
        (b"<article>" + b"<a/>" * jats.MAX_ELEMENTS + b"</article>", "200,000 elements"),
        (article(paragraphs=["a"] * (jats.MAX_ITEMS + 1)), "5,000 <p>"),
        (b"<article>" + b"<body><p>a</p></body>" * 90_000 + b"</article>", "5,000 <p>"),
        (b" " * (jats.MAX_BYTES + 1), "10 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_scores_zero_with_the_reason(predicted, reason):
    scores = score(predicted, article())
    assert reason in scores.pop("error")
    assert scores == dict.fromkeys(PERFECT, 0)


@pytest.mark.parametrize("truth", [b"<article>", b"<article/>"])
def test_an_unusable_truth_is_an_error(truth):
    with pytest.raises(UsageError, match="ground truth"):
        score(article(), truth)


def test_no_outside_entity_or_dtd_is_loaded(tmp_path):
    (tmp_path / "title.txt").write_text("On bees")
    (tmp_path / "outside.dtd").write_text('<!ENTITY t "On bees">')
    text, dtd = (tmp_path / "title.txt").as_uri(), (tmp_path / "outside.dtd").as_uri()
    for doctype in (
        f'[<!ENTITY t SYSTEM "{text}">]',
        f'SYSTEM "{dtd}"',
        f'[<!ENTITY % d SYSTEM "{dtd}">%d;]',
    ):
        assert score(f"<!DOCTYPE article {doctype}>".encode() + article("&t;"), article())["score"] == 0


def test_entities_do_not_multiply():
    levels = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    predicted = f'<!DOCTYPE article [<!ENTITY e0 "bees">{levels}]>'.encode() + article("&e9;")
    assert score(predicted, article())["score"] == 0


def test_named_characters_are_read_without_the_dtd():
    truth = b'<!DOCTYPE article SYSTEM "absent.dtd">' + article("&eacute;t&eacute;")
    assert scoring.read_truth(truth)[1]["title"] == ["été"]
