"""Reading numeric targets: the attacker knows who took part, and all of their features.

Each leaf's value is the mean target of those of its people whom the tree sampled. The attacker
solves these equations. Where the tree sampled them all the equation is exact, and the record's
sizes say where that is. The model alone says so too, of a leaf that only the floor's number of
people reach. Other equations count as exact once they fit.
"""

import numpy as np
from scipy.special import expit, logit
from sklearn.ensemble import ExtraTreesRegressor

from benchmarks.privacy.cohorts import load
from benchmarks.privacy.views import RecordView, views_of
from drf_flower.federation.policy import GUARDED_FLOOR
from drf_flower.methods.joint.sampling import GUARDED_SHARE

HEADER = "Attacker", "Median error, in standard deviations", "Within 0.1", "Exact"
_REWEIGHTINGS = 30
_SAMPLING_ERROR = 0.12  # of a leaf's mean where not all were sampled, in standard deviations
_LOOSE_WEIGHT = 5  # of such a leaf and of the prediction, which only steady the solution
_EXACT = 1e-4  # of a standard deviation


def solve_targets(view, X):
    """The targets of the members `X`, from the leaves in `view`."""
    reach = view.incidence(X)
    leaves = np.flatnonzero(reach.sum(axis=1))
    n_people = reach[leaves].sum(axis=1)
    means = reach[leaves].multiply(1 / n_people[:, None]).tocsr()
    centre, spread = view.values[leaves].mean(), view.values[leaves].std()
    values = (view.values[leaves] - centre) / spread
    predicted = (view.forest.outputs(X).ravel() - centre) / spread
    if isinstance(view, RecordView):
        prior = 1.0 * (view.sizes[leaves] == n_people)
    else:
        prior = np.where(n_people == GUARDED_FLOOR, 1, GUARDED_SHARE**n_people)
    prior = prior.clip(1e-6, 0.999)  # that a leaf's equation is exact
    exact = 1.0 * (prior > 0.99)
    for tolerance in np.geomspace(0.08, 0.002, _REWEIGHTINGS):
        weighted = means.T.multiply(exact / tolerance**2 + (1 - exact) * _LOOSE_WEIGHT).tocsr()
        normal = (weighted @ means).toarray() + _LOOSE_WEIGHT * np.eye(len(X))
        targets = np.linalg.solve(normal, weighted @ values + _LOOSE_WEIGHT * predicted)
        misfits = (means @ targets - values) ** 2 / 2
        log_odds = misfits * (_SAMPLING_ERROR**-2 - tolerance**-2)
        exact = expit(logit(prior) + log_odds + np.log(_SAMPLING_ERROR / tolerance))
    return centre + spread * targets


def errors_of(cohort, run, n_trees):
    """By attacker, the errors on the members of this `run` of `cohort`, with `n_trees` trees."""
    members, (model, record) = cohort.members(run), views_of(cohort, run, n_trees)
    X = cohort.X[members]
    baseline = ExtraTreesRegressor(30, random_state=0).fit(cohort.X[~members], cohort.y[~members])
    guesses = {
        "Baseline, from non-members": baseline.predict(X),
        "One person: the model's prediction": model.forest.outputs(X).ravel(),
        "Whole list: model": solve_targets(model, X),
        "Whole list: with record": solve_targets(record, X),
    }
    return {who: abs(guess - cohort.y[members]) / cohort.y.std() for who, guess in guesses.items()}


def measure(effort):
    """The rows of the table, at this `effort`."""
    cohort = load("california_housing", effort.n_rows)
    runs = [errors_of(cohort, run, effort.n_trees) for run in range(effort.n_runs)]
    for who in runs[0]:
        errors = np.hstack([run[who] for run in runs])
        yield who, np.median(errors), *(f"{np.mean(errors < most):.0%}" for most in (0.1, _EXACT))
