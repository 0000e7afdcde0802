"""One list of categories, in one order, from those of several sites or blocks of rows."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from typing import Any

from drf_flower.table.columns import Column, sorted_categories
from drf_flower.table.spelling import merge_spellings


def join_orders(orders: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """All texts of `orders`, each after those that precede it in any of them.

    Where the orders leave a choice, or contradict each other, sorting decides.
    """
    distinct = {tuple(dict.fromkeys(order)) for order in orders}
    texts = sorted_categories(chain(*distinct))
    rank = {text: at for at, text in enumerate(texts)}
    followers: list[list[int]] = [[] for _ in texts]
    for order in distinct:
        for earlier, later in pairwise(order):
            followers[rank[earlier]].append(rank[later])
    waits_for = Counter(chain(*followers))
    queue = [(waits_for[at], at) for at in range(len(texts))]
    heapq.heapify(queue)
    placed: dict[int, None] = {}
    while queue:
        _, at = heapq.heappop(queue)
        if at not in placed:
            placed[at] = None
            for follower in followers[at]:
                waits_for[follower] -= 1
                heapq.heappush(queue, (waits_for[follower], follower))
    return tuple(texts[at] for at in placed)


def join_categories(name: str, parts: Sequence[Column], one_table: bool = False) -> Column:
    """The column called `name` that has the categories of all `parts`, in their order if any.

    With `one_table`, the parts are blocks of one column, and not different sites' columns.
    """
    sources = [part.categories for part in parts]
    merged = merge_spellings([set(chain(*sources))] if one_table else sources)
    in_order = join_orders([merged[text] for text in p.categories] for p in parts if p.ordered)
    others = sorted_categories(set(merged.values()).difference(in_order))
    return Column(name, "category", in_order + others, ordered=bool(in_order))


def _concat(tables: Sequence[Any]) -> Any:
    """As pandas.concat, but a table has no say in the dtype of a column where it has no value.

    Pandas 3 would turn such a column of dates or numbers into objects, and pandas 2 warns of it.
    """
    import pandas as pd

    if len(tables) == 1:
        return tables[0].reset_index(drop=True)
    blanks = [set(X.columns[X.count() == 0]) for X in tables]
    filled = {name for X, blank in zip(tables, blanks, strict=True) for name in set(X) - blank}
    parts = [X.drop(columns=[*blank & filled]) for X, blank in zip(tables, blanks, strict=True)]
    return pd.concat(parts, ignore_index=True)[list(dict.fromkeys(chain(*tables)))]


def stack_tables(tables: Sequence[Any], one_table: bool = False) -> Any:
    """The rows of all DataFrames in `tables`. Categorical columns stay so, and keep their order.

    With `one_table`, they are blocks of one table, and not different sites' tables.
    """
    import pandas as pd

    tables = [table.copy(deep=False) for table in tables]
    categorical = {name for X in tables for name, kind in X.dtypes.items() if kind == "category"}
    for name in categorical if len(tables) > 1 else ():
        holders = [X for X in tables if name in X and X[name].dtype == "category"]
        sources = [X[name].cat.categories.astype(str).tolist() for X in holders]
        merged = {text: text for text in chain(*sources)} if one_table else merge_spellings(sources)
        orders = [
            [merged[text] for text in texts]
            for X, texts in zip(holders, sources, strict=True)
            if X[name].cat.ordered
        ]
        in_order = join_orders(orders)
        names = pd.Index([*in_order, *sorted(set(merged.values()).difference(in_order))], dtype=str)
        dtype = pd.CategoricalDtype(names, bool(in_order))
        for X, texts in zip(holders, sources, strict=True):
            codes = names.get_indexer([*(merged[text] for text in texts), None])
            X[name] = pd.Categorical.from_codes(codes[X[name].cat.codes], dtype=dtype)
        for X in tables:
            if name not in X or not X[name].count():  # a column with no values has no kind
                X[name] = pd.Categorical([None] * len(X), dtype=dtype)
    return _concat(tables)
