"""Compares one column's values with what a study says of it, and suggests how to mend them.

Values are a Series of the cells that are not missing, indexed by each row's person.
"""

import difflib
from collections.abc import Sequence
from itertools import filterfalse, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from drf_flower.site_data.mapping import SiteMapping
from drf_flower.study_file import range_terms
from drf_flower.table.columns import Column, as_text, sorted_categories
from drf_flower.table.reading import fold
from drf_flower.toml_file import spell

# An unknown value is no stray once the floor's number of people and _COMMON of the rows have it,
# or _FREQUENT of the rows, however few those are. These are rules of thumb.
_COMMON, _FREQUENT = 0.01, 0.2
_MOST_SHOWN = 12
# Factors between usual units, beside powers of ten: mg/dl in a mmol/l of cholesterol, of glucose
# and of triglycerides, µmol/l in a mg/dl of creatinine, then inches, pounds, kPa, months and days.
_FACTORS = (38.67, 18.02, 88.57, 88.42, 2.54, 2.205, 7.501, 12, 365.25, 10, 100, 1000, 1e6)


class Mismatch(NamedTuple):
    """The `fault` of a `column`, and its `mends`: lines for the mapping, of which one would do."""

    column: str
    fault: str
    mends: Sequence[str] = ()


def count_people(values: pd.Series) -> pd.Series:
    """How many people have each of the `values`, the commonest first."""
    pairs = pd.DataFrame({"person": values.index, "value": values.to_numpy()})
    return pairs.drop_duplicates()["value"].value_counts()


def listed(values: Sequence[Any]) -> str:
    """The first few `values`, as a mapping file would write them."""
    shown = ", ".join(spell(value)[:40] for value in values[:_MOST_SHOWN])
    return shown + f" and {len(values) - _MOST_SHOWN:,} more" * (len(values) > _MOST_SHOWN)


def plain(value: Any) -> Any:
    """`value` as people write it: a whole number has no point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def are_strays(values: pd.Series, known: pd.Series, allowed: Sequence[Any], floor: int) -> bool:
    """Whether the `values` that are not `known` are few and rare, and so no other coding.

    The study lists the `allowed` values, and counts `floor` people as many.
    """
    unknown = values[~known]
    shares = unknown.value_counts() / len(values)
    common = (count_people(unknown)[shares.index] >= floor) & (shares >= _COMMON)
    recoded = len(allowed) == 2 == values.nunique()
    if isinstance(allowed, range) and len(allowed) > 1:  # codes that count from 0, say, and not 1
        below, above = values.min() - allowed[0], values.max() - allowed[-1]
        recoded |= below == above and abs(below) == 1
    return not (common.any() or shares.max() >= _FREQUENT or shares.sum() > 0.5 or recoded)


def recoding(
    name: str, held: Sequence[str], known: Sequence[Any], mapping: SiteMapping
) -> list[str]:
    """Lines for a `mapping` that turn the texts `held` in column `name` into `known` values."""
    texts = list(map(as_text, known))
    unknown = list(islice(filterfalse(set(texts).__contains__, held), _MOST_SHOWN))
    guesses = {text: _nearest(text, texts) for text in unknown}
    if len(held) == len(known) <= _MOST_SHOWN and all(map(str.isdecimal, [*held, *texts])):
        shifted = dict(zip(sorted_categories(held), sorted(known, key=int), strict=True))
        lines = [mapping.line("recode", name, shifted) + "  # if the codes are in the same order"]
        if len(unknown) == 1:
            (absent,) = (value for value in known if as_text(value) not in held)
            swap = mapping.line("recode", name, {unknown[0]: absent})
            lines.append(f"{swap}  # if the other codes mean the same as in the study")
        return lines
    if not known:  # a column of numbers or dates
        return [
            mapping.line("missing", name, unknown) + '  # if that means "not known"',
            mapping.line("recode", name, dict.fromkeys(unknown, "?"))
            + "  # put a value for each ?",
        ]
    recoded = {text: "?" if at is None else known[at] for text, at in guesses.items()}
    if None not in guesses.values():
        return [mapping.line("recode", name, recoded)]
    return [
        mapping.line("recode", name, recoded) + "  # put the study's value for each ?",
        mapping.line("missing", name, unknown) + '  # if that means "not known"',
    ]


def _nearest(text: str, known: Sequence[str]) -> int | None:
    """The index of the one `known` text that `text` is a variant, a short form or a typo of."""
    word, words = fold(text), list(map(fold, known))
    if word in words:
        return words.index(word)
    if not word[:1].isalpha():
        return None
    starting = [other for other in words if other.startswith(word) or word.startswith(other)]
    close = starting or difflib.get_close_matches(word, words, 2, cutoff=0.8)
    return words.index(close[0]) if len(close) == 1 else None


def range_text(column: Column) -> str:
    """The range of `column`, with its unit."""
    low, high = range_terms(column.bounds, column.kind == "date")
    return f"{low} to {high} {column.unit}".strip()


def out_of_range(column: Column, values: pd.Series, mapping: SiteMapping) -> Mismatch:
    """What to say of a `column` whose `values` mostly lie outside its range, under `mapping`."""
    assert column.bounds
    name, (low, high) = column.name, column.bounds
    outside = values[~values.between(low, high)]
    fault = (
        f"{len(outside):,} of {len(values):,} values of {name!r} lie outside the study's range, "
        f"{range_text(column)}."
    )
    if column.kind == "date":
        return Mismatch(name, f"{fault} Check the dates, or have the study's range widened.")
    fault += f" Their median is {outside.median():.4g}."
    if (outside == outside.median()).mean() > 0.9:
        line = mapping.line(
            "missing", name, [plain(float(outside.median()) / mapping.scale.get(name, 1))]
        )
        return Mismatch(name, fault, [f'{line}  # if that means "not known"'])
    unscaled = values / mapping.scale.get(name, 1)
    factors = [1, *_FACTORS, *(float(f"{1 / factor:.4g}") for factor in _FACTORS)]
    fitting = [f for f in factors if (unscaled * f).between(low, high).mean() > 0.9]
    # A drafted range reaches further above the usual values than below them.
    usual = (np.sqrt(low * high) + (low + high) / 2) / 2 if low > 0 else (low + high) / 2
    fitting.sort(key=lambda factor: abs(unscaled.median() * factor - usual))
    if not fitting:
        return Mismatch(
            name, fault, [mapping.line("scale", name, 1) + "  # put the factor between the units"]
        )
    line = mapping.line("scale", name, plain(fitting[0]))
    others = f"; {listed(fitting[1:4])} would fit too" * (len(fitting) > 1)
    return Mismatch(name, fault, [f"{line}  # a guess, so check the units{others}"])
