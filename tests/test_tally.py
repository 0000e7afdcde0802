import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy.stats import binomtest
from sklearn import metrics as sk
from tables import tally

from drf_flower.tasks.class_tally import Ranking
from drf_flower.tasks.tally import combine


def scored(rows, n_classes, seed=0, skill=1.5):
    """Vote shares of 50 trees, so that scores tie as a forest's do."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(n_classes, size=rows)
    odds = np.exp(rng.normal(size=(rows, n_classes)) + skill * np.eye(n_classes)[truth])
    return rng.multinomial(50, odds / odds.sum(axis=1, keepdims=True)) / 50, truth


def in_parts(outputs, truth, n_parts, floor=1):
    return combine(tally(outputs[i::n_parts], truth[i::n_parts], floor) for i in range(n_parts))


@pytest.mark.parametrize("n_classes", [2, 7])
def test_class_metrics_match_scikit_learn(n_classes):
    outputs, truth = scored(600, n_classes)
    predicted = outputs.argmax(axis=1)
    scores = outputs[:, 1] if n_classes == 2 else outputs
    squared = ((outputs - np.eye(n_classes)[truth]) ** 2).sum(axis=1).mean()
    expected = {
        "accuracy": sk.accuracy_score(truth, predicted),
        "balanced_accuracy": sk.balanced_accuracy_score(truth, predicted),
        "macro_f1": sk.f1_score(truth, predicted, average="macro"),
        "kappa": sk.cohen_kappa_score(truth, predicted),
        "auc": sk.roc_auc_score(truth, scores, multi_class="ovr"),
        "brier": sk.brier_score_loss(truth, scores) if n_classes == 2 else squared,
    }
    whole, joined = tally(outputs, truth), in_parts(outputs, truth, 4)
    assert whole.metrics() == pytest.approx(expected)
    assert joined.metrics() == pytest.approx(expected)
    assert np.allclose(joined.calibration, whole.calibration)
    matrix = sk.confusion_matrix(truth, predicted)
    assert joined.confusion == [(t, p, n) for (t, p), n in np.ndenumerate(matrix) if n]
    found = [recall.value for recall in joined.recalls().values()]
    assert found == pytest.approx(sk.recall_score(truth, predicted, average=None))


def test_regression_metrics_match_scikit_learn_far_from_zero():
    rng = np.random.default_rng(0)
    truth = 1e9 + rng.normal(size=200)
    outputs = truth + rng.normal(size=200) / 2
    assert in_parts(outputs, truth, 3).metrics() == pytest.approx(
        {
            "rmse": sk.root_mean_squared_error(truth, outputs),
            "mae": sk.mean_absolute_error(truth, outputs),
            "r2": sk.r2_score(truth, outputs),
        }
    )
    assert "r2" not in tally(np.zeros(7), np.full(7, 0.1)).metrics()


def test_auc_across_one_class_sites():
    outputs, truth = scored(400, 2)
    parts = [tally(outputs[truth == c], truth[truth == c], floor=5) for c in (0, 1)]
    assert "auc" not in parts[0].metrics()
    expected = sk.roc_auc_score(truth, outputs[:, 1])
    assert combine(parts).metrics()["auc"] == pytest.approx(expected, abs=0.005)


@given(st.integers(0, 80), st.integers(1, 6), st.integers(0, 99))
def test_a_floor_hides_small_groups_and_biases_nothing(rows, n_classes, seed):
    outputs, truth = scored(rows, n_classes, seed)
    guarded = tally(outputs, truth, floor=5, rival=outputs[::-1])
    groups = [guarded.rows, *guarded.class_rows, *guarded.class_predicted]
    groups += [guarded.rows - sum(guarded.class_rows)]
    groups += [n for *_, n in guarded.confusion] + [n for n, *_ in guarded.calibration]
    groups += [n for r in guarded.rankings for _, n in r.inside + r.outside]
    assert all(n == 0 or n >= 5 for n in groups)
    assert guarded.rows == (rows if rows >= 5 else 0) == sum(n for n, *_ in guarded.calibration)
    exact = tally(outputs, truth).metrics()
    assert guarded.metrics().items() <= exact.items()
    assert msgspec.json.decode(msgspec.json.encode(guarded), type=type(guarded)) == guarded
    guarded.check(n_classes)
    combine([guarded, tally(outputs, truth)]).check(n_classes)


def test_a_withheld_class_leaves_only_whole_totals():
    outputs, truth = scored(40, 2)
    guarded = tally(outputs, np.arange(40) < 2, floor=5)
    assert set(combine([guarded, tally(outputs, truth)]).metrics()) == {"accuracy", "brier"}


def test_accuracy_has_wilsons_interval():
    counts = tally(*scored(50, 3))
    found = counts.headline()
    assert (found.low, found.high) == pytest.approx(
        binomtest(counts.correct, 50).proportion_ci(method="wilson")
    )


def test_paired_intervals_cover_no_difference_between_equal_models():
    rng = np.random.default_rng(0)
    for shape in ((40, 2), (40,)):
        truth = rng.integers(2, size=40)
        gains = [
            tally(rng.random(shape), truth, rival=rng.random(shape)).paired_gain()
            for _ in range(400)
        ]
        assert 0.92 <= np.mean([g.low <= 0 <= g.high for g in gains]) <= 0.98
    assert tally(truth, truth, rival=rng.random(40)).paired_gain().low > 0
    assert tally(np.eye(2)[truth], truth, rival=rng.random((40, 2))).paired_gain().low > 0


@pytest.mark.parametrize(
    "damage",
    [
        {"rows": -1},
        {"rows": 10**30},
        {"correct": 61},
        {"loss": float("nan")},
        {"gain": (50.0, 1.0)},
        {"class_rows": [60]},
        {"class_correct": [59, 0, 0]},
        {"confusion": [(0, 3, 1)]},
        {"calibration": [(0, 0.0, 0)]},
        {"rankings": [Ranking([(10**6, 1)], [], 0.0)] * 3},
    ],
    ids=str,
)
def test_malformed_tallies_are_refused(damage):
    with pytest.raises(ValueError, match="malformed"):
        replace(tally(*scored(60, 3)), **damage).check(3)


def test_bad_input_is_named():
    outputs, truth = scored(10, 2)
    with pytest.raises(ValueError, match="class indices"):
        tally(outputs, truth - 1)
    with pytest.raises(ValueError, match="shape"):
        tally(outputs, truth[1:])
    with pytest.raises(ValueError, match="same task"):
        combine([tally(outputs, truth), tally(truth, truth)])
