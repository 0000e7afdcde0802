"""A naive-Bayes picture of the rows, from three noisy releases. It guides all that follows.

1. The row count. Against the noise, it decides how fine the next two releases can be.
2. A histogram of each column, on an even grid between its public bounds. From it the column is cut
   anew into *cells* of about equal rows, whose edges are the only thresholds that trees will use.
3. Class counts in a few *groups* of neighbouring cells of each column. They give the class prior,
   and for each group how much likelier it is under each class.

A site only answers sums by leaf, so each histogram is asked for as a tree (see `ladders`). Every
noisy table is pulled towards a plain guess, the more so the more noise it has: histograms towards
an even spread, classes towards equal shares, and columns towards telling nothing of the class.

Throughout, `noise` is the standard deviation of one released count. The constants are empirical.
"""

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

# The grid has one bin for each `noise` rows, within these limits. Finer bins place cuts better, and
# each holds fewer rows against the same noise.
_FEWEST_BINS, _MOST_BINS = 4, 24
# With this many rows for each `noise`, the first bin is cut again at these fractions of its width.
# A column with a long tail has nearly all of its rows there.
_TAIL_ROWS_PER_NOISE = 20
_TAIL_FRACTIONS = 16.0 ** np.arange(-3, 0)
_DOUBT = 5  # a histogram is half trusted when its noise is 1 / _DOUBT of the rows

# A column gets _MOST_CELLS if all of its rows lie above the lower bound, and fewer in proportion.
_FEWEST_CELLS, _MOST_CELLS = 4, 24
# The weight of even spacing against quantiles, which alone would leave a thin tail without a cut.
_EVEN_SPACING = 0.25
# Missing values and the lower bound each get a cell if they hold over this share of the rows, and
# over this many times the noise.
_LEAST_CELL_SHARE, _LEAST_CELL_NOISES = 0.02, 1.5
_BLIND_CELLS = 16  # of each column, where there is no histogram

# A column has _GROUPS_AT_UNIT_STRENGTH × strength ** _GROUPS_POWER groups. More follow the classes
# more closely, and each holds fewer rows against the same noise.
_GROUPS_AT_UNIT_STRENGTH, _GROUPS_POWER = 2.7, 0.35
_MOST_GROUPS = 14
_SMOOTHING = 0.02  # of the rows are added evenly to a histogram, so that no share is 0
# The average column's signal is taken to be at least _LEAST_POWER, and no column's is under the
# average / _LEAST_POWER_PARTS. Noise can make the estimates negative, which would blind the sketch.
_LEAST_POWER, _LEAST_POWER_PARTS = 0.1, 100
# A likelihood ratio is at least _LEAST_RATIO, plus up to _NOISY_RATIO where a count is within the
# noise. A count that is low by chance then cannot rule a class out.
_LEAST_RATIO, _NOISY_RATIO = 0.05, 0.5


class Sketch(NamedTuple):
    """What the three releases tell of the rows.

    Args:
        n_rows: The noisy row count, at least 1.
        prior: Each class's share of the rows.
        edges: By column, the edges between its cells. Missing values fall in the first cell.
        below: By column, the share of each class's rows that lies in the cells before each one
            (cells + 1 × classes).
        strength: How far the rows stand above the noise: rows / (noise × classes ** 1.5), for the
            noise of one count that took the whole budget. It sizes the trees.
        evidence: A tree for each column, whose leaves hold log likelihood ratios by class.
        column_odds: Whole numbers, in proportion to which random cuts pick their columns.
    """

    n_rows: float
    prior: Array
    edges: list[Array]
    below: list[Array]
    strength: float = 0.0
    evidence: Trees = Trees.none()
    column_odds: Array | int = 1


def _by_code(column: Column) -> bool:
    """Whether each category of `column` has a cell and a group to itself."""
    return column.kind == "category" and len(column.categories) <= _MOST_CODES


def check_schema(schema: Schema) -> None:
    """Raise ValueError unless `schema` gives all the public facts that a private forest needs."""
    require(len(schema.classes) > 1, "a private forest needs a schema with two classes or more")
    for column in schema.columns:
        known = column.categories if column.kind == "category" else column.bounds
        wanted = "categories" if column.kind == "category" else "bounds"
        require(known, f"a private forest needs the public {wanted} of column {column.name!r}")
    groups = sum(len(c.categories) + 1 if _by_code(c) else _MOST_GROUPS for c in schema.columns)
    check_size(groups * schema.width)


def bounds_of(column: Column) -> tuple[float, float]:
    """The least and greatest encoded value of `column`, from a schema that has been checked."""
    if column.kind == "category":
        return 0, len(column.categories) - 1
    assert column.bounds
    return column.bounds


