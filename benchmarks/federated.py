"""Accuracy, traffic and speed of `joint` on 10 sites, beside scikit-learn on the pooled rows.

Guarded sites are compared with scikit-learn's leaves of 5. Regression is scored by R². Every forest
has 100 trees: sites grow 20 for a policy, which keeps half, and 10 for `refit`. Name data sets to
run only those, and pass --quick for one partition and no other method.
"""

import logging
import sys

import numpy as np
from sklearn import ensemble
from sklearn.metrics import brier_score_loss, roc_auc_score
from sklearn.model_selection import RepeatedStratifiedKFold

from benchmarks import datasets
from benchmarks.timing import fastest, print_table
from drf_flower import SitePolicy, federate, partition
from drf_flower.forest.estimators import as_estimator
from drf_flower.local import make_sites, run_locally
from drf_flower.methods.merge.coordinator import POLICIES
from drf_flower.study import Study

REGRESSION = ("california_housing", "diamonds")
MORE = ("electricity", "har_pucrio", "magic", "optdigits", "pendigits", "shuttle", "spambase")
SETS = (*datasets.REAL, *MORE, *REGRESSION)
GUARDED = SitePolicy(secret=b"benchmark", folder=None)


def partitions(X, y, regression):
    groups = partition.deciles(y) if regression else y
    feature = int(np.nanstd(datasets.as_codes(X), axis=0).argmax())
    return {
        "uniform": partition.uniform(len(y), 10, random_state=0),
        "by feature": partition.by_feature(X, feature, 10),
        "Dirichlet 0.1": partition.dirichlet(groups, 10, 0.1, random_state=0),
        "Skellam 0.5": partition.skellam(groups, 10, 0.5, random_state=0),
    }


def pooled_forest(name, **settings):
    kind = ensemble.RandomForestRegressor if name in REGRESSION else ensemble.RandomForestClassifier
    return kind(random_state=0, n_jobs=-1, **settings)


def task_of(name):
    return "regression" if name in REGRESSION else "classification"


def other_methods(sites, validation, test, settings):
    """The scores of the best policy and of `refit`."""
    plan = Study.of(POLICIES, n_estimators=20, validation=validation, **settings)
    merged = run_locally(make_sites(sites, None, -1), plan).forests.values()
    refit = federate(sites, "refit", n_estimators=10, **settings)
    return max(as_estimator(forest).score(*test) for forest in merged), refit.score(*test)


