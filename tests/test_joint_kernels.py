"""The kernels of `joint`, each against a naive version, on every round of a few small runs."""

import functools
import math
from types import SimpleNamespace

import numpy as np
import pytest
from oracles import oracle_for

from drf_flower import Study
from drf_flower.local import make_sites, run_locally
from drf_flower.methods.joint.binning import _group_cells
from drf_flower.methods.joint.candidates import CUT_SHIFT, WHOLE_NODE
from drf_flower.methods.joint.site import _count, _search_table
from drf_flower.methods.joint.survey import ROUNDS, ValueCells

RUNS = pytest.mark.parametrize("kind", ["gini", "entropy", "squared_error", "weighted"])


@functools.cache
def recorded(kind):
    """A run at one site, with its state after each open sum."""
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=(300, 2)), rng.integers(4, size=300)])
    y = X[:, 0] + X[:, 2] + rng.normal(size=300)
    X[rng.random(300) < 0.2, 1] = np.nan
    weights = rng.integers(1, 4, 300) if kind == "weighted" else np.ones(300)
    settings = {"task": "regression"}
    if kind in ("gini", "entropy"):
        y, settings = np.digitize(y, [1, 2]), {"criterion": kind}
    (site,) = make_sites([(X, y, weights if kind == "weighted" else None)], None, 1)
    steps = []

    def record():
        if (progress := site.state.progress) and progress.frontier:
            common, frontier = progress.common, progress.frontier
            roots = frontier.spans.reshape(-1, 2)[:2]
            step = SimpleNamespace(outline=common.outline, slots=common.candidates(1))
            step.samples = [np.sort(frontier.rows[start:stop]) for start, stop in roots]
            step.sums, step.table = (
                _count(site._rows, progress),
                _search_table(site._rows, progress),
            )
            steps.append(step)
        elif progress and progress.common.outline:
            run.outline, run.cuts = progress.common.outline, progress.common.cuts
            run.features = progress.common.coding.features

    run = SimpleNamespace(X=X, y=y, weights=weights, steps=steps)
    study = Study.of(n_estimators=2, max_depth=4, max_bins=300, random_state=0, **settings)
    run.forest = run_locally([site], study, record).forests["joint"]
    run.rows = list(steps[0].samples)
    for parent, cut in zip(run.outline.parents, run.cuts, strict=True):
        inside = is_counted(cut, steps[0].table.codes[cut >> 10, run.rows[parent]])
        run.rows += [run.rows[parent][inside], run.rows[parent][~inside]]
    return run


def is_counted(cut, codes):
    left = np.where(codes == 255, bool(cut & 2), codes <= (cut >> 2) % 256)
    return left != bool(cut & 1)


def asked(run):
    """Each step, and each node's place in it, number and candidates."""
    for step in run.steps:
        starts = step.outline.asked.slot_start
        for at, node in enumerate(step.outline.asked.nodes):
            yield step, at, node, step.slots[starts[at] : starts[at + 1]].tolist()


def classes_of(outline, node):
    return outline.classes[outline.class_start[node] : outline.class_start[node + 1]].tolist()


def impurity(y, weights, kind):
    if kind not in ("gini", "entropy"):
        return weights @ (y - np.average(y, weights=weights)) ** 2
    shares = np.unique(y, return_counts=True)[1] / len(y)
    return len(y) * (1 - shares @ shares if kind == "gini" else -shares @ np.log(shares))


@oracle_for("methods.joint.counting", "_split_rows _link_lanes _quickest_way _count")
@oracle_for("methods.joint.counting", "_add_by_row _add_by_block _add_by_histogram _move _store")
@oracle_for("compiled.bits", "sum_within")
@oracle_for("methods.joint.outline", "_place_cells")
@RUNS
def test_sums_hold_the_rows_on_each_candidates_side(kind):
    run, naive = recorded(kind), {}
    for step, _, node, slots in asked(run):
        vectors = naive.setdefault(id(step), [[], [], [], []])
        rows, table, size = run.rows[node], step.table, int(step.outline.sizes[node])
        for addends, bound in zip(table.addends[:, 0], step.outline.bounds, strict=True):
            shift = max((size * bound).bit_length() - 16, 0) * (bound == 4095 and size < 256)
            cells = vectors[np.min_scalar_type(size * bound >> shift).itemsize.bit_length() - 1]
            for label in classes_of(step.outline, node):
                held = rows[table.channels[rows] == label]
                for cut in (slot >> CUT_SHIFT for slot in slots):
                    counted = held[is_counted(cut, table.codes[cut >> 10, held])]
                    cells.append(int((addends[counted] >> shift).sum()))
    for step in run.steps:
        assert [vector.tolist() for vector in step.sums] == naive[id(step)]


