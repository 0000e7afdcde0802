"""Each kernel against a naive version of itself."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tables import blobs, contents

from drf_flower import RandomForestClassifier, RandomForestRegressor, Schema
from drf_flower.forest.binning import bin_rows, find_bins
from drf_flower.forest.growth import BinnedRows, grow_trees
from drf_flower.forest.model import Forest
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees


def impurity(y, weights, criterion):
    if criterion == "squared_error":
        return weights @ (y - np.average(y, weights=weights)) ** 2
    totals = np.bincount(y, weights)
    shares = totals[totals > 0] / weights.sum()
    return weights.sum() * (
        1 - shares @ shares if criterion == "gini" else -shares @ np.log(shares)
    )


def naive_leaf(trees, tree, row):
    first = trees.sizes[:tree].sum()
    nodes, at = trees.nodes[first:], 0
    while nodes[at] > 0:
        cut, missing_left = divmod(nodes[at] - 1, 2)
        value = float(row[trees.cut_features[cut]])
        left = missing_left if np.isnan(value) else value <= trees.cut_thresholds[cut]
        at = 2 * np.count_nonzero(nodes[:at] > 0) + (1 if left else 2)
    return first + at


@pytest.mark.parametrize("criterion", ["gini", "entropy", "squared_error"])
@given(
    seed=st.integers(0, 10**6),
    n_rows=st.sampled_from([3, 9, 30, 60, 150, 700]),
    n_values=st.sampled_from([2, 12, 200]),
    n_classes=st.sampled_from([2, 3, 9]),
    missing=st.sampled_from([0, 0.3]),
    min_leaf=st.sampled_from([1, 4]),
)
def test_the_split_is_the_best_one(criterion, seed, n_rows, n_values, n_classes, missing, min_leaf):
    rng = np.random.default_rng(seed)
    X = rng.integers(n_values, size=(n_rows, 2)).astype(float)
    X[rng.random(X.shape) < missing] = np.nan
    y, weights = rng.integers(n_classes, size=n_rows), rng.integers(1, 4, n_rows)

    def remaining(left):
        return sum(impurity(y[s], weights[s], criterion) for s in (left, ~left) if s.any())

    cuts = [(x <= t) | (np.isnan(x) & side) for x in X.T for t in set(x[x >= 0]) for side in (0, 1)]
    allowed = [left for left in map(np.bool_, cuts) if min_leaf <= left.sum() <= n_rows - min_leaf]
    kind = RandomForestRegressor if criterion == "squared_error" else RandomForestClassifier
    stump = kind(1, criterion=criterion, max_depth=1, max_features=None, bootstrap=False)
    forest = stump.set_params(min_samples_leaf=min_leaf).fit(X, y, weights).forest_
    chosen = next(forest.reached(X))[1][0] == 1
    assert remaining(chosen) == pytest.approx(min(map(remaining, [*allowed, chosen & False])))


@given(seed=st.integers(0, 10**6), dtype=st.sampled_from(["f4", "f8"]), order=st.sampled_from("CF"))
def test_rows_reach_the_leaf_that_the_thresholds_say(seed, dtype, order):
    rng = np.random.default_rng(seed)
    awkward = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, 1 + 1e-10, 1 - 1e-10, 1e-50, 3e38, -1.5]
    X = np.column_stack([rng.choice(awkward, 80), rng.normal(size=80), rng.choice(awkward[:4], 80)])
    forest = RandomForestClassifier(3, random_state=seed).fit(X, rng.integers(3, size=80)).forest_
    near = np.append(forest.trees.cut_thresholds, np.nextafter(forest.trees.cut_thresholds, np.inf))
    with np.errstate(over="ignore"):
        probes = np.array(np.vstack([X, rng.choice(near, (40, 3))]), dtype, order=order)
    expected = [[naive_leaf(forest.trees, tree, row) for row in probes] for tree in range(3)]
    assert next(forest.reached(probes))[1].tolist() == expected


def test_bins_spend_their_edges_well_and_fill_a_buffer_in_blocks():
    rng = np.random.default_rng(0)
    sparse = np.where(rng.random(9000) < 0.9, 0, rng.random(9000))
    X = np.column_stack([sparse, rng.lognormal(sigma=2, size=9000), np.full(9000, np.nan)])
    bins = find_bins(Schema.infer(X, sparse > 0), X)
    assert bins.lane_bins.tolist() == pytest.approx([255, 255, 1], abs=2)
    assert (X[:, 1] > bins.edges[1, bins.lane_bins[1] - 2]).sum() < 5
    codes = np.empty((3, 9000), np.uint8)
    for first in range(0, 9000, 700):
        bin_rows(bins, X[first : first + 700], out=codes, first_row=first)
    for lane, values in enumerate(X.T):
        expected = np.where(np.isnan(values), 255, np.searchsorted(bins.edges[lane], values))
        assert np.array_equal(codes[lane], expected)


def test_trees_grown_apart_join_to_the_same_forest():
    X, y = blobs()
    schema = Schema.infer(X, y)
    bins = find_bins(schema, X)

    def grown(indices):
        table = BinnedRows(schema, bins, bin_rows(bins, X), y)
        return grow_trees(table, TreeSettings(min_samples_leaf=3), indices, seed=1)

    parts = Trees.join([grown([4, 0]), grown([]), grown([1, 3, 2])])
    assert contents(Forest(schema, parts.take([1, 2, 4, 3, 0]))) == contents(
        Forest(schema, grown(range(5)))
    )
    assert contents(Forest(schema, parts.take([0]))) == contents(Forest(schema, grown([4])))


@pytest.mark.slow
def test_of_ten_sites_that_start_together_one_compiles(tmp_path):
    fit = "import numpy; from drf_flower import RandomForestClassifier as Forest; X = numpy.eye(4)"
    fit += "; print(Forest(bootstrap=False).fit(X, range(4)).predict(X))"
    cache = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    options = {"env": os.environ | cache, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    sites = [subprocess.Popen([sys.executable, "-c", fit], **options) for _ in range(10)]
    outputs = [site.communicate()[0].decode() for site in sites]
    assert all("[0 1 2 3]" in output for output in outputs)
    assert "compiling its kernels" in "".join(outputs)
    assert len(re.findall("data saved to .*grow_tree", "".join(outputs))) == 1


def test_tree_scores_follow_their_definitions():
    X, y = blobs()
    forest = RandomForestClassifier(4, max_depth=3, random_state=0).fit(X, y).forest_
    X, y = X[y < 2], y[y < 2]
    scores = forest.score_trees(X, y)
    for at in range(4):
        right = Forest(forest.schema, forest.trees.take([at])).outputs(X).argmax(axis=1) == y
        recall = np.array([right[y == 0].mean(), right[y == 1].mean()])
        assert scores.accuracy[at] == pytest.approx(right.mean())
        assert scores.weighted_accuracy[at] == pytest.approx(right.mean() * recall.mean())
        assert scores.vote_weights[at, :2] == pytest.approx(recall * recall.mean())
