"""A survival forest in detail: Kaplan–Meier curves, the Brier score over time, and calibration."""

from collections.abc import Mapping

import numpy as np

from drf_flower.compiled import Array
from drf_flower.report.class_figures import calibration_groups, calibration_plot
from drf_flower.report.figures import Figure, Lines, Section, Table
from drf_flower.report.results import Results
from drf_flower.tasks.rounding import apportion, in_steps, to_digits
from drf_flower.tasks.survival_tally import Followed, SurvivalTally

_MOST_CURVES = 8
_CURVE_POINTS, _MARKS = 200, 5
_RISK_GROUPS = ("Low", "Middle", "High")


def _curves(
    title: str, groups: Mapping[str, Followed], counts: SurvivalTally, caption: str
) -> Lines:
    times, series = np.linspace(0, counts.followed.times.max(), _CURVE_POINTS), {}
    for name, rows in groups.items():
        free, at_risk = rows.curve(times)
        shown = at_risk >= counts.step / 2
        series[name] = list(zip(times[shown].tolist(), free[shown].tolist(), strict=True))
    if counts.step > 1:
        caption += " Sites sent only the times of groups of people, so the steps are smoothed."
    return Lines(
        title, "Time", "Share without the event", series, caption=caption, y_limits=(0, 1.02)
    )


def _at_risk(title: str, groups: Mapping[str, Followed], counts: SurvivalTally) -> Table:
    """Each column is rounded as a whole, so that two tables have the same totals."""
    longest, step = counts.followed.times.max(), counts.step
    marks = np.unique(to_digits(longest / _MARKS, 1) * np.arange(2 * _MARKS))
    marks = marks[marks <= longest]
    exact = np.array([rows.curve(marks)[1] for rows in groups.values()])
    columns = [apportion(column, in_steps(round(column.sum()), step), step) for column in exact.T]
    rows = [[name, *row] for name, row in zip(groups, np.transpose(columns).tolist(), strict=True)]
    return Table(title, ["Time", *(f"{mark:,g}" for mark in marks)], rows)


def _by_risk(rows: Followed) -> dict[str, Followed]:
    order, n_groups = np.argsort(rows.risks, kind="stable"), len(_RISK_GROUPS)
    middles = rows.weights[order].cumsum() - rows.weights[order] / 2
    firsts = middles.searchsorted(np.arange(1, n_groups) / n_groups * rows.weights.sum())
    groups = rows.risks[order][np.minimum(firsts, len(order) - 1)].searchsorted(rows.risks, "right")
    return {_RISK_GROUPS[at]: rows.where(groups == at) for at in np.unique(groups)}


def _brier(counts: SurvivalTally) -> Lines:
    n_rows: Array = np.array(counts.brier_rows)
    times, scores = counts.score_times[n_rows > 0], np.array(counts.brier_sums)[n_rows > 0]
    free = counts.followed.curve(times)[0]
    series = {"Model": scores / n_rows[n_rows > 0], "The same curve for all": free * (1 - free)}
    return Lines(
        "Brier score over time",
        "Time",
        "Brier score (lower is better)",
        {name: list(zip(times.tolist(), y.tolist(), strict=True)) for name, y in series.items()},
        dashed=["The same curve for all"],
        caption="Weighted for censoring at each site. A site counts while its follow-up lasts.",
    )


def _calibration(counts: SurvivalTally) -> Lines | None:
    rows, at = counts.followed, np.array([counts.horizon])
    rows = rows.where(np.argsort(rows.chances, kind="stable"))
    groups, points = calibration_groups(rows.chances, rows.weights), []
    for group in (rows.where(groups == number) for number in range(groups.max() + 1)):
        (free,), (at_risk,) = group.curve(at)
        if at_risk or not free:
            points.append(
                (float(np.average(group.chances, weights=group.weights)), float(1 - free))
            )
    predicted = f"Predicted chance of the event by {counts.horizon:,g}"
    return calibration_plot(points, predicted, "Observed, by Kaplan–Meier") if points else None


def survival_section(results: Results, counts: SurvivalTally) -> Section:
    """The detail of the model that `results` describe, from its `counts`."""
    evaluations = results.subject()[1].evaluations
    sites = {site: each.federated for site, each in evaluations.items() if each.federated.rows}
    by_site = {site: tally.followed for site, tally in sites.items()} or {"All": counts.followed}
    largest = sorted(by_site, key=lambda site: -by_site[site].weights.sum())[:_MOST_CURVES]
    drawn = {site: rows for site, rows in by_site.items() if site in largest}
    caption = "The rows that were scored."
    if len(drawn) < len(by_site):
        caption += f" Only the {len(drawn)} largest sites are drawn."
    by_risk = _by_risk(counts.followed)
    items: list[Figure | Table | None] = [
        _curves("Kaplan–Meier curves by site", drawn, counts, caption),
        _curves(
            "Kaplan–Meier curves by risk",
            by_risk,
            counts,
            "Thirds of all sites' rows, by the model's risk.",
        ),
        _at_risk("Numbers at risk by site", by_site, counts),
        _at_risk("Numbers at risk by risk", by_risk, counts),
        _brier(counts) if any(counts.brier_rows) else None,
        _calibration(counts),
    ]
    return Section("Survival", [item for item in items if item])
