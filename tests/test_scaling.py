"""The experiments as one rank, in this process."""

import json

import numpy as np
import pandas as pd
import pytest
from mpi_runtime import needs_mpi
from tables import lifetimes

from drf_flower import federate, load
from drf_flower.report.results import Results
from drf_flower.scaling import fit_forest, sources, training
from drf_flower.scaling.checkpoints import StoredTrees
from drf_flower.scaling.commands import run_command
from drf_flower.scaling.parsing import parse_file
from drf_flower.scaling.ranks import Ranks, load_mpi, refuse_unconnected, share
from drf_flower.scaling.report import report_folder
from drf_flower.scaling.worker import Worker
from drf_flower.synthetic import Synthetic
from drf_flower.table.encoding import describe_features
from drf_flower.table.reading import Reading

pytestmark = needs_mpi
SMALL = "--samples 800 --features 30"


@pytest.fixture(autouse=True)
def no_pages(monkeypatch):
    """Drawing them takes most of a small run's time. The slow tests do draw them."""
    monkeypatch.setattr("drf_flower.report.page.render", lambda *_: "")


def run(line, out):
    run_command([*line.split(), "--out", str(out)], load_mpi().COMM_SELF)
    return json.loads((out / "results.json").read_text())


def interrupted(line, out, monkeypatch):
    """Stops the run once it has saved two batches of trees."""
    put = StoredTrees.put

    def stop(stored, start, forest):
        put(stored, start, forest)
        if len(stored.stretches) == 2:
            raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(StoredTrees, "put", stop)
        run(f"{line} --checkpoint-seconds 0 --threads 1", out)


def titled(results: Results, start):
    return next(figure for figure in results.figures if figure.title.startswith(start))


@pytest.mark.parametrize(("n_items", "n_parts"), [(0, 3), (2, 5), (7, 3), (448, 64)])
def test_shares_are_even_and_cover_all(n_items, n_parts):
    parts = [share(n_items, part, n_parts) for part in range(n_parts)]
    assert [item for part in parts for item in part] == list(range(n_items))
    assert len(parts[0]) == max(map(len, parts)) <= min(map(len, parts)) + 1


def test_srun_without_mpi_is_refused_but_not_an_mpirun_of_one_rank_inside_it(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "16")
    with pytest.raises(ValueError, match=r"16 processes were started.*--mpi=pmi2"):
        refuse_unconnected(load_mpi().COMM_SELF)
    monkeypatch.setenv("PMI_SIZE", "1")
    refuse_unconnected(load_mpi().COMM_SELF)


def test_the_accuracy_is_the_saved_models_on_the_last_quarter(tmp_path):
    result = run(f"strong {SMALL} --trees 9 --sites 3 --seed 4", tmp_path)
    X, y = Synthetic(30, seed=4).rows(range(600, 800))
    assert result["accuracy"] == load(tmp_path / "model.drf").score(X, y)
    assert result["local_scores"]["accuracy"] < result["accuracy"]
    assert result["train_seconds"] > 0 and result["predict_seconds"] > 0
    assert result["ranks"][0]["phases"]["grow"]["peak_memory_bytes"] > 2**20


def test_the_size_of_blocks_changes_nothing(tmp_path, monkeypatch):
    whole = run(f"strong {SMALL} --trees 3 --samples 2000", tmp_path / "a")
    monkeypatch.setattr(sources, "_BLOCK_CELLS", 1)
    monkeypatch.setattr("drf_flower.scaling.binning._CELLS_AT_ONCE", 10_000)
    assert (
        run(f"strong {SMALL} --trees 3 --samples 2000", tmp_path / "b")["accuracy"]
        == whole["accuracy"]
    )
    assert (tmp_path / "a/model.drf").read_bytes() == (tmp_path / "b/model.drf").read_bytes()


def test_each_site_trains_on_its_own_share(tmp_path, monkeypatch):
    seen, bin_alone = [], training.bin_alone
    monkeypatch.setattr(
        training, "bin_alone", lambda w, rows, b: seen.append(rows.numbers) or bin_alone(w, rows, b)
    )
    run(f"strong {SMALL} --trees 4 --sites 4 --data partitioned", tmp_path)
    assert [len(rows) for rows in seen[-4:]] == [150] * 4
    assert sorted(np.concatenate(seen[-4:])) == list(range(600))


