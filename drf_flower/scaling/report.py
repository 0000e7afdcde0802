"""The paper's tables and plots, of one run or of a folder of them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec.structs import replace

from drf_flower.report import imbalance
from drf_flower.report.confusion import confusion_map
from drf_flower.report.figures import Figure, Lines, Table
from drf_flower.report.results import Results
from drf_flower.report.wording import METRIC_NAMES, size
from drf_flower.scaling.worker import RankCosts, cost_of
from drf_flower.tasks import find_task

Item = TypeVar("Item")
Figures = list[Figure | Table]

TRAINING_PHASES = ("bin", "grow")
TITLES = {
    "strong": "Strong scaling",
    "weak": "Weak scaling",
    "laws": "Scaling laws",
    "imbalance": "Class imbalance",
}


class LawPoint(msgspec.Struct):
    """One forest of the scaling laws: its `scores`, with so many `trees` and training `rows`."""

    series: str
    trees: int
    rows: int
    scores: dict[str, float]


class _SavedRun(msgspec.Struct):
    """The keys of a run's results.json that a report needs."""

    settings: dict[str, Any]
    dataset: str
    ranks: Annotated[list[RankCosts], msgspec.Meta(min_length=1)]
    resumed_trees: int
    classes: list[Any]
    trees: int
    scores: dict[str, float]
    local_scores: dict[str, float] = {}
    confusion: list[tuple[int, int, int]] = []
    laws: list[LawPoint] = []
    cells: list[imbalance.Cell] = []

    def __post_init__(self) -> None:
        if lacking := {"experiment", "task", "trees", "data", "inference"} - self.settings.keys():
            raise ValueError(f"its settings lack {min(lacking)!r}")

    @property
    def metric(self) -> str:
        return find_task(self.settings["task"]).tally_type.headline_metric


def phase_table(ranks: Sequence[RankCosts]) -> Table:
    """What each phase of one run cost its `ranks`."""
    costs = {name: cost_of(ranks, name) for rank in ranks for name in rank.phases}
    rows = [
        [name, cost.seconds, size(cost.peak_memory_bytes), size(cost.bytes_sent)]
        for name, cost in costs.items()
    ]
    caption = "Time and memory are the largest of any rank. Bytes are summed over the ranks."
    return Table("Phases", ["Phase", "Seconds", "Peak memory", "Bytes sent"], rows, caption)


def summary(results: Results) -> str:
    """The tables of `results`, for a terminal."""
    tables = [figure for figure in results.figures if isinstance(figure, Table)]
    texts = [f"{table.title}\n{table.text()}" for table in tables]
    return "\n\n".join([results.table()] * bool(results.methods) + texts)


def report_folder(folder: Path) -> Results:
    """All runs below a `folder`. Those that differ only in their seed are averaged."""
    runs, notes = [], []
    for path in sorted(folder.rglob("results.json")):
        try:
            document = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
            if "runs" not in document:  # else an earlier report
                runs.append(msgspec.convert(document, _SavedRun))
        except ValueError as error:
            notes.append(f"{path} is left out, as it is not a scaling run: {error}")
    if not runs:
        raise ValueError(f"there is no scaling run's results.json below {folder.resolve()}")
    if any(run.resumed_trees for run in runs):
        notes.append("Resumed runs count for scores, but not for time or memory.")
    figures: Figures = []
    for series in _grouped(runs, _series):
        experiment = series[0].settings["experiment"]
        if experiment in ("strong", "weak"):
            first, *others = _scaling(series)
        else:
            points = [point for run in series for point in run.laws]
            first, *others = *law_figures(points, series[0].metric), *_imbalance(series)
        figures += [replace(first, title=f"{TITLES[experiment]}: {_describe(series[0])}"), *others]
    return Results(title="Scaling study", figures=figures, notes=notes, extra={"runs": len(runs)})


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _mean(metric: str, scores: Iterable[dict[str, float]]) -> float | None:
    """Over those `scores` that have the `metric`. Test rows without an event give no C-index."""
    known = [each[metric] for each in scores if metric in each]
    return fmean(known) if known else None


def _series(run: _SavedRun) -> Hashable:
    """Runs with the same key share their tables and plots."""
    varied = ("seed", "ranks", "inference", "mu_data", "mu_partition")
    fixed = {key: value for key, value in run.settings.items() if key not in varied}
    # Partitioned forests differ with the number of sites, for which the laws have no column.
    if fixed["experiment"] == "laws" and fixed["data"] == "partitioned" and "sites" not in fixed:
        fixed["ranks"] = len(run.ranks)
    return msgspec.json.encode(fixed, order="sorted"), run.dataset


def _describe(run: _SavedRun) -> str:
    settings = run.settings
    trees = f"{settings['trees']:,} trees{' a site' * (settings['experiment'] == 'weak')}"
    given = settings.get("growth", {}) | {"sites": settings.get("sites")}
    others = [f"{key} {value}" for key, value in given.items() if value is not None]
    return ", ".join([run.dataset, trees, f"{settings['data']} data", *others])


