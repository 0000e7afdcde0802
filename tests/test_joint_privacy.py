"""What the coordinator of `joint` can read, measured as benchmarks/privacy does but on toy data."""

import sys
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

sys.path.append(str(Path(__file__).parents[1]))

from benchmarks.privacy import cheating, membership, rare_class, rebuilding, subtraction, targets
from benchmarks.privacy.cohorts import Cohort, Effort
from benchmarks.privacy.recording import guarded_sites, record
from benchmarks.privacy.views import views_of

rng = np.random.default_rng(0)
X = rng.normal(size=(400, 4))
NUMBERS = Cohort(X, X[:, 0] + rng.normal(size=400), "regression")
CLASSES = Cohort(X, (NUMBERS.y > 0).astype(int))
EFFORT = Effort(n_runs=3, n_trees=20)


@pytest.fixture(autouse=True)
def one_thread():
    with threadpool_limits(1):  # on such small tables, threads only wait for each other
        yield


def test_the_record_lines_up_with_the_released_trees():
    _, view = views_of(CLASSES, 0, EFFORT.n_trees)
    is_leaf = view.lefts < 0
    assert np.allclose(view.means[is_leaf], view.values[is_leaf], atol=1e-6)
    assert view.sizes[is_leaf].min() >= 5


def test_a_lone_row_shows_only_a_noised_target():
    """Were scores exact, two targets would give two scores, and not a spread about each."""
    cohort = Cohort(X, CLASSES.y * 10.0, "regression")
    sites = guarded_sites(cohort.tables(cohort.members(0)), 0)
    scores = record(sites, "regression", 10).lone_amounts
    lower = scores[scores < scores.mean()]
    assert lower.std() == pytest.approx(scores.std() / 4, rel=0.2)


@pytest.mark.parametrize("cohort", [CLASSES, NUMBERS], ids=lambda cohort: cohort.task)
def test_the_record_says_little_more_of_one_person_than_the_model(cohort):
    model, with_record, whole_list, _ = membership.joint_aucs(cohort, EFFORT)
    assert 0.55 < model < whole_list  # or else the attack is broken
    assert with_record < model + 0.05


def test_solving_for_targets_finds_only_their_rounded_levels():
    *_, model, with_record = targets.errors_of(NUMBERS, 0, 100).values()
    assert np.median(model) - 0.01 < np.median(with_record) < 0.1
    assert np.mean(with_record < 1e-4) < 0.02


def test_the_record_rebuilds_cells_little_better_than_the_model():
    *_, model, with_record = rebuilding.shares_right(CLASSES, EFFORT, column=1)
    assert model > 0.3  # chance is 0.25
    assert with_record < model + 0.05


def test_the_sites_release_no_model_to_a_coordinator_that_lies():
    assert cheating.refusal(CLASSES, 5) is None
    assert "do not bear out" in cheating.refusal(CLASSES, 5, overstates=True)
    assert "Site 0" in cheating.refusal(CLASSES, 5, misleads=True)


@pytest.mark.parametrize("choose", [cheating.smallest_side, cheating.one_class_apart])
def test_steering_cannot_get_under_the_floor(choose):
    _, view = views_of(CLASSES, 0, 5, choose)
    people = view.incidence(X[CLASSES.members(0)]).sum(axis=1)
    assert people[view.lefts < 0].min() >= 5


def test_what_remains_is_as_the_docs_state():
    small, large = (subtraction.exposure(CLASSES, share, 0, 20)[1] for share in (0.1, 0.9))
    assert small < 0.05 < 0.9 < large
    rare = Cohort(X, (np.arange(400) % 15 == 0).astype(int))
    inside, outside = rare_class.aucs_of(rare, 0, 20)
    assert inside > 0.9 > outside
