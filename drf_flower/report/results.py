"""What one run found, from which its report and results.json are written."""

from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from importlib.metadata import version
from typing import Any, Literal

import msgspec
import numpy as np

from drf_flower.federation.protocol import Evaluation
from drf_flower.forest.model import Federation
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.report.figures import Figure, Table
from drf_flower.report.wording import METRIC_NAMES, cell, size
from drf_flower.schema import Schema
from drf_flower.tasks.tally import NOISED_NOTE, Tally, combine

_COMPARED = [name for name in METRIC_NAMES if "calibration" not in name]


def summary_of(tally: Tally | None) -> dict[str, Any]:
    """A `tally`'s metrics and their intervals, as results.json has them."""
    if not tally:
        return {}
    estimates = tally.estimates()
    summary: dict[str, Any] = {**tally.metrics(), "test_rows": tally.rows}
    summary |= {f"{name}_interval": (found.low, found.high) for name, found in estimates.items()}
    marks = {
        "interval": estimates.get(tally.headline_metric),
        "noised": bool(tally.noise_variance),
        "rounded_to": tally.step > 1 and tally.step,
    }
    return summary | {key: value for key, value in marks.items() if value}


class MethodResult(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """One row of the comparison.

    Args:
        tally: Its counts on the test rows. By default, those of `evaluations` together.
        scores: Metrics that no tally gives, such as a mean over sites.
        trees: The forest's size. By default, that in `training`.
        training: What it cost, if it was trained across sites.
        evaluations: Each site's counts.
    """

    tally: Tally | None = None
    scores: Mapping[str, float] = {}
    trees: int | None = None
    training: Federation | None = None
    evaluations: Mapping[str, Evaluation[Any]] = {}

    @cached_property
    def counts(self) -> Tally | None:
        """The tally of all test rows, if any were scored."""
        parts = [site.federated for site in self.evaluations.values()]
        return self.tally or (combine(parts) if parts else None)

    def summary(self) -> dict[str, Any]:
        """Its metrics and costs, as results.json has them."""
        summary = summary_of(self.counts)
        if record := self.training:
            summary |= {
                "trees": sum(record.trees_per_site) or None,
                "rounds": record.rounds,
                "bytes_sent": sum(record.upload_bytes),
                "epsilon": record.epsilon,
                "delta": record.delta,
                "honest_sites": record.honest_sites if record.honest_sites > 1 else None,
            }
        summary |= {**self.scores, "trees": self.trees or summary.get("trees")}
        return {key: value for key, value in summary.items() if value is not None}


class Results(msgspec.Struct, frozen=True, kw_only=True):
    """Any kind of run. The page has a section for each part that is filled in.

    Args:
        title: The page's heading.
        methods: The rows of the comparison.
        chosen: The method that the page describes in detail; by default the only one.
        classes: Its labels, in index order.
        site_classes: Each site's labels, where the run knows more than the sites told.
        schema: Its columns and task.
        tree: The settings of its trees.
        validation: How its scores were got.
        shap: Each column's mean absolute SHAP value, if the sites' evaluations lack them.
        impurity: Each column's share of the decrease in impurity, for want of those.
        fingerprint: The study's.
        figures: Further figures and tables.
        notes: Remarks, shown at the end.
        warnings: Those shown at the top.
        settings: What the run was given.
        extra: Further top-level keys for results.json.
    """

    title: str
    methods: Mapping[str, MethodResult] = {}
    chosen: str | None = None
    classes: Sequence[Any] = ()
    site_classes: Mapping[str, Sequence[Any]] | None = None
    schema: Schema | None = None
    tree: TreeSettings | None = None
    validation: Literal["out-of-bag", "hold-out", "external"] = "hold-out"
    shap: Mapping[str, float] = {}
    impurity: Mapping[str, float] = {}
    fingerprint: str | None = None
    figures: Sequence[Figure | Table] = ()
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    settings: Mapping[str, Any] = {}
    extra: Mapping[str, Any] = {}

    def __post_init__(self) -> None:
        if self.chosen is not None and self.chosen not in self.methods:
            raise ValueError(f"the chosen method {self.chosen!r} is not among the methods")
        if self.schema and not self.classes:
            msgspec.structs.force_setattr(self, "classes", self.schema.classes)

    def subject(self) -> tuple[str | None, MethodResult]:
        """The method that is described in detail; an empty one if there is none."""
        name = next(iter(self.methods)) if len(self.methods) == 1 else self.chosen
        return name, MethodResult() if name is None else self.methods[name]

    def importances(self) -> Mapping[str, float]:
        """Each column's mean absolute SHAP value over all sites' people, if that is known."""
        told = [each for each in self.subject()[1].evaluations.values() if each.importances]
        if not (told and self.schema):
            return self.shap
        people = [each.cohort.people if each.cohort else 1 for each in told]
        means = np.average([each.importances for each in told], axis=0, weights=people)
        return dict(zip(self.schema.names, means.tolist(), strict=True))

    def all_notes(self) -> list[str]:
        """The run's notes and those of its methods, each once."""
        records = [method.training for method in self.methods.values() if method.training]
        notes = [*self.notes, *(note for record in records for note in record.notes)]
        noised = any("noised" in method.summary() for method in self.methods.values())
        return list(dict.fromkeys([NOISED_NOTE] * noised + notes))

    def leading_metrics(self) -> list[str]:
        """Those of the subject, or else of the first method that was scored."""
        tallies = (method.counts for method in (self.subject()[1], *self.methods.values()))
        return next((tally.leading_metrics() for tally in tallies if tally), [])

    def comparison(self) -> Table:
        """The methods side by side, with the metrics that suit the rows first."""
        summaries = {name: method.summary() for name, method in self.methods.items()}
        leading = self.leading_metrics()
        headings = {key: METRIC_NAMES[key] for key in (*leading, *METRIC_NAMES) if key in _COMPARED}
        headings |= {
            "epsilon": "ε",
            "trees": "Trees",
            "rounds": "Rounds",
            "bytes_sent": "Bytes sent",
        }
        keys = [key for key in headings if any(key in summary for summary in summaries.values())]
        rows = [
            [name, *((size if key == "bytes_sent" else cell)(summary.get(key)) for key in keys)]
            for name, summary in summaries.items()
        ]
        return Table("Scores and cost", ["Method", *(headings[key] for key in keys)], rows)

    def table(self) -> str:
        """The comparison as plain text, for a terminal."""
        return self.comparison().text()

    def document(self) -> dict[str, Any]:
        """The content of results.json."""
        name, method = self.subject()
        record = method.training
        return {
            "title": self.title,
            "version": version("drf-flower"),
            "date": date.today(),
            "fingerprint": self.fingerprint,
            "validation": self.validation if method.counts else None,
            "chosen": name,
            "methods": {name: method.summary() for name, method in self.methods.items()},
            "sites": site_summaries(self),
            "leave_site_out": {
                site: summary_of(each.unseen)
                for site, each in method.evaluations.items()
                if each.unseen and each.unseen.rows
            },
            "left_out": record.left_out if record else {},
            "cut_short": record.cut_short if record else False,
            "classes": list(self.classes),
            "importances": self.importances() or self.impurity,
            "importances_by": "shap" if self.importances() else "impurity",
            "warnings": self.warnings,
            "notes": self.all_notes(),
            # JSON has no infinity, and null would lose a setting such as mu.
            "settings": {k: "inf" if str(v) == "inf" else v for k, v in self.settings.items()},
            "figures": self.figures,
            **self.extra,
        }


def site_summaries(results: Results) -> dict[str, dict[str, Any]]:
    """What each site holds, gave and gained, under the method that `results` describe."""
    _, method = results.subject()
    record = method.training or Federation(method="")
    sites: dict[str, dict[str, Any]] = {name: {} for name in record.sites}
    for key, values in (("trees", record.trees_per_site), ("bytes_sent", record.upload_bytes)):
        for site, value in zip(sites.values(), values, strict=False):
            site[key] = value
    held = record.site_classes if results.site_classes is None else results.site_classes
    for name, labels in held.items():
        sites.setdefault(name, {})["classes"] = list(labels)
    for name, evaluation in method.evaluations.items():
        sites.setdefault(name, {}).update(
            test_rows=evaluation.federated.rows,
            federated=summary_of(evaluation.federated),
            own=summary_of(evaluation.own),
            gain=evaluation.federated.paired_gain(),
        )
    return sites
