import base64
import csv
import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from msgspec.structs import replace
from tables import tally

from drf_flower.federation.protocol import Evaluation
from drf_flower.forest.model import Federation
from drf_flower.report.class_figures import calibration_groups
from drf_flower.report.figures import Bars, HeatMap, Lines, Table
from drf_flower.report.folder import write_report
from drf_flower.report.results import MethodResult, Results


class Page(HTMLParser):
    """A written report: its tags, its text, the text of its images, and its results.json."""

    def __init__(self, results, folder):
        super().__init__()
        self.tags, self.words, self.drawn, self.files = set(), [], [], {}
        self.feed(write_report(results, folder).read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.words).split())
        self.json = json.loads((folder / "results.json").read_bytes(), parse_constant=pytest.fail)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if name := dict(attrs).get("download"):
            self.files[name] = base64.b64decode(dict(attrs)["href"].partition(",")[2]).decode(
                "utf-8-sig"
            )
        if source := dict(attrs).get("src"):
            svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"), validate=True)
            self.drawn += ElementTree.fromstring(svg).itertext()

    def handle_data(self, data):
        self.words.append(data)


def evaluation(rows, right, own_right, n_classes=2, floor=1):
    truth = np.arange(rows) % n_classes
    joined, own = (np.eye(n_classes)[truth - (np.arange(rows) >= n)] for n in (right, own_right))
    return Evaluation(tally(joined, truth, floor, own), tally(own, truth, floor))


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
        "no clear difference at 1 of 5",
        "No comparison was possible at 2 of 5",
        "tiny too few",
        "All sites 225 0.7",
        "about the class “yes”",
        "west : no reply",
        "cut short",
        "ε = 0.5 and δ = 1e-06",
    ):
        assert words in page.text
    assert page.json["methods"]["all"]["accuracy"] == 175 / 225
    assert page.json["methods"]["all"]["auc"] == pytest.approx(168 / 220, abs=0.02)
    assert page.json["sites"]["north"]["gain"]["value"] == pytest.approx(0.3)


def test_methods_in_the_terminal_and_in_json(tmp_path):
    site = evaluation(100, 90, 80)
    methods = {
        "all": replace(trained({"0": site}), tally=site.own),
        "mean site": MethodResult(scores={"accuracy": np.float64(0.7), "auc": 0.6}),
        "pooled": MethodResult(tally=site.federated, trees=100),
    }
    settings = {"mu": np.inf, "data": Path("a.csv")}
    extra = {"train_seconds": np.float32(2), "gap": np.nan}
    results = Results(title="Run", methods=methods, chosen="all", settings=settings, extra=extra)
    assert [line.split()[:6] for line in results.table().splitlines()] == [
        ["Method", "AUC", "Average", "precision", "Brier", "score"],
        ["all", "0.800", "0.740", "0.200", "0.800", "0.800"],
        ["mean", "site", "0.600", "–", "–", "0.700"],
        ["pooled", "0.900", "0.860", "0.100", "0.900", "0.900"],
    ]
    assert results.table().splitlines()[1].split()[-4:] == ["10", "3", "1.5", "kB"]
    page = Page(results, tmp_path)
    assert [method["accuracy"] for method in page.json["methods"].values()] == [0.8, 0.7, 0.9]
    assert page.json["settings"] == {"mu": "inf", "data": "a.csv"}
    assert (page.json["train_seconds"], page.json["gap"]) == (2, None)
    assert {"all", "mean site", "pooled"} <= set(page.drawn)
    assert "no differential privacy guarantee" in page.text


def test_regression(tmp_path):
    truth = np.arange(50.0)
    site = Evaluation(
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
        shap={name: 1.0},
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
        shap={f"gene{i}": i for i in range(10_000)},
    )
    page = Page(results, tmp_path)
    assert "top 20 of 10,000" in page.text
    assert "250 largest of 300 classes" in page.text
    assert (tmp_path / "report.html").stat().st_size < 500_000


def test_a_run_without_methods_shows_only_what_it_has(tmp_path):
    results = Results(title="Scaling", figures=[Table("Times", ["Ranks", "Seconds"], [[2, 1.5]])])
    assert Page(results, tmp_path).text.endswith(
        "Measurements Times Save CSV Ranks Seconds 2 1.500"
    )


def test_results_import_without_the_plotting_libraries():
    code = "import sys, drf_flower.report.results; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_calibration_points_stand_on_enough_rows():
    weights = np.array([40, 1, 22, 30, 2.0])
    groups = calibration_groups(np.array([0.05, 0.35, 0.55, 0.75, 0.95]), weights)
    assert np.bincount(groups, weights).tolist() == [40, 23, 32]


def test_tables_and_plots_can_be_saved_and_text_stays_text_in_a_spreadsheet(tmp_path):
    method = trained({"=cmd()": evaluation(100, 90, 60), "b": evaluation(50, 40, 40)})
    files = Page(Results(title="Run", methods={"all": method}), tmp_path).files
    assert ElementTree.fromstring(files["roc-curve.svg"]).tag.endswith("svg")
    heading, first, *_ = csv.reader(files["scores-by-site.csv"].splitlines())
    assert heading[:5] == ["Site", "Rows scored", "AUC", "AUC, low", "AUC, high"]
    assert first[:2] == ["'=cmd()", "100"] and float(first[3]) < float(first[2]) == 0.9


def test_decisions_by_threshold_match_the_plain_rows(tmp_path):
    rng = np.random.default_rng(0)
    chances = rng.integers(11, size=300) / 10
    truth = rng.random(300) < chances
    counts = tally(np.column_stack([1 - chances, chances]), truth.astype(int))
    page = Page(Results(title="Run", methods={"all": MethodResult(tally=counts)}), tmp_path)
    rows = csv.DictReader(page.files["decisions-by-threshold.csv"].splitlines())
    (row,), flagged = (row for row in rows if row["Threshold"] == "0.3"), chances >= 0.3
    assert [
        float(row[name]) for name in ("Sensitivity", "Specificity", "PPV", "NPV", "Net benefit")
    ] == pytest.approx(
        [
            flagged[truth].mean(),
            (~flagged)[~truth].mean(),
            truth[flagged].mean(),
            (~truth)[~flagged].mean(),
            (flagged & truth).mean() - (flagged & ~truth).mean() * 0.3 / 0.7,
        ]
    )