def _inference_costs(runs: Sequence[_SavedRun]) -> list[Any]:
    """The mode of `runs`, their mean seconds to gather and predict, and MiB sent and held."""
    gather, predict = ([cost_of(run.ranks, name) for run in runs] for name in ("gather", "predict"))
    return [
        runs[0].settings["inference"],
        fmean(cost.seconds for cost in gather),
        fmean(cost.seconds for cost in predict),
        sum(cost.bytes_sent for cost in (*gather, *predict)) / len(runs) / 2**20,
        fmean(cost.peak_memory_bytes for cost in predict) / 2**20,
    ]


def _scaling(series: Sequence[_SavedRun]) -> Figures:
    weak, key = series[0].settings["experiment"] == "weak", series[0].metric
    name, gain = METRIC_NAMES[key], "Efficiency" if weak else "Speed-up"
    by_ranks = _grouped(sorted(series, key=lambda run: len(run.ranks)), lambda run: len(run.ranks))
    rows, inference_rows, base = [], [], None
    for runs in by_ranks:
        ranks, timed = len(runs[0].ranks), [run for run in runs if not run.resumed_trees]
        shown = (timed or runs)[0]
        times: list[float | None] = [None] * 3
        if timed:
            seconds = fmean(cost_of(run.ranks, *TRAINING_PHASES).seconds for run in timed)
            base = base or (seconds / shown.trees, ranks)
            speed_up = base[0] / (seconds / shown.trees)  # by the tree, as weak runs differ in size
            times = [seconds, speed_up, speed_up * base[1] / ranks]
        scores = _mean(key, (r.scores for r in runs)), _mean(key, (r.local_scores for r in runs))
        rows.append([ranks, shown.ranks[0].threads, shown.trees, len(runs), *times, *scores])
        by_mode = _grouped(timed, lambda run: run.settings["inference"])
        inference_rows += [[ranks, *_inference_costs(same)] for same in by_mode]
    columns = ["Ranks", "Threads", "Trees", "Runs", "Training s", "Speed-up", "Efficiency"]
    caption = "Training includes binning. Gains are over the timed run with the fewest ranks."
    table = Table("", [*columns, f"{name}, global", f"{name}, local"], rows, caption)
    columns = ["Ranks", "Inference", "Gather s", "Predict s", "MiB sent", "Peak MiB a rank"]
    inference = Table("Cost of inference", columns, inference_rows)

    def points(of: Table, column: str, mode: str = "") -> list[tuple[float, float]]:
        at = of.columns.index(column)
        return [
            (row[0], row[at]) for row in of.rows if row[at] is not None and mode in ("", row[1])
        ]

    def plot(title: str, label: str, lines: dict[str, Any]) -> Figures:
        drawn = {name: line for name, line in lines.items() if line}
        return [Lines(title, "Ranks", label, drawn, ["Ideal"], log_x=True)] if drawn else []

    measured, modes = points(table, gain), ("voting", "model")
    ideal = [(ranks, 1 if weak else ranks / measured[0][0]) for ranks, _ in measured]
    of_forests = {of: points(table, f"{name}, {of}") for of in ("global", "local")}
    figures = [table, inference, *plot(gain, gain, {"Measured": measured, "Ideal": ideal})]
    figures += plot(f"{name} of the global and the local forests", name, of_forests)
    for title, column in (("Time to predict", "Predict s"), ("Memory", "Peak MiB a rank")):
        figures += plot(title, column, {mode: points(inference, column, mode) for mode in modes})
    last = by_ranks[-1][0]
    if last.confusion:
        title = f"Confusion matrix on {len(last.ranks)} ranks"
        figures.append(confusion_map(title, last.confusion, last.classes))
    return figures


def law_figures(points: Sequence[LawPoint], metric: str) -> Figures:
    """A table and a plot of one `metric` of the `points`. Those of equal forests are averaged."""
    lines, rows = dict[str, list[tuple[float, float]]](), []
    for same in _grouped(points, lambda point: (point.series, point.trees)):
        point, score = same[0], _mean(metric, (point.scores for point in same))
        if score is not None:
            lines.setdefault(point.series, []).append((point.trees, score))
        rows.append([point.series, point.trees, point.rows, score])
    if not rows:
        return []
    name = METRIC_NAMES[metric]
    return [
        Table("Scaling laws", ["Trained on", "Trees", "Training rows", name], rows),
        Lines(f"{name} against trees and rows", "Trees", name, lines, log_x=True),
    ]


def _imbalance(series: Sequence[_SavedRun]) -> Figures:
    def mean(scores: list[dict[str, float]]) -> dict[str, float]:
        return {key: fmean(each[key] for each in scores if key in each) for key in scores[0]}

    all_cells = (cell for run in series for cell in run.cells)
    cells = [
        replace(
            same[0],
            global_metrics=mean([cell.global_metrics for cell in same]),
            local_metrics=mean([cell.local_metrics for cell in same]),
        )
        for same in _grouped(all_cells, lambda cell: (cell.mu_data, cell.mu_partition))
    ]
    return imbalance.figures(cells, series[0].classes) if cells else []
