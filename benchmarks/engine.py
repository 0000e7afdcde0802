"""Fit and predict beside scikit-learn, oneDAL, YDF and onnxruntime, on one thread and on all.

The first table has every real set, with default settings. The second has awkward shapes and the
entropy criterion, with fewer trees. Name any of their rows as arguments to run only those.

Each measurement runs in a forked process, for its own peak memory. Peers get text as ready-made
codes in a float32 array. drf-flower fits the table as it comes, and predicts on that array. A peer
whose answers are wrong is left out, and named under the table.
"""

import copy
import multiprocessing
import os
import pickle
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import onnxruntime
import skl2onnx
import sklearn.ensemble
import sklearnex.ensemble
import ydf
from sklearn.metrics import accuracy_score, r2_score

import drf_flower
from benchmarks import datasets
from benchmarks.timing import fastest, peak_megabytes, print_table

ENTROPY = {"criterion": "entropy"}
# By name: the table, the number of trees, and other settings. Float targets mean regression.
REAL = {name: (partial(datasets.features_of, name), 100, {}) for name in datasets.EVERY_REAL}
SHAPES = {
    "paper's 100K × 1000": (partial(datasets.paper, 100_000, 1000), 2, {}),
    "paper's 200k × 100": (partial(datasets.paper, 200_000, 100), 4, {}),
    "300 rows": (partial(datasets.paper, 300, 20, 2), 100, {}),
    "3M × 5": (partial(datasets.paper, 3_000_000, 5, 2), 2, {}),
    "10,000 columns": (partial(datasets.paper, 2000, 10_000, 2), 64, {}),
    "200 classes": (partial(datasets.paper, 30_000, 30, 200), 8, {}),
    "90% missing": (partial(datasets.mostly, np.nan), 16, {}),
    "90% zero": (partial(datasets.mostly, 0), 16, {}),
    "20 text columns": (datasets.text_heavy, 32, {}),
    "letter, entropy": (partial(datasets.real, "letter"), 32, ENTROPY),
    "50k × 100, entropy": (partial(datasets.paper, 50_000, 100), 8, ENTROPY),
    "regression 60k × 20": (partial(datasets.smooth_target, 60_000, 20), 6, {}),
}
LIBRARIES = {"ours": drf_flower, "scikit-learn": sklearn.ensemble, "oneDAL": sklearnex.ensemble}
THREADS = 1, len(os.sched_getaffinity(0))
PREDICTED_ROWS, PREDICTED_CELLS = 50_000, 10**8
WRONG_SCORE = 0.05  # this far under the libraries' median, a forest is not doing the same job
CONTENDER = 1.3  # a peer that is this much slower than another in a first try is timed no further


class Ydf:
    """YDF behind scikit-learn's interface, set to grow the same full trees."""

    def __init__(self, regression, n_estimators, n_jobs, **_):
        self.regression, self.n_estimators, self.n_jobs = regression, n_estimators, n_jobs

    def fit(self, X, y):
        self.model = ydf.RandomForestLearner(
            label="y",
            task=ydf.Task.REGRESSION if self.regression else ydf.Task.CLASSIFICATION,
            num_trees=self.n_estimators,
            num_threads=self.n_jobs,
            num_candidate_attributes=-1 if self.regression else 0,
            min_examples=1,
            max_depth=-1,
            winner_take_all=False,
            compute_oob_performances=False,
        ).train({"x": X, "y": y}, verbose=0)
        return self

    def predict(self, X):
        if self.regression:
            return self.model.predict({"x": X}, num_threads=self.n_jobs)
        return self.model.predict_class({"x": X}, num_threads=self.n_jobs).astype(int)


def new_forest(library, regression, **settings):
    if library == "YDF":
        return Ydf(regression, **settings)
    name = "RandomForestRegressor" if regression else "RandomForestClassifier"
    return getattr(LIBRARIES[library], name)(**settings)


def score_of(truth, answers):
    return (r2_score if truth.dtype.kind == "f" else accuracy_score)(truth, answers)


def measure_onnx(model, rows, new, truth):
    """Times and score of scikit-learn's `model` in onnxruntime, and whether the two agree."""
    options = {"zipmap": False} if hasattr(model, "classes_") else None
    graph = skl2onnx.to_onnx(model, rows[:1], options=options, target_opset=17).SerializeToString()
    found = {"fit": {}, "predict": {}}
    for n_threads in THREADS:
        threads = onnxruntime.SessionOptions()
        threads.intra_op_num_threads = n_threads
        run = partial(onnxruntime.InferenceSession(graph, threads).run, None)
        found["predict"][n_threads] = fastest(partial(run, {"X": rows}), patience=0.3)[0]
    answers = run({"X": new})[0].ravel()
    # Single precision may flip a tied vote, or move a value across a threshold.
    agrees = score_of(model.predict(new), answers) > 0.98
    return found | {"score": score_of(truth, answers), "disagrees": not agrees}


