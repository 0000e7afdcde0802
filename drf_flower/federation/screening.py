"""Finding the columns that a guarded site leaves out: identifiers and free text."""

import re

import numpy as np

from drf_flower.compiled import Array
from drf_flower.table.columns import Column

_ID_NAME = re.compile(
    r"(?i:(^|[^a-z])(id|mrn|ssn|uuid|iban|phone|index)($|[^a-z]))|[a-z](ID|Id)$|^Unnamed: "
    r"|(?i:(patient|record|case|sample|account|customer|subject).?(no|nr|num|number|id)\.?$)"
)
_FEWEST_DISTINCT = 10
_FREE_TEXT_WORDS = 8


def is_identifying(column: Column, values: Array, floor: int, named: bool) -> bool:
    """`column` lists all of the site's categories, and `values` is the column encoded by it."""
    present = values[~np.isnan(values)]
    if column.kind == "date" or (column.kind == "number" and (not named or (present % 1).any())):
        return False
    distinct, counts = np.unique(present, return_counts=True)
    if len(distinct) < _FEWEST_DISTINCT:
        return False
    if _ID_NAME.search(column.name) and len(distinct) > len(present) / 5:
        return True
    if column.kind == "category":
        words = np.median([len(category.split()) for category in column.categories])
        return bool(counts[counts < floor].sum() > len(present) / 2 or words >= _FREE_TEXT_WORDS)
    if len(distinct) < max(len(present), 3 * _FEWEST_DISTINCT):
        return False
    # Whole numbers that never repeat: a running count, or long numbers of one length.
    lowest, highest = distinct[0], distinct[-1]
    long_and_even = lowest >= 1e6 and np.floor(np.log10(lowest)) == np.floor(np.log10(highest))
    return bool(highest - lowest < 3 * len(distinct) or long_and_even)
