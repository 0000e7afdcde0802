"""A forest's exact interventional SHAP values, for encoded rows. shapley.py has the method."""

import numpy as np

from drf_flower.checks import require
from drf_flower.compiled import Array
from drf_flower.forest import shapley
from drf_flower.forest.model import Forest
from drf_flower.forest.sparse import starts_of
from drf_flower.threads import in_threads

# What a row's values and the base value add up to, by combiner. docs/explanations.md defines each.
SCALES = {
    "soft": "probability",
    "sv": "probability",
    "wv": "weighted vote",
    "softmax": "centred log probability",
    "mean": "prediction",
    "curve": "risk",
}

_TILE_ROWS = 2048  # more rows share more work, until their sums no longer fit in the cache
_TILE_BYTES = 2**25  # for each thread, however deep the trees and wide the table
_BLOCK_CELLS = 2**22  # 32 MiB of values
# Enough rows to tell strong columns from weak, though close ones may swap places. Large forests get
# fewer, as a row may visit every node.
_RANKING_BACKGROUND = 32
_MOST_RANKING_ROWS, _FEWEST_RANKING_ROWS = 256, 16
_RANKING_NODE_VISITS = 2**28


class Explainer:
    """Explains the outputs of a forest against background rows, all of which are used.

    Args:
        forest: The model.
        background: Encoded rows that stand in for the values that are left out.

    Attributes:
        width: The number of outputs: one for each class, or else one.
        base_values: Each output's mean over the background.
        scale: The name of what the values add up to.
        block_rows: How many rows to explain at a time, to keep memory small.
    """

    def __init__(self, forest: Forest, background: Array) -> None:
        require(len(background), "the background has no rows: pass 50 to 100 typical ones")
        self._forest, self._background = forest, background
        self.width, self.scale = forest.schema.task.explained_width, SCALES[forest.combiner]
        self.block_rows = max(1, _BLOCK_CELLS // (len(forest.schema.columns) * self.width))
        self._adds_scores = forest.combiner == "softmax"
        # Of two probabilities, the first loses what the second gains, so it needs no walk.
        self._n_mirrored = int(self.width == 2 and self.scale == "probability")
        unit = forest.temperature if self._adds_scores else len(forest.trees)
        self._trees = _link(forest, range(self._n_mirrored, self.width), unit * len(background))
        step = max(1, _BLOCK_CELLS // forest.schema.width)
        blocks = (background[first : first + step] for first in range(0, len(background), step))
        totals = sum(
            (forest.totals(block).sum(axis=0, dtype=float) for block in blocks), np.zeros(1)
        )
        sums = (1 / np.array(forest.vote_scale)) @ totals.reshape(len(forest.vote_scale), -1)
        self.base_values: Array = sums[: self.width] / (unit * len(background))
        if self._adds_scores:
            self.base_values += forest.bias
            self.base_values -= self.base_values.mean()

    def shap_values(self, values: Array, n_jobs: int | None = 1) -> Array:
        """Rows × columns × `width` SHAP values for the encoded `values`, on `n_jobs` threads."""
        n_features, depth = len(self._forest.schema.columns), self._trees.depth
        require(values.ndim == 2 and values.shape[1] == n_features, "the rows are not encoded")
        result = np.empty((len(values), n_features, self.width))
        row_bytes = shapley.bytes_per_row(depth, n_features) + 8 * n_features * (1 + self.width)
        tile = max(1, min(_TILE_ROWS, _TILE_BYTES // row_bytes, len(values)))

        def work(start: int, stop: int) -> None:
            walk = shapley.new_walk(depth, n_features, tile)
            for first in range(start, stop, tile):
                rows = slice(first, min(first + tile, stop))
                result[rows] = self._explain_tile(values[rows], walk).transpose(1, 2, 0)

        pairs = len(values) * len(self._background)
        in_threads(work, len(values), n_jobs, pairs * len(self._forest.trees) * depth)
        return result

    def _explain_tile(self, values: Array, walk: shapley.Walk) -> Array:
        """Outputs × rows × columns."""
        explained = np.array(values.T, np.float64, order="C")
        sums = np.zeros((self.width, *values.shape))
        for first in range(0, len(self._background), shapley.BATCH_ROWS):
            batch = self._background[first : first + shapley.BATCH_ROWS]
            padded = np.zeros((len(explained), shapley.BATCH_ROWS))
            padded[:, : len(batch)] = batch.T
            present = _as_words(np.arange(shapley.BATCH_ROWS) < len(batch))
            rows = shapley.Rows(explained, padded, _as_words(np.isnan(padded)), present)
            shapley.add_shapley_values(self._trees, rows, walk, sums)
        if self._n_mirrored:
            sums[0] -= sums[1]
        if self._adds_scores:
            sums -= sum(sums) / self.width  # class by class, in the same order for any tile
        return sums


def _as_words(flags: Array) -> Array:
    return np.packbits(flags, axis=-1, bitorder="little").view("<u8")


def _link(forest: Forest, outputs: range, unit: float) -> shapley.LinkedTrees:
    """The forest's trees, with their votes for `outputs` alone, each divided by `unit`."""
    trees, votes = forest.trees, forest.leaf_votes(forest.vote_scale, len(forest.trees))
    bands, columns = np.divmod(votes.columns, forest.schema.width)
    amounts = votes.amounts / np.take(forest.vote_scale, bands)
    codes, roots = trees.nodes, starts_of(trees.sizes)[:-1]
    numbers = np.arange(len(trees))
    is_split = codes > 0
    splits_before = starts_of(is_split)

    cast = np.where(is_split, 0, forest.vote_numbers())
    starts, stops = votes.starts[cast], votes.starts[cast + 1]
    kept = (columns >= outputs.start) & (columns < outputs.stop) & (amounts != 0)
    kept_before = starts_of(kept)
    first = np.where(is_split, trees.left_children(), kept_before[starts])
    n_entries = np.where(is_split, 1, kept_before[stops] - kept_before[starts])

    # In breadth-first order, a level ends after the children of all the splits above it.
    depth, level_ends, ends = 0, roots + 1, roots + trees.sizes
    while (level_ends < ends).any():
        depth, level_ends = depth + 1, 2 * splits_before[level_ends] + numbers + 1
    return shapley.LinkedTrees(
        roots,
        np.array(codes, np.int32),
        first,
        n_entries.astype(np.int32),
        np.array(trees.cut_features, np.int32),
        np.array(trees.cut_thresholds, np.float64),
        columns[kept],
        amounts[kept] / unit,
        depth,
    )


def mean_absolute_shap(
    forest: Forest, values: Array, seed: int = 0, n_jobs: int | None = 1
) -> Array:
    """Each column's mean absolute SHAP value over a sample of rows, averaged over the classes.

    The work does not grow with the rows: at most 256 are explained, against at most 32.

    Args:
        forest: The model.
        values: Encoded rows, from which both samples are drawn.
        seed: Fixes the samples.
        n_jobs: The most threads.
    """
    rng = np.random.default_rng(seed)

    def sample(size: int) -> Array:
        return np.asarray(values[rng.choice(len(values), min(size, len(values)), replace=False)])

    explainer = Explainer(forest, sample(_RANKING_BACKGROUND))
    affordable = _RANKING_NODE_VISITS // (len(forest.trees.nodes) + len(forest.trees.leaves.values))
    rows = sample(min(max(affordable, _FEWEST_RANKING_ROWS), _MOST_RANKING_ROWS))
    totals = np.zeros(values.shape[1])
    for first in range(0, len(rows), explainer.block_rows):
        block = explainer.shap_values(rows[first : first + explainer.block_rows], n_jobs)
        totals += np.abs(block).sum(axis=(0, 2))
    return totals / (len(rows) * explainer.width)