@oracle_for("methods.joint.candidates", "_candidate _below _narrow _draw_node _draw")
@oracle_for("methods.joint.outline", "cuts_per_feature _count_slots")
@RUNS
def test_candidates_are_cuts_that_the_path_leaves_open(kind):
    run, sides = recorded(kind), []
    features, every_code = run.features, np.arange(256)

    def halves(cut):
        """The cut's feature, and whether it counts each of that feature's bins."""
        feature = features.of_lane[cut >> 10]
        bins = np.arange(features.n_edges[feature] + 1)
        codes = (bins - 254 * ((cut >> 10) - features.lane_start[feature])).clip(0, 254)
        return feature, is_counted(cut, np.append(codes, [255] * features.has_missing[feature]))

    for step, at, node, slots in asked(run):
        limits, size = step.outline.limits, step.outline.sizes[node]
        n_cuts = int(limits.cuts_per_root * math.sqrt(size / len(classes_of(run.outline, node))))
        wanted = min(limits.n_features * max(n_cuts, 2), limits.slots_per_row * size)
        assert len(slots) == 1 + wanted * 2 ** step.outline.queue.redraws[at]
        assert slots[0] == WHOLE_NODE
        reach = {}
        while node >= 2:
            feature, counted = halves(run.cuts[node // 2 - 1])
            reach[feature] = reach.get(feature, True) & (counted != node % 2)
            node = run.outline.parents[node // 2 - 1]
        for slot in slots[1:]:
            stretch = (every_code - (slot >> 8)) % 256 <= slot % 256
            assert np.array_equal(stretch, is_counted(slot >> CUT_SHIFT, every_code))
            feature, counted = halves(slot >> CUT_SHIFT)
            assert len(set(counted[reach.get(feature, slice(None))])) == 2
            sides.append(slot >> CUT_SHIFT & 1)
    assert 0.4 < np.mean(sides) < 0.6


@oracle_for("methods.joint.splitter", "_x_log_x _score_slots _choose")
@oracle_for("methods.joint.outline", "_convert load_cells _descend")
@RUNS
def test_the_best_candidate_wins_and_its_children_are_as_declared(kind):
    run = recorded(kind)
    winners = dict(zip(run.outline.parents.tolist(), run.cuts.tolist(), strict=True))
    for step, at, node, slots in asked(run):
        rows, table, cells = run.rows[node], step.table, step.outline.asked
        y, weights = run.y, run.weights
        if kind not in ("gini", "entropy"):
            y = table.addends[-1, 0] // table.addends[-2, 0] >> cells.shifts[at, -1]
        losses = {}
        for cut in (slot >> CUT_SHIFT for slot in slots):
            inside = is_counted(cut, table.codes[cut >> 10, rows])
            if 0 < inside.sum() < len(rows):
                parts = rows[inside], rows[~inside]
                losses[cut] = sum(impurity(y[part], weights[part], kind) for part in parts)
        if losses and node in winners:
            assert losses[winners[node]] == pytest.approx(min(losses.values()))
    assert len(winners) > 15
    for node, rows in list(enumerate(run.rows))[2:]:
        assert run.outline.sizes[node] == len(rows)
        assert classes_of(run.outline, node) == np.unique(table.channels[rows]).tolist()


@oracle_for("methods.joint.building", "_read_leaves _add_up _lay_out")
@RUNS
def test_the_model_has_the_leaves_and_gains_of_the_sampled_rows(kind):
    run = recorded(kind)
    counts = kind in ("gini", "entropy")
    outputs = np.eye(3)[run.y] if counts else run.y
    gains, tree_of = np.zeros((2, 3)), [0, 1]
    losses = [impurity(run.y[rows], run.weights[rows], kind) for rows in run.rows]
    for split, (parent, cut) in enumerate(zip(run.outline.parents, run.cuts, strict=True)):
        tree_of += [tree_of[parent]] * 2
        gain = losses[parent] - losses[2 * split + 2] - losses[2 * split + 3]
        gains[tree_of[parent], run.features.of_lane[cut >> 10]] += gain
    shares = gains / gains.sum(axis=1, keepdims=True)
    assert np.allclose(run.forest.trees.importances.dense(3), shares, atol=1e-5)
    trees = [
        type(run.forest).averaging(run.forest.schema, run.forest.trees.take([t])) for t in (0, 1)
    ]
    predicted = [tree.outputs(run.X) for tree in trees]
    for leaf in run.outline.leaves:
        rows = run.rows[leaf]
        mean = np.average(outputs[rows], axis=0, weights=run.weights[rows])
        assert np.allclose(predicted[tree_of[leaf]][rows], mean, atol=1e-5)


@oracle_for("methods.joint.survey", "_count_parts")
def test_the_survey_counts_every_value_in_its_cell():
    rng = np.random.default_rng(0)
    columns = rng.normal(size=200), 1e12 + np.arange(200), rng.choice([0, -0.1, 1e300, np.nan], 200)
    values, cells = (
        np.column_stack(columns),
        ValueCells.unknown(np.arange(3, dtype="i4"), 200, 1, 64),
    )
    for _ in range(ROUNDS):
        cells = cells.refined(cells.count([(values, 0, np.arange(200), np.zeros(200, np.int64))]))
        for at, column in enumerate(columns):
            lows, highs, counts = cells.of_column(at)
            inside = (lows[:, None] <= column) & (column <= highs[:, None])
            assert counts[:, 0].tolist() == inside.sum(axis=1).tolist()
            assert inside.sum(axis=0).tolist() == np.isfinite(column).tolist()
    assert len(cells.of_column(1)[0]) == 200


@oracle_for("methods.joint.binning", "_group_cells")
def test_groups_of_cells_meet_the_floor():
    sizes, starts = np.array([2, 3, 9, 1, 1, 4, 5, 2]), np.empty(8, np.int64)
    for wanted, groups in ((0, [5, 10, 5, 7]), (5, [5, 11, 11])):
        n_groups = _group_cells(sizes, np.arange(8) != 3, np.arange(8) == wanted, 5, starts)
        assert np.add.reduceat(sizes, starts[:n_groups]).tolist() == groups