def test_joint_data_wins_back_what_partitioning_loses(tmp_path):
    line = "strong --samples 2000 --features 60 --trees 32 --sites 16 --data"
    modes = ("shared", "joint", "partitioned")
    shared, joint, apart = (run(f"{line} {mode}", tmp_path)["accuracy"] for mode in modes)
    assert apart + 0.05 < joint == pytest.approx(shared, abs=0.03)


@pytest.mark.parametrize(("task", "n_classes"), [("classification", 10), ("regression", 0)])
def test_joint_data_in_blocks_gives_the_forest_of_federate(tmp_path, monkeypatch, task, n_classes):
    monkeypatch.setattr(sources, "_BLOCK_CELLS", 1)
    run(f"strong {SMALL} --trees 3 --data joint --task {task} --seed 2", tmp_path)
    X, y = Synthetic(30, n_classes, seed=2).rows(range(800))
    expected = federate([(X[:600], y[:600])], "joint", task=task, n_estimators=3, random_state=2)
    model = load(tmp_path / "model.drf")
    np.testing.assert_equal(model.forest_.trees.nodes, expected.forest_.trees.nodes)
    np.testing.assert_equal(model.predict(X), expected.predict(X))
    assert model.max_depth is expected.max_depth is None


@pytest.mark.parametrize("data", ["shared", "partitioned --sites 2"])
def test_a_point_of_the_laws_is_a_forest_of_that_size(tmp_path, data):
    points = run(f"laws {SMALL} --trees 2 --steps 3 --data {data}", tmp_path)["laws"]
    found = {(p["series"], p["trees"], p["rows"]): p["scores"]["accuracy"] for p in points}
    assert [key[1:] for key in found if key[0] == "growing rows"] == [(2, 150), (4, 300), (8, 600)]
    alone = run(f"strong {SMALL} --trees 4 --data {data}", tmp_path)
    assert found["all rows", 4, 600] == alone["accuracy"]


@pytest.mark.parametrize("name", ["strong", "laws --steps 2"])
def test_the_report_leaves_a_blank_for_a_score_that_is_undefined(tmp_path, name):
    result = run(f"{name} {SMALL} --trees 2", tmp_path)
    for scored in (result, *result.get("laws", ())):
        scored["scores"] = scored["local_scores"] = {}
    (tmp_path / "results.json").write_text(json.dumps(result))
    assert report_folder(tmp_path).figures[0].rows[0][-1] is None


def test_cells_of_several_runs_make_one_heat_map(tmp_path):
    line = f"imbalance {SMALL} --trees 8 --sites 4 --mu-partition inf 0.5 --mu-data"
    iid, skewed = run(f"{line} inf", tmp_path / "a")["cells"]
    assert skewed["local_metrics"]["accuracy"] < iid["local_metrics"]["accuracy"]
    run(f"{line} 2", tmp_path / "b")
    heat_map = titled(report_folder(tmp_path), "Accuracy of the global")
    assert (heat_map.columns, heat_map.rows) == (["∞", "2"], ["∞", "0.5"])
    assert heat_map.values[1][0] == skewed["global_metrics"]["accuracy"]


@pytest.mark.parametrize(
    ("name", "trees_a_rank", "gains"),
    [
        ("strong", False, [1.6, 0.4]),
        ("weak", True, [6.4, 1.6]),
        ("weak --sites 4", False, [1.6, 0.4]),
    ],
)
def test_the_report_computes_speed_up_and_efficiency(tmp_path, name, trees_a_rank, gains):
    result = run(f"{name} {SMALL} --trees 2", tmp_path / "1")
    for folder, n_ranks, seconds, resumed in (("1", 1, 8, 0), ("4", 4, 5, 0), ("again", 4, 1, 1)):
        ranks = [{"host": "", "threads": 1, "phases": {"grow": {"seconds": seconds}}}] * n_ranks
        (tmp_path / folder).mkdir(exist_ok=True)
        trees = result["trees"] * (n_ranks if trees_a_rank else 1)
        changed = result | {"ranks": ranks, "resumed_trees": resumed, "trees": trees}
        (tmp_path / folder / "results.json").write_text(json.dumps(changed))
    assert report_folder(tmp_path).figures[0].rows[1][4:7] == pytest.approx([5, *gains])


