import base64
import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from msgspec.structs import replace
from tables import tally

from drf_flower.forest.model import Federation
from drf_flower.report.figures import Bars, HeatMap, Lines, Table
from drf_flower.report.folder import write_report
from drf_flower.report.results import MethodResult, Results


class Page(HTMLParser):
    """A written report: its tags, its text, the text of its images, and its results.json."""

    def __init__(self, results, folder):
        super().__init__()
        self.tags, self.words, self.drawn = set(), [], []
        self.feed(write_report(results, folder).read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.words).split())
        self.json = json.loads((folder / "results.json").read_bytes(), parse_constant=pytest.fail)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if source := dict(attrs).get("src"):
            svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"), validate=True)
            self.drawn += ElementTree.fromstring(svg).itertext()

    def handle_data(self, data):
        self.words.append(data)


def evaluation(rows, right, own_right, n_classes=2, floor=1):
    truth = np.arange(rows) % n_classes
    joined, own = (np.eye(n_classes)[truth - (np.arange(rows) >= n)] for n in (right, own_right))
    return SimpleNamespace(federated=tally(joined, truth, floor, own), own=tally(own, truth, floor))


def trained(evaluations, **changes):
    record = {
        "method": "all",
        "sites": tuple(evaluations),
        "trees_per_site": (10,) * len(evaluations),
        "upload_bytes": (1500,) * len(evaluations),
        "rounds": 3,
        "site_classes": dict.fromkeys(evaluations, ("no", "yes")),
    }
    return MethodResult(training=Federation(**record | changes), evaluations=evaluations)


def test_a_deployment_is_reported_from_site_tallies_alone(tmp_path):
    sites = {
        "north": evaluation(100, 90, 60, floor=5),
        "south": evaluation(100, 60, 90, floor=5),
        "east": evaluation(20, 18, 16, floor=5),
        "tiny": evaluation(3, 3, 3, floor=5),
        "small": evaluation(6, 6, 6, floor=5),
    }
    method = trained(sites, left_out={"west": "no reply"}, epsilon=0.5, delta=1e-6, cut_short=True)
    results = Results(title="Run", methods={"all": method}, classes=["no", "yes"])
    page = Page(results, tmp_path)
    for words in (
        "Joining helped at 1 of 5",
        "own forest did better at 1 of 5",
        "no clear difference at 2 of 5",
        "tiny too few",
        "classes of 6 test rows were withheld",
        "withheld no class (3 of 5)",
        "yes (sensitivity) 110 0.764",
        "west : no reply",
        "cut short",
        "ε = 0.5 and δ = 1e-06",
    ):
        assert words in page.text
    assert page.json["methods"]["all"]["accuracy"] == 174 / 226
    assert "auc" not in page.json["methods"]["all"]
    assert page.json["sites"]["north"]["gain"]["value"] == 0.3


def test_methods_in_the_terminal_and_in_json(tmp_path):
    site = evaluation(100, 90, 80)
    methods = {
        "all": replace(trained({"0": site}), tally=site.own),
        "mean site": MethodResult(scores={"accuracy": np.float64(0.7)}),
        "pooled": MethodResult(tally=site.federated, trees=100),
    }
    settings = {"mu": np.inf, "data": Path("a.csv")}
    extra = {"train_seconds": np.float32(2), "gap": np.nan}
    results = Results(title="Run", methods=methods, chosen="all", settings=settings, extra=extra)
    assert results.table().splitlines() == [
        "Method     Accuracy  Balanced accuracy  Macro F1  Kappa    AUC  Trees  Rounds  Bytes sent",
        "all           0.800              0.800     0.800  0.600  0.800     10       3      1.5 kB",
        "mean site     0.700                  –         –      –      –      –       –           –",
        "pooled        0.900              0.900     0.900  0.800  0.900    100       –           –",
    ]
    page = Page(results, tmp_path)
    assert [method["accuracy"] for method in page.json["methods"].values()] == [0.8, 0.7, 0.9]
    assert page.json["settings"] == {"mu": "inf", "data": "a.csv"}
    assert (page.json["train_seconds"], page.json["gap"]) == (2, None)
    assert {"all", "mean site", "pooled"} <= set(page.drawn)
    assert "no differential privacy guarantee" in page.text


def test_regression(tmp_path):
    truth = np.arange(50.0)
    site = SimpleNamespace(
        federated=tally(truth + 1, truth, rival=truth * 2), own=tally(truth * 2, truth)
    )
    method = trained({"a": site}, site_classes={})
    results = Results(title="Prices", methods={"joint": method})
    assert results.table().split()[:4] == ["Method", "RMSE", "MAE", "R²"]
    page = Page(results, tmp_path)
    text, found = page.text, page.json["sites"]["a"]
    assert found["gain"]["value"] == pytest.approx(found["own"]["rmse"] - 1)
    assert "Joining helped at 1 of 1" in text
    assert "Accuracy" not in text
    assert "Classes" not in text


@pytest.mark.filterwarnings("error")
def test_users_names_stay_text(tmp_path):
    name = "_<script>$\\x{$ 病院"
    method = trained({name: evaluation(20, 15, 10)}, left_out={name: name}, notes=[name])
    results = Results(
        title=name,
        methods={name: method, "\x1b[2J": MethodResult(scores={"accuracy": 0.5})},
        chosen=name,
        classes=[name, name + '"'],
        importances={name: 1.0},
        settings={name: name},
        figures=[
            Lines(name, name, name, {name: [(0.1, 1), (5, 200)]}, log_x=True, log_y=True),
            HeatMap(name, name, name, [name], [name, 2], [[0.5], [np.nan]]),
            Bars(name, name, {name: 1}),
            Table(name, [name], [[name]], name),
        ],
    )
    page = Page(results, tmp_path)
    assert "script" not in page.tags
    assert name in page.text
    assert page.drawn.count(name) == 10
    assert not any("mathdefault" in text for text in page.drawn)
    assert "\x1b" not in results.table()


@pytest.mark.slow
def test_a_large_run_stays_small(tmp_path):
    site = evaluation(600, 500, 400, n_classes=300)
    results = Results(
        title="Large",
        methods={"all": trained({str(i): site for i in range(200)})},
        importances={f"gene{i}": i for i in range(10_000)},
    )
    page = Page(results, tmp_path)
    assert "top 20 of 10,000 features" in page.text
    assert "250 largest of 300 classes" in page.text
    assert (tmp_path / "report.html").stat().st_size < 500_000


def test_a_run_without_methods_shows_only_what_it_has(tmp_path):
    results = Results(title="Scaling", figures=[Table("Times", ["Ranks", "Seconds"], [[2, 1.5]])])
    assert Page(results, tmp_path).text.endswith("Scaling Measurements Times Ranks Seconds 2 1.500")


def test_results_import_without_the_plotting_libraries():
    code = "import sys, drf_flower.report.results; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_calibration_points_stand_on_enough_rows(tmp_path):
    shares = np.repeat([0.05, 0.35, 0.55, 0.75, 0.95], [20, 1, 11, 15, 2])
    counts = tally(np.column_stack([1 - shares, shares]), (shares > 0.5).astype(int))
    page = Page(Results(title="Run", methods={"all": MethodResult(tally=counts)}), tmp_path)
    assert "behind a point has 12 of the 49 test rows" in page.text
