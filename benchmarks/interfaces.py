"""Each feature through each interface, on a small and a large table that nothing was tuned on."""

import logging
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import sklearn.ensemble
from sklearn.base import clone

import drf_flower
from benchmarks import datasets
from benchmarks.timing import fastest, print_table
from drf_flower import RandomSurvivalForest, Schema, SitePolicy, federate

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from flower_runtime import simulation
from parties import draft_study, parties

SIZES = 1000, 100_000
SITES = [f"site{at}" for at in range(4)]
APP = Path(__file__).with_name("forest_app")
SETTINGS = {"n_jobs": -1, "random_state": 0}
PEER_READS = "import pandas as pd; X = pd.read_csv('all.csv')"
PEER_FITS = f"""{PEER_READS}
from sklearn.ensemble import RandomForestClassifier
y = X.pop("y")
X = X.apply(lambda column: column if column.dtype.kind in "bif" else column.factorize(True)[0])
RandomForestClassifier(n_jobs=-1).fit(X, y)
"""


def seconds(call):
    return fastest(call, repeats=2, patience=15)[0]  # the first call may compile


def estimators(library, X, targets):
    """By name, the seconds that `library` takes."""
    y, classifier = targets["classification"], library.RandomForestClassifier(**SETTINGS)
    calls = {"fit": partial(classifier.fit, X, y)}
    for name, value in ("class_weight", "balanced"), ("oob_score", True), ("max_leaf_nodes", 500):
        calls[f"fit, `{name}`"] = partial(clone(classifier).set_params(**{name: value}).fit, X, y)
    regressor = library.RandomForestRegressor(**SETTINGS)
    calls |= {
        "`predict_proba`": partial(classifier.predict_proba, X),
        "`apply`": partial(classifier.apply, X),
        "`decision_path`, up to 10,000 rows": partial(classifier.decision_path, X[:10_000]),
        "fit, regression": partial(regressor.fit, X, targets["regression"]),
        "predict, regression": partial(regressor.predict, X),
    }
    return {name: seconds(call) for name, call in calls.items()}


def in_python(X, targets):
    ours = estimators(drf_flower, X, targets)
    peers = estimators(sklearn.ensemble, datasets.as_codes(X), targets)
    yield from ((name, ours[name], peers[name]) for name in ours)
    survival, y = RandomSurvivalForest(**SETTINGS), targets["classification"]
    yield "fit, survival", seconds(partial(survival.fit, X, targets["survival"])), None
    yield "survival curves", seconds(partial(survival.predict_survival_function, X, True)), None
    pooled = {"classification": peers["fit"], "regression": peers["fit, regression"]}
    guarded = {"policy": SitePolicy(secret=b"benchmark", folder=None, allow=["refit"])}
    for name, task, settings in (
        *((f"`joint`, {task}", task, guarded) for task in targets),
        ("`joint`, scored out of bag", "classification", guarded | {"evaluate": "out-of-bag"}),
        ("`rf_s_dts_wa`", "classification", guarded | {"method": "rf_s_dts_wa"}),
        ("`refit`", "classification", guarded | {"method": "refit"}),
        ("`private`", "classification", {"epsilon": 1.0, "schema": Schema.infer(X, y)}),
    ):
        sites = [(X[at :: len(SITES)], targets[task][at :: len(SITES)]) for at in range(len(SITES))]
        run = partial(federate, sites, task=task, **settings, **SETTINGS)
        yield f"`federate`, {name}", seconds(run), pooled.get(task)


def as_commands(folder):
    def timed(*words):
        return seconds(partial(subprocess.run, words, cwd=folder, check=True, capture_output=True))

    reads, fits = (timed(sys.executable, "-c", script) for script in (PEER_READS, PEER_FITS))
    files, command = " ".join(f"{site}.csv" for site in SITES), "drf-flower"
    ranks = f"mpirun -n 2 {sys.executable} -m drf_flower.scaling strong --file all.csv --target y"
    for name, line, peer in (
        ("`check`", f"{command} check all.csv --target y", reads),
        ("`check --study`", f"{command} check all.csv --study study.toml", reads),
        ("`simulate`, all methods", f"{command} simulate {files} --target y --out run", fits),
        ("`simulate --study`", f"{command} simulate {files} --study study.toml --out run", fits),
        ("`evaluate`", f"{command} evaluate run/model.drf all.csv --out scores", None),
        ("`predict`", f"{command} predict run/model.drf all.csv", None),
        ("`export`", f"{command} export run/model.drf --out model.onnx", None),
        ("MPI, `--data shared`", f"{ranks} --out ranks", fits),
        ("MPI, `--data joint`", f"{ranks} --data joint --out ranks", fits),
    ):
        yield name, timed(*line.split()), peer


def over_flower(folder):
    with parties(folder) as live:
        for site in SITES:
            live.site(site)
        live.wait_for("is not running", *SITES)
        start = time.perf_counter()
        live.expect_exit("coordinator", live.coordinate(), 0, seconds=900)
        yield "`coordinate`, with the sites waiting", time.perf_counter() - start, None
    with simulation(folder) as flower:
        for method in "rf_s_dts_wa", "joint":
            config = {"folder": folder, "method": method, "nodes": len(SITES)}
            run = partial(flower.run, APP, nodes=len(SITES), config=config, timeout=900)
            took, output = fastest(run, repeats=1)
            assert (folder / f"{method}.drf").exists(), output  # Flower exits 0 when an app fails
            yield f"`flwr run`, `{method}`", took, None


def measure(n_rows):
    X, targets = datasets.clinic(n_rows)
    with TemporaryDirectory() as scratch:
        folder, table = Path(scratch), X.assign(y=targets["classification"])
        table.to_csv(folder / "all.csv", index=False)
        for at, site in enumerate(SITES):
            table[at :: len(SITES)].to_csv(folder / f"{site}.csv", index=False)
        draft_study(folder, SITES, "--trees", "100", sample=folder / "all.csv")
        for part in in_python(X, targets), as_commands(folder), over_flower(folder):
            for name, ours, peer in part:
                print(name, ours, peer, file=sys.stderr, flush=True)
                yield name, ours, f"{peer / ours:.1f}x" if peer else "–"


def main():
    logging.disable(logging.WARNING)
    small, large = (list(measure(n_rows)) for n_rows in SIZES)
    headings = (heading for n in SIZES for heading in (f"{n:,} rows, s", "Speed"))
    print_table(("What", *headings), [(*a, *b[1:]) for a, b in zip(small, large, strict=True)])


if __name__ == "__main__":
    main()
