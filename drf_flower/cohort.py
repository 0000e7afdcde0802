"""What a site's people are like, for a report's cohort table."""

from typing import Self

import msgspec
import numpy as np

from drf_flower.compiled import Array
from drf_flower.schema import Schema
from drf_flower.table.columns import Column
from drf_flower.tasks.rounding import in_steps, rounded_counts, to_within
from drf_flower.tasks.tally import require_part

_MOST_LEVELS = 20  # of one column: its most common

Quartiles = tuple[float, float, float]


class Summary(msgspec.Struct, frozen=True, array_like=True):
    """One column at one site.

    Args:
        missing: The people without a value.
        levels: For categories and codes, (encoded value, people).
        quartiles: For numbers and dates, if enough people have a value.
    """

    missing: int = 0
    levels: list[tuple[float, int]] = []
    quartiles: Quartiles | None = None


def has_levels(column: Column) -> bool:
    """Whether `column` is summed up by counts, and not by quartiles."""
    return column.kind == "category" or column.coded


def _quartiles(values: Array, floor: int) -> Quartiles | None:
    """Under a floor, each is the rounded mean of that many people around it."""
    if len(values) < (4 * floor if floor > 1 else 1):
        return None
    if floor == 1:
        low, middle, high = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
        return low, middle, high
    firsts = np.arange(1, 4) * len(values) // 4 - floor // 2
    means = np.sort(values)[firsts[:, None] + np.arange(floor)].mean(axis=1).tolist()
    low, middle, high = (to_within(mean, (means[2] - means[0]) / 10) for mean in means)
    return low, middle, high


def _summary(values: Array, by_level: bool, people: int, floor: int) -> Summary:
    present = values[np.isfinite(values)].astype(np.float64)
    levels, sizes = np.unique(present if by_level else 0 * present, return_counts=True)
    *counts, missing = rounded_counts(np.append(sizes, len(values) - len(present)), people, floor)
    if not by_level:
        return Summary(int(missing), quartiles=_quartiles(present, floor))
    common = np.sort(np.argsort(np.negative(counts), kind="stable")[:_MOST_LEVELS])
    return Summary(
        int(missing), [(float(levels[at]), int(counts[at])) for at in common if counts[at]]
    )


class Cohort(msgspec.Struct, frozen=True):
    """One row of each of a site's people, summed up.

    Args:
        people: How many there are.
        step: Counts are rounded to multiples of it, and those under it read 0.
        outcome: The target, whose levels are the task's kinds of outcome.
        columns: The schema's.
    """

    people: int
    step: int
    outcome: Summary
    columns: list[Summary]

    @classmethod
    def of(cls, schema: Schema, values: Array, targets: Array, floor: int = 1) -> Self:
        """For the `values` and `targets` that `schema` encodes, blurred as `floor` asks."""
        people, (kinds, codes) = in_steps(len(targets), floor), schema.task.outcomes(targets)
        amounts = schema.task.amounts(targets)
        outcome = Summary(
            levels=_summary(codes, True, people, floor).levels if kinds else [],
            quartiles=None if amounts is None else _quartiles(amounts, floor),
        )
        columns = zip(values.T, map(has_levels, schema.columns), strict=True)
        return cls(people, floor, outcome, [_summary(*pair, people, floor) for pair in columns])

    def check(self, schema: Schema) -> None:
        """Raise ValueError unless this could sum up a site under `schema`."""
        sized = len(self.columns) == len(schema.columns) and 1 <= self.step <= self.people < 2**53
        require_part(sized, "cohort")
        n_kinds = len(schema.task.outcomes(np.empty(0))[0])
        n_codes = [
            n_kinds,
            *(len(c.categories) if c.kind == "category" else None for c in schema.columns),
        ]
        for summary, known in zip([self.outcome, *self.columns], n_codes, strict=True):
            counts = [summary.missing, *(count for _, count in summary.levels)]
            named = known is None or all(0 <= level < known for level, _ in summary.levels)
            require_part(named and min(counts) >= 0 and sum(counts) <= self.people, "cohort")
