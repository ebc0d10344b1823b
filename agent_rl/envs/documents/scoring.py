"""Scores a JATS article against the publisher's, field by field."""

import collections
from typing import Any

import numpy as np
from lxml import etree
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from agent_rl.envs.documents import jats
from agent_rl.errors import UsageError

WEIGHTS = {
    "title": 1,
    "authors": 1,
    "affiliations": 1,
    "abstract": 1,
    "keywords": 1,
    "section_titles": 1,
    "paragraphs": 3,
    "captions": 1,
    "tables": 1,
    "references": 2,
}
MIN_SIMILARITY = 0.8
MIN_REFERENCE_OVERLAP = 0.7
FREE_LENGTH = 1.1
"""How many times longer than the truth a prediction may be before it counts as padded."""


def score(predicted: bytes, truth: bytes) -> dict[str, Any]:
    """An F1 for each field of `WEIGHTS`, and the overall `"score"`, all from 0 to 1.

    The score is the weighted mean of the fields that either article has, times a penalty for excess
    length. A field that neither has shows an F1 of 1 and does not count. A prediction that cannot be
    read scores 0, with the reason under `"error"`. A truth that cannot be read raises `UsageError`.
    """
    try:
        true_article, wanted = read_truth(truth)
    except UsageError as error:
        raise UsageError(f"Cannot score against this ground truth: {error}.") from error
    try:
        article = jats.parse(predicted)
        found = jats.fields(article)
    except UsageError as error:
        return {"score": 0.0, **dict.fromkeys(WEIGHTS, 0.0), "error": str(error)}
    f1 = {field: _f1(field, found[field], wanted[field]) for field in WEIGHTS}
    weights = {field: weight for field, weight in WEIGHTS.items() if found[field] or wanted[field]}
    mean = sum(weight * f1[field] for field, weight in weights.items()) / sum(weights.values())
    # F1 alone is too kind to padding: writing everything twice would keep two thirds of the score.
    excess = max(a / b for a, b in zip(_lengths(article, found), _lengths(true_article, wanted), strict=True))
    return {"score": mean / max(1.0, excess / FREE_LENGTH) ** 3, **f1}


def read_truth(truth: bytes) -> tuple[jats.Element, dict[str, list[str]]]:
    """The article and its fields. Raises if there is nothing to score against."""
    article = jats.parse(truth)
    fields = jats.fields(article)
    if not any(fields.values()):
        raise UsageError("the XML has no title, paragraphs or other scored field")
    return article, fields


def _lengths(article: jats.Element, fields: dict[str, list[str]]) -> tuple[int, int]:
    """The number of visible characters in the scored fields, and in the whole article."""
    scored = "".join(text for texts in fields.values() for text in texts)
    whole = etree.tostring(article, method="text", encoding="unicode", with_tail=False)
    return len("".join(scored.split())), len("".join(whole.split()))


def _f1(field: str, found: list[str], wanted: list[str]) -> float:
    if not found and not wanted:
        return 1.0
    ours, theirs = (
        collections.Counter("\t".join(map(jats.letters, text.split("\t"))) for text in texts)
        for texts in (found, wanted)
    )
    matches = (ours & theirs).total()
    left, right = list((ours - theirs).elements()), list((theirs - ours).elements())
    if left and right:
        matches += _pair_up(_overlaps(left, right) if field == "references" else _similarities(left, right))
    return 2 * matches / (len(found) + len(wanted))


def _similarities(left: list[str], right: list[str]) -> np.ndarray:
    # The margin keeps a similarity of exactly 0.8 from being lost to rounding.
    cutoff = MIN_SIMILARITY - 1e-6
    return process.cdist(left, right, scorer=Levenshtein.normalized_similarity, score_cutoff=cutoff)


def _overlaps(left: list[str], right: list[str]) -> np.ndarray:
    """Dice overlap of letter triples. A citation's XML and its print differ in the order of their parts."""
    ours, theirs = ([{text[i : i + 3] for i in range(len(text))} for text in side] for side in (left, right))
    dice = np.array([[2 * len(a & b) / (len(a) + len(b)) for b in theirs] for a in ours])
    return np.where(dice >= MIN_REFERENCE_OVERLAP, dice, 0.0)


def _pair_up(similarity: np.ndarray) -> int:
    """Matches each row with the closest column still free, so that no item earns credit twice."""
    matches = 0
    for row in np.argsort(-similarity.max(axis=1), kind="stable"):
        column = similarity[row].argmax()
        if similarity[row, column] > 0:
            similarity[:, column] = 0
            matches += 1
    return matches