def test_sorted_files_of_any_format_give_the_same_accuracy(tmp_path, monkeypatch):
    monkeypatch.setattr("drf_flower.table.delimited.BLOCK_SIZE", 2**13)
    monkeypatch.setattr(sources, "_BLOCK_CELLS", 2**10)
    X, y = Synthetic(12, 3).rows(range(900))
    matrix = np.column_stack([y, X.round(2)])[y.argsort()]
    frame = pd.DataFrame(matrix, columns=["y", *"abcdefghijkl"])
    np.save(tmp_path / "t.npy", matrix)
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    files = ("t.npy --target 0", "t.csv --target y", "t.parquet --target y")
    found = [run(f"strong --trees 5 --file {tmp_path / f}", tmp_path / "out") for f in files]
    assert found[0]["accuracy"] == found[1]["accuracy"] == found[2]["accuracy"] > 0.6
    assert found[0]["classes"] == found[1]["classes"] == [0, 1, 2]
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert written == {"model.drf", "report.html", "results.json"}


def test_categories_of_late_blocks_are_learnt(tmp_path, monkeypatch):
    monkeypatch.setattr("drf_flower.table.delimited.BLOCK_SIZE", 2**10)
    frame = pd.DataFrame({"town": np.repeat(["Ulm", "Bonn", "Kiel"], 400), "n": 1})
    frame.assign(y=frame.town + "er").to_csv(tmp_path / "t.csv", index=False)
    assert run(f"strong --trees 3 --file {tmp_path}/t.csv --target y", tmp_path)["accuracy"] == 1
    assert load(tmp_path / "model.drf").predict(frame[-1:]).tolist() == ["Kieler"]


@pytest.mark.parametrize("data", ["shared", "joint", "partitioned --sites 2"])
def test_a_file_of_times_gives_a_survival_forest(tmp_path, data):
    X, y = lifetimes()
    X.assign(days=y["time"], died=y["event"]).to_csv(tmp_path / "t.csv", index=False)
    outcome = "--time days --event died"
    run(f"strong --trees 20 --file {tmp_path}/t.csv {outcome} --data {data}", tmp_path / "out")
    model = load(tmp_path / "out" / "model.drf")
    assert list(model.feature_names_in_) == list(X)
    assert model.score(*lifetimes(seed=5)) > 0.66


def test_the_order_and_the_codes_of_a_file_are_kept(tmp_path):
    levels = ["none", "mild", "bad"]
    X = pd.DataFrame({"a": pd.Categorical(levels[::-1], levels, True), "b": ["031", "31", "0031"]})
    X.assign(y=[0, 1, 0]).to_parquet(path := tmp_path / "site.parquet")
    worker = Worker(Ranks(load_mpi().COMM_SELF), 1)
    schema = parse_file(worker, path, Reading("y"), tmp_path / "rows").schema
    assert schema.columns == describe_features(X).columns
    assert [c.categories for c in schema.columns] == [tuple(levels), ("31", "031", "0031")]


@pytest.mark.parametrize("data", ["shared", "joint", "partitioned --sites 2"])
def test_a_resumed_run_gives_the_same_model(tmp_path, monkeypatch, data):
    line = f"strong {SMALL} --trees 6 --data {data}"
    interrupted(line, tmp_path / "a", monkeypatch)
    assert run(line, tmp_path / "a")["resumed_trees"] == 2
    run(line, tmp_path / "b")
    assert (tmp_path / "a/model.drf").read_bytes() == (tmp_path / "b/model.drf").read_bytes()


