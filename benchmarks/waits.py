"""The other waits of the Python API, and how each method grows with rows, sites and trees."""

import logging
import os
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import sklearn.ensemble
from msgspec.structs import replace
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

from benchmarks import datasets
from benchmarks.timing import fastest, print_table
from drf_flower import RandomForestClassifier, Schema, federate, load, partition
from drf_flower.forest.model import Forest
from drf_flower.forest.trees import Trees

SMALL_FIT = """
import numpy as np
from {} import RandomForestClassifier
X = np.random.default_rng(0).random((300, 10))
RandomForestClassifier().fit(X, X[:, 0] > 0.5).predict(X)
"""


def sites_of(X, y, n_sites):
    return [
        (datasets.take(X, rows), y[rows])
        for rows in partition.uniform(len(y), n_sites, random_state=0)
    ]


def beside(what, ours, peer_name, peer, **timing):
    own, other = fastest(ours, **timing)[0], fastest(peer, **timing)[0]
    return (
        what,
        f"{own * 1000:,.1f}",
        peer_name,
        f"{other * 1000:,.1f}",
        f"{other / own:.{1 + (other < own)}f}x",
    )


def models(folder):
    for name in ("letter", "adult"):
        X, y = datasets.real(name)
        codes = datasets.as_codes(X)
        ours = RandomForestClassifier(random_state=0).fit(X, y)
        theirs = sklearn.ensemble.RandomForestClassifier(random_state=0).fit(codes, y)
        one_row = partial(theirs.predict, codes[:1])
        yield beside(
            f"predict one row, {name}", partial(ours.predict, X[:1]), "scikit-learn", one_row
        )
        if name == "adult":
            text = [column for column in X if X[column].dtype.kind == "O"]
            coder = make_column_transformer((OrdinalEncoder(), text), remainder="passthrough")
            peer = partial(make_pipeline(coder, clone(theirs)).fit(X, y).predict, X)
            yield beside(
                "predict adult from its DataFrame",
                partial(ours.predict, X),
                "scikit-learn pipeline",
                peer,
            )
        own, other = folder / "model.drf", folder / "model.joblib"
        yield beside(
            f"save, {name}", partial(ours.save, own), "joblib", partial(joblib.dump, theirs, other)
        )
        yield beside(f"load, {name}", partial(load, own), "joblib", partial(joblib.load, other))


def federations():
    X, y = datasets.real("letter")
    sites, validation = sites_of(X[:10_000], y[:10_000], 10), (X[10_000:], y[10_000:])
    forest = federate(sites, "all", random_state=0).forest_
    parts = [forest.trees.take(range(first, first + 100)) for first in range(0, 1000, 100)]
    rows, labels = (
        validation[0].to_numpy(float),
        np.searchsorted(forest.schema.classes, validation[1]),
    )

    def rank_and_merge():
        everything = Forest(forest.schema, Trees.join(parts))
        best = np.argsort(-everything.score_trees(rows, labels).weighted_accuracy)[:500]
        return replace(everything, trees=everything.trees.take(best))

    predict = partial(forest.outputs, rows)
    yield beside(
        "rank and merge 1,000 trees on 10,000 rows", rank_and_merge, "one prediction", predict
    )
    X, y, *_ = datasets.split(X, y)
    pooled = partial(
        sklearn.ensemble.RandomForestClassifier(n_jobs=-1).fit, datasets.as_codes(X), y
    )
    policy = partial(
        federate, sites_of(X, y, 10), "rf_s_dts_wa", n_estimators=30, validation=validation
    )
    yield beside(
        "`rf_s_dts_wa`, letter, 10 sites × 30 trees", policy, "scikit-learn, pooled", pooled
    )


def start_up(folder):
    def fit(module, **variables):
        variables = {k: v for k, v in (os.environ | variables).items() if "DONTWRITE" not in k}
        command = [sys.executable, "-c", SMALL_FIT.format(module)]
        return partial(subprocess.run, command, env=variables, check=True)

    ours, theirs = (
        fit("drf_flower", NUMBA_CACHE_DIR=str(folder / "kernels")),
        fit("sklearn.ensemble"),
    )
    yield beside("the first fit and prediction after installing", ours, "scikit-learn", theirs)
    yield beside("a small fit in a new process", ours, "scikit-learn", theirs, patience=9)


def growth():
    X, y = datasets.paper(100_000, 30)
    for method in ("rf_s_dts_wa", "refit", "joint", "private"):
        private = {"epsilon": 1.0, "schema": Schema.infer(X, y)} if method == "private" else {}

        def cost(n_rows=10_000, n_sites=20, n_trees=10, method=method, private=private):
            sites = sites_of(X[:n_rows], y[:n_rows], n_sites)
            run = partial(federate, sites, method, **private or {"n_estimators": n_trees})
            seconds = fastest(run, repeats=2, patience=np.inf)[0]  # the first may compile
            tracemalloc.start()
            run()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return np.array([seconds, peak / 1e6])

        base, few = cost(n_sites=2), {"n_sites": 2}
        larger = [cost(n_rows=100_000, **few), cost(n_sites=20)]
        larger += [] if private else [cost(n_sites=200), cost(n_trees=100, **few)]
        cells = ["{:.1f}x / {:.1f}x".format(*(own / base)) for own in larger]
        yield method, "{:.2f} s / {:.0f} MB".format(*base), *cells, *["–"] * (4 - len(cells))


def main():
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        rows = [*models(Path(folder)), *federations(), *start_up(Path(folder))]
    print_table(("What", "Ours, ms", "Peer", "Peer, ms", "Faster by"), rows)
    heading = "Time / memory", "10,000 × 30, 2 sites, 10 trees", "10x rows", "20 sites", "200 sites"
    print_table((*heading, "10x trees"), list(growth()))


if __name__ == "__main__":
    main()