def onnx_may_win(model, rows, new, truth, seconds):
    """Whether to convert `model`, which takes minutes if it is large, judging by a few trees."""
    if sum(tree.tree_.value.size for tree in model) > 1.5e6:
        return False
    part = copy.copy(model)
    part.estimators_ = model.estimators_[: -(-len(model) // 10)]
    part.n_estimators = len(part)
    probe = measure_onnx(part, rows, new, truth)["predict"]
    return any(probe[n] * len(model) / len(part) < CONTENDER * seconds[n] for n in THREADS)


def time_fit(forest, X, y):
    """The seconds that `forest()` takes to fit, its rise in memory, and the model."""
    few = np.arange(min(len(y), 2000) // 8)
    forest(n_estimators=2).fit(datasets.take(X, few), y[few])
    with peak_megabytes() as memory:
        seconds, model = fastest(lambda: forest().fit(X, y), repeats=1, least=0)
    if seconds < 0.5:
        seconds = min(seconds, fastest(lambda: forest().fit(X, y), 2)[0])
    return seconds, memory[0], model


def measure(library, forest, X, array, y, new, truth):
    """By library: a fit on all threads, and predictions on each number of threads."""
    seconds, memory, model = time_fit(partial(forest, n_jobs=THREADS[-1]), X, y)
    model = model if X is array else model.fit(array, y)
    found = {"fit": {THREADS[-1]: seconds}, "predict": {}, "memory": memory}
    found["score"] = score_of(truth, model.predict(new))
    n_rows = max(len(truth), min(PREDICTED_ROWS, PREDICTED_CELLS // X.shape[1]))
    rows = new[np.random.default_rng(0).integers(len(truth), size=n_rows)]
    for model.n_jobs in THREADS:
        found["predict"][model.n_jobs] = fastest(lambda: model.predict(rows), patience=0.3)[0]
    if library == "ours":
        with tempfile.TemporaryDirectory() as folder:
            model.save(Path(folder, "model"))
            found["bytes"] = Path(folder, "model").stat().st_size
    elif library == "scikit-learn":
        found["bytes"] = len(pickle.dumps(model))
        if onnx_may_win(model, rows, new, truth, found["predict"]):
            return {library: found, "onnxruntime": measure_onnx(model, rows, new, truth)}
    return {library: found}


def in_child(function, *arguments):
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: theirs.send(function(*arguments))
    )
    child.start()
    theirs.close()
    return ours.recv()


def compare(X, y, settings):
    """Every library's measurements, and the names of the peers whose answers are wrong."""
    regression = y.dtype.kind == "f"
    y = y if regression else np.unique(y, return_inverse=True)[1]
    array, labels, new, truth = datasets.split(datasets.as_codes(X), y)
    tables = dict.fromkeys((*LIBRARIES, "YDF"), array)
    if hasattr(X, "iloc"):
        tables["ours"] = datasets.split(X, y)[0]
    forests = {name: partial(new_forest, name, regression, **settings) for name in tables}
    runs = {}
    for name, table in tables.items():
        runs |= in_child(measure, name, forests[name], table, array, labels, new, truth)
    least = median(runs[name]["score"] for name in tables) - WRONG_SCORE
    peers = {name: run for name, run in runs.items() if name != "ours"}
    wrong = [name for name, run in peers.items() if run["score"] < least or run.get("disagrees")]
    fits = {name: runs[name]["fit"][THREADS[-1]] for name in tables if name not in (*wrong, "ours")}

    def on_one_thread(name):
        return time_fit(partial(forests[name], n_jobs=1), tables[name], labels)[0]

    for name in ("ours", *(name for name in fits if fits[name] < CONTENDER * min(fits.values()))):
        runs[name]["fit"][1] = in_child(on_one_thread, name)
    return runs, wrong


def against_fastest(runs, wrong, phase, n_threads):
    peers = (name for name in runs if name not in (*wrong, "ours"))
    seconds, peer = min((runs[name][phase].get(n_threads, np.inf), name) for name in peers)
    return seconds / runs["ours"][phase][n_threads], peer


def report(title, cases):
    rows, ratios, notes = [], [], []
    speeds = [(phase, n) for phase in ("fit", "predict") for n in THREADS]
    for name, (table, n_trees, settings) in cases.items():
        runs, wrong = compare(*table(), settings | {"n_estimators": n_trees, "random_state": 0})
        found = [against_fastest(runs, wrong, *speed) for speed in speeds]
        ratios.append([ratio for ratio, _ in found])
        notes += [f"{peer} on {name} (score {runs[peer]['score']:.3f})" for peer in wrong]
        ours, reference = runs["ours"], runs["scikit-learn"]
        rows.append(
            (
                name if name in REAL else f"{name} ({n_trees})",
                f"{ours['fit'][1]:.3f}",
                *(
                    f"{ratio:.1f}x" + ("" if peer == "oneDAL" else f" {peer}")
                    for ratio, peer in found
                ),
                f"{ours['score']:.3f} / {reference['score']:.3f}",
                f"{ours['memory']:.0f} / {reference['memory']:.0f}",
                f"{reference['bytes'] / ours['bytes']:.0f}x",
            )
        )
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    for name, summary in ("Geometric mean", geometric_mean), ("Lowest", min):
        cells = (f"**{summary(column):.1f}x**" for column in zip(*ratios, strict=True))
        rows.append((name, "", *cells, "", "", ""))
    columns = (f"{phase.title()}, {n} thread{'s' * (n > 1)}" for phase, n in speeds)
    print_table((title, "Our fit, s", *columns, "Score", "Fit MB", "Smaller file"), rows)
    if notes:
        print(f"Left out for wrong answers: {'; '.join(notes)}.\n")


def main():
    warnings.simplefilter("ignore")
    known = [*REAL, *SHAPES]
    wanted = sys.argv[1:] or known
    if unknown := set(wanted) - set(known):
        sys.exit(f"no table is called {min(unknown)!r}: choose from {known}")
    for title, cases in ("Real data (100 trees)", REAL), ("Other tables (trees)", SHAPES):
        if chosen := {name: case for name, case in cases.items() if name in wanted}:
            report(title, chosen)


if __name__ == "__main__":
    main()
