"""A forest applied to a table as a user gives it, a block of rows at a time."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from drf_flower.compiled import Array
from drf_flower.forest.model import Forest
from drf_flower.forest.sparse import starts_of
from drf_flower.schema import Schema
from drf_flower.table.encoding import as_table, encode, in_schema_order
from drf_flower.table.sparse_table import SparseTable
from drf_flower.table.unknown import refuse_unknown_columns
from drf_flower.tasks.task import Reached
from drf_flower.threads import in_threads

_BLOCK_CELLS = 2**17  # predicted at once: 1 MiB of values, which stays in the cache
_FEWEST_BLOCK_ROWS = 2048  # each block loads every tree
_MOST_SPARSE_CELLS = 2**21  # made dense at once, however few rows that is
_TEXT_ROWS = 2**16  # looking up a text column has a fixed cost for each block
_PATHS_AT_ONCE = 2**13  # their nodes stay in the cache while each level is filled


def _block_rows(schema: Schema, table: Any) -> int:
    step = max(_BLOCK_CELLS // max(table.shape[1], schema.width), _FEWEST_BLOCK_ROWS)
    if isinstance(table, SparseTable):
        return int(min(step, _MOST_SPARSE_CELLS // table.shape[1]))
    return int(step)


def encoded_blocks(schema: Schema, table: Any, rows: Array) -> Iterator[tuple[slice, Array]]:
    """These `rows` of `table`, encoded under `schema` in blocks, each with its place among them."""
    step = max(_block_rows(schema, table), _MOST_SPARSE_CELLS // max(table.shape[1], 32))
    for first in range(0, len(rows), step):
        block = slice(first, first + step)
        yield block, encode(schema, getattr(table, "iloc", table)[rows[block]])


def reached_in_blocks(forest: Forest, table: Any, rows: Array, n_jobs: int | None) -> Reached:
    """`forest.reached`, for these `rows` of a `table` that is not encoded, on `n_jobs` threads."""
    for block, values in encoded_blocks(forest.schema, table, rows):
        for part, leaves in forest.reached(values, n_jobs):
            first = block.start + part.start
            yield slice(first, first + leaves.shape[1]), leaves


class TablePredictor(NamedTuple):
    """A forest, and how it reads tables."""

    forest: Forest
    owner: str  # the estimator's name, for messages
    grouping: Collection[str] = ()  # the columns by which the training rows were grouped
    n_jobs: int | None = 1

    def table(self, X: Any) -> Any:
        """`X` with the forest's columns, in their order."""
        return in_schema_order(self.forest.schema, as_table(X, sparse=True), self.owner)

    def outputs(self, X: Any, finish: Callable[[Array], Array] = np.asarray) -> Array:
        """The forest's outputs for `X`, with `finish` applied to each block of them."""
        return self._in_blocks(
            X, lambda values, n_jobs: finish(self.forest.outputs(values, n_jobs))
        )

    def risks(self, X: Any) -> Array:
        """A survival forest's risk for each row of `X`."""
        return self._in_blocks(X, self.forest.risks)

    def _in_blocks(self, X: Any, predict: Callable[[Array, int | None], Array]) -> Array:
        forest, schema, table = self.forest, self.forest.schema, self.table(X)
        step, rows = _block_rows(schema, table), getattr(table, "iloc", table)
        whole = None
        if len(table) <= 2 * step:
            whole = encode(schema, table[:] if isinstance(table, SparseTable) else table)
        refuse_unknown_columns(schema, table, whole, self.grouping)
        if whole is not None:
            return predict(whole, self.n_jobs)
        # In blocks that stay in the cache, so that encoding and combining are threaded too.
        sample = predict(encode(schema, rows[:1]), 1)  # packs the trees, once
        outputs = np.empty((len(table), *sample.shape[1:]), sample.dtype)
        has_text = not schema.all_numbers and not isinstance(table, SparseTable)
        encoded_rows = max(step, _TEXT_ROWS) if has_text else step

        def work(start: int, stop: int) -> None:
            for first in range(start, stop, encoded_rows):
                values = encode(schema, rows[first : min(first + encoded_rows, stop)])
                for at in range(0, len(values), step):
                    block = values[at : at + step]
                    outputs[first + at : first + at + len(block)] = predict(block, 1)

        in_threads(work, len(table), self.n_jobs, 20 * len(table) * len(forest.trees))
        return outputs

    def leaves(self, X: Any) -> Array:
        """Rows × trees: the leaf that each row of `X` reaches, numbered within its tree."""
        forest, table = self.forest, self.table(X)
        refuse_unknown_columns(forest.schema, table, None, self.grouping)
        leaves = np.empty((len(table), len(forest.trees)), np.int64)
        for rows, reached in reached_in_blocks(forest, table, np.arange(len(table)), self.n_jobs):
            leaves[rows] = reached.T
        leaves -= starts_of(forest.trees.sizes)[:-1]
        return leaves

    def paths(self, X: Any) -> tuple[Any, Array]:
        """Sparse rows × nodes, with 1 where a row of `X` passes; and where each tree starts."""
        from scipy.sparse import csr_matrix

        trees = self.forest.trees
        starts, parents = starts_of(trees.sizes), trees.parents()
        leaves = self.leaves(X) + starts[:-1]
        nodes = leaves.ravel()
        path_starts = starts_of(trees.depths()[nodes] + 1)
        passed = np.empty(path_starts[-1], np.int32 if len(parents) < 2**31 else np.int64)
        for first in range(0, len(nodes), _PATHS_AT_ONCE):
            # Paths are filled from the leaf up, which leaves their nodes in ascending order.
            here = nodes[first : first + _PATHS_AT_ONCE]
            places = path_starts[first + 1 : first + 1 + len(here)]
            while len(here):
                places = places - 1
                passed[places], here = here, parents[here]
                here, places = here[here >= 0], places[here >= 0]
        cells = np.ones(len(passed), np.int64), passed, path_starts[:: len(trees)]
        return csr_matrix(cells, (len(leaves), len(parents))), starts
