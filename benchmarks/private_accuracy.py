"""Test accuracy under differential privacy: uniform sites, δ = 1e-6, default settings."""

import argparse
import importlib.util
from functools import partial

import numpy as np

from benchmarks.datasets import real, split, take
from drf_flower import Schema, SitePolicy, federate
from drf_flower.federation.site import Site
from drf_flower.federation.spending import OwnPrivacy
from drf_flower.forest.estimators import as_estimator
from drf_flower.local import run_locally
from drf_flower.methods import METHODS
from drf_flower.partition import uniform
from drf_flower.privacy.budget import Privacy
from drf_flower.study import Study


def private(tables, epsilon, schema, n_jobs, honest_sites=1):
    return federate(
        tables, "private", epsilon=epsilon, schema=schema, honest_sites=honest_sites, n_jobs=n_jobs
    )


def merged(tables, epsilon, schema, n_jobs):
    return federate(tables, "all", epsilon=epsilon, schema=schema, n_jobs=n_jobs)


def diffprivlib(tables, epsilon, schema, n_jobs):
    """Each site's forest at diffprivlib's defaults, 10 trees of depth 5, merged."""
    own = OwnPrivacy(Privacy(epsilon), "diffprivlib")
    sites = [
        Site(at, *pair, SitePolicy.open(), METHODS, own_privacy=own)
        for at, pair in enumerate(tables)
    ]
    plan = Study.of("all", epsilon=epsilon, schema=schema, n_jobs=n_jobs)
    return as_estimator(run_locally(sites, plan).forests["all"], n_jobs)


def accuracy(train, X, y, epsilon, run, args):
    X_train, y_train, X_test, y_test = split(X, y, run)
    parts = uniform(len(y_train), args.sites, random_state=run)
    tables = [(take(X_train, rows), y_train[rows]) for rows in parts]
    # The whole table stands in for public knowledge of its bounds.
    return train(tables, epsilon, Schema.infer(X, y), args.jobs).score(X_test, y_test)


def main():
    methods = {"private": private, "merged": merged}
    if importlib.util.find_spec("diffprivlib"):
        methods["diffprivlib"] = diffprivlib
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", default=["adult", "letter", "satellite"])
    parser.add_argument("--epsilon", nargs="+", type=float, default=[0.1, 0.5, 1, 5])
    parser.add_argument("--method", nargs="+", choices=methods, default=list(methods))
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--sites", type=int, default=5)
    parser.add_argument("--honest-sites", type=int, default=1, help="for `private`")
    args = parser.parse_args()
    methods["private"] = partial(private, honest_sites=args.honest_sites)
    print("| Data | Method |", *(f"ε = {epsilon:g} |" for epsilon in args.epsilon))
    print("| --- " * (2 + len(args.epsilon)) + "|")
    for name in args.data:
        X, y = real(name)
        for method in args.method:
            print(f"| {name} | {method} |", end="")
            for epsilon in args.epsilon:
                runs = range(args.runs)
                scores = [accuracy(methods[method], X, y, epsilon, run, args) for run in runs]
                print(f" {np.mean(scores):.3f} ± {np.std(scores):.3f} |", end="", flush=True)
            print()


if __name__ == "__main__":
    main()
