"""The coarse grid of times that all of a survival forest's leaves share.

On a grid of G times, a row falls in one of 2G + 1 *cells*. Cell 2j + 1 has the events after time
j − 1 and up to time j. Cell 2k has the rows that were censored nearest to the end of k intervals.
So in interval j, the rows at risk are those of cell 2j + 1 and all later cells.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from drf_flower.compiled import Array
from drf_flower.tasks.rounding import group_starts, means_and_spreads, merged_starts, to_digits
from drf_flower.tasks.time_to_event import times_and_events

MOST_TIMES, MOST_GUARDED_TIMES = 64, 32
_MOST_GROUPS = 16  # of a guarded site's events, and as many of its censored people


def rounded_up(times: Array) -> Array:
    """`times` at three significant digits, so that any number of rows has few distinct ones."""
    decimals = 2 - np.floor(np.log10(np.where(times > 1e-100, times, 1)))
    up, down = 10.0 ** np.maximum(decimals, 0), 10.0 ** np.maximum(-decimals, 0)
    return np.asarray(np.ceil(times * up / down - 1e-9) * down / up + 0.0)


def choose_times(marks: Iterable[tuple[float, int]], most: int) -> tuple[float, ...]:
    """Up to `most` of the times in `marks`, each of which comes with its people.

    They are spaced half by people and half by time, so that both the crowded start and the long
    tail of a curve get their share.
    """
    people = Counter[float]()
    for time, count in marks:
        people[time] += count
    times = np.array(sorted(people))
    if len(times) > most:
        through = np.cumsum([people[time] for time in times.tolist()])
        places = through / through[-1] + times / times[-1]
        steps = np.minimum(np.diff(places, prepend=0), 2 / most).cumsum()  # no gap takes two
        chosen = steps.searchsorted(np.arange(1, most + 1) / most * steps[-1] * (1 - 1e-12))
        times = times[np.unique(chosen)]
    return tuple(times.tolist())


def public_times(longest: float) -> tuple[float, ...]:
    """A grid of round times up to the `longest`, which shows nothing of any rows."""
    shares = np.arange(1, MOST_GUARDED_TIMES + 1) / MOST_GUARDED_TIMES
    return tuple(sorted({to_digits(longest * share**1.7) for share in shares[:-1]} | {longest}))


def cells_of(grid: Array, targets: Array) -> Array:
    """The cell of each of `targets` on `grid`. An event past its end counts as censored there."""
    times, events = times_and_events(targets)
    middles = (np.append(0, grid[:-1]) + grid) / 2
    with_event = 2 * grid.searchsorted(times * (1 - 1e-12)) + 1
    cells = np.where(events, with_event, 2 * middles.searchsorted(times, "right"))
    return np.minimum(cells, 2 * len(grid)).astype(np.int32)


def hazards_of(sizes: Array) -> Array:
    """Each interval's events over its rows at risk, from cells' `sizes` along the last axis."""
    at_risk = sizes[..., ::-1].cumsum(axis=-1)[..., ::-1][..., 1::2]
    return np.asarray(sizes[..., 1::2] / np.where(at_risk > 0, at_risk, 1))


def free_at(grid: Array, sizes: Array, times: Array) -> Array:
    """Rows × `times`: the chance of no event yet, from rows × cells of `sizes` on `grid`.

    Within an interval, it falls in a straight line.
    """
    free = np.column_stack([np.ones(len(sizes)), np.cumprod(1 - hazards_of(sizes), axis=1)])
    places = np.interp(times, np.append(-1e-300, grid), np.arange(len(grid) + 1))
    before = np.minimum(places.astype(int), len(grid) - 1)
    return np.asarray(free[:, before] + (places - before) * (free[:, before + 1] - free[:, before]))


def merge_cells(sizes: Array, floor: int) -> Array:
    """The cell that takes each cell's people, given their `sizes`, so that each holds the `floor`.

    Events join neighbouring events, and censored people other censored people, in their mean cell.
    """
    merged = np.arange(len(sizes))
    for kind in (0, 1) if floor > 1 else ():
        counts = sizes[kind::2]
        starts = merged_starts(counts, floor)
        people = np.add.reduceat(counts, starts)
        means = np.add.reduceat(counts * np.arange(len(counts)), starts) / np.maximum(people, 1)
        # Too few in all to have a time of their own count as at risk in no interval.
        taking = np.where(people >= floor, 2 * np.rint(means) + kind, 0)
        merged[kind::2] = np.repeat(taking, np.diff(starts, append=len(counts)))
    return merged


def grouped_targets(targets: Array, counted: Array, floor: int) -> Array:
    """`targets` with each time replaced by the rounded mean of `floor` or more like it.

    `counted` masks the rows that make up the groups. Events and censored rows form groups apart.
    If either kind is under the floor, all rows count as of the other.
    """
    times, events = times_and_events(targets)
    n_events = np.count_nonzero(events & counted)
    if min(n_events, np.count_nonzero(counted) - n_events) < floor:
        events = np.full(len(times), n_events >= floor)
    grouped = np.empty(len(times))
    for kind in np.unique(events):
        ordered = np.sort(times[counted & (events == kind)])
        starts = group_starts(len(ordered), min(max(len(ordered) // floor, 1), _MOST_GROUPS))
        means = np.array(list(map(to_digits, means_and_spreads(ordered, starts)[0])))
        groups = ordered[starts[1:-1]].searchsorted(times[events == kind], "right")
        grouped[events == kind] = np.copysign(means[groups], 1 if kind else -1)
    return grouped
