"""The parts of a report that are tables and plots, as plain data."""

import heapq
from collections import Counter
from collections.abc import Mapping
from typing import Any

from drf_flower.report.class_figures import class_section
from drf_flower.report.cohort_table import cohort_section
from drf_flower.report.figures import Bars, Section, Table
from drf_flower.report.results import Results
from drf_flower.report.survival_figures import survival_section
from drf_flower.report.wording import (
    ALL_SITES,
    LOWER_IS_BETTER,
    METRIC_NAMES,
    holding,
    plural,
    size,
)
from drf_flower.tasks.class_tally import ClassTally
from drf_flower.tasks.estimates import Estimate
from drf_flower.tasks.survival_tally import SurvivalTally
from drf_flower.tasks.tally import Tally, combine

_TOP_FEATURES = 20
_HOW_SCORED = {
    "out-of-bag": "Every row trained the model, and was scored only by the trees that had not "
    "sampled that person. Those are a part of the trees, so the whole model is slightly better "
    "than these figures.",
    "hold-out": "These rows were held out: they shaped neither the model nor its choice.",
    "external": "The model was scored as it is, on every labelled row of the file.",
}
_VERDICTS = {
    "Helped": "Joining helped at",
    "Hurt": "The site's own forest did better at",
    "Unclear": "The rows show no clear difference at",
    "Not compared": "No comparison was possible at",
}
_DETAILS: dict[type[Tally], Any] = {ClassTally: class_section, SurvivalTally: survival_section}


def figure_of(tally: Tally | None, metric: str) -> Estimate | float | None:
    """A `metric` of `tally`, with its interval if it has one."""
    if not tally or tally.is_one_sided:
        return None
    return tally.estimates().get(metric, tally.metrics().get(metric))


def _by_site(title: str, tallies: Mapping[str, Tally], pooled: Tally, caption: str) -> Table:
    metrics = pooled.leading_metrics()
    shown = [*tallies.items(), *[(ALL_SITES, pooled)] * (len(tallies) != 1)]
    rows = [
        [site, tally.rows or "too few", *(figure_of(tally, metric) for metric in metrics)]
        for site, tally in shown
    ]
    return Table(
        title, ["Site", "Rows scored", *map(METRIC_NAMES.__getitem__, metrics)], rows, caption
    )


def _performance(results: Results) -> Section | None:
    method = results.subject()[1]
    if not (method.evaluations and method.counts and method.counts.rows):
        return None
    tallies = {site: each.federated for site, each in method.evaluations.items()}
    caption = "Small print gives 95% intervals. A dash is undefined on so few rows of a kind."
    if (step := method.counts.step) > 1:
        caption += (
            f" Each site rounded its counts to {step}, and left out an outcome that fewer than "
            f"{step} of its people have. Its own report has the exact figures."
        )
    table = _by_site("Scores by site", tallies, method.counts, caption)
    text = _HOW_SCORED[results.validation]
    if results.validation == "out-of-bag" and len(tallies) > 1 and not _left_out(results):
        text += (
            " No site was left out of training, so they do not say how it would do at a new one."
        )
    return Section("How well does it predict?", [table], text)


def _left_out(results: Results) -> Section | None:
    evaluations = results.subject()[1].evaluations
    tallies = {site: each.unseen for site, each in evaluations.items() if each.unseen}
    if not tallies:
        return None
    caption = "The left-out site shared only in the choice of the bins that columns are cut into."
    if lacking := len(evaluations) - len(tallies):
        caption += (
            f" {plural(lacking, 'site')} could not be left out: the rest would have been too few, "
            "or too uneven, to keep each other's counts hidden."
        )
    text = "Each site's rows were scored by further trees, which the other sites grew without it."
    table = _by_site("Leaving one site out", tallies, combine(tallies.values()), caption)
    return Section("How would it do at a new site?", [table], text)


def _verdict(gain: Estimate | None) -> str:
    if gain is None:
        return "Not compared"
    return "Helped" if gain.low > 0 else "Hurt" if gain.high < 0 else "Unclear"


