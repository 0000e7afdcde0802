"""Each kernel against a naive version of itself.

`@oracle_for` names the kernels and inlined functions that a test checks. One that no test names
fails `test_every_kernel_has_an_oracle`.
"""

import ast
import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import test_joint_kernels  # noqa: F401  (it adds its oracles)
from hypothesis import given
from hypothesis import strategies as st
from oracles import WITH_ORACLE, oracle_for
from scipy.sparse import csr_array
from scipy.special import ndtri, xlogy
from shapley_oracle import brute_force_shap
from tables import blobs, contents

import drf_flower
from drf_flower import RandomForestClassifier, RandomForestRegressor, Schema, synthetic
from drf_flower.compiled import (
    KEYS_AT_ONCE,
    count_below,
    kernel,
    prefetch,
    random_below,
    random_bits,
)
from drf_flower.forest.binning import EDGES_PER_LANE, bin_rows, find_bins, place_edges
from drf_flower.forest.explain import Explainer
from drf_flower.forest.grower import partition
from drf_flower.forest.growth import BinnedRows, grow_trees
from drf_flower.forest.leaf_sums import sum_by_leaf
from drf_flower.forest.model import Forest
from drf_flower.forest.out_of_bag import predict_left_out
from drf_flower.forest.rare import claim_edges, rare_rows
from drf_flower.forest.sampling import draw_samples, plan_sampling
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees, _count_table_leaves
from drf_flower.forest.wide_codes import widen
from drf_flower.privacy.walk import Paths, add_along
from drf_flower.tasks.regression import Regression
from drf_flower.tasks.time_to_event import concordance

EXEMPT = ("federation.",)
seeds = st.integers(0, 10**6)