def _edges_at(column: Column, fractions: Array) -> Array:
    """Thresholds at these `fractions` of the column's range. -1 parts off the missing values.

    A threshold at the upper bound becomes infinity, so a value beyond a bound always goes the same
    way as the bound: that is how values are clipped.
    """
    low, high = bounds_of(column)
    edges = np.maximum(low * (1 - fractions.clip(0)) + high * fractions.clip(0), low)
    return np.where(fractions < 0, -np.inf, np.where(edges < high, edges, np.inf))


def ladders(edges: Sequence[Array]) -> Trees:
    """Histograms as trees, one for each column, from each column's sorted `edges`.

    Every split has a leaf on its left and the next split on its right, so leaf i of tree j holds
    the rows with edges[j][i - 1] < column j <= edges[j][i]. Missing values go to the first leaf.
    """
    n_cuts = np.array([len(column_edges) for column_edges in edges])
    features = np.repeat(np.arange(len(edges)), n_cuts)
    nodes, cuts = np.zeros(2 * len(features) + len(edges), np.int32), np.arange(len(features))
    nodes[2 * cuts + features] = 2 + 2 * cuts
    leaves = SparseRows.empty(len(features) + len(edges))
    return Trees.of(2 * n_cuts + 1, nodes, features, np.concatenate(edges), leaves)


def one_leaf() -> Trees:
    """One tree with no split. Its sum is over all rows."""
    return ladders([np.empty(0)])


def by_tree(trees: Trees, table: Array) -> list[Array]:
    """`table`, which has a row for each leaf of `trees`, cut into one table for each tree."""
    return np.split(table, starts_of(trees.leaf_counts)[1:-1])


def _shares(counts: Array, total: float) -> Array:
    """The nearest histogram that is not negative and sums to `total`, as shares."""
    excess = (np.cumsum(np.sort(counts)[::-1]) - total) / np.arange(1, len(counts) + 1)
    return np.asarray(np.maximum(counts - excess.max(), 0) / total)


def _smoothed(shares: Array) -> Array:
    return (shares + _SMOOTHING / len(shares)) / (1 + _SMOOTHING)


def _grid(rows_per_noise: float) -> Array:
    """Edges as fractions of a column's range: missing, the lower bound, then bins."""
    bins = int(np.clip(rows_per_noise, _FEWEST_BINS, _MOST_BINS))
    near_low = _TAIL_FRACTIONS if rows_per_noise > _TAIL_ROWS_PER_NOISE else np.empty(0)
    return np.concatenate([[-1, 0], near_low / bins, np.arange(1, bins) / bins])


def _quantile_cells(grid: Array, shares: Array, least_share: float) -> tuple[Array, Array]:
    """Edges near quantiles, as fractions of the range, and the share of rows in each cell.

    `shares` is the histogram on `grid`. Its first two bins, the missing values and the lower bound,
    each join the next cell unless they hold over `least_share`.
    """
    knots, below = np.r_[grid[1:], 1], np.r_[0, np.cumsum(shares[2:])]
    blend = below + _EVEN_SPACING * knots
    n_cells = max(_FEWEST_CELLS, int(_MOST_CELLS * below[-1]))
    cuts = np.interp(np.linspace(0, blend[-1], n_cells + 1), blend, knots)
    cells = np.r_[shares[:2], np.diff(np.interp(cuts, knots, below))]
    keep = np.r_[shares[:2] > least_share, np.ones(len(cuts) - 2, bool)]
    return np.r_[-1, cuts[:-1]][keep], np.bincount(np.r_[0, np.cumsum(keep)], cells)


def _group_cells(shares: Array, n_groups: int) -> Array:
    """Each cell's group: up to `n_groups` runs of neighbours, of about equal weight."""
    weights = np.sqrt(shares)  # so that rare values get groups of their own
    middles = (np.cumsum(weights) - weights / 2) / weights.sum()
    return np.unique((middles * n_groups).astype(int), return_inverse=True)[1]


def _class_prior(tables: list[Array], n_rows: float, noise: float) -> Array:
    """The class shares, from every column's table of groups × classes.

    Each table sums to the class counts, with less noise the fewer groups it has. The counts are
    shrunk towards equal shares by the part of their variance that noise explains.
    """
    weights = np.array([1 / len(table) for table in tables])
    counts = np.average([table.sum(0) for table in tables], axis=0, weights=weights)
    trust = max(0, 1 - noise**2 / weights.sum() / max(counts.var(), 1e-9))
    return _smoothed(_shares(trust * counts, n_rows))


