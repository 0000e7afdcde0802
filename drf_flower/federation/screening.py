"""Finding the columns that a guarded site leaves out, and the one that tells its people apart."""

import re
from collections import Counter
from collections.abc import Mapping
from enum import IntEnum

import numpy as np

from drf_flower.compiled import Array
from drf_flower.federation.people import count_people
from drf_flower.table.columns import Column

# These match a name's words, in lower case and parted by single spaces.
_PERSON = "patient|pat|pt|person|subject|participant|customer|client|member|user|employee|student"
_NUMBER = "id|identifier|no|nr|num|number|key"
_PERSON_NUMBER = re.compile(
    rf"(^| )(({_PERSON}) ?({_NUMBER}|code)|(medical record|nhs|passport|social security) ?"
    rf"({_NUMBER})|(mrn|ssn|usubjid|subjid)( ({_NUMBER}))?)$|^(id|pid)$"
)
_PERSON_DETAIL = re.compile(
    rf"^(({_PERSON})( ?name)?|full ?name)$"
    rf"|(^| )(e ?mail( address)?|iban|(tele)?phone( ?({_NUMBER}))?|mobile ({_NUMBER}))$"
)
_PART_OF_NAME = re.compile(r"(^| )(first|last|family|given|middle|sur) ?name$")
_OTHER_NUMBER = re.compile(
    rf"(^| )(id|uuid|guid|identifier)( |$)|^(name|index|level 0|unnamed \d+)$"
    rf"|(record|case|sample|account|encounter|visit|serial) ?({_NUMBER})$"
)
_QUESTION = re.compile(r"^(has|is|with) ")
_KIND = re.compile(
    r"(^| )(type|kind|class|category|model|diagnosis|site|cent(re|er)|hospital|ward|region)( |$)"
)
_TIME = re.compile(r"(^| )(time|timestamp|date|day|year|epoch)s?( |$)")

_FEWEST_DISTINCT = 10  # fewer values are taken for categories, unless they are named as people
_MANY_DISTINCT = 30
_FREE_TEXT_WORDS = 8
_IDENTIFIER_DIGITS = 6  # postal codes have fewer
_MOST_ROWS_PER_PERSON = 20  # a number that repeats more often, and is not named so, is no person's


class Finding(IntEnum):
    """What a column looks like. A higher one is surer to tell people apart."""

    FEATURE = 0
    TEXT = 1  # that tells of single people, but does not tell them apart
    NUMBERING = 2  # of people or of something else, such as visits or shops
    PERSON_DETAIL = 3
    PERSON_NUMBER = 4


def _words(name: str) -> str:
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+", parted)).lower()


def _by_name(words: str, n_distinct: int, is_text: bool) -> Finding:
    is_flag = _QUESTION.match(words) or (n_distinct <= 2 and not is_text)
    if _PERSON_NUMBER.search(words) and not is_flag:
        return Finding.PERSON_NUMBER
    if n_distinct < _FEWEST_DISTINCT:
        return Finding.FEATURE
    if _PART_OF_NAME.search(words):
        return Finding.TEXT
    if _PERSON_DETAIL.search(words):
        return Finding.PERSON_DETAIL
    return Finding.NUMBERING if _OTHER_NUMBER.search(words) else Finding.FEATURE


def _by_text(column: Column, holders: Array, n_people: int, floor: int) -> Finding:
    """`holders` has the number of people in each of the `column`'s categories."""
    texts = column.categories
    some = texts[:: max(1, len(texts) // 1000)]
    if np.mean([bool(re.fullmatch(r"\S+@\S+\.\w+", text)) for text in some]) > 0.5:
        return Finding.PERSON_DETAIL
    shape, n_alike = Counter(re.sub(r"\d+", "0", text) for text in some).most_common(1)[0]
    digits = np.median([sum(map(str.isdigit, text)) for text in some])
    one_pattern = n_alike > 0.9 * len(some) and any(map(str.isalpha, shape))
    # P001 to P030 are serial numbers. type1 to type30 are more likely kinds of something.
    serial = one_pattern and len(texts) >= _MANY_DISTINCT * (1 if digits >= 3 else 2)
    is_range = re.search(r"\d\s*(,|to|–| - )\s*\d|^\d+-\d+$", some[len(some) // 2])
    if (serial or digits >= _IDENTIFIER_DIGITS) and not (
        is_range or _KIND.search(_words(column.name))
    ):
        return Finding.NUMBERING
    wordy = np.median([len(text.split()) for text in some]) >= _FREE_TEXT_WORDS
    rare = holders[holders < floor].sum() > holders.sum() / 2 or len(texts) > n_people / 2
    return Finding.TEXT if wordy or rare else Finding.FEATURE


def screen(column: Column, values: Array, people: Array | None, floor: int, named: bool) -> Finding:
    """What a column looks like.

    Args:
        column: With all of the site's categories.
        values: Its cells, encoded by it.
        people: Each row's person, if that is known.
        floor: The site's.
        named: Whether the column has a name, and not only a position.
    """
    is_text, present = column.kind == "category", values[~np.isnan(values)]
    if column.kind == "date" or (not is_text and (not named or (present != present.round()).any())):
        return Finding.FEATURE
    distinct, words = np.unique(present), _words(column.name) if named else ""
    if words == "id" and len(distinct) == len(present) >= _FEWEST_DISTINCT:
        return Finding.NUMBERING  # perhaps only of rows
    if (finding := _by_name(words, len(distinct), is_text)) or len(distinct) < _FEWEST_DISTINCT:
        return finding
    if is_text:
        n_people = len(present) if people is None else len(np.unique(people[~np.isnan(values)]))
        holders = count_people(values, people, len(column.categories))
        return _by_text(column, holders, n_people, floor)
    # A running count never repeats, where measurements that lay as close together would.
    # Among many rows it shows even if they were dealt out to several sites.
    closeness = 10 if len(distinct) >= 200 else 3
    counts_up = distinct[-1] - distinct[0] < closeness * len(distinct)
    unique = len(distinct) == len(present) >= _MANY_DISTINCT
    return (
        Finding.NUMBERING if unique and counts_up and not _TIME.search(words) else Finding.FEATURE
    )


def person_column(findings: Mapping[int, Finding], values: Array) -> int | None:
    """The index of the column that best tells people apart, among identifiers that repeat.

    `findings` are by the index of a column of the encoded `values`.
    """
    candidates = []
    for at, finding in findings.items():
        present = values[~np.isnan(values[:, at]), at]
        n_distinct = len(np.unique(present))
        likely = finding > Finding.NUMBERING or (
            finding == Finding.NUMBERING and len(present) <= _MOST_ROWS_PER_PERSON * n_distinct
        )
        if likely and n_distinct < len(present):
            candidates.append((finding, n_distinct, at))
        elif finding == Finding.PERSON_NUMBER:
            # Each row has a number of its own, so a name that repeats is a namesake's.
            candidates.append((Finding.PERSON_DETAIL, len(values), -1))
    best = max(candidates, default=(0, 0, -1))[2]
    return None if best < 0 else best
