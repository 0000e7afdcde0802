"""Reading numeric targets: the attacker knows who took part, and all of their features.

Each leaf's value is the mean target of those of its people whom the tree sampled. The attacker
solves these equations. Where the tree sampled them all the equation is exact, and the record's
sizes say where that is. With the model alone, it looks for the equations that fit best.
"""

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from benchmarks.privacy.cohorts import load
from benchmarks.privacy.views import RecordView, views_of

HEADER = "Attacker", "Median error, in standard deviations", "Within 0.1", "Exact"
_REWEIGHTINGS = 30
_EXACT = 1e-4  # of a standard deviation


def solve_targets(view, X):
    """The targets of the members `X`, from the leaves in `view`."""
    reach = view.incidence(X)
    leaves = np.flatnonzero(n_people := reach.sum(axis=1))
    means = reach[leaves].multiply(1 / n_people[leaves, None]).tocsr()
    centre, spread = view.values[leaves].mean(), view.values[leaves].std()
    values, trust = (view.values[leaves] - centre) / spread, np.ones(len(leaves))
    if isinstance(view, RecordView):
        trust[view.sizes[leaves] == n_people[leaves]] = 100
    weights = trust
    for tolerance in np.geomspace(0.1, 0.001, _REWEIGHTINGS):
        weighted = means.T.multiply(weights).tocsr()
        normal = (weighted @ means).toarray() + np.eye(len(X)) / 100
        targets = np.linalg.solve(normal, weighted @ values)
        weights = trust / (1 + ((means @ targets - values) / tolerance) ** 2)
    return centre + spread * targets


def errors_of(cohort, run, n_trees):
    """By attacker, the errors on the members of this `run` of `cohort`, with `n_trees` trees."""
    members, (model, record) = cohort.members(run), views_of(cohort, run, n_trees)
    X, baseline = cohort.X[members], ExtraTreesRegressor(30, random_state=0)
    guesses = {
        "Baseline, from non-members": baseline.fit(cohort.X[~members], cohort.y[~members]).predict(
            X
        ),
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