def compare(name, X, y, seed, quick):
    train, test = np.split(np.random.default_rng(seed).permutation(len(y)), [len(y) * 3 // 4])
    ranking, train = np.split(train, [len(train) // 10])
    codes, unseen = datasets.as_codes(X), (X.iloc[test], y[test])
    pooled = [
        pooled_forest(name, min_samples_leaf=leaf)
        .fit(codes[train], y[train])
        .score(codes[test], y[test])
        for leaf in (1, 5)
    ]
    settings = {"task": task_of(name), "random_state": 0}
    declared = {} if name in REGRESSION else {"classes": np.unique(y).tolist()}
    for label, parts in partitions(X.iloc[train], y[train], name in REGRESSION).items():
        if quick and label != "uniform":
            continue
        sites = [(X.iloc[train[rows]], y[train[rows]]) for rows in parts]
        large_enough = [site for site in sites if len(site[1]) >= GUARDED.leaf_floor]
        models = (
            federate(sites, **settings),
            federate(large_enough, policy=GUARDED, **settings, **declared),
        )
        joint = [model.score(*unseen) for model in models]
        validation = X.iloc[ranking], y[ranking]
        others = (np.nan,) * 2 if quick else other_methods(sites, validation, unseen, settings)
        rounds = max(model.federation_.rounds for model in models)
        sent = max(max(model.federation_.upload_bytes) for model in models) / 1e6
        yield name, label, pooled[0], *others, joint[0], pooled[1], joint[1], rounds, sent


def averaged(name, quick):
    """One split has too few test rows on a small set, so those get the mean of several."""
    X, y = datasets.real(name)
    seeds = range(min(10, -(-20_000 // len(y))))
    for rows in zip(*(list(compare(name, X, y, seed, quick)) for seed in seeds), strict=True):
        figures = np.array([row[2:] for row in rows])
        yield (
            *rows[0][:2],
            *figures[:, :-2].mean(axis=0),
            *np.ceil(figures[:, -2:].max(axis=0)).astype(int),
        )


def speed(name):
    """Seconds for open sites in one process and for scikit-learn, both on all cores."""
    X, y = datasets.real(name)
    sites, codes = [(X.iloc[at::10], y[at::10]) for at in range(10)], datasets.as_codes(X)
    federate(sites, task=task_of(name), n_estimators=1)  # so that no compiling is timed
    ours = fastest(lambda: federate(sites, task=task_of(name), random_state=0))[0]
    theirs = fastest(lambda: pooled_forest(name).fit(codes, y))[0]
    return name, len(y), ours, theirs, f"{theirs / ours:.1f}x"


def wide_regression():
    """The MB that a site sends for 10 trees on 2,000 rows × 2,000 columns."""
    X, y = datasets.smooth_target(2000, 2000)
    sites = [(X[at::10], y[at::10]) for at in range(10)]
    model = federate(sites, task="regression", n_estimators=10, random_state=0)
    return max(model.federation_.upload_bytes) / 1e6


def hospitals():
    """AUC and Brier score over 5 × 5 folds, with the guarded floors."""
    X, y = datasets.real("heart")
    site, found = X.pop("site").to_numpy(), {"pooled scikit-learn": [], "joint": []}
    folds = RepeatedStratifiedKFold(n_repeats=5, random_state=0).split(X, site + y.astype(str))
    for seed, (train, test) in enumerate(folds):
        own = (train[site[train] == name] for name in np.unique(site))
        sites = [(X.iloc[rows], y[rows]) for rows in own]
        pooled = ensemble.RandomForestClassifier(random_state=seed).fit(X.iloc[train], y[train])
        joint = federate(sites, "joint", policy=GUARDED, random_state=seed)
        for scores, model in zip(found.values(), (pooled, joint), strict=True):
            risk = model.predict_proba(X.iloc[test])[:, 1]
            scores.append((roc_auc_score(y[test], risk), brier_score_loss(y[test], risk)))
    return [(name, *np.mean(scores, axis=0)) for name, scores in found.items()]


def print_summary(rows, quick):
    for task in ("classification", "regression"):
        if figures := [row[2:8] for row in rows if task_of(row[0]) == task]:
            pooled, best, refit, joint, pooled_5, guarded = np.array(figures).T * 100
            for policy, gaps in (("open", joint - pooled), ("guarded", guarded - pooled_5)):
                print(
                    f"- {task}, {policy} - pooled: {gaps.mean():+.2f} points, "
                    f"worst {gaps.min():+.2f}"
                )
            if not quick:
                won_back = np.sum(refit - best) / np.sum(pooled - best)
                print(f"- {task}: refit wins back {won_back:.0%} of the policies' loss")


def main():
    logging.disable(logging.WARNING)
    quick, names = "--quick" in sys.argv, [name for name in sys.argv[1:] if name != "--quick"]
    rows = [row for name in names or SETS for row in averaged(name, quick)]
    scores = "Pooled", "Best policy", "refit", "joint", "Pooled, leaves of 5", "joint, guarded"
    table = [("Data", "Partition", *scores, "Rounds", "MB a site"), *rows]
    heading, *shown = [row[:3] + row[5:] for row in table] if quick else table
    print_table(heading, shown)
    print_summary(rows, quick)
    print(f"- 2,000 × 2,000 regression, 10 trees: {wide_regression():.0f} MB a site\n")
    large = [name for name in names or SETS if len(datasets.real(name)[1]) > 5000]
    print_table(("Data", "Rows", "federate, s", "scikit-learn, s", "Speed"), map(speed, large))
    print_table(("Four hospitals", "AUC", "Brier"), hospitals())


if __name__ == "__main__":
    main()
