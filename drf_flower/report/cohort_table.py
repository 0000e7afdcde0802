"""The cohort table: who took part, site by site."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from drf_flower.cohort import Cohort, Summary, has_levels
from drf_flower.report.figures import Section, Table
from drf_flower.report.results import Results
from drf_flower.report.wording import ALL_SITES, some
from drf_flower.schema import Schema
from drf_flower.table.columns import Column, as_text

_MOST_COLUMNS, _MOST_LEVELS, _MOST_SITES = 200, 8, 100
_APART = " ◆"


def _number(value: float, column: Column) -> str:
    if column.kind == "date":
        return str(np.datetime64(int(np.clip(value, -719_162, 2_932_896)), "D"))
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _lies_apart(at: int, summaries: Sequence[Summary]) -> bool:
    """Whether the site `at` has a median far from most others', as another unit would give."""
    own = summaries[at].quartiles
    others = [
        each.quartiles for place, each in enumerate(summaries) if place != at and each.quartiles
    ]
    if not (own and others):
        return False
    far = (abs(own[1] - mid) > own[2] - own[0] + high - low > 0 for low, mid, high in others)
    return 2 * sum(far) > len(others)


class _Rows:
    """Writes the table's rows for these `cohorts`, and a last column for all if several."""

    def __init__(self, cohorts: Sequence[Cohort]) -> None:
        self._cohorts, self._with_total = cohorts, len(cohorts) > 1
        self.any_apart = False

    def _counts(self, name: str, counts: list[int]) -> list[str]:
        cells = [
            f"{n:,} ({n / cohort.people:.0%})" if n or cohort.step == 1 else f"<{cohort.step}"
            for n, cohort in zip(counts, self._cohorts, strict=True)
        ]
        total, people = sum(counts), sum(cohort.people for cohort in self._cohorts)
        overall = (
            f"{total:,} ({total / people:.0%})" if total or self._cohorts[0].step == 1 else "–"
        )
        return [name, *cells, *[overall] * self._with_total]

    def people(self) -> list[str]:
        """The first row."""
        sizes = [cohort.people for cohort in self._cohorts]
        return ["People", *(f"{n:,}" for n in [*sizes, *[sum(sizes)] * self._with_total])]

    def of_column(self, column: Column, summaries: Sequence[Summary]) -> Iterator[list[str]]:
        """The rows of one `column`, from each site's summary among `summaries`."""
        if has_levels(column):
            yield from self._levels(column, [Counter(dict(each.levels)) for each in summaries])
        else:
            cells = [self._quartiles(column, at, summaries) for at in range(len(summaries))]
            name = f"{column.name} ({column.unit})" if column.unit else column.name
            yield [name, *cells, *[""] * self._with_total]
        if any(missing := [summary.missing for summary in summaries]):
            yield self._counts(f"{column.name} missing", missing)

    def _quartiles(self, column: Column, at: int, summaries: Sequence[Summary]) -> str:
        if not (quartiles := summaries[at].quartiles):
            return "–"
        low, middle, high = (_number(value, column) for value in quartiles)
        self.any_apart |= (apart := _lies_apart(at, summaries))
        return f"{middle} [{low} to {high}]{_APART * apart}"

    def _levels(self, column: Column, by_site: Sequence[Counter[float]]) -> Iterator[list[str]]:
        totals = sum(by_site, Counter[float]())
        levels = sorted(level for level, _ in totals.most_common(_MOST_LEVELS))
        is_flag = column.coded and levels == [0, 1]  # whose zeros say nothing more
        for level in levels[is_flag:]:
            text = column.categories[int(level)] if column.categories else as_text(level)
            yield self._counts(f"{column.name} = {text}", [counts[level] for counts in by_site])
        if len(totals) > _MOST_LEVELS:
            yield [
                f"{column.name}: rarer values not shown",
                *[""] * (len(by_site) + self._with_total),
            ]


def _outcome_columns(schema: Schema) -> list[Column]:
    """The target, and for survival the time, as columns that one Summary describes."""
    target, time = (schema.reading.target, schema.reading.time) if schema.reading else (None, None)
    kinds = tuple(schema.task.outcomes(np.empty(0))[0])
    name = f"Outcome ({target})" if target else "Outcome"
    columns = [Column(name, "category" if kinds else "number", kinds)]
    return columns + [Column(f"Follow-up ({time})" if time else "Follow-up")] * bool(schema.times)


def cohort_section(results: Results) -> Section | None:
    """The table, if the sites in `results` summed up their people."""
    evaluations, schema = results.subject()[1].evaluations, results.schema
    cohorts = {site: each.cohort for site, each in evaluations.items() if each.cohort}
    if not (cohorts and schema) or len(cohorts) > _MOST_SITES:
        return None
    listed = list(cohorts.values())
    writer, step = _Rows(listed), max(cohort.step for cohort in listed)
    rows = [writer.people()]
    for column in _outcome_columns(schema):
        rows += writer.of_column(column, [cohort.outcome for cohort in listed])
    for at, column in enumerate(schema.columns[:_MOST_COLUMNS]):
        rows += writer.of_column(column, [cohort.columns[at] for cohort in listed])
    caption = "Numbers are given as median [quartiles], and all else as people (share)."
    if writer.any_apart:
        caption += f"{_APART} marks a site whose values lie far from the others': check its units."
    if step > 1:
        caption += (
            f" Counts are rounded to {step} so that they add up, but for any rare values that "
            f"together are {step} people or more. A quartile is the rounded mean of {step} people."
        )
    if len(schema.columns) > _MOST_COLUMNS:
        caption += f" Only the first {_MOST_COLUMNS} of {len(schema.columns):,} columns are shown."
    if silent := [site for site in evaluations if site not in cohorts]:
        caption += f" There is no summary of {some(silent)}."
    headings = ["", *cohorts, *[ALL_SITES] * (len(cohorts) > 1)]
    return Section("Who took part?", [Table("Cohort", headings, rows, caption)])