def _class_ratios(
    tables: list[Array], group_shares: list[Array], prior: Array, n_rows: float, noise: float
) -> Iterator[Array]:
    """P(group | class) / P(group) for each column, shrunk towards 1 by a Wiener filter.

    A gap is a count less what it would be if the column told nothing of the class. The filter keeps
    signal / (signal + noise) of each gap, in variances. The signal's variance is modelled as a
    known shape times one power for the column. Powers are fitted by the method of moments, and each
    is pulled towards that of all columns together, the more so the noisier it is.
    """
    expected = [n_rows * np.outer(shares, prior) for shares in group_shares]
    gaps = [table - counts for table, counts in zip(tables, expected, strict=True)]
    # An error in a group's total says nothing of the classes, so it is taken out.
    gaps = [gap - np.outer(gap.sum(1), prior) for gap in gaps]
    shapes = [counts * n_rows * prior * (1 - prior) / len(counts) for counts in expected]
    gap_noise = noise**2 * (1 - 2 * prior + len(prior) * prior**2)
    weights = np.array([(shape**2).sum() for shape in shapes])
    moments = [
        ((gap**2 - gap_noise) * shape).sum() for gap, shape in zip(gaps, shapes, strict=True)
    ]
    usual = max(sum(moments) / weights.sum(), _LEAST_POWER)
    powers = usual + (moments / weights - usual) * usual**2 / (usual**2 + 2 * noise**4 / weights)
    for j, power in enumerate(np.maximum(powers, usual / _LEAST_POWER_PARTS)):
        trust = power * shapes[j] / (power * shapes[j] + noise**2)
        floor = _LEAST_RATIO + _NOISY_RATIO * np.sqrt(trust) * noise / np.maximum(
            expected[j], noise
        )
        ratios = np.maximum(1 + trust * gaps[j] / expected[j], floor)
        yield ratios / (group_shares[j] @ ratios)


def _cells(
    schema: Schema, n_rows: float, noise: float, rho: float
) -> Queries[tuple[list[Array], list[Array]]]:
    """Ask for the histograms. Returns each column's edges, and the share of rows in its cells."""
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
            least_share = max(_LEAST_CELL_SHARE, _LEAST_CELL_NOISES * noise / n_rows)
            cuts, cells = _quantile_cells(grid, cells, least_share)
            edges[j] = _edges_at(column, cuts)
        shares.append(_smoothed(cells))
    return edges, shares


def sketch(schema: Schema, n_noises: float, rho: float, parts: Sequence[float]) -> Queries[Sketch]:
    """Yield the three queries, take the summed answer to each, and return the sketch.

    Args:
        schema: The public schema.
        n_noises: The variance of the noise in each answer, as a multiple of one full release's.
        rho: The budget of the whole forest, as zCDP.
        parts: The shares of `rho` for the row count, the histograms and the class counts.
    """
    n_columns, noise = len(schema.columns), np.sqrt(n_noises / (2 * rho))
    count_noise, grid_noise, class_noise = noise * np.sqrt(np.r_[1, n_columns, n_columns] / parts)
    counted = yield Query(one_leaf(), parts[0] * rho, by_class=False)
    n_rows = max(counted.item(), count_noise, 1)
    strength = n_rows / (noise * schema.width**1.5)
    edges, shares = yield from _cells(schema, n_rows, grid_noise, parts[1] * rho)
    n_groups = round(np.clip(_GROUPS_AT_UNIT_STRENGTH * strength**_GROUPS_POWER, 2, _MOST_GROUPS))
    groups = [
        np.arange(len(cells)) if _by_code(column) else _group_cells(cells, n_groups)
        for column, cells in zip(schema.columns, shares, strict=True)
    ]
    trees = ladders(
        [edges[j][np.diff(group_of_cell) > 0] for j, group_of_cell in enumerate(groups)]
    )
    tables = by_tree(trees, (yield Query(trees, parts[2] * rho)))
    prior = _class_prior(tables, n_rows, class_noise)
    group_shares = list(map(np.bincount, groups, shares))
    ratios = list(_class_ratios(tables, group_shares, prior, n_rows, class_noise))
    below = [
        np.pad(np.cumsum(shares[j][:, None] * ratios[j][group_of_cell], axis=0), [(1, 0), (0, 0)])
        for j, group_of_cell in enumerate(groups)
    ]
    evidence = trees.with_leaves(SparseRows.of(np.log(np.concatenate(ratios))))
    return Sketch(n_rows, prior, edges, below, strength, evidence)


def blind_sketch(schema: Schema, n_rows: float) -> Sketch:
    """A sketch from the bounds in `schema`, with `n_rows` rows and all classes spread evenly."""
    levels = np.linspace(0, 1, _BLIND_CELLS + 1)
    edges = [_edges_at(column, levels[1:-1]) for column in schema.columns]
    below = [np.tile(levels[:, None], schema.width)] * len(edges)
    return Sketch(n_rows, np.full(schema.width, 1 / schema.width), edges, below)
