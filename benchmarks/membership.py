"""Membership inference on our own models: does confidence in a row's label give the row away?"""

import argparse

import numpy as np
from msgspec.structs import replace
from sklearn.metrics import roc_auc_score, roc_curve

from benchmarks.datasets import real, take
from drf_flower import Schema, SitePolicy, federate
from drf_flower.forest.estimators import as_estimator
from drf_flower.partition import uniform


def attack(X, y, run, method, **settings):
    """Accuracy, AUC, and the share of the first site's rows found at 1% false alarms."""
    order = np.random.default_rng(run).permutation(len(y))
    train, outside = np.array_split(order, 2)
    parts = [train[part] for part in uniform(len(train), 5, random_state=run)]
    model = federate([(take(X, part), y[part]) for part in parts], method, **settings)
    accuracy, forest = model.score(take(X, outside), y[outside]), model.forest_
    # A merged model says which site grew each tree, and the attacker uses only the target's.
    if own := [at for at, site in enumerate(forest.trees.sites) if site == "0"]:
        model = as_estimator(replace(forest, trees=forest.trees.take(own)), model.n_jobs)
    rows = np.r_[parts[0], outside]
    confidence = (model.predict_proba(take(X, rows)) * (model.classes_ == y[rows, None])).sum(1)
    members = np.arange(len(rows)) < len(parts[0])
    false, true, _ = roc_curve(members, confidence)
    return accuracy, roc_auc_score(members, confidence), np.interp(0.01, false, true)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", default=["heart", "adult"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=-1)
    args = parser.parse_args()
    print("| Data | Model | Accuracy | Attack AUC | Members found at 1% false alarms |")
    print("| --- " * 5 + "|")
    for name in args.data:
        X, y = real(name)
        guarded = SitePolicy.guarded(secret=b"benchmark", folder=None)
        models = {
            "`all`, floor of 1": {"method": "all"},
            "`all`, floor of 5": {"method": "all", "policy": guarded},
            "`private`, ε = 1": {"method": "private", "epsilon": 1, "schema": Schema.infer(X, y)},
        }
        for label, settings in models.items():
            runs = [
                attack(X, y, run, random_state=run, n_jobs=args.jobs, **settings)
                for run in range(args.runs)
            ]
            accuracy, auc, found = np.mean(runs, axis=0)
            print(f"| {name} | {label} | {accuracy:.3f} | {auc:.3f} | {found:.1%} |", flush=True)


if __name__ == "__main__":
    main()
