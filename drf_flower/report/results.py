"""What one run summary, and the folder that it is written to."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from drf_flower.federation.protocol import Evaluation
from drf_flower.forest.model import Federation
from drf_flower.report.figures import Figure, Table
from drf_flower.report.wording import METRIC_NAMES, cell, size
from drf_flower.tasks.tally import NOISED_NOTE, Tally, combine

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

    def counts(self) -> Tally | None:
        """The tally of all test rows, if any were scored."""
        parts = [site.federated for site in self.evaluations.values()]
        return self.tally or (combine(parts) if parts else None)

    def summary(self) -> dict[str, Any]:
        """Its metrics and costs, as results.json has them."""
        summary: dict[str, Any] = {}
        if counts := self.counts():
            summary = {**counts.metrics(), "test_rows": counts.rows, "interval": counts.headline()}
            summary["noised"] = bool(counts.noise_variance) or None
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
        importances: Its features.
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
    importances: Mapping[str, float] = {}
    figures: Sequence[Figure | Table] = ()
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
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
        """The run's notes and those of its methods, each once."""
        records = [method.training for method in self.methods.values() if method.training]
        notes = [*self.notes, *(note for record in records for note in record.notes)]
        noised = any("noised" in method.summary() for method in self.methods.values())
        return list(dict.fromkeys([NOISED_NOTE] * noised + notes))

    def comparison(self, shown: Sequence[str] = tuple(METRIC_NAMES)) -> Table:
        """The methods side by side, with those of the `shown` metrics that any of them has."""
        summaries = {name: method.summary() for name, method in self.methods.items()}
        headings = {key: METRIC_NAMES[key] for key in shown}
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
            "sites": site_summaries(self),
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
            federated=MethodResult(tally=evaluation.federated).summary(),
            own=MethodResult(tally=evaluation.own).summary(),
            gain=evaluation.federated.paired_gain(),
        )
    return sites
