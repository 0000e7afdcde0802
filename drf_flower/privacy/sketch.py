"""A naive-Bayes picture of the rows, from three noisy releases. It guides all that follows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from drf_flower.checks import require
from drf_flower.compiled import Array
from drf_flower.forest.sparse import SparseRows, starts_of
from drf_flower.forest.trees import Trees
from drf_flower.privacy.releases import Queries, Query, check_size
from drf_flower.schema import Schema
from drf_flower.table.columns import Column

_MOST_CODES = 100  # a column of more categories is binned like a number
_MOST_GROUPS = 14
_DOUBT = 5  # a histogram is half trusted when its noise is 1 / _DOUBT of the rows


class Sketch(NamedTuple):
    """Column j has len(edges[j]) + 1 cells, and missing values fall in the first."""

    n_rows: float
    prior: Array
    edges: list[Array]
    below: list[Array]  # by column: the share of each class under each cell boundary
    strength: float = 0.0  # rows / (the noise of the whole budget × classes ** 1.5)
    evidence: Trees = Trees.none()  # a tree for each column, with log likelihood ratios


def _by_code(column: Column) -> bool:
    return column.kind == "category" and len(column.categories) <= _MOST_CODES


def check_schema(schema: Schema) -> None:
    require(len(schema.classes) > 1, "a private forest needs a schema with two classes or more")
    for column in schema.columns:
        known = column.categories if column.kind == "category" else column.bounds
        wanted = "categories" if column.kind == "category" else "bounds"
        require(known, f"a private forest needs the public {wanted} of column {column.name!r}")
    groups = sum(len(c.categories) + 1 if _by_code(c) else _MOST_GROUPS for c in schema.columns)
    check_size(groups * schema.width)


def bounds_of(column: Column) -> tuple[float, float]:
    if column.kind == "category":
        return 0, len(column.categories) - 1
    assert column.bounds
    return column.bounds


def _edges_at(column: Column, fractions: Array) -> Array:
    """No edge parts a bound from values beyond it, which clips them. -1 parts off the missing."""
    low, high = bounds_of(column)
    edges = np.maximum(low * (1 - fractions.clip(0)) + high * fractions.clip(0), low)
    return np.where(fractions < 0, -np.inf, np.where(edges < high, edges, np.inf))


def ladders(edges: Sequence[Array]) -> Trees:
    """Histograms as trees: leaf i of tree j holds edges[j][i - 1] < column j <= edges[j][i]."""
    n_cuts = np.array([len(own) for own in edges])
    features = np.repeat(np.arange(len(edges)), n_cuts)
    nodes, cuts = np.zeros(2 * len(features) + len(edges), np.int32), np.arange(len(features))
    nodes[2 * cuts + features] = 2 + 2 * cuts
    leaves = SparseRows.empty(len(features) + len(edges))
    return Trees.of(2 * n_cuts + 1, nodes, features, np.concatenate(edges), leaves)


def one_leaf() -> Trees:
    return ladders([np.empty(0)])


def by_tree(trees: Trees, table: Array) -> list[Array]:
    return np.split(table, starts_of(trees.leaf_counts)[1:-1])


def _shares(counts: Array, total: float) -> Array:
    """The nearest histogram that is not negative and sums to `total`, as shares."""
    excess = (np.cumsum(np.sort(counts)[::-1]) - total) / np.arange(1, len(counts) + 1)
    return np.asarray(np.maximum(counts - excess.max(), 0) / total)


def _smoothed(shares: Array) -> Array:
    return (shares + 0.02 / len(shares)) / 1.02


def _grid(rows_per_noise: float) -> Array:
    """Edges as fractions of a column's range: missing, the lower bound, then bins."""
    bins = int(np.clip(rows_per_noise, 4, 24))
    near_low = 16.0 ** np.arange(-3 if rows_per_noise > 20 else 0, 0)  # for long tails
    return np.concatenate([[-1, 0], near_low / bins, np.arange(1, bins) / bins])


def _quantile_cells(grid: Array, shares: Array, least_share: float) -> tuple[Array, Array]:
    """Edges near quantiles, as fractions of the range, and the share of rows in each cell."""
    knots, below = np.r_[grid[1:], 1], np.r_[0, np.cumsum(shares[2:])]
    blend = below + 0.25 * knots  # some even spacing keeps cuts in thin tails
    cuts = np.interp(np.linspace(0, blend[-1], max(4, int(24 * below[-1])) + 1), blend, knots)
    cells = np.r_[shares[:2], np.diff(np.interp(cuts, knots, below))]
    keep = np.r_[shares[:2] > least_share, np.ones(len(cuts) - 2, bool)]
    return np.r_[-1, cuts[:-1]][keep], np.bincount(np.r_[0, np.cumsum(keep)], cells)


def _group_cells(shares: Array, n_groups: int) -> Array:
    weights = np.sqrt(shares)  # so that rare values get groups of their own
    middles = (np.cumsum(weights) - weights / 2) / weights.sum()
    return np.unique((middles * n_groups).astype(int), return_inverse=True)[1]


