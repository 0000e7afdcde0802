"""Turns a run's results into one self-contained HTML page."""

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np

from drf_flower.methods import METHODS
from drf_flower.report import wording
from drf_flower.report.confusion import confusion_map
from drf_flower.report.figures import Bars, Figure, Lines, Table
from drf_flower.report.plots import image
from drf_flower.report.results import MethodResult, Results, site_summaries
from drf_flower.tasks import TASKS
from drf_flower.tasks.class_tally import ClassTally
from drf_flower.tasks.tally import Estimate, Tally, combine

_TOP_FEATURES = 20
_TOP_MISTAKES = 10
_POINT_ROWS = 10  # a calibration point on fewer is mostly noise, and joins its neighbour
_MATRIX_AS_TABLE = 10

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("drf_flower.report", "."),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    cell=wording.cell, size=wording.size, holding=wording.holding, image=image
)


def render(results: Results) -> str:
    """The page for `results`, with its styles and images inside it."""
    name, method = results.subject()
    summary, sites = method.summary(), site_summaries(results)
    tally_type = _tally_type(results)
    summaries = {method.name: method.summary for method in METHODS.values()}
    verdicts = {name: _verdict(site) for name, site in sites.items() if "federated" in site}
    bounds = [max(-gain.low, gain.high) for site in sites.values() if (gain := site.get("gain"))]
    return _TEMPLATES.get_template("page.html").render(
        results=results,
        name=name,
        record=method.training,
        summary=summary,
        key=tally_type.headline_metric,
        second=tally_type.second_metric,
        is_error=tally_type.headline_is_error,
        methods=METHODS,
        metric_names=wording.METRIC_NAMES,
        meanings=summaries | wording.BASELINE_MEANINGS,
        chart=_chart(results, tally_type),
        sites=sites,
        verdicts=verdicts,
        verdict_counts=Counter(verdicts.values()),
        reach=max(bounds, default=0) or 1,
        kept=_trees_kept(results),
        detail=_class_detail(method, results.classes),
        features=heapq.nlargest(_TOP_FEATURES, results.importances.items(), key=lambda f: f[1]),
    )


def _tally_type(results: Results) -> type[Tally]:
    """That of the task which was scored. Any will do for a run without scores."""
    reported = {key for method in results.methods.values() for key in method.summary()}
    tally_types = (task.tally_type for task in TASKS.values())
    return max(tally_types, key=lambda tally_type: tally_type.headline_metric in reported)


def _verdict(site: dict[str, Any]) -> str:
    gain: Estimate | None = site["gain"]
    if gain is None:
        return "not compared"
    return "helped" if gain.low > 0 else "hurt" if gain.high < 0 else "unclear"


def _chart(results: Results, tally_type: type[Tally]) -> Bars | None:
    key = tally_type.headline_metric
    scored = {name: s for name, m in results.methods.items() if key in (s := m.summary())}
    if len(scored) < 2:
        return None
    intervals = {name: (i.low, i.high) for name, s in scored.items() if (i := s.get("interval"))}
    return Bars(
        f"{wording.METRIC_NAMES[key]} of each method",
        wording.METRIC_NAMES[key] + " (lower is better)" * tally_type.headline_is_error,
        {name: summary[key] for name, summary in scored.items()},
        intervals,
        results.chosen,
        "Black lines are 95% intervals." if intervals else "",
    )


def _trees_kept(results: Results) -> Table | None:
    """Where the methods that keep the sites' trees differ, if there are several."""
    kept = {
        name: dict(zip(record.sites, record.trees_per_site, strict=True))
        for name, method in results.methods.items()
        if (record := method.training) and any(record.trees_per_site)
    }
    if len(kept) < 2:
        return None
    sites = dict.fromkeys(site for counts in kept.values() for site in counts)
    rows = [[site, *(counts.get(site) for counts in kept.values())] for site in sites]
    return Table("Trees kept per site", ["Site", *kept], rows)


def _class_detail(method: MethodResult, classes: Sequence[Any]) -> dict[str, Any] | None:
    counts = method.counts()
    if not (isinstance(counts, ClassTally) and counts.rows):
        return None
    labels = [str(label) for label in classes] or list(map(str, range(len(counts.class_rows))))
    cells = [(n, true, said) for true, said, n in counts.confusion if true != said]
    mistakes = [[labels[t], labels[p], n] for n, t, p in heapq.nlargest(_TOP_MISTAKES, cells)]
    parts = (site.federated for site in method.evaluations.values())
    complete = [part for part in parts if isinstance(part, ClassTally) and part.rankings]
    return {
        "labels": labels,
        "counts": counts,
        "recalls": counts.recalls(),
        "figures": [_calibration(counts, labels), _confusion(counts, labels)],
        "mistakes": Table("Most common mistakes", ["True class", "Predicted", "Rows"], mistakes),
        "complete_sites": sum(part.rows > 0 for part in complete),
        "complete_auc": combine(complete).metrics().get("auc") if complete else None,
    }


def _calibration(counts: ClassTally, labels: list[str]) -> Lines:
    binary = len(labels) == 2
    groups: list[Any] = []
    for group in sorted(counts.calibration, key=lambda group: group[1] / group[0]):
        short = bool(groups) and groups[-1][0] < _POINT_ROWS
        groups.append(np.add(groups.pop() if short else 0, group))
    if len(groups) > 1 and groups[-1][0] < _POINT_ROWS:
        groups[-2:] = [groups[-2] + groups[-1]]
    points = [(float(total / rows), float(hits / rows)) for rows, total, hits in groups]
    fewest = min((int(rows) for rows, _, _ in groups), default=0)
    return Lines(
        "Calibration",
        f"Predicted probability of {labels[1] if binary else 'the predicted class'}",
        "Share of rows where it was true",
        {"Model": points, "Perfect": [(0, 0), (1, 1)]},
        dashed=["Perfect"],
        caption="Near the dashed line, probabilities can be taken at face value. "
        f"The smallest group behind a point has {fewest:,} of the {counts.rows:,} test rows.",
    )


def _confusion(counts: ClassTally, labels: list[str]) -> Table | Figure:
    hidden = counts.rows - sum(n for _, _, n in counts.confusion)
    caption = (
        f" Cells may read low: small ones, {hidden:,} rows in all, were withheld." if hidden else ""
    )
    if len(labels) > _MATRIX_AS_TABLE:
        return confusion_map(
            "Confusion matrix", counts.confusion, labels, counts.class_rows, caption
        )
    cells = {(true, said): n for true, said, n in counts.confusion}
    rows = [
        [name, *(cells.get((true, said), None if hidden else 0) for said in range(len(labels)))]
        for true, name in enumerate(labels)
    ]
    caption = "Test rows by true class (down) and predicted class (across)." + caption
    return Table("Confusion matrix", ["True class", *labels], rows, caption)