def _joining(results: Results) -> Section | None:
    evaluations = results.subject()[1].evaluations
    if results.validation == "external" or not evaluations:
        return None
    kind = type(next(iter(evaluations.values())).federated)
    loss, ranking = METRIC_NAMES[kind.loss_metric], METRIC_NAMES[kind.ranking_metric]
    rows, verdicts = [], Counter[str]()
    for site, each in evaluations.items():
        gain, both = each.federated.paired_gain(), (each.own, each.federated)
        intervals = (figure_of(tally, kind.loss_metric) for tally in both)
        losses = (getattr(found, "value", found) for found in intervals)
        rankings = (figure_of(tally, kind.ranking_metric) for tally in both)
        rows.append([site, _verdict(gain), *losses, gain, *rankings])
        verdicts[_verdict(gain)] += 1
    headings = [f"{loss} alone", f"{loss} joined", "Saved by joining"]
    caption = (
        "Each site's own forest (alone) and the federated one (joined) were scored on the same "
        f"rows of that site. The verdict rests on the {loss}: lower is better. "
        "It is unclear when the interval of what was saved includes zero. Where joining changes "
        "nothing, one site in twenty still gets a verdict by chance."
    )
    columns = ["Site", "Verdict", *headings, f"{ranking} alone", f"{ranking} joined"]
    text = " ".join(
        f"{words} {verdicts[verdict]} of {plural(len(rows), 'site')}."
        for verdict, words in _VERDICTS.items()
        if verdicts[verdict]
    )
    return Section(
        "Did joining help my site?", [Table("Alone and joined", columns, rows, caption)], text
    )


def _methods(results: Results) -> Section | None:
    if not results.methods:
        return None
    items: list[Any] = [results.comparison()]
    summaries = {name: method.summary() for name, method in results.methods.items()}
    for key in results.leading_metrics()[:1]:
        scored = {name: summary for name, summary in summaries.items() if key in summary}
        intervals = {
            name: s[f"{key}_interval"] for name, s in scored.items() if f"{key}_interval" in s
        }
        chart = Bars(
            f"{METRIC_NAMES[key]} of each method",
            METRIC_NAMES[key] + " (lower is better)" * (key in LOWER_IS_BETTER),
            {name: summary[key] for name, summary in scored.items()},
            intervals,
            results.chosen,
            "Black lines are 95% intervals." if intervals else "",
        )
        items += [chart] * (len(scored) > 2)
    return Section("Methods compared" if len(summaries) > 1 else "The model", items)


def _detail(results: Results) -> Section | None:
    counts = results.subject()[1].counts
    if not (counts and counts.rows and type(counts) in _DETAILS):
        return None
    section: Section | None = _DETAILS[type(counts)](results, counts)
    return section


def _importance(results: Results) -> Section | None:
    values, label = results.importances(), "Mean absolute SHAP value"
    caption = (
        "How far a column moves a prediction, on average over a sample of each site's rows. It "
        "shows what the model uses, and not what causes the outcome."
    )
    if not values:
        values, label = results.impurity, "Share of the decrease in impurity"
        caption = (
            "SHAP values need rows, which this run could not use. This measure favours columns "
            "with many values. It shows what the model uses, and not what causes the outcome."
        )
    if not any(values.values()):
        return None
    top = dict(heapq.nlargest(_TOP_FEATURES, values.items(), key=lambda pair: pair[1]))
    if len(top) < len(values):
        caption += f" These are the top {len(top)} of {len(values):,}; results.json has them all."
    return Section(
        "What does the model use?", [Bars("Columns by importance", label, top, caption=caption)]
    )


def _traffic(results: Results) -> Section | None:
    record = results.subject()[1].training
    if not (record and record.sites):
        return None
    held = record.site_classes if results.site_classes is None else results.site_classes
    columns = {
        "Site": record.sites,
        "Classes held": [
            holding(held.get(site, ()), results.classes) for site in record.sites if held
        ],
        "Trees kept": record.trees_per_site if any(record.trees_per_site) else (),
        "Bytes sent": list(map(size, record.upload_bytes)),
    }
    filled = {heading: values for heading, values in columns.items() if values}
    items = [Table("Sites", list(filled), list(zip(*filled.values(), strict=True)))]
    kept = {
        name: dict(zip(trained.sites, trained.trees_per_site, strict=True))
        for name, method in results.methods.items()
        if (trained := method.training) and any(trained.trees_per_site)
    }
    if len(kept) > 1:
        sites = dict.fromkeys(site for counts in kept.values() for site in counts)
        rows = [[site, *(counts.get(site) for counts in kept.values())] for site in sites]
        items.append(Table("Trees kept per site", ["Site", *kept], rows))
    return Section("What each site holds and sent", items)


def sections_of(results: Results) -> dict[str, Section | None]:
    """Each part of the page for `results`, in order; None where the run has nothing for it."""
    return {
        "performance": _performance(results),
        "joining": _joining(results),
        "left-out": _left_out(results),
        "methods": _methods(results),
        "measurements": Section("Measurements", results.figures) if results.figures else None,
        "detail": _detail(results),
        "cohort": cohort_section(results),
        "importance": _importance(results),
        "traffic": _traffic(results),
    }