def _class_prior(tables: list[Array], n_rows: float, noise: float) -> Array:
    weights = np.array([1 / len(table) for table in tables])
    counts = np.average([table.sum(0) for table in tables], axis=0, weights=weights)
    trust = max(0, 1 - noise**2 / weights.sum() / max(counts.var(), 1e-9))
    return _smoothed(_shares(trust * counts, n_rows))


def _class_ratios(
    tables: list[Array], group_shares: list[Array], prior: Array, n_rows: float, noise: float
) -> Iterator[Array]:
    """P(group | class) / P(group) for each column, shrunk towards 1 by a Wiener filter."""
    expected = [n_rows * np.outer(shares, prior) for shares in group_shares]
    gaps = [table - own for table, own in zip(tables, expected, strict=True)]
    gaps = [gap - np.outer(gap.sum(1), prior) for gap in gaps]
    # A gap's signal variance is its shape times one power for the column, fitted by moments.
    shapes = [own * n_rows * prior * (1 - prior) / len(own) for own in expected]
    gap_noise = noise**2 * (1 - 2 * prior + len(prior) * prior**2)
    weights = np.array([(shape**2).sum() for shape in shapes])
    moments = [((gap**2 - gap_noise) * own).sum() for gap, own in zip(gaps, shapes, strict=True)]
    usual = max(sum(moments) / weights.sum(), 0.1)
    powers = usual + (moments / weights - usual) * usual**2 / (usual**2 + 2 * noise**4 / weights)
    for j, power in enumerate(np.maximum(powers, usual / 100)):
        trust = power * shapes[j] / (power * shapes[j] + noise**2)
        floor = 0.05 + 0.5 * np.sqrt(trust) * noise / np.maximum(expected[j], noise)
        ratios = np.maximum(1 + trust * gaps[j] / expected[j], floor)
        yield ratios / (group_shares[j] @ ratios)


def _cells(
    schema: Schema, n_rows: float, noise: float, rho: float
) -> Queries[tuple[list[Array], list[Array]]]:
    """Each column's edges, and the share of rows in each of its cells."""
    grid, trust = _grid(n_rows / noise), 1 / (1 + (_DOUBT * noise / n_rows) ** 2)
    edges = [
        np.arange(len(column.categories)) - 0.5 if _by_code(column) else _edges_at(column, grid)
        for column in schema.columns
    ]
    trees, shares = ladders(edges), []
    for j, counts in enumerate(by_tree(trees, (yield Query(trees, rho, by_class=False)))):
        column = schema.columns[j]
        even = 1 / len(counts) if _by_code(column) else np.r_[0, 0, np.diff(grid[1:], append=1)]
        cells = _shares((1 - trust) * n_rows * even + trust * counts[:, 0], n_rows)
        if not _by_code(column):
            cuts, cells = _quantile_cells(grid, cells, max(0.02, 1.5 * noise / n_rows))
            edges[j] = _edges_at(column, cuts)
        shares.append(_smoothed(cells))
    return edges, shares


def sketch(schema: Schema, n_sites: int, rho: float, parts: Sequence[float]) -> Queries[Sketch]:
    """Spend these parts of `rho` on the row count, the histograms, and the same by class."""
    n_columns, noise = len(schema.columns), np.sqrt(n_sites / (2 * rho))
    count_noise, grid_noise, class_noise = noise * np.sqrt(np.r_[1, n_columns, n_columns] / parts)
    counted = yield Query(one_leaf(), parts[0] * rho, by_class=False)
    n_rows = max(counted.item(), count_noise, 1)
    strength = n_rows / (noise * schema.width**1.5)
    edges, shares = yield from _cells(schema, n_rows, grid_noise, parts[1] * rho)
    n_groups = round(np.clip(2.7 * strength**0.35, 2, _MOST_GROUPS))
    groups = [
        np.arange(len(cells)) if _by_code(column) else _group_cells(cells, n_groups)
        for column, cells in zip(schema.columns, shares, strict=True)
    ]
    trees = ladders([edges[j][np.diff(own) > 0] for j, own in enumerate(groups)])
    tables = by_tree(trees, (yield Query(trees, parts[2] * rho)))
    prior = _class_prior(tables, n_rows, class_noise)
    group_shares = list(map(np.bincount, groups, shares))
    ratios = list(_class_ratios(tables, group_shares, prior, n_rows, class_noise))
    below = [
        np.pad(np.cumsum(shares[j][:, None] * ratios[j][own], axis=0), [(1, 0), (0, 0)])
        for j, own in enumerate(groups)
    ]
    evidence = trees.with_leaves(SparseRows.of(np.log(np.concatenate(ratios))))
    return Sketch(n_rows, prior, edges, below, strength, evidence)


def blind_sketch(schema: Schema, n_rows: float) -> Sketch:
    """From the bounds alone: rows and classes are taken to be spread evenly."""
    levels = np.linspace(0, 1, 17)
    edges = [_edges_at(column, levels[1:-1]) for column in schema.columns]
    below = [np.tile(levels[:, None], schema.width)] * len(edges)
    return Sketch(n_rows, np.full(schema.width, 1 / schema.width), edges, below)
