"""What one site learns of the others' people, by taking its own from each leaf's counts."""

from unittest.mock import patch

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.privacy.cohorts import Cohort, load
from benchmarks.privacy.recording import guarded_sites, record
from benchmarks.privacy.views import RecordView
from drf_flower.methods.joint.counting import Frontier

HEADER = "The site's share", "Leaves with one other person", "Others ever alone", "Whole list: AUC"
_SHARES = 0.1, 0.33, 0.5, 0.9


def exposure(cohort, share, run, n_trees):
    """The figures of HEADER, for a site with this `share` of `cohort` in a `run` of `n_trees`."""
    places = np.arange(len(cohort.y))
    is_other, members = places >= share * len(places), cohort.members(run)
    cohort = Cohort(cohort.X, cohort.y, site_of=is_other * (1 + places % 2))
    tables = cohort.tables(members)
    # A site with over half the rows takes part only if told to.
    sites = guarded_sites(tables, run, plain_sums=True)
    with patch.object(Frontier, "of_samples", wraps=Frontier.of_samples) as sampled:
        view = RecordView(record(sites, cohort.task, n_trees), cohort.X)
    leaves, labels = [], []
    for (X, y), call in zip(tables, sampled.call_args_list, strict=True):
        reached = view.leaves_of(X)
        leaves.append([reached[tree, rows] for tree, rows in enumerate(call.args[0])])
        labels.append([y[rows] for rows in call.args[0]])
    # The others' samples only stand in for the leaves' sealed totals less the site's own part.
    other_leaves, other_labels = (np.hstack(each[1] + each[2]) for each in (leaves, labels))
    view.sizes = np.bincount(other_leaves, minlength=len(view.values)).astype(np.float64)
    view.values = np.bincount(other_leaves, other_labels, len(view.values)) / view.sizes.clip(1)
    rows = [np.hstack(call.args[0]) for call in sampled.call_args_list[1:]]
    people = np.append(rows[0], len(tables[1][1]) + rows[1])
    ever_alone = len(np.unique(people[view.sizes[other_leaves] == 1])) / (members & is_other).sum()
    solved = view.solve_membership(cohort.X[is_other], cohort.y[is_other])
    lone_leaves = np.mean(view.sizes[view.lefts < 0] == 1)
    return lone_leaves, ever_alone, roc_auc_score(members[is_other], solved)


def measure(effort):
    """The rows of the table, at this `effort`. They vary little, so two runs are enough."""
    heart = load("heart", effort.n_rows)
    for share in _SHARES:
        runs = [exposure(heart, share, run, effort.n_trees) for run in range(2)]
        lone_leaves, ever_alone, auc = np.mean(runs, axis=0)
        yield f"{share:.0%}", f"{lone_leaves:.0%}", f"{ever_alone:.0%}", auc
