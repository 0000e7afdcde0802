import msgspec
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy.special import expit, logit
from scipy.stats import binomtest
from sklearn import metrics as sk
from tables import tally

from drf_flower.tasks.classification import Classification
from drf_flower.tasks.ranking import Ranking
from drf_flower.tasks.rounding import rounded_counts
from drf_flower.tasks.tally import combine


def scored(rows, n_classes, seed=0, skill=1.5):
    """Vote shares of 50 trees, so that scores tie as a forest's do."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(n_classes, size=rows)
    odds = np.exp(rng.normal(size=(rows, n_classes)) + skill * np.eye(n_classes)[truth])
    return rng.multinomial(50, odds / odds.sum(axis=1, keepdims=True)) / 50, truth


def in_parts(outputs, truth, n_parts, floor=1):
    return combine(tally(outputs[i::n_parts], truth[i::n_parts], floor) for i in range(n_parts))


def empty(n_classes):
    return Classification(tuple(range(n_classes))).empty_tally()


def two_classes(chances):
    return np.column_stack([1 - chances, chances])


@pytest.mark.parametrize("n_classes", [2, 7])
def test_class_metrics_match_scikit_learn(n_classes):
    outputs, truth = scored(600, n_classes)
    predicted, members = outputs.argmax(axis=1), np.eye(n_classes)[truth]
    scores = outputs[:, 1] if n_classes == 2 else outputs
    squared = ((outputs - members) ** 2).sum(axis=1).mean()
    expected = {
        "accuracy": sk.accuracy_score(truth, predicted),
        "balanced_accuracy": sk.balanced_accuracy_score(truth, predicted),
        "macro_f1": sk.f1_score(truth, predicted, average="macro"),
        "kappa": sk.cohen_kappa_score(truth, predicted),
        "auc": sk.roc_auc_score(truth, scores, multi_class="ovr"),
        "average_precision": sk.average_precision_score(
            truth if n_classes == 2 else members, scores
        ),
        "brier": sk.brier_score_loss(truth, scores) if n_classes == 2 else squared,
    }
    whole, joined = tally(outputs, truth), in_parts(outputs, truth, 4)
    assert {name: whole.metrics()[name] for name in expected} == pytest.approx(expected)
    assert joined.metrics() == pytest.approx(whole.metrics())
    matrix = sk.confusion_matrix(truth, predicted)
    assert joined.confusion == [(t, p, n) for (t, p), n in np.ndenumerate(matrix) if n]
    found = [recall.value for recall in joined.recalls().values()]
    assert found == pytest.approx(sk.recall_score(truth, predicted, average=None))


@pytest.mark.parametrize(("n_classes", "positive"), [(2, 1), (2, 0), (3, 2)])
def test_calibration_and_precision_are_about_the_positive_class(n_classes, positive):
    outputs, truth = scored(500, n_classes)
    found = Classification(tuple(range(n_classes)), positive).tally(outputs, truth).estimates()
    odds, hits = logit(outputs[:, positive].clip(1e-4, 1 - 1e-4)), truth == positive
    fits = {
        "calibration_slope": sm.GLM(hits, sm.add_constant(odds), sm.families.Binomial()),
        "calibration_intercept": sm.GLM(hits, np.ones(500), sm.families.Binomial(), offset=odds),
    }
    for name, fit in fits.items():
        expected = fit.fit().params[-1], *fit.fit().conf_int()[-1]
        assert msgspec.structs.astuple(found[name]) == pytest.approx(expected, abs=1e-4)
    expected = sk.average_precision_score(hits, outputs[:, positive])
    assert found["average_precision"].value == pytest.approx(expected)


def test_classes_that_lie_cleanly_apart_have_no_slope_and_an_open_interval():
    found = tally(two_classes(np.repeat([0.2, 0.9], 10)), np.repeat([0, 1], 10)).estimates()
    assert "calibration_slope" not in found
    assert found["auc"].low < 0.8 and found["auc"].value == 1


def test_many_distinct_scores_snap_to_a_grid_that_changes_no_figure():
    rng = np.random.default_rng(0)
    chances = expit(rng.normal(-5, 1.5, 60_000))
    truth = (rng.random(60_000) < chances).astype(int)
    found = tally(two_classes(chances), truth)
    assert len(found.rankings[0].outside) < 1000
    assert found.metrics()["auc"] == pytest.approx(sk.roc_auc_score(truth, chances), abs=2e-4)
    expected = sk.average_precision_score(truth, chances)
    assert found.metrics()["average_precision"] == pytest.approx(expected, abs=1e-3)


def test_regression_metrics_match_scikit_learn_far_from_zero():
    rng = np.random.default_rng(0)
    truth = 1e9 + np.sort(rng.normal(size=200))
    outputs = truth + rng.normal(size=200) / 2
    joined = combine(tally(outputs[at], truth[at]) for at in np.array_split(range(200), 3))
    assert joined.metrics() == pytest.approx(
        {
            "rmse": sk.root_mean_squared_error(truth, outputs),
            "mae": sk.mean_absolute_error(truth, outputs),
            "r2": sk.r2_score(truth, outputs),
        }
    )
    assert joined.estimates()["r2"].low == pytest.approx(
        tally(outputs, truth).estimates()["r2"].low
    )
    assert "r2" not in tally(np.zeros(7), np.full(7, 0.1)).metrics()


def draw_classes(rng, rows):
    odds = rng.normal(-1.3, 1.3, rows)
    return two_classes(expit(1.2 * odds + 0.3)), (rng.random(rows) < expit(odds)).astype(int)


def draw_many_classes(rng, rows):
    return scored(rows, 4, rng.integers(2**31))


def draw_numbers(rng, rows):
    outputs = rng.gamma(4, size=rows)
    return outputs, outputs + rng.normal(size=rows) * outputs / 4


@pytest.mark.parametrize("floor", [1, 5])
@pytest.mark.parametrize("draw", [draw_classes, draw_many_classes, draw_numbers])
def test_intervals_cover_the_truth_95_times_in_100(draw, floor):
    rng = np.random.default_rng(0)
    truth = tally(*draw(rng, 200_000)).metrics()
    trials = [in_parts(*draw(rng, 400), 3, floor).estimates() for _ in range(300)]
    for name in trials[0]:
        coverage = np.mean([each[name].low <= truth[name] <= each[name].high for each in trials])
        assert 0.905 <= coverage <= 0.995, name


def test_rows_of_one_person_narrow_no_interval():
    outputs, truth = scored(100, 2)
    once = tally(outputs, truth).estimates()
    people = np.repeat(range(100), 4)
    repeated = tally(outputs[people], truth[people], people=people).estimates()
    for name, found in once.items():
        assert repeated[name].high - repeated[name].low == pytest.approx(
            found.high - found.low, rel=0.03
        )


def test_auc_across_one_class_sites():
    outputs, truth = scored(400, 2)
    parts = [tally(outputs[truth == c], truth[truth == c], floor=5) for c in (0, 1)]
    assert "auc" not in parts[0].metrics()
    expected = sk.roc_auc_score(truth, outputs[:, 1])
    assert combine(parts).metrics()["auc"] == pytest.approx(expected, abs=0.005)


@given(st.integers(0, 80), st.integers(1, 6), st.integers(0, 99))
def test_under_a_floor_every_count_is_rounded_and_they_add_up(rows, n_classes, seed):
    outputs, truth = scored(rows, n_classes, seed)
    guarded = tally(outputs, truth, floor=5, rival=outputs[::-1])
    counts = [guarded.rows, guarded.correct, *guarded.class_rows, *guarded.class_predicted]
    counts += [*guarded.class_correct, *(n for *_, n in guarded.confusion)]
    assert not any(n % 5 for n in counts)
    assert all(n >= 5 for r in guarded.rankings for *_, n in r.inside + r.outside)
    assert guarded.rows in (0, 5 * round(rows / 5))
    sizes = np.bincount(truth, minlength=n_classes)
    assert not np.array(guarded.class_rows)[sizes < 5].any()
    if guarded.rows and sizes[sizes < 5].sum() < 5:
        assert guarded.complete and sum(guarded.class_correct) == guarded.correct
    assert msgspec.json.decode(msgspec.json.encode(guarded), type=type(guarded)) == guarded
    guarded.check(empty(n_classes))
    combine([guarded, tally(outputs, truth)]).check(empty(n_classes))


@pytest.mark.parametrize("n_rare", [1, 2, 3, 4])
def test_a_withheld_class_follows_from_nothing_and_leaves_the_pooled_auc(n_rare):
    outputs, truth = scored(400, 2)
    with_rare = tally(outputs[:100], np.arange(100) < n_rare, floor=5)
    assert (with_rare.rows, with_rare.class_rows) == (100, [100, 0])
    assert with_rare.rankings[0].inside == [] and with_rare.is_one_sided
    moved = outputs[:100].copy()
    moved[:n_rare] = 0.5
    assert tally(moved, np.arange(100) < n_rare, floor=5) == with_rare
    assert 0.5 < combine([with_rare, tally(outputs, truth, 5)]).metrics()["auc"] < 1


@given(st.lists(st.integers(0, 40), min_size=1, max_size=8))
def test_rounded_counts_add_up_and_stay_near(counts):
    counts = np.array(counts)
    total = 5 * round(counts.sum() / 5)
    rounded, small = rounded_counts(counts, total, 5), counts < 5
    assert not rounded[small].any() and rounded[~small].all()
    assert (np.abs(rounded - counts) < 10).all()
    if counts[small].sum() < 5 and not small.all():
        assert rounded.sum() == total


def test_accuracy_has_wilsons_interval():
    counts = tally(*scored(50, 3))
    found = counts.estimates()["accuracy"]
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


def test_a_fall_in_auc_that_accuracy_misses_is_a_loss():
    truth = (np.arange(200) < 20).astype(int)
    own, joined = two_classes(0.02 + 0.4 * truth), two_classes(np.full(200, 0.1))
    assert tally(own, truth).metrics()["accuracy"] == tally(joined, truth).metrics()["accuracy"]
    assert tally(joined, truth, 5, rival=own).paired_gain().high < 0


@pytest.mark.parametrize(
    ("sizes", "first"),
    [((90, 10), "auc"), ((60, 35, 5), "balanced_accuracy"), ((30, 30, 40), "accuracy")],
)
def test_accuracy_never_leads_where_a_class_is_rare(sizes, first):
    truth = np.repeat(range(len(sizes)), sizes)
    leading = tally(scored(100, len(sizes))[0], truth).leading_metrics()
    assert leading[0] == first and ("accuracy" in leading) == (first == "accuracy")


@pytest.mark.parametrize(
    "damage",
    [
        {"rows": -1},
        {"rows": 10**30},
        {"correct": 61},
        {"loss": float("nan")},
        {"gain": (50.0, 1.0)},
        {"repeats": -1},
        {"step": 0},
        {"positive": 7},
        {"class_rows": [60]},
        {"class_correct": [59, 0, 0]},
        {"confusion": [(0, 3, 1)]},
        {"rankings": [Ranking([(2.0, 0.0, 1)], [])] * 3},
        {"rankings": [Ranking([(0.5, 0.0, 61)], [])] * 3},
        {"rankings": [Ranking()]},
    ],
    ids=str,
)
def test_malformed_tallies_are_refused(damage):
    with pytest.raises(ValueError, match="malformed"):
        replace(tally(*scored(60, 3)), **damage).check(empty(3))


def test_bad_input_is_named():
    outputs, truth = scored(10, 2)
    with pytest.raises(ValueError, match="class indices"):
        tally(outputs, truth - 1)
    with pytest.raises(ValueError, match="shape"):
        tally(outputs, truth[1:])
    with pytest.raises(ValueError, match="same task"):
        combine([tally(outputs, truth), tally(truth, truth)])