def test_every_kernel_has_an_oracle():
    package, compiled = Path(drf_flower.__file__).parent, set()
    for path in package.rglob("*.py"):
        module = ".".join(path.relative_to(package).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            for decorator in getattr(node, "decorator_list", ()):
                name = ast.unparse(decorator).partition("(")[0].rpartition(".")[2]
                if name in ("kernel", "inlined", "inlined_early", "_machine_operation", "njit"):
                    compiled.add(f"{module.removesuffix('.__init__')}.{node.name}")
    assert {name for name in compiled if not name.startswith(EXEMPT)} == WITH_ORACLE


def naive_bits(seed, counter):
    bits = (seed + counter * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def naive_uniform(seed, counter):
    return (naive_bits(seed, counter) >> 11) / 2**53


def impurity(y, weights, criterion):
    if criterion == "squared_error":
        return weights @ (y - np.average(y, weights=weights)) ** 2
    if criterion == "poisson":
        return weights @ xlogy(y, y / np.average(y, weights=weights)) if y.any() else np.inf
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


def least_remaining(X, y, weights, criterion, min_leaf):
    """The impurity that the best of all cuts leaves, or None if no cut is allowed."""
    cuts = [(x <= t) | (np.isnan(x) & side) for x in X.T for t in set(x[x >= 0]) for side in (0, 1)]
    allowed = [left for left in map(np.bool_, cuts) if min_leaf <= left.sum() <= len(y) - min_leaf]
    return min((remaining(left, y, weights, criterion) for left in allowed), default=None)


def remaining(left, y, weights, criterion):
    return sum(impurity(y[side], weights[side], criterion) for side in (left, ~left) if side.any())


@kernel
def draw(seed, counter, bound):
    return random_bits(seed, counter), random_below(seed, counter, bound)


@oracle_for("compiled", "random_bits random_below")
@given(seed=st.integers(0, 2**63 - 1), counter=st.integers(0, 2**40), bound=st.integers(1, 2**53))
def test_random_draws_are_splitmix64(seed, counter, bound):
    expected = naive_bits(seed, counter), int(naive_uniform(seed, counter) * bound)
    assert draw(seed, counter, bound) == expected


@kernel
def prefetch_and_count(keys, start, at):
    prefetch(keys, start)
    return count_below(keys, start, keys[at])


@oracle_for("compiled", "count_below prefetch")
@given(seed=seeds, start=st.integers(0, 40), at=st.integers(0, 79))
def test_the_vector_compare_counts_and_a_prefetch_changes_nothing(seed, start, at):
    keys = np.random.default_rng(seed).integers(-9, 9, 80, np.int16) * 3000
    expected = sum(key < keys[at] for key in keys[start : start + KEYS_AT_ONCE])
    assert prefetch_and_count(keys, start, at) == expected


@kernel
def run_partition(lane, rows, spare, last_left, missing_left):
    return partition(lane, rows, spare, last_left, missing_left)


@oracle_for("forest.grower", "partition")
@oracle_for("forest.splitter", "goes_right")
@given(seed=seeds, last_left=st.sampled_from([0, 7, 254]), missing_left=st.integers(0, 1))
def test_a_partition_keeps_the_order_on_each_side(seed, last_left, missing_left):
    rng = np.random.default_rng(seed)
    lane = rng.choice(np.uint8([0, 7, 8, 254, 255]), 50)
    rows = np.flatnonzero(rng.random(50) < 0.5).astype(np.uint32)
    left = [row for row in rows if (missing_left if lane[row] == 255 else lane[row] <= last_left)]
    expected = left + [row for row in rows if row not in left]
    assert run_partition(lane, rows, np.empty(50, np.uint32), last_left, missing_left) == len(left)
    assert rows.tolist() == expected


@oracle_for("forest.splitter", "_x_log_x _bits purity_of _scan _count_present best_cut")
@oracle_for("compiled.bits", "nonzero_bits")
@oracle_for("forest.grower", "_count_classes _sum_targets")
@oracle_for(
    "forest.items", "sorted_items _unless_constant _put_row _histogram_pays prepare_histograms"
)
@oracle_for("forest.items", "_fill_histogram _items_of_cells _items_by_rank _items_by_counting")
@pytest.mark.parametrize("criterion", ["gini", "entropy", "squared_error"])
@given(
    seed=seeds,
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
    kind = RandomForestRegressor if criterion == "squared_error" else RandomForestClassifier
    stump = kind(1, criterion=criterion, max_depth=1, max_features=None, bootstrap=False)
    forest = stump.set_params(min_samples_leaf=min_leaf).fit(X, y, weights).forest_
    chosen = next(forest.reached(X))[1][0] == 1
    least = least_remaining(X, y, weights, criterion, min_leaf)
    expected = impurity(y, weights, criterion) if least is None else least
    assert remaining(chosen, y, weights, criterion) == pytest.approx(expected)


@oracle_for("forest.items", "sorted_wide_items")
@oracle_for("forest.wide_codes", "wide_pays cut_in_lane")
@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
@pytest.mark.parametrize("missing", [0, 0.2])
def test_wide_codes_find_the_best_cut_of_all_lanes(criterion, missing):
    rng = np.random.default_rng(0)
    X = rng.permutation(np.arange(900.0) % 700)[:, None]
    X[rng.permutation(900) < 900 * missing / 2] = np.nan
    kind = RandomForestRegressor if criterion == "squared_error" else RandomForestClassifier
    stump = kind(1, max_depth=1, max_bins=1000, bootstrap=False)
    bins = find_bins(Schema.infer(X, X[:, 0] > 9), X, max_bins=1000)
    assert widen(bins, bin_rows(bins, X), 2).n_bins == [len(np.unique(X[X >= 0]))]
    # Cuts at the ends of the range and of a lane, with missing values on either side or apart.
    edges = bins.edges[[0, 0, 1, 1, 2], [0, 253, 0, 253, 100]]
    for edge, missing_left in itertools.product([*edges, np.inf], (False, True)):
        left = np.where(np.isnan(X[:, 0]), missing_left, X[:, 0] <= edge)
        reached = next(stump.fit(X, 1 * left).forest_.reached(X))[1][0]
        assert (reached == reached[left][0]).tolist() == left.tolist()


@oracle_for("forest.grower", "grow_batch _grow_tree _write_leaf _breadth_first _push")
@oracle_for("forest.splitter", "split_code midway")
@pytest.mark.parametrize("criterion", ["gini", "entropy", "squared_error"])
@pytest.mark.parametrize(("min_leaf", "max_depth", "heaviest"), [(1, 99, 1), (3, 4, 10**5)])
def test_every_node_of_a_tree_is_what_its_rows_call_for(criterion, min_leaf, max_depth, heaviest):
    rng = np.random.default_rng(min_leaf)
    X = np.column_stack([rng.permutation(np.arange(160) % n) for n in (1, 3, 20)]).astype(float)
    X[rng.random(160) < 0.2, 2] = np.nan
    y, weights = rng.integers(4, size=160), rng.integers(heaviest, size=160) + 1
    kind = RandomForestRegressor if criterion == "squared_error" else RandomForestClassifier
    model = kind(1, criterion=criterion, max_depth=max_depth, max_features=None, bootstrap=False)
    trees = model.set_params(min_samples_leaf=min_leaf).fit(X, y, weights).forest_.trees
    queue, gains = [(np.arange(160), 0)], np.zeros(3)
    table = list(trees.leaves.dense(model.forest_.schema.width))
    for code in trees.nodes:
        rows, depth = queue.pop(0)
        node = y[rows], weights[rows], criterion
        least = least_remaining(X[rows], *node, min_leaf)
        assert (code > 0) == (least is not None and depth < max_depth and np.ptp(y[rows]) > 0)
        if code > 0:
            cut, missing_left = divmod(code - 1, 2)
            feature, threshold = trees.cut_features[cut], trees.cut_thresholds[cut]
            x = X[rows, feature]
            left = np.where(np.isnan(x), missing_left == 1, x <= threshold)
            assert remaining(left, *node) == pytest.approx(least)
            if (x <= threshold).any() and (x > threshold).any():
                assert (
                    abs(threshold - (x[x <= threshold].max() + x[x > threshold].min()) / 2) <= 0.5
                )
            gains[feature] += impurity(*node) - least
            queue += [(rows[left], depth + 1), (rows[~left], depth + 1)]
        else:
            outcomes = y[rows, None] if kind is RandomForestRegressor else np.eye(4)[y[rows]]
            leaf = np.eye(4)[-1 - code] if code else table.pop(0)
            assert leaf == pytest.approx(np.average(outcomes, axis=0, weights=weights[rows]))
    assert not queue and not table
    assert model.feature_importances_ == pytest.approx(gains / gains.sum())


def naive_tree(X, y, weights, criterion, signs, max_leaves, min_weight):
    """Each row's prediction by a tree that grows best first, and tries every cut."""

    def mean(rows):
        return np.average(y[rows], weights=weights[rows])

    def splits(rows, least, greatest):
        for x, sign in zip(X.T, signs, strict=True):
            for cut, side in itertools.product(set(x[rows & (x >= 0)]), (False, True)):
                left = rows & ((x <= cut) | (np.isnan(x) & side))
                right = rows & ~left
                if min(weights[left].sum(), weights[right].sum()) < min_weight:
                    continue
                bounds = [(least, greatest)] * 2
                if sign and (x[right] >= 0).any():
                    lower, upper = (mean(left), mean(right))[::sign]
                    if not least <= lower <= upper <= greatest:
                        continue
                    halfway = (lower + upper) / 2
                    bounds = [(least, halfway), (halfway, greatest)][::sign]
                node = y[rows], weights[rows], criterion
                if np.ptp(y[rows]) and (rest := remaining(left[rows], *node)) < np.inf:
                    yield impurity(*node) - rest, [(left, *bounds[0]), (right, *bounds[1])]

    leaves = [(np.ones(len(y), bool), -np.inf, np.inf)]
    while len(leaves) < max_leaves:
        found = [(*split, at) for at, leaf in enumerate(leaves) for split in splits(*leaf)]
        if not found:
            break
        _, children, at = max(found, key=lambda split: split[0])
        leaves[at : at + 1] = children
    return sum(rows * np.clip(mean(rows), *bounds) for rows, *bounds in leaves)


@oracle_for("forest.constraints", "cut_limits keeps_order clipped bound_children")
@oracle_for("forest.frontier", "add_split take_best")
@oracle_for("forest.grower", "_sum_counts _mean_target _clip_leaf _make_best_split")
@oracle_for("forest.splitter", "_poisson_gain")
@pytest.mark.parametrize("criterion", ["gini", "entropy", "squared_error", "poisson"])
@pytest.mark.parametrize("signs", [(0, 0, 0), (1, -1, 0), (0, 1, 1)], ids=str)
def test_a_constrained_tree_is_the_naive_one(criterion, signs):
    rng = np.random.default_rng(sum(signs))
    X = rng.integers(6, size=(150, 3)).astype(float)
    y, weights = rng.poisson(1 + abs(X @ [1, -0.5, 0.3])), rng.integers(1, 1000, 150)
    X[rng.random(X.shape) < 0.1] = np.nan
    regression = criterion in ("squared_error", "poisson")
    kind, y = (RandomForestRegressor, y) if regression else (RandomForestClassifier, 1 * (y > 2))
    model = kind(1, criterion=criterion, max_features=None, bootstrap=False, random_state=0)
    model.set_params(monotonic_cst=signs, max_leaf_nodes=12, min_weight_fraction_leaf=0.03)
    model.fit(X, y, weights)
    expected = naive_tree(X, y, weights, criterion, signs, 12, 0.03 * weights.sum())
    predicted = model.predict(X) if regression else model.predict_proba(X)[:, 1]
    assert predicted == pytest.approx(expected, abs=1e-6)


@oracle_for("forest.items", "_items_by_list")
@oracle_for("forest.sparse_lanes", "list_pays")
@given(
    seed=seeds,
    criterion=st.sampled_from(["gini", "entropy", "squared_error", "poisson"]),
    n_classes=st.sampled_from([2, 5]),
    min_leaf=st.sampled_from([1, 3]),
)
def test_lists_of_sparse_lanes_give_the_trees_of_a_pass_over_all_rows(
    seed, criterion, n_classes, min_leaf
):
    rng = np.random.default_rng(seed)
    X = rng.choice([-2, -1, 1, 3, np.nan], (120, 5))
    X[rng.random(X.shape) > [0, 0.05, 0.2, 0.2, 0.7]] = 0
    y = rng.integers(n_classes, size=120)  # whole, so that the order of a sum cannot matter
    kind = RandomForestClassifier if criterion in ("gini", "entropy") else RandomForestRegressor
    model = kind(1, criterion=criterion, min_samples_leaf=min_leaf, random_state=seed)
    assert contents(model.fit(csr_array(X), y)) == contents(model.fit(X, y))


@oracle_for("forest.out_of_bag", "_walk_left_out")
def test_a_fresh_tree_predicts_the_rows_that_it_left_out():
    X, y = blobs(150)
    X[::7, 0], y, rows, seen = np.nan, y + 1.0, np.arange(0, 150, 2), []
    schema = Schema.infer(X, y, "regression")
    bins = find_bins(schema, X)
    table = BinnedRows(schema, bins, bin_rows(bins, X), y)

    def on_batch(fresh):
        predictions = predict_left_out(fresh, table.codes, rows)
        seen.extend(zip(fresh.batch.samples[:, rows] > 0, predictions, strict=True))

    trees = grow_trees(table, TreeSettings.of(Regression), range(2), 0, on_batch=on_batch)
    for tree, (in_bag, predictions) in enumerate(seen):
        leaves = trees.leaf_numbers()[[naive_leaf(trees, tree, row) for row in X[rows]]]
        expected = np.where(in_bag, np.nan, trees.leaves.values[leaves])
        assert np.array_equal(predictions, expected, equal_nan=True)
    assert len(seen) == 2


@oracle_for("forest.grower", "_find_split")
@pytest.mark.parametrize("max_features", [1, 2, 4])
def test_features_are_drawn_until_enough_are_seen_and_one_varies(max_features):
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    # Each of the first three features is better than the next, and the others are constant.
    X = np.column_stack([*(y ^ (np.arange(40) < n) for n in (2, 6, 12)), np.zeros((40, 3))])
    stumps = RandomForestClassifier(1500, max_depth=1, max_features=max_features, bootstrap=False)
    trees = stumps.set_params(random_state=0).fit(X, y).forest_.trees
    chosen = trees.cut_features[(trees.nodes[::3] - 1) // 2]
    orders = (rng.permutation(6) for _ in range(5000))
    naive = [min(order[: max(max_features, np.argmax(order < 3) + 1)]) for order in orders]
    shares = np.bincount(chosen, minlength=6) / 1500
    assert shares == pytest.approx(np.bincount(naive, minlength=6) / 5000, abs=0.04)


@oracle_for("forest.sampling", "draw_samples _draw_sample")
@given(
    seed=seeds,
    choices=st.sampled_from([[1], [0, 1], [0, 0.5, 3]]),
    n_draws=st.sampled_from([2, 90]),
    balanced=st.booleans(),
)
def test_a_sample_counts_each_row_as_often_as_it_is_drawn(seed, choices, n_draws, balanced):
    rng = np.random.default_rng(seed)
    labels, weights = rng.integers(3, size=60), rng.choice(choices, 60).astype(float)
    counts, usable = np.zeros(60, int), np.flatnonzero(weights)
    for at in range(n_draws):
        counts[np.argmax(weights.cumsum() > naive_uniform(seed, at) * weights.sum())] += 1
    for row in np.roll(usable, -1 - int(naive_uniform(seed, n_draws) * len(usable))):
        counts[row] += not counts[row] and np.count_nonzero(counts) < 5
    if balanced:
        totals = np.bincount(labels, counts, 3).astype(int).clip(1)
        counts = np.where(counts, 1 + counts * (2**30 // 3) // totals[labels], 0)
    growth = TreeSettings(
        max_samples=n_draws, class_weight="balanced_subsample" if balanced else None
    )
    sampling, sample = plan_sampling("abc", labels, weights, growth, 5), np.empty(60, np.int64)
    draw_samples(sampling, sampling.guide(), np.array([seed]), np.empty(3, np.int64), sample[None])
    assert np.array_equal(sample, labels * 2**32 + counts)


@oracle_for("forest.trees", "_count_table_leaves")
@given(trees=st.lists(st.lists(st.integers(-1, 1), min_size=1, max_size=5), min_size=1, max_size=2))
def test_only_whole_trees_pass_the_check(trees):
    def is_whole(codes):
        waiting = ["root"]
        for code in codes:
            if not waiting:
                return False
            waiting = waiting[1:] + ["left", "right"] * (code > 0)
        return not waiting

    for forest in (trees, [[1, 0, 1, -1, 0], *filter(is_whole, trees)], [[0, 1, 0]]):
        nodes, sizes = np.concatenate(forest, dtype=np.int32), np.int32(list(map(len, forest)))
        expected = np.count_nonzero(nodes == 0) if all(map(is_whole, forest)) else -1
        assert _count_table_leaves(sizes, nodes) == expected


@oracle_for("compiled.transposition", "transpose_square")
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (3, 17), (16, 16), (33, 1), (50, 35)])
def test_rows_reach_their_leaves_whatever_the_table_s_shape(shape, order):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, shape[1])).astype(np.float32)
    forest = RandomForestRegressor(4, max_features=1, random_state=0).fit(X, rng.random(60)).forest_
    probes = np.array(rng.normal(size=shape), np.float32, order=order)
    for last_cell in (0.0, np.nan):
        probes[-1, -1] = last_cell
        expected = [[naive_leaf(forest.trees, tree, row) for row in probes] for tree in range(4)]
        assert next(forest.reached(probes))[1].tolist() == expected


@oracle_for("forest.predictor", "_key _fill_keys _rank_keys _sweep")
@given(seed=seeds, dtype=st.sampled_from(["f4", "f8"]), order=st.sampled_from("CF"))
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


@oracle_for("privacy.walk", "_walk")
def test_the_even_walk_adds_between_rows_and_the_leaves_they_reach():
    X, y = blobs(300)  # more rows than one tile holds
    X[::7, 0], rng = np.nan, np.random.default_rng(0)
    trees = RandomForestRegressor(3, min_samples_leaf=9, random_state=0).fit(X, y + 1).forest_.trees
    reached = trees.leaf_numbers()[[[naive_leaf(trees, t, row) for row in X] for t in range(3)]]
    by_row, by_leaf = rng.integers(9, size=(300, 2)), rng.integers(9, size=(reached.max() + 1, 2))
    row_sums, leaf_sums, expected = np.zeros_like(by_row), *np.zeros((2, *by_leaf.shape), int)
    add_along(Paths.of(trees), X, row_sums, by_leaf, to_leaves=False)
    assert np.array_equal(row_sums, by_leaf[reached].sum(axis=0))
    add_along(Paths.of(trees), X, by_row, leaf_sums, to_leaves=True)
    np.add.at(expected, reached, by_row)
    assert np.array_equal(leaf_sums, expected)


@oracle_for("forest.predictor", "_pack_splits _walk_tile")
@pytest.mark.parametrize("kind", [RandomForestClassifier, RandomForestRegressor])
@pytest.mark.parametrize("leaf_size", [1, 2, 150])  # votes of one entry, of several, and no split
def test_the_output_is_the_mean_of_the_leaves_reached(kind, leaf_size, monkeypatch):
    monkeypatch.setattr("drf_flower.forest.predictor._MOST_TILE_ROWS", 128)
    X, y = blobs(150)
    forest = kind(3, min_samples_leaf=leaf_size, random_state=0).fit(X, y).forest_
    trees, width = forest.trees, forest.schema.width
    by_node = np.eye(width)[np.maximum(-1 - trees.nodes, 0)]
    by_node[trees.nodes == 0] = trees.leaves.dense(width)
    expected = by_node[[[naive_leaf(trees, tree, row) for row in X] for tree in range(3)]].mean(0)
    outputs = forest.outputs(np.tile(X, (3, 1)))  # more rows than one tile holds
    assert np.allclose(outputs.reshape(3, 150, width), expected, atol=1e-6)


@oracle_for("tasks.time_to_event", "_weigh_earlier")
@given(seed=seeds)
def test_concordance_counts_every_comparable_pair(seed):
    rng = np.random.default_rng(seed)
    (risks, times, weights), events = 1 + rng.integers(6, size=(3, 25)), rng.random(25) < 0.6
    later = (times[:, None] < times) | ((times[:, None] == times) & ~events)
    pairs = later * np.outer(weights * events, weights)
    expected = (pairs * (np.sign(risks[:, None] - risks) + 1) / 2).sum() / pairs.sum()
    assert concordance(risks, times, events, weights.astype(float))[0] == pytest.approx(expected)


@oracle_for("forest.cell_leaves", "_fill_leaves")
def test_leaves_of_cells_hold_the_mean_score_and_the_shares():
    class Rounded(Regression, frozen=True):
        n_cells, width = 4, 5

        def cells(self, targets):
            return targets.astype(np.int32)

        def cell_scores(self, sizes):
            return np.array([3.0, -1.0, 0.5, 2.0])

    rng = np.random.default_rng(0)
    X, cells, weights = rng.random((90, 3)), rng.integers(4, size=90), rng.integers(3, size=90)
    X[rng.random(X.shape) < 0.2] = np.nan
    schema = Schema.infer(X, cells, "regression")
    vars(schema).update(task=Rounded(), width=5)
    bins = find_bins(schema, X)
    table = BinnedRows(schema, bins, bin_rows(bins, X), cells.astype(float), weights)
    settings = TreeSettings.of(Regression, bootstrap=False, min_samples_leaf=3, max_features=1)
    trees = grow_trees(table, settings, range(3), 0)
    expected = np.zeros((len(trees.nodes), 4))
    for tree in range(3):
        for row, cell, weight in zip(X, cells, weights, strict=True):
            expected[naive_leaf(trees, tree, row), cell] += weight
    shares = expected[trees.nodes == 0] / expected[trees.nodes == 0].sum(axis=1, keepdims=True)
    means = shares @ Rounded().cell_scores(None)
    assert np.allclose(trees.leaves.dense(5), np.column_stack([means, shares]), atol=1e-6)


@oracle_for("forest.leaf_sums", "_add_to_leaves")
@pytest.mark.parametrize(
    ("dtype", "n_amounts", "by_class"), [("u1", 1, True), ("i8", 1, False), ("u8", 2, False)]
)
def test_sums_by_leaf(dtype, n_amounts, by_class):
    X, y = blobs(120)
    forest = RandomForestClassifier(3, max_depth=3, random_state=0).fit(X, y).forest_
    trees = forest.trees.with_leaves(SparseRows.empty(forest.trees.leaf_counts.sum()))
    amounts = np.random.default_rng(0).integers(-99, 99, (120, n_amounts))
    by_node = np.zeros((len(trees.nodes), 3 if by_class else n_amounts), np.int64)
    for tree in range(3):
        for row, label, amount in zip(X, y, amounts, strict=True):
            by_node[naive_leaf(trees, tree, row)] += amount * (
                np.arange(3) == label if by_class else 1
            )
    sums = sum_by_leaf(forest.schema, trees, X, amounts.astype(dtype), y if by_class else None)
    assert sums.dtype == dtype
    assert np.array_equal(sums, by_node[trees.nodes == 0].astype(dtype))
    with pytest.raises(ValueError, match="do not fit"):
        sum_by_leaf(forest.schema, trees, X, amounts, y + 1)
    with pytest.raises(ValueError, match="no row"):
        sum_by_leaf(forest.schema, forest.trees, X, amounts)


@oracle_for("forest.binning", "_place_edges _share_out")
@given(seed=seeds, n_groups=st.sampled_from([2, 200, 400, 1500]), n_lanes=st.integers(1, 2))
def test_edges_follow_rows_and_distance(seed, n_groups, n_lanes):
    rng, budget = np.random.default_rng(seed), n_lanes * EDGES_PER_LANE
    low, high = rng.integers(1, 50, 2 * n_groups).cumsum().reshape(-1, 2).T.astype(float, "C")
    counts, edges = rng.choice([1.0, 1, 2, 3, 90], n_groups), np.full((n_lanes, 256), np.inf)
    place_edges(low, high, counts[:, None], edges)
    claims = 0.4 * (counts[1:] + counts[:-1]) / counts.sum()
    claims += 0.2 * np.diff(high) / (high[-1] - low[0])
    scale = 0
    for step in 2.0 ** np.arange(30, -10, -1):  # the most that keeps within the budget
        scale += step * (np.minimum(claims * (scale + step), 1).sum() <= budget)
    placed, middles = edges[edges < np.inf], (high[:-1] + low[1:]) / 2
    assert np.isin(placed, middles).all() and (np.diff(placed) > 0).all()
    due = np.minimum(claims * scale, 1).cumsum()
    assert np.searchsorted(placed, middles, "right") == pytest.approx(due, abs=0.51)


@oracle_for("forest.rare", "claim_edges _is_cluster")
@given(seed=seeds)
def test_a_cluster_claims_the_rows_around_it(seed):
    rng = np.random.default_rng(seed)
    is_member = rng.random(3000) < 0.005
    is_member[rng.integers(2990) :][:20] |= rng.random() < 0.8
    members, claims, expected = np.flatnonzero(is_member), np.zeros(2999), np.zeros(3001)
    claim_edges(np.arange(3001.0), members, np.ones(len(members)), claims)
    clustered, bounds = set(), [-1, *members, 3000]
    for first, last in itertools.combinations(range(len(members)), 2):
        seen, due = last - first, (members[last] - members[first] + 1) * is_member.mean()
        surprise = seen * math.log(seen / due) - seen + due - math.log(len(members))
        if 4 * due < seen < 2 + math.log2(len(members)) and surprise > 1:
            clustered.update(range(first, last + 1))
    for at in clustered:
        expected[members[at] : members[at] + 2] += np.diff(bounds[at : at + 3]) - 1
    assert claims.tolist() == expected[1:-1].tolist()


@oracle_for("forest.binning", "_find_groups")
@given(seed=seeds)
def test_rows_and_their_counts_give_the_same_edges(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(2000, size=5000).astype(float)
    y = np.select([abs(x - 700) < 3, x < 2, rng.random(5000) < 0.01], [1, 2, 1])
    schema, (cells, cell_of) = Schema.infer(x[:, None], y), np.unique(x, return_inverse=True)
    counts, edges = np.zeros((len(cells), 3)), np.full((1, 256), np.inf)
    np.add.at(counts, (cell_of, y), 1)
    place_edges(cells, cells, counts, edges, 100)
    rare = rare_rows(schema.task, schema.task.encode(y))
    assert np.array_equal(find_bins(schema, x[:, None], rare=rare, max_bins=100).edges, edges)


@oracle_for("forest.binning", "_place_sorted")
def test_few_values_get_an_edge_in_every_gap():
    next_one = np.nextafter(1, 2)
    X = np.array([[3, 1], [np.nan, next_one], [-2, 5], [3, 1], [8, np.nan]])
    edges = find_bins(Schema.infer(X, [0, 1, 0, 1, 0]), X).edges
    assert [lane[lane < np.inf].tolist() for lane in edges] == [[0.5, 5.5], [1, 3]]


@oracle_for("synthetic", "_fill_uniform _fill_normal")
def test_synthetic_draws_follow_from_their_place():
    rows, uniform, normal = np.arange(10**9, 10**9 + 200), np.empty(200), np.empty((200, 50), "f4")
    synthetic._fill_uniform(5, rows, uniform)
    assert uniform.tolist() == [naive_uniform(5, row) for row in rows.tolist()]
    synthetic._fill_normal(5, rows, 7, synthetic._QUANTILES, normal)
    in_tails = 0
    for (row, column), value in np.ndenumerate(normal):
        bits = naive_bits(naive_bits(5, int(rows[row])), 7 + column)
        interval, within = bits >> 52, (bits % 2**32 + 0.5) / 2**32
        if interval in (0, 4095):
            tail = math.sqrt(ndtri(1 / 4096) ** 2 - 2 * math.log(within))
            assert value == pytest.approx(tail if interval else -tail)
            in_tails += 1
        else:
            assert abs(value - ndtri((interval + within) / 4096)) < 0.02
    assert in_tails


@oracle_for("forest.binning", "_bin_rows")
@oracle_for("compiled.bits", "count_less")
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


@oracle_for("compiled.bits", "lowest_bit bits_above add_where add_where_shared")
@oracle_for("forest.shapley", "add_shapley_values _open_split _descend _weights _add_leaf")
@given(seed=seeds, n_background=st.sampled_from([1, 5, 64, 65, 130]), depth=st.integers(1, 9))
def test_shap_values_are_those_of_every_coalition(seed, n_background, depth):
    rng = np.random.default_rng(seed)
    X = rng.choice([np.nan, -np.inf, 0, 1, 1 + 1e-10, 2, 3, np.inf], (150, 4))
    model = RandomForestRegressor(2, max_depth=depth, random_state=seed).fit(X, rng.random(150))
    explained = Explainer(model.forest_, X[:n_background]).shap_values(X[-8:])
    expected = brute_force_shap(model.predict, X[-8:], X[:n_background])
    assert explained[:, :, 0] == pytest.approx(expected, abs=1e-12)


@oracle_for("tasks.classification", "_count_hits")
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
