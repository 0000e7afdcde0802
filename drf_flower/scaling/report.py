"""The paper's tables and plots, of one run or of a folder of them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from drf_flower.report import imbalance
from drf_flower.report.confusion import confusion_map
from drf_flower.report.figures import Figure, Lines, Table
from drf_flower.report.results import MethodResult, Results
from drf_flower.report.wording import METRIC_NAMES, size
from drf_flower.scaling.record import Record
from drf_flower.tasks.tally import Tally

Item = TypeVar("Item")
Figures = list[Figure | Table]

_TRAINING = ("bin", "grow")
_TITLES = {
    "strong": "Strong scaling",
    "weak": "Weak scaling",
    "laws": "Scaling laws",
    "imbalance": "Class imbalance",
}


def results_of(run: Record, tally: Tally, notes: Sequence[str]) -> Results:
    methods = {"global": MethodResult(tally=tally, trees=run.trees)}
    if run.local_scores:
        methods["local (mean)"] = MethodResult(scores=run.local_scores)
    if len(run.cells) > 1:
        methods = {}
    phases = dict.fromkeys(name for rank in run.ranks for name in rank.phases)
    costs = Table(
        "Phases",
        ["Phase", "Seconds", "Peak memory", "Bytes sent"],
        [[p, run.seconds(p), size(run.peak_memory(p)), size(run.bytes_sent(p))] for p in phases],
        "Time and memory are the largest of any rank. Bytes are summed over the ranks.",
    )
    extra = msgspec.to_builtins(run)
    return Results(
        title=f"{_TITLES[run.settings.experiment]}: {run.dataset}",
        methods=methods,
        chosen="global" if methods else None,
        classes=run.classes,
        figures=[*_laws([run]), *_imbalance([run]), costs],
        notes=notes,
        settings=extra.pop("settings") | {"ranks": len(run.ranks)},
        extra={
            **{key: run.scores[key] for key in ("accuracy", "rmse", "r2") if key in run.scores},
            "train_seconds": run.seconds(*_TRAINING),
            "gather_seconds": run.seconds("gather"),
            "predict_seconds": run.seconds("predict"),
            "gathered_bytes": run.bytes_sent("gather"),
            **extra,
        },
    )


def summary(results: Results) -> str:
    """The tables, for a terminal."""
    tables = [figure for figure in results.figures if isinstance(figure, Table)]
    texts = [f"{table.title}\n{table.text()}" for table in tables]
    return "\n\n".join([results.table()] * bool(results.methods) + texts)


def report_folder(folder: Path) -> Results:
    """All runs below a folder. Those that differ only in their seed are averaged."""
    runs, notes = [], []
    for path in sorted(folder.rglob("results.json")):
        try:
            document = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
            if "runs" not in document:  # else an earlier report
                runs.append(msgspec.convert(document, Record))
        except ValueError as error:
            notes.append(f"{path} is left out, as it is not a scaling run: {error}")
    if not runs:
        raise ValueError(f"there is no scaling run's results.json below {folder.resolve()}")
    if any(run.resumed_trees for run in runs):
        notes.append("Resumed runs count for scores, but not for time or memory.")
    figures: Figures = []
    for series in _grouped(runs, lambda run: _series(run, inference="voting")):
        title = f"{_TITLES[series[0].settings.experiment]}: {_describe(series[0])}"
        scaled = series[0].settings.experiment in ("strong", "weak")
        own = _scaling(series) if scaled else [*_laws(series), *_imbalance(series)]
        figures += [replace(own[0], title=title), *own[1:]]
    return Results(title="Scaling study", figures=figures, notes=notes, extra={"runs": len(runs)})


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _series(run: Record, **ignored: Any) -> Hashable:
    settings = replace(run.settings, seed=0, mu_data=(), mu_partition=(), **ignored)
    # Partitioned forests differ with the rank count, which only strong and weak runs show.
    hidden = settings.experiment == "laws" and settings.data == "partitioned" and not settings.sites
    return msgspec.json.encode(settings), run.dataset, hidden and len(run.ranks)


def _describe(run: Record) -> str:
    settings = run.settings
    trees = f"{settings.trees:,} trees{' a rank' * (settings.experiment == 'weak')}"
    given = msgspec.to_builtins(settings.growth) | {"sites": settings.sites}
    others = [f"{key} {value}" for key, value in given.items() if value is not None]
    return ", ".join([run.dataset, trees, f"{settings.data} data", *others])


def _score_key(run: Record) -> str:
    return "accuracy" if run.classes else "rmse"


def _scaling(series: Sequence[Record]) -> Figures:
    weak, key = series[0].settings.experiment == "weak", _score_key(series[0])
    name, gain = METRIC_NAMES[key], "Efficiency" if weak else "Speed-up"
    by_ranks = _grouped(sorted(series, key=lambda run: len(run.ranks)), lambda run: len(run.ranks))
    rows, inference_rows, base = [], [], None
    for runs in by_ranks:
        ranks, timed = len(runs[0].ranks), [run for run in runs if not run.resumed_trees]
        times: list[float | None] = [None] * 3
        if timed:
            seconds = fmean(run.seconds(*_TRAINING) for run in timed)
            base = base or (seconds, ranks)
            speed_up = base[0] / seconds * (ranks / base[1] if weak else 1)
            times = [seconds, speed_up, speed_up * base[1] / ranks]
        scores = fmean(r.scores[key] for r in runs), fmean(r.local_scores[key] for r in runs)
        shown = (timed or runs)[0]
        rows.append([ranks, shown.ranks[0].threads, shown.trees, len(runs), *times, *scores])
        for same in _grouped(timed, lambda run: run.settings.inference):
            costs = [fmean(run.seconds(phase) for run in same) for phase in ("gather", "predict")]
            sent = fmean(run.bytes_sent("gather") + run.bytes_sent("predict") for run in same)
            memory = fmean(run.peak_memory("predict") for run in same)
            mode = same[0].settings.inference
            inference_rows.append([ranks, mode, *costs, sent / 2**20, memory / 2**20])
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
    if last.classes:
        title = f"Confusion matrix on {len(last.ranks)} ranks"
        figures.append(confusion_map(title, last.confusion, last.classes))
    return figures


def _laws(series: Sequence[Record]) -> Figures:
    key, lines, rows = _score_key(series[0]), dict[str, list[tuple[float, float]]](), []
    for same in _grouped((p for run in series for p in run.laws), lambda p: (p.series, p.trees)):
        point, score = same[0], fmean(point.scores[key] for point in same)
        lines.setdefault(point.series, []).append((point.trees, score))
        rows.append([point.series, point.trees, point.rows, score])
    if not rows:
        return []
    name = METRIC_NAMES[key]
    return [
        Table("Scaling laws", ["Trained on", "Trees", "Training rows", name], rows),
        Lines(f"{name} against trees and rows", "Trees", name, lines, log_x=True),
    ]


def _imbalance(series: Sequence[Record]) -> Figures:
    def mean(scores: list[dict[str, float]]) -> dict[str, float]:
        return {key: fmean(own[key] for own in scores if key in own) for key in scores[0]}

    found = (cell for run in series for cell in run.cells)
    cells = [
        replace(
            same[0],
            global_metrics=mean([cell.global_metrics for cell in same]),
            local_metrics=mean([cell.local_metrics for cell in same]),
        )
        for same in _grouped(found, lambda cell: (cell.mu_data, cell.mu_partition))
    ]
    return imbalance.figures(cells, series[0].classes) if cells else []
