import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from flower_runtime import Runtime, simulation
from flwr.app import Context, RecordDict
from in_process_flower import LocalGrid
from sklearn.datasets import load_diabetes, load_wine

from drf_flower import RandomForestClassifier, federate, load
from drf_flower.experiments import exp1, exp2, exp3, exp4, node, skellam
from drf_flower.experiments.dataset import Dataset
from drf_flower.experiments.nodes import Nodes, server_app
from drf_flower.experiments.run_config import resolved, study_of
from drf_flower.methods.merge.coordinator import POLICIES
from drf_flower.runner import conclude
from drf_flower.study import Study

ROOT = Path(__file__).parents[1]
APPS = ROOT / "simulations"
EXP3_ROWS = [*POLICIES, "all", "refit", "joint", "mean_site", "best_site", "pooled"]


def run_config(app, folder, **changes):
    declared = tomllib.loads((APPS / app / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    changes = {key.replace("_", "-"): value for key, value in changes.items()}
    assert changes.keys() <= declared["config"].keys()
    return declared["config"] | {"out": str(folder)} | changes


def outcome(experiment, n_nodes, folder, **changes):
    """The experiment's results and model, from the real ClientApp in this process."""
    config = run_config(experiment.__module__.rpartition(".")[2], folder, **changes)
    study, options = study_of(resolved(config))
    nodes = Nodes(LocalGrid(node.app, n_nodes))
    return conclude(study, experiment(study, Dataset(study), nodes, **options))


def served(experiment, n_nodes, config):
    server_app(experiment)(LocalGrid(node.app, n_nodes), Context(1, 0, {}, RecordDict(), config))
    return results_in(config["out"])


def results_in(folder):
    return json.loads(Path(folder, "results.json").read_text())


def accuracies(results):
    return {name: method.summary()["accuracy"] for name, method in results.methods.items()}


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    path, frame = tmp_path_factory.mktemp("data") / "wine.csv", load_wine(as_frame=True).frame
    frame.assign(cellar=np.resize(["north", "south", "east"], len(frame))).to_csv(path, index=False)
    return {"data": str(path), "target": "target", "n_estimators": 5}


def test_flwr_run_exp3(tmp_path):
    with simulation(tmp_path) as flower:
        output = Runtime.run(flower, APPS / "exp3", timeout=600)  # with no federation config
    out = tmp_path.resolve() / "runs" / "exp3"
    assert f"Wrote {out / 'report.html'}" in output
    assert "[ROUND" not in output
    results = results_in(out)
    methods = results["methods"]
    assert list(methods) == EXP3_ROWS
    for name, found in methods.items():
        assert re.search(rf"^{name} +{found['accuracy']:.3f} ", output, re.MULTILINE)
        assert found["accuracy"] > 0.9
    assert list(results["sites"]) == ["0", "1"]
    assert [methods[name]["trees"] for name in (*POLICIES, "all")] == [100] * 4 + [200]
    assert len({methods[name]["bytes_sent"] for name in (*POLICIES, "all")}) == 1
    assert methods["joint"]["rounds"] > methods["refit"]["rounds"] > methods["all"]["rounds"]
    X, y = Dataset(Study.of(random_state=0)).split(2).all_test
    assert load(out / "model.drf").score(X, y) == methods[results["chosen"]]["accuracy"]


def test_nodes_train_what_federate_does_and_spare_ones_sit_out(wine, tmp_path):
    study, _ = study_of(run_config("exp3", tmp_path, site_column="cellar", **wine))
    assert study.methods == ("refit", "joint")
    split, grid = Dataset(study).split(5), LocalGrid(node.app, 5)
    forest = Nodes(grid).train(study, split.train, ["all"])["all"]
    expected = federate(split.train, "all", n_estimators=5, random_state=0).forest_
    assert np.array_equal(forest.trees.nodes, expected.trees.nodes)
    assert forest.federation.sites == ("east", "north", "south")
    assert not forest.federation.left_out
    assert len({reply.metadata.src_node_id for reply in grid.inbox}) == 3


def test_exp3_on_a_file_for_regression(tmp_path):
    path = tmp_path / "diabetes.parquet"
    load_diabetes(as_frame=True).frame.to_parquet(path)
    changes = {"data": str(path), "target": "target", "task": "regression", "drop": "s1; s2"}
    config = run_config("exp3", tmp_path, n_estimators=10, methods="refit", **changes)
    methods = served(exp3.compare_methods, 3, config)["methods"]
    assert methods["all"]["rmse"] < methods["mean_site"]["rmse"]
    assert load(tmp_path / "model.drf").forest_.schema.reading.drop == ("s1", "s2")


BAD_CONFIGS = {
    "absent.csv does not exist. Flower keeps the working directory": {"data": "absent.csv"},
    "needs target=": {"target": ""},
    "needs data=": {"data": ""},
    "n-estimators": {"n_estimators": "many"},
    "the method must be one of": {"methods": "best"},
    "3 sites but 2 Flower nodes.*num-supernodes=3": {"site_column": "cellar"},
}


@pytest.mark.parametrize(("message", "changes"), BAD_CONFIGS.items())
def test_bad_run_config_names_its_cause(wine, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        outcome(exp3.compare_methods, 2, tmp_path, **wine | changes)


@pytest.mark.parametrize("voting", ["sv", "wv"])
def test_a_prefix_scores_as_a_forest_of_that_size(voting):
    split = Dataset(Study.of(random_state=0)).split(1)

    def fitted(n_trees):
        return RandomForestClassifier(n_trees, voting=voting, random_state=0).fit(*split.all_train)

    expected = {n_trees: fitted(n_trees).score(*split.validation) for n_trees in (1, 3, 5)}
    assert exp1.prefix_accuracy(fitted(6).forest_, split.validation) == expected


def test_exp3_takes_the_best_settings_of_exp1(wine, tmp_path):
    first = served(exp1.search, 1, run_config("exp1", tmp_path, **wine))
    best, curves = first["best"], first["figures"][0]["series"]
    peak = max(accuracy for curve in curves.values() for _, accuracy in curve)
    assert dict(curves[first["chosen"]])[best["n_estimators"]] == peak
    changes = {"tuned": str(tmp_path), "methods": ""}
    results, model = outcome(exp3.compare_methods, 2, tmp_path, **wine | changes)
    assert results.methods["all"].trees == 2 * best["n_estimators"]
    assert model.combiner == best["voting"]
    assert results.methods.keys().isdisjoint({"joint", "refit"})


def test_exp2_shows_that_a_slice_generalises_badly(wine, tmp_path):
    results, _ = outcome(exp2.independent_sites, 3, tmp_path, feature="flavanoids", **wine)
    found = accuracies(results)
    assert found["by_feature"] < min(found["by_feature_own_slice"], found["sized"]) - 0.1
    by_feature, _, sized = ([row[1] for row in table.rows] for table in results.figures)
    assert by_feature == sized


def test_exp4_gains_accuracy_with_epsilon(tmp_path):
    changes = {"epsilons": "0.01, 10", "n_estimators": 5, "criterion": "entropy"}
    results, _ = outcome(exp4.privacy_sweep, 2, tmp_path, **changes)
    found, policy = accuracies(results), results.extra["best_policy"]
    for name in ("mean_site", policy, "private"):
        assert found[f"{name}@0.01"] < found[f"{name}@10"]
        assert results.methods[f"{name}@10"].summary()["epsilon"] == 10
    assert "epsilon" not in results.methods[policy].summary()


def test_skellam_on_a_file_varies_only_the_partition(wine, tmp_path):
    results, _ = outcome(skellam.imbalance_grid, 3, tmp_path, **wine)
    cells = [(cell.mu_data, cell.mu_partition) for cell in results.extra["cells"]]
    assert cells == [("inf", mu) for mu in ("inf", "10", "5", "2", "1", "0.5")]


def test_skellam_keeps_classes_that_a_small_sample_lacks(tmp_path):
    changes = {"samples": 120, "features": 20, "n_estimators": 1}
    results, _ = outcome(skellam.imbalance_grid, 2, tmp_path, **changes)
    confusions = [figure for figure in results.figures if "forest: " in figure.title]
    assert [list(figure.rows) for figure in confusions] == [list(range(10))] * 4


@pytest.mark.parametrize(
    ("module", "absent"),
    [("experiments.node", ["sklearn", "matplotlib"]), ("evaluation.comparison", ["flwr"])],
)
def test_imports_stay_light(module, absent):
    code = f"import sys, drf_flower.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not set(absent) & set(loaded)


@pytest.mark.slow
def test_the_documented_commands(tmp_path):
    """The first block of the page runs every app on its default data."""
    block = (ROOT / "docs" / "experiments.md").read_text().split("```")[1]
    (tmp_path / "simulations").symlink_to(APPS)
    with simulation(tmp_path) as flower:
        for command in re.findall(r"^uv run flwr (.*)", block, re.MULTILINE):
            output = flower.flwr(*shlex.split(command), timeout=900).stdout
            assert "Wrote" in output, output
    results = {app.name: results_in(tmp_path / "runs" / app.name) for app in APPS.iterdir()}
    found = {
        app: {name: method["accuracy"] for name, method in own["methods"].items()}
        for app, own in results.items()
    }
    assert min(found["exp1"].values()) > 0.9
    assert found["exp2"]["by_feature"] < found["exp2"]["uniform"] < found["exp2"]["pooled"]
    assert found["exp3"]["mean_site"] < found["exp3"]["all"] < found["exp3"]["joint"]
    assert found["exp4"]["private@0.1"] < found["exp4"]["private@5"] < found["exp4"]["pooled"]
    assert found["skellam"]["mean_site"] < found["skellam"]["all"] < found["skellam"]["pooled"]
    assert len(results["skellam"]["cells"]) == 36
