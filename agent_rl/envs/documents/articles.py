"""Makes up JATS articles from a seed. Their sentences are grammatical and mean nothing."""

# ruff: noqa: SIM905

import functools
import random

from lxml import etree
from lxml.builder import E

from agent_rl.envs.documents import typeset
from agent_rl.envs.documents.jats import Element

SPLITS = {"test": range(100), "validation": range(100, 200), "train": range(200, 4200)}
"""The article numbers of each split. No two numbers share a title."""

_MEASURES = (
    "growth decay size shape colour density age mass motion structure depth strength spread yield loss flow "
    "origin health"
).split()
_KINDS = (
    "wild urban coastal young ancient frozen tropical small deep dry marine rare northern native large alpine"
).split()
_THINGS = (
    "bees rivers forests cells soils lakes birds rocks crops reefs plants fish glaciers seeds insects trees"
).split()
_CAUSES = "Heat Rain Light Salt Wind Drought Frost Noise Pressure Shade Fire Dust".split()
_VERBS = "raises lowers limits changes predicts drives slows affects".split()
_SETTINGS = ["in winter", "at every site", "over ten years", "near the coast", "in most samples", "at night"]
_OPENERS = ["We found that", "The data suggest that", "Earlier work shows that", "It is unclear whether"]
_HEADINGS = "Methods Sampling Analysis Results Discussion Limitations Conclusions".split()
_GIVEN = "Ana Björn Chen Dara Elif Femi Hana Ivan José Kiran Lena Omar Priya Tomás Yuki Zoë".split()
_SURNAMES = (
    "Abara Berg Costa Dubois Evans Fischer García Haddad Ito Jensen Kim Müller Novak O'Neil Rao Silva".split()
)
_TOWNS = "Northfield Eastmere Southwick Westhaven Lakeside Highmoor Redcliff Stonebridge".split()
_SUBJECTS = "Ecology Geology Biology Physics Chemistry Statistics".split()


@functools.lru_cache(maxsize=32)  # The siblings of a group ask for the same article.
def generate(number: int, level: str = "standard") -> tuple[bytes, bytes]:
    """The PDF of article `number`, which is its seed, and its JATS."""
    root = _article(number, level)
    layout = typeset.LAYOUTS[layout_of(number)]
    return typeset.typeset(root, layout), etree.tostring(root, encoding="utf-8")


def layout_of(number: int) -> int:
    return number % len(typeset.LAYOUTS)


def _article(number: int, level: str) -> Element:
    """An easy article has a title, one sentence and sometimes a heading."""
    rng = random.Random(f"article {level} {number}")
    # 2,003 shares no factor with the number of titles, so this visits each title once.
    rest, measure = divmod(number * 2003 % (len(_MEASURES) * len(_KINDS) * len(_THINGS)), len(_MEASURES))
    kind, thing = divmod(rest, len(_THINGS))
    title = f"{_MEASURES[measure].capitalize()} of {_KINDS[kind]} {_THINGS[thing]}"
    if level == "easy":
        content = E.p(f"{rng.choice(_CAUSES)} {rng.choice(_VERBS)} {rng.choice(_MEASURES)}.")
        if rng.random() < 0.5:
            content = E.sec(E.title(rng.choice(_HEADINGS)), content)
        return E.article(E.front(E("article-meta", _title(title))), E.body(content))
    headings = ["Introduction", *sorted(rng.sample(_HEADINGS, rng.randint(2, 4)), key=_HEADINGS.index)]
    sections = [E.sec(E.title(h), *(_paragraph(rng) for _ in range(rng.randint(1, 3)))) for h in headings]
    for count in range(rng.randint(0, 2)):
        caption = E.caption(E.p(_sentence(rng)))
        sections[count].append(E.fig(E.label(f"Figure {count + 1}"), caption))
    if rng.random() < 0.7:
        sections[-1].append(_table(rng))
    cited = E("ref-list", *(_reference(rng) for _ in range(rng.randint(3, 10))))
    return E.article(_front(rng, f"{title} {rng.choice(_SETTINGS)}"), E.body(*sections), E.back(cited))


def _title(text: str) -> Element:
    return E("title-group", E("article-title", text))


def _front(rng: random.Random, title: str) -> Element:
    towns = rng.sample(_TOWNS, rng.randint(1, 3))
    authors = [
        E.contrib(
            {"contrib-type": "author"},
            E.name(E.surname(surname), E("given-names", rng.choice(_GIVEN))),
            E.xref(str(index % len(towns) + 1), {"ref-type": "aff", "rid": f"a{index % len(towns) + 1}"}),
        )
        for index, surname in enumerate(rng.sample(_SURNAMES, rng.randint(len(towns), 6)))
    ]
    places = [
        E.aff(
            E.label(str(index)), f"Department of {rng.choice(_SUBJECTS)}, {town} University", id=f"a{index}"
        )
        for index, town in enumerate(towns, 1)
    ]
    keywords = E("kwd-group", *map(E.kwd, rng.sample(_MEASURES + _THINGS, rng.randint(3, 5))))
    abstract = E.abstract(_paragraph(rng))
    return E.front(
        E("article-meta", _title(title), E("contrib-group", *authors), *places, abstract, keywords)
    )


def _topic(rng: random.Random) -> str:
    return f"{rng.choice(_MEASURES)} of {rng.choice(_KINDS)} {rng.choice(_THINGS)}"


def _sentence(rng: random.Random) -> str:
    claim = f"{rng.choice(_CAUSES).lower()} {rng.choice(_VERBS)} the {_topic(rng)} {rng.choice(_SETTINGS)}"
    # The last two make a converter that forgets to escape its text fail.
    aside = rng.choice(["", "", "", f" (n = {rng.randint(8, 400)})", " (p < 0.05)", " (Berg & Rao, 2011)"])
    return f"{rng.choice(_OPENERS)} {claim}{aside}."


def _paragraph(rng: random.Random) -> Element:
    return E.p(" ".join(_sentence(rng) for _ in range(rng.randint(2, 6))))


def _table(rng: random.Random) -> Element:
    columns = rng.sample(_MEASURES, rng.randint(2, 3))
    rows = [E.tr(E.th("Site"), *(E.th(column.capitalize()) for column in columns))]
    for town in rng.sample(_TOWNS, rng.randint(2, 5)):
        rows.append(E.tr(E.td(town), *(E.td(f"{rng.uniform(0, 99):.1f}") for _ in columns)))
    caption = E.caption(E.p(f"Mean {_topic(rng)} by site."))
    return E("table-wrap", E.label("Table 1"), caption, E.table(*rows))


def _reference(rng: random.Random) -> Element:
    names = ", ".join(
        f"{name}, {rng.choice(_GIVEN)[0]}." for name in rng.sample(_SURNAMES, rng.randint(1, 3))
    )
    journal = f"{rng.choice(_TOWNS)} Journal of {rng.choice(_SUBJECTS)}"
    source = f"{journal}, {rng.randint(1, 90)}, {rng.randint(1, 900)}"
    return E.ref(E("mixed-citation", f"{names} ({rng.randint(1980, 2024)}). The {_topic(rng)}. {source}."))
