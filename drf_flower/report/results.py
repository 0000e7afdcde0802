"""What one run found, and the folder that it is written to."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from drf_flower.federation.protocol import Evaluation
from drf_flower.forest.model import Federation
from drf_flower.report.figures import Figure, Table
from drf_flower.report.wording import METRIC_NAMES, cell, size
from drf_flower.tasks.tally import Tally, combine

_TERMINAL_METRICS = (
    "accuracy",
    "balanced_accuracy",
    "macro_f1",
    "kappa",
    "auc",
    "rmse",
    "mae",
    "r2",
)


class MethodResult(msgspec.Struct, frozen=True, kw_only=True):
    """One row of the comparison.

    Without a `tally`, the sites' `evaluations` are combined; `trees` defaults to `training`'s.
    `scores` are metrics that no tally gives, such as a mean over sites.
    """

    tally: Tally | None = None
    scores: Mapping[str, float] = {}
    trees: int | None = None
    training: Federation | None = None
    evaluations: Mapping[str, Evaluation[Any]] = {}

    def counts(self) -> Tally | None:
        parts = [site.federated for site in self.evaluations.values()]
        return self.tally or (combine(parts) if parts else None)

    def summary(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if counts := self.counts():
            found = {**counts.metrics(), "test_rows": counts.rows, "interval": counts.headline()}
        if record := self.training:
            found |= {
                "trees": sum(record.trees_per_site) or None,
                "rounds": record.rounds,
                "bytes_sent": sum(record.upload_bytes),
                "epsilon": record.epsilon,
                "delta": record.delta,
            }
        found |= {**self.scores, "trees": self.trees or found.get("trees")}
        return {key: value for key, value in found.items() if value is not None}


class Results(msgspec.Struct, frozen=True, kw_only=True):
    """Any kind of run. The page has a section for each part that is filled in.

    `chosen` names the method that the page describes in detail (by default the only one),
    `classes` its labels in index order, and `importances` its features. `extra` holds further
    top-level keys for results.json.
    """

    title: str
    methods: Mapping[str, MethodResult] = {}
    chosen: str | None = None
    classes: Sequence[Any] = ()
    importances: Mapping[str, float] = {}
    figures: Sequence[Figure | Table] = ()
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()  # shown at the top
    settings: Mapping[str, Any] = {}
    extra: Mapping[str, Any] = {}

    def __post_init__(self) -> None:
        if self.chosen is not None and self.chosen not in self.methods:
            raise ValueError(f"the chosen method {self.chosen!r} is not among the methods")

    def subject(self) -> tuple[str | None, MethodResult]:
        """The method that is described in detail; an empty one if there is none."""
        name = next(iter(self.methods)) if len(self.methods) == 1 else self.chosen
        return name, MethodResult() if name is None else self.methods[name]

    def all_notes(self) -> list[str]:
        records = [method.training for method in self.methods.values() if method.training]
        return list(dict.fromkeys([*self.notes, *(note for r in records for note in r.notes)]))

    def comparison(self, shown: Sequence[str] = tuple(METRIC_NAMES)) -> Table:
        """The methods side by side, without the columns that none of them fills."""
        summaries = {name: method.summary() for name, method in self.methods.items()}
        headings = {key: METRIC_NAMES[key] for key in shown}
        headings |= {
            "epsilon": "ε",
            "trees": "Trees",
            "rounds": "Rounds",
            "bytes_sent": "Bytes sent",
        }
        keys = [key for key in headings if any(key in found for found in summaries.values())]
        rows = [
            [name, *((size if key == "bytes_sent" else cell)(found.get(key)) for key in keys)]
            for name, found in summaries.items()
        ]
        return Table("Methods compared", ["Method", *(headings[key] for key in keys)], rows)

    def table(self) -> str:
        """The comparison as plain text, for a terminal."""
        return self.comparison(_TERMINAL_METRICS).text()

    def document(self) -> dict[str, Any]:
        """The content of results.json."""
        name, method = self.subject()
        record = method.training
        return {
            "title": self.title,
            "chosen": name,
            "methods": {name: method.summary() for name, method in self.methods.items()},
            "sites": site_summaries(method),
            "left_out": record.left_out if record else {},
            "cut_short": record.cut_short if record else False,
            "classes": list(self.classes),
            "importances": self.importances,
            "warnings": self.warnings,
            "notes": self.all_notes(),
            # JSON has no infinity, and null would lose a setting such as mu.
            "settings": {k: "inf" if str(v) == "inf" else v for k, v in self.settings.items()},
            "figures": self.figures,
            **self.extra,
        }


def site_summaries(method: MethodResult) -> dict[str, dict[str, Any]]:
    """What each site holds, gave and gained."""
    record = method.training or Federation(method="")
    sites: dict[str, dict[str, Any]] = {name: {} for name in record.sites}
    for key, values in (("trees", record.trees_per_site), ("bytes_sent", record.upload_bytes)):
        for site, value in zip(sites.values(), values, strict=False):
            site[key] = value
    for name, labels in record.site_classes.items():
        sites.setdefault(name, {})["classes"] = list(labels)
    for name, evaluation in method.evaluations.items():
        sites.setdefault(name, {}).update(
            test_rows=evaluation.federated.rows,
            federated=MethodResult(tally=evaluation.federated).summary(),
            own=MethodResult(tally=evaluation.own).summary(),
            gain=evaluation.federated.paired_gain(),
        )
    return sites
