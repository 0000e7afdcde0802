"""Federated forests against each other, against pooled rows, and against each site alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from drf_flower.cohort import Cohort
from drf_flower.compiled import Array
from drf_flower.evaluation.baselines import fit_alone
from drf_flower.evaluation.describing import with_codes
from drf_flower.evaluation.split import Pair, Split
from drf_flower.federation.people import cohort_of
from drf_flower.federation.protocol import Evaluation
from drf_flower.forest.explain import mean_absolute_shap
from drf_flower.forest.model import Forest
from drf_flower.report.imbalance import mean_metrics
from drf_flower.report.results import MethodResult, Results
from drf_flower.schema import Schema
from drf_flower.study import Study
from drf_flower.table.encoding import encode
from drf_flower.tasks.tally import Tally


def _outputs(split: Split, forest: Forest, X: Any) -> Array:
    outputs = forest.outputs(encode(forest.schema, X), n_jobs=-1)
    return split.target.outputs_from(forest.schema.task, outputs)


def score(split: Split, forest: Forest, rows: Pair, rival: Forest | None = None) -> Tally:
    """Count how `forest` does on `rows`, and its gain over a `rival`.

    The classes are the `split`'s, so a row of a class that the forest never met is wrong.
    """
    X, y = rows
    other = _outputs(split, rival, X) if rival else None
    outputs, truth = _outputs(split, forest, X), split.target.encode(y)
    return split.target.tally(outputs, truth, rival=other, people=split.people(X))


def best(split: Split, forests: Mapping[str, Forest]) -> str:
    """The name of the one of `forests` that does best on the `split`'s validation rows."""
    counts = {name: score(split, forest, split.validation) for name, forest in forests.items()}
    return split.target.tally_type.best(counts)


def tested(split: Split, forest: Forest) -> MethodResult:
    """The row of the comparison for `forest`, on all of the `split`'s test rows."""
    counts = score(split, forest, split.all_test)
    return MethodResult(tally=counts, trees=len(forest.trees), training=forest.federation)


def mean_of(methods: Sequence[MethodResult]) -> MethodResult:
    """One row with the mean scores of several `methods`."""
    scores = mean_metrics([method.tally for method in methods if method.tally])
    return MethodResult(scores=scores, trees=methods[0].trees)


def alone(split: Split, forest: Forest) -> MethodResult:
    """As `tested` on `split`, for a `forest` that never left its site and so cost no traffic."""
    return replace(tested(split, forest), training=None)


def _own_forests(split: Split, study: Study) -> tuple[dict[str, Forest], list[str]]:
    """Each site's own forest, and a note for each site whose rows can teach none."""
    forests, notes = {}, []
    for site, (X, y) in split.train.items():
        if not len(y):
            continue
        try:
            split.target.check_targets(split.target.encode(y))
        except ValueError as error:
            notes.append(f"Site {site} has no forest of its own: in its training rows {error}.")
        else:
            forests[site] = fit_alone((X, y), study)
    return forests, notes


def compare(
    split: Split,
    forests: Mapping[str, Forest],
    study: Study,
    results: Results,
    site_forests: Mapping[str, Forest] | None = None,
) -> Results:
    """Score every forest and the baselines on all sites' test rows, and choose the best forest.

    Args:
        split: The rows.
        forests: Each method's forest.
        study: Its settings grow the baselines.
        results: What is known of the run, to which the scores are added.
        site_forests: Each site's own forest. By default they are grown here.
    """
    lacking: list[str] = []
    if site_forests is None:
        site_forests, lacking = _own_forests(split, study)
    chosen, best_site = best(split, forests), best(split, site_forests)
    methods = {name: tested(split, forest) for name, forest in forests.items()}
    model, (X, _) = forests[chosen], split.all_train
    values = encode(model.schema, X)
    described = with_codes(Schema.of(model.schema, split.target), values)
    importances = mean_absolute_shap(model, values, study.seed, study.n_jobs)

    def cohort(site: str) -> Cohort | None:
        if site not in split.whole:
            return None
        X, y = split.whole[site]
        return cohort_of(described, encode(described, X), described.task.encode(y), split.people(X))

    evaluations = {
        site: Evaluation(
            score(split, forests[chosen], rows, rival=site_forests.get(site)),
            score(split, site_forests[site], rows) if site in site_forests else None,
            cohort=cohort(site),
        )
        for site, rows in split.test.items()
        if len(rows[1])
    }
    singles = {site: alone(split, forest) for site, forest in site_forests.items()}
    methods |= {
        chosen: replace(methods[chosen], evaluations=evaluations),
        "mean_site": mean_of(list(singles.values())),
        "best_site": singles[best_site],
        "pooled": alone(split, fit_alone(split.all_train, study)),
    }
    choice = (
        f"The best method ({chosen}) and the best site ({best_site}) were chosen on "
        f"{len(split.validation[1]):,} validation rows, and all are scored on "
        f"{len(split.all_test[1]):,} test rows."
    )
    notes = [choice, *lacking, *results.notes]
    return replace(
        results,
        methods=methods,
        chosen=chosen,
        schema=described,
        validation="hold-out",
        shap=dict(zip(model.schema.names, importances.tolist(), strict=True)),
        notes=notes,
    )
