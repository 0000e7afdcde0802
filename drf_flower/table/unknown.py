"""Refuses rows to predict whose categories are mostly not those of training.

Such a column was recoded or mixed up, and the model would quietly do without it. But unknown values
are to be expected in a few rows, among identifiers, and in a fold that holds whole groups out.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from drf_flower.table.columns import Column, Features, as_text
from drf_flower.table.encoding import Matrix, encode

# These are rules of thumb.
_FEWEST_CELLS = 10  # fewer say nothing about their column
_SAMPLED_ROWS = 2000  # enough to tell a majority, at no cost to a large table
_MANY_CATEGORIES = 100  # more are taken for names or identifiers, of which new ones always come


def grouping_columns(schema: Features, cells: Sequence[Any]) -> frozenset[str]:
    """The columns of `schema` by which rows are grouped, as pooled sites' are.

    `cells` come with the schema from `describe_for_encoding`.
    """
    names = set()
    for column, distinct in zip(schema.columns, cells, strict=False):
        if 0 < len(column.categories) <= _MANY_CATEGORIES:
            sample = distinct.indices[:: 1 + len(distinct.indices) // _SAMPLED_ROWS]
            sample = sample[sample >= 0]
            n_changes = np.count_nonzero(sample[1:] != sample[:-1])
            if not n_changes or n_changes < np.count_nonzero(np.bincount(sample)):
                names.add(column.name)
    return frozenset(names)


def refuse_unknown_columns(
    schema: Features, table: Any, values: Matrix | None = None, grouping: Collection[str] = ()
) -> None:
    """Raise ValueError if most values in a column of categories are unknown, for no good reason.

    Args:
        schema: The model's columns.
        table: The rows to predict, with their columns in the schema's order.
        values: Those rows encoded, if they are at hand. Otherwise a sample is encoded.
        grouping: The columns by which the training rows were grouped.
    """
    if len(table) < _FEWEST_CELLS or schema.all_numbers:
        return
    if values is None:
        rows = np.random.default_rng(0).integers(len(table), size=_SAMPLED_ROWS)
        table = getattr(table, "iloc", table)[rows]
        values = encode(schema, table)
    mostly_missing = np.flatnonzero(2 * np.isnan(values).sum(axis=0) > len(values))
    cells = getattr(table, "iloc", table)
    names = [
        column.name
        for at in mostly_missing
        if 0 < len((column := schema.columns[at]).categories) <= _MANY_CATEGORIES
        and _is_recoded(column, cells[:, at], schema, column.name in grouping)
    ]
    if names:
        known = schema.columns[schema.names.index(names[0])].categories
        raise ValueError(
            f"most values in column {' and '.join(map(repr, names))} are unknown to the model, "
            f"which was trained on the likes of {', '.join(map(repr, known[:3]))}: write them as "
            "in training, or make them missing. In cross-validation, convert the column with "
            '.astype("category") before splitting.'
        )


def _is_recoded(column: Column, cells: Any, schema: Features, is_grouping: bool) -> bool:
    import pandas as pd

    from drf_flower.table.cells import MISSING, loose_spelling
    from drf_flower.table.series import factorize

    series = pd.Series(cells)
    indices, values = factorize(series)
    unknown = [at for at, value in enumerate(values) if column.code(value) is None]
    if not unknown:
        return False
    markers = schema.reading.markers(column.name) if schema.reading else ()
    missing = {*MISSING, *map(loose_spelling, markers)}
    new = [at for at in unknown if loose_spelling(as_text(values[at])) not in missing]
    counts = np.bincount(indices + 1)[1:]
    new_cells, known_cells = counts[new].sum(), counts.sum() - counts[unknown].sum()
    if new_cells <= known_cells or new_cells + known_cells < _FEWEST_CELLS:
        return False
    n_known = len(column.categories)
    are_identifiers = n_known >= _FEWEST_CELLS and 2 * len(new) > new_cells
    # Recoding replaces about all categories. A fold brings few, and one alone may be a filler.
    are_new_groups = is_grouping if len(new) == 1 else 2 * len(new) <= n_known
    declared = series.cat.categories if series.dtype == "category" else ()
    is_same_type = len({column.code(value) for value in declared} - {None}) == n_known
    return not (are_identifiers or are_new_groups or is_same_type)
