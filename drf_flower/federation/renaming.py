"""All that a request's schema can do at a guarded site: give its columns and codes other numbers.

Trees are grown under the site's own columns, and renamed afterwards. A schema that could redefine
a column before growth could make a category of one person's birth date.
"""

from collections.abc import Collection

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.federation.protocol import Refused
from drf_flower.forest.trees import Trees
from drf_flower.table.columns import Column, Features
from drf_flower.table.encoding import match_names
from drf_flower.table.spelling import plain_spelling


def _as_number(category: str) -> float:
    try:
        return float(plain_spelling(category))
    except ValueError:
        return np.nan


def in_common_order(column: Column) -> Column:
    """`column` with its categories in the one order that all sites accept: by number, then text."""
    numbers = [_as_number(text) for text in column.categories]
    texts = [plain_spelling(text) for text in column.categories]
    order = np.lexsort((texts, [text.casefold() for text in texts], numbers))
    return replace(column, categories=tuple(column.categories[at] for at in order), ordered=False)


def _local_codes(local: Column, agreed: Column) -> Array:
    """The site's value for each of the `agreed` categories, or NaN."""
    if local.kind == "number":
        return np.array([_as_number(text) for text in agreed.categories])
    places = np.array([agreed.code(text) for text in local.categories], float)
    codes, known = np.full(len(agreed.categories), np.nan), ~np.isnan(places)
    codes[places[known].astype(np.intp)] = np.flatnonzero(known)
    return codes


def keeps_order(local: Column, agreed: Column) -> bool:
    """Whether a cut in a site's `local` column is also a cut among the `agreed` categories."""
    codes = _local_codes(local, agreed)
    return bool((np.diff(codes[~np.isnan(codes)]) > 0).all())


def _to_grow_on(local: Column, agreed: Column) -> Column:
    """`local` in its own order or else in the common one, whichever `agreed` keeps."""
    if agreed.kind != local.kind and (local.kind, agreed.kind) != ("number", "category"):
        raise Refused(f"its column {local.name!r} is a {local.kind}, and no schema changes that")
    if agreed.kind != "category" or local is agreed or keeps_order(local, agreed):
        return local
    if keeps_order(common := in_common_order(local), agreed):
        return common
    raise Refused(f"the schema must list the categories of {local.name!r} in sorted order")


class Renaming:
    """From a site's `local` columns to the `agreed` ones. Those that are `silent` go nowhere.

    It raises Refused for a schema that asks for more, judging only by what the site has described.

    Attributes:
        columns: The local columns that the agreed schema has, in order.
    """

    def __init__(self, local: Features, agreed: Features, silent: Collection[str] = ()) -> None:
        places: list[int | None] = list(range(len(local.columns)))
        if local.named and agreed.named:
            places = match_names(agreed.names, local.names)
        elif len(places) != len(agreed.columns):
            raise Refused(f"it has {len(places)} columns, and the schema {len(agreed.columns)}")
        used = {
            at: place
            for place, at in enumerate(places)
            if at is not None and local.names[at] not in silent
        }
        self._local, self._used = local, sorted(used)
        self._places = np.array([used[at] for at in self._used], np.int32)
        agreed_columns = [agreed.columns[place] for place in self._places]
        self.columns = tuple(
            map(_to_grow_on, (local.columns[at] for at in self._used), agreed_columns)
        )
        self._codes = [
            _local_codes(column, target) if target.kind == "category" else None
            for column, target in zip(self.columns, agreed_columns, strict=True)
        ]

    def select(self, values: Array) -> Array:
        """The `values` of all local columns as those of `columns`."""
        if self.columns == self._local.columns:
            return values
        selected = values[:, self._used]
        for at, column, cells in zip(self._used, self.columns, selected.T, strict=True):
            if column is not (local := self._local.columns[at]):
                codes = np.array([*map(column.code, local.categories), np.nan])
                cells[:] = codes[np.nan_to_num(cells, nan=-1).astype(np.intp)]
        return selected

    def of_trees(self, trees: Trees, classes: Array, site: str) -> Trees:
        """`trees` of `site`, grown on `columns`, under the agreed schema.

        `classes` has the agreed index of each of their classes, or of each number in a leaf.
        """
        thresholds = trees.cut_thresholds.copy()
        for feature, codes in enumerate(self._codes):
            if codes is not None:
                cuts = (trees.cut_features == feature) & np.isfinite(thresholds)
                known = np.flatnonzero(~np.isnan(codes))
                n_left = codes[known].searchsorted(thresholds[cuts], "right")
                beside = np.concatenate([[-1], known, [len(codes)]])
                thresholds[cuts] = (beside[n_left] + beside[n_left + 1]) // 2 + 0.5
        classes, nodes = classes.astype(np.int32), trees.nodes.copy()
        nodes[nodes < 0] = -1 - classes[-1 - nodes[nodes < 0]]
        leaves = replace(trees.leaves, columns=classes[trees.leaves.columns])
        importances = replace(trees.importances, columns=self._places[trees.importances.columns])
        features = self._places[trees.cut_features]
        return Trees.of(trees.sizes, nodes, features, thresholds, leaves, importances, site)