def test_fit_forest_frees_the_communicators_that_it_makes():
    mpi, made = load_mpi(), []

    class Watched(mpi.Intracomm):
        def Split_type(self, split_type):
            made.append(super().Split_type(split_type))
            return made[-1]

    X, y = Synthetic(20, 3).rows(range(60))
    forest = fit_forest(Watched(mpi.COMM_SELF), X, y, 2)
    assert forest.gather().predict(X).tolist() == forest.predict(X).tolist()
    assert made == [mpi.COMM_NULL]


@pytest.mark.parametrize("data", ["shared", "partitioned", "joint"])
def test_the_bins_see_rows_that_alternate(monkeypatch, data):
    monkeypatch.setattr("drf_flower.scaling.binning._LEAST_SAMPLE", 100)
    monkeypatch.setattr("drf_flower.scaling.binning._SAMPLE_CELLS", 100)
    sensor = np.arange(400) % 2
    forest = fit_forest(load_mpi().COMM_SELF, sensor[:, None], sensor, 3, data=data)
    assert forest.predict([[0], [1]]).tolist() == [0, 1]


@pytest.mark.parametrize("data", ["shared", "partitioned"])
def test_rare_rows_are_in_the_bins_sample(monkeypatch, data):
    monkeypatch.setattr("drf_flower.scaling.binning._LEAST_SAMPLE", 500)
    monkeypatch.setattr("drf_flower.scaling.binning._SAMPLE_CELLS", 500)
    X = np.arange(40_000.0)[:, None]
    X[:10] -= 10**6
    X[10:5000] = -(10**7)
    y = (X[:, 0] < 0) & (X[:, 0] > -(10**7))
    forest = fit_forest(load_mpi().COMM_SELF, X, y, 5, data=data)
    assert forest.predict(X[y]).mean() > 0.9
    coarse = fit_forest(load_mpi().COMM_SELF, X, y, 5, data=data, max_bins=3).gather()
    assert len(coarse.forest_.trees.cut_thresholds) <= 2


def test_a_checkpoint_of_other_settings_data_or_version_is_refused(tmp_path, monkeypatch):
    matrix = np.random.default_rng(0).integers(3, size=(200, 5))
    np.save(tmp_path / "t.npy", matrix)
    line = f"strong --trees 5 --file {tmp_path}/t.npy --target -1"
    interrupted(line, tmp_path, monkeypatch)
    with pytest.raises(ValueError, match="its seed is 0, not 1"):
        run(f"{line} --seed 1", tmp_path)
    with pytest.raises(ValueError, match="'max_depth': None"):
        run(f"{line} --max-depth 3", tmp_path)
    with pytest.raises(ValueError, match="'max_bins': None"):
        run(f"{line} --max-bins 3", tmp_path)
    matrix[150, 2] += 1
    np.save(tmp_path / "t.npy", matrix)
    with pytest.raises(ValueError, match="its data checksum"):
        run(line, tmp_path)
    (tmp_path / "checkpoint/job.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="format version 2"):
        run(line, tmp_path)
    assert len(list(tmp_path.glob("checkpoint/*.drf"))) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("strong", "pass one of"),
        ("strong --samples 100", "pass one of"),
        (f"strong {SMALL} --trees 0", "trees is not valid"),
        (f"strong {SMALL} --trees 99999999", "--trees"),
        (f"strong {SMALL} --data pooled", "'pooled' is not one of"),
        (f"strong {SMALL} --steps 3", "No such option"),
        ("strong --dataset 5K", "--dataset is one of"),
        (f"laws {SMALL} --steps 12", "--steps"),
        (f"imbalance {SMALL} --mu-data -1", "mu must be"),
        ("imbalance --file t.csv --target y --mu-data 2", "only --mu-partition"),
        ("imbalance --file t.csv --time t --event e", "imbalance needs classes"),
        ("strong --file absent.csv --target y", "no such file"),
        ("strong --samples 4 --features 30 --sites 4 --data partitioned", "gets no rows"),
    ],
)
def test_bad_options_are_refused(tmp_path, line, message):
    with pytest.raises(ValueError, match=message):
        run(line, tmp_path)
