"""Accuracy and traffic of each method on 10 sites, beside scikit-learn on the pooled rows.

Every forest has 100 trees: sites grow 20 for a policy, which keeps half, and 10 for `refit`.
Regression is scored by R².
"""

import logging
import sys

import numpy as np
from sklearn import ensemble
from sklearn.metrics import brier_score_loss, roc_auc_score
from sklearn.model_selection import RepeatedStratifiedKFold

from benchmarks import datasets
from benchmarks.timing import print_table
from drf_flower import SitePolicy, federate, partition
from drf_flower.forest.estimators import as_estimator
from drf_flower.local import make_sites, run_locally
from drf_flower.methods.merge.coordinator import POLICIES
from drf_flower.study import Study


def partitions(X, y, regression):
    groups = partition.deciles(y) if regression else y
    feature = int(np.nanstd(datasets.as_codes(X), axis=0).argmax())
    return {
        "uniform": partition.uniform(len(y), 10, random_state=0),
        "by feature": partition.by_feature(X, feature, 10),
        "Dirichlet 0.1": partition.dirichlet(groups, 10, 0.1, random_state=0),
        "Skellam 0.5": partition.skellam(groups, 10, 0.5, random_state=0),
    }


def compare(name, X, y, seed):
    regression = name == "california_housing"
    train, test = np.split(np.random.default_rng(seed).permutation(len(y)), [len(y) * 3 // 4])
    ranking, train = np.split(train, [len(train) // 10])
    kind = ensemble.RandomForestRegressor if regression else ensemble.RandomForestClassifier
    codes = datasets.as_codes(X)
    pooled = kind(random_state=0, n_jobs=-1).fit(codes[train], y[train]).score(codes[test], y[test])
    settings = {"task": "regression" if regression else "classification", "random_state": 0}
    for label, parts in partitions(X.iloc[train], y[train], regression).items():
        sites = [(X.iloc[train[rows]], y[train[rows]]) for rows in parts]
        validation = X.iloc[ranking], y[ranking]
        plan = Study.of(POLICIES, n_estimators=20, validation=validation, **settings)
        merged = run_locally(make_sites(sites, None, -1), plan).forests.values()
        best = max(as_estimator(forest).score(X.iloc[test], y[test]) for forest in merged)
        refit = federate(sites, "refit", n_estimators=10, **settings)
        joint = federate(sites, "joint", **settings)
        scores = (model.score(X.iloc[test], y[test]) for model in (refit, joint))
        cost = joint.federation_.rounds, max(joint.federation_.upload_bytes) / 1e6
        yield name, label, pooled, best, *scores, *cost


def averaged(name):
    """One split has too few test rows on a small set, so those get the mean of several."""
    X, y = datasets.real(name)
    splits = [list(compare(name, X, y, seed)) for seed in range(min(10, -(-20_000 // len(y))))]
    for rows in zip(*splits, strict=True):
        figures = np.array([row[2:] for row in rows])
        yield (
            *rows[0][:2],
            *figures[:, :4].mean(axis=0),
            *figures[:, 4:].max(axis=0).round().astype(int),
        )


def hospitals():
    """AUC and Brier score over 5 × 5 folds, with the guarded floors."""
    X, y = datasets.real("heart")
    site, found = X.pop("site").to_numpy(), {"pooled scikit-learn": [], "joint": []}
    policy = SitePolicy(allow=["joint"], secret=b"benchmark", folder=None)
    folds = RepeatedStratifiedKFold(n_repeats=5, random_state=0).split(X, site + y.astype(str))
    for seed, (train, test) in enumerate(folds):
        own = (train[site[train] == name] for name in np.unique(site))
        sites = [(X.iloc[rows], y[rows]) for rows in own]
        pooled = ensemble.RandomForestClassifier(random_state=seed).fit(X.iloc[train], y[train])
        joint = federate(sites, "joint", policy=policy, random_state=seed)
        for scores, model in zip(found.values(), (pooled, joint), strict=True):
            risk = model.predict_proba(X.iloc[test])[:, 1]
            scores.append((roc_auc_score(y[test], risk), brier_score_loss(y[test], risk)))
    return [(name, *np.mean(scores, axis=0)) for name, scores in found.items()]


def main():
    logging.disable(logging.WARNING)
    names = sys.argv[1:] or (*datasets.REAL, "california_housing")
    rows = [row for name in names for row in averaged(name)]
    heading = "Data", "Partition", "Pooled", "Best policy", "refit", "joint", "Rounds", "MB a site"
    print_table(heading, rows)
    pooled, best, refit, joint = np.array([row[2:6] for row in rows]).T * 100
    print(
        f"joint - pooled: {np.mean(joint - pooled):+.2f} points, worst {min(joint - pooled):+.2f}"
    )
    print(
        f"refit wins back {np.sum(refit - best) / np.sum(pooled - best):.0%} of the policies' loss"
    )
    print(f"refit - best policy: worst {min(refit - best):+.2f} points\n")
    print_table(("Four hospitals", "AUC", "Brier"), hospitals())


if __name__ == "__main__":
    main()
