"""Fit and predict beside scikit-learn, oneDAL, YDF and onnxruntime, on one thread and on all.

Each measurement runs in a forked process, for its own peak memory. Peers get text as ready-made
codes in a float32 array. drf-flower fits the table as it comes, and predicts on that array.
"""

import multiprocessing
import os
import pickle
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from statistics import geometric_mean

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

REGRESSION, ENTROPY = {"criterion": "squared_error"}, {"criterion": "entropy"}
SHAPES = {  # name: (table, trees, settings)
    **{name: (partial(datasets.real, name), 32, {}) for name in datasets.REAL},
    "paper's 100K × 1000": (partial(datasets.paper, 100_000, 1000), 6, {}),
    "paper's 200k × 100": (partial(datasets.paper, 200_000, 100), 6, {}),
    "300 rows": (partial(datasets.paper, 300, 20, 2), 100, {}),
    "3M × 5": (partial(datasets.paper, 3_000_000, 5, 2), 2, {}),
    "10,000 columns": (partial(datasets.paper, 2000, 10_000, 2), 64, {}),
    "200 classes": (partial(datasets.paper, 30_000, 30, 200), 8, {}),
    "90% missing": (partial(datasets.mostly, np.nan), 16, {}),
    "90% zero": (partial(datasets.mostly, 0), 16, {}),
    "20 text columns": (datasets.text_heavy, 32, {}),
    "letter, entropy": (partial(datasets.real, "letter"), 32, ENTROPY),
    "50k × 100, entropy": (partial(datasets.paper, 50_000, 100), 8, ENTROPY),
    "california_housing": (partial(datasets.real, "california_housing"), 32, REGRESSION),
    "regression 60k × 20": (partial(datasets.smooth_target, 60_000, 20), 6, REGRESSION),
}
LIBRARIES = {"ours": drf_flower, "scikit-learn": sklearn.ensemble, "oneDAL": sklearnex.ensemble}
PREDICTED_ROWS, PREDICTED_CELLS = 100_000, 10**8


class Ydf:
    """YDF behind scikit-learn's interface, set to grow the same full trees."""

    def __init__(self, n_estimators, n_jobs, criterion="gini", random_state=0):
        self.regression, self.n_jobs = criterion == "squared_error", n_jobs
        self.settings = {"num_trees": n_estimators, "num_threads": n_jobs, "min_examples": 1}

    def fit(self, X, y):
        self.model = ydf.RandomForestLearner(
            label="y",
            task=ydf.Task.REGRESSION if self.regression else ydf.Task.CLASSIFICATION,
            num_candidate_attributes=-1 if self.regression else 0,
            max_depth=-1,
            winner_take_all=False,
            compute_oob_performances=False,
            **self.settings,
        ).train({"x": X, "y": y}, verbose=0)
        return self

    def predict(self, X):
        if self.regression:
            return self.model.predict({"x": X}, num_threads=self.n_jobs)
        return self.model.predict_class({"x": X}, num_threads=self.n_jobs).astype(int)


def onnx_seconds(model, rows, n_jobs):
    # The converter takes minutes on larger forests.
    if sum(tree.tree_.value.size for tree in model) > 1.5e6:
        return np.inf
    options = {"zipmap": False} if hasattr(model, "classes_") else None
    graph = skl2onnx.to_onnx(model, rows[:1], options=options, target_opset=17)
    threads = onnxruntime.SessionOptions()
    threads.intra_op_num_threads = n_jobs
    session = onnxruntime.InferenceSession(graph.SerializeToString(), threads)
    return fastest(lambda: session.run(None, {"X": rows}), patience=0.5)[0]


def measure(library, X, y, settings):
    regression = settings.get("criterion") == "squared_error"
    name = "RandomForestRegressor" if regression else "RandomForestClassifier"
    kind = Ydf if library == "YDF" else getattr(LIBRARIES[library], name)
    table = datasets.split(X, y)[0] if library == "ours" and hasattr(X, "iloc") else None
    array, y, new, truth = datasets.split(datasets.as_codes(X), y)
    X = array if table is None else table
    few = np.arange(min(len(y), 2000) // 8)
    kind(**settings).fit(datasets.take(X, few), y[few]).predict(datasets.take(X, few))
    with peak_megabytes() as memory:
        first, model = fastest(lambda: kind(**settings).fit(X, y), repeats=1, least=0)
    fit = min(first, fastest(lambda: kind(**settings).fit(X, y), 2)[0]) if first < 0.7 else first
    model = model if table is None else kind(**settings).fit(array, y)
    n_rows = max(len(truth), min(PREDICTED_ROWS, PREDICTED_CELLS // X.shape[1]))
    rows = datasets.take(new, np.random.default_rng(0).integers(len(truth), size=n_rows))
    found = {
        "fit": fit,
        "memory": memory[0],
        "predict": fastest(lambda: model.predict(rows), patience=0.5)[0],
    }
    found["score"] = (r2_score if regression else accuracy_score)(truth, model.predict(new))
    if library == "scikit-learn":
        found["bytes"] = len(pickle.dumps(model))
        found["onnxruntime"] = onnx_seconds(model, rows, settings["n_jobs"])
    elif library == "ours":
        with tempfile.TemporaryDirectory() as folder:
            model.save(Path(folder, "model"))
            found["bytes"] = Path(folder, "model").stat().st_size
    return found


def in_child(*arguments):
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: theirs.send(measure(*arguments))
    )
    child.start()
    theirs.close()
    return ours.recv()


def against_fastest(runs, phase):
    times = {library: run[phase] for library, run in runs.items() if library != "ours"}
    if phase == "predict":
        times["onnxruntime"] = runs["scikit-learn"]["onnxruntime"]
    peer = min(times, key=times.get)
    return times[peer] / runs["ours"][phase], peer


def main():
    warnings.simplefilter("ignore")
    rows, ratios, cores = [], [], len(os.sched_getaffinity(0))
    for shape in sys.argv[1:] or SHAPES:
        table, n_trees, settings = SHAPES[shape]
        X, y = table()
        y = y.astype(float) if settings is REGRESSION else np.unique(y, return_inverse=True)[1]
        settings = settings | {"n_estimators": n_trees, "random_state": 0}
        one, every = (
            {name: in_child(name, X, y, settings | {"n_jobs": n}) for name in (*LIBRARIES, "YDF")}
            for n in (1, cores)
        )
        found = [
            against_fastest(runs, phase) for phase in ("fit", "predict") for runs in (one, every)
        ]
        ratios.append([ratio for ratio, _ in found])
        ours, reference = one["ours"], one["scikit-learn"]
        rows.append(
            (
                f"{shape} ({n_trees})",
                f"{ours['fit']:.3f}",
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
    means = (f"**{geometric_mean(column):.1f}x**" for column in zip(*ratios, strict=True))
    speeds = (
        f"{phase}, {n}" for phase in ("Fit", "Predict") for n in ("1 thread", f"{cores} threads")
    )
    heading = "Data (trees)", "Our fit, s", *speeds, "Score", "Fit MB", "Smaller file"
    print_table(heading, [*rows, ("Geometric mean", "", *means, "", "", "")])


if __name__ == "__main__":
    main()
