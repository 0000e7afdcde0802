"""Times with censoring: reading them, and the statistics that they need.

A row's *target* is one float: its time, negated if it was censored then. Even a time of 0 keeps
its sign that way.
"""

from typing import Any

import numpy as np

from drf_flower.compiled import Array, kernel
from drf_flower.table.columns import as_text
from drf_flower.table.labels import WrongTask
from drf_flower.table.spelling import plain_spelling

_EVENT_WORDS = {"1": 1, "true": 1, "yes": 1, "event": 1}
_EVENT_WORDS |= {"0": 0, "false": 0, "no": 0, "censored": 0}
_FORMS = "a structured array of (event, time), or a DataFrame with the columns time and event"


def time_and_event_of(y: Any) -> tuple[Any, Any]:
    """The two columns of `y`, as they were given."""
    fields = getattr(getattr(y, "dtype", None), "names", None)
    by_name = {str(name).casefold(): name for name in fields or getattr(y, "columns", ())}
    if {"time", "event"} <= by_name.keys():
        return y[by_name["time"]], y[by_name["event"]]
    if fields and len(fields) == 2:
        event, time = fields[::-1] if y.dtype[1].kind == "b" else fields
        return y[time], y[event]
    raise WrongTask(f"for survival, y must be {_FORMS}")


def read_events(cells: Any) -> Array:
    """A mask of the `cells` that stand for an event. Raises WrongTask unless that is plain."""
    if (cells := np.asarray(cells)).dtype.kind == "b":
        return np.asarray(cells)
    import pandas as pd

    codes, distinct = pd.factorize(cells)
    if (codes < 0).any():
        raise WrongTask("the event is missing in some rows")
    words = [plain_spelling(as_text(value)).casefold() for value in distinct.tolist()]
    if set(words) <= _EVENT_WORDS.keys():
        return np.asarray(np.take([_EVENT_WORDS[word] for word in words], codes), bool)
    if set(words) <= {"1", "2"}:
        raise WrongTask(
            "the event is coded 1/2, which does not say which of them is the event. Give it as "
            "True and False, or for a file pass --label 2=event --label 1=censored (or the reverse)"
        )
    fault = "more than two values" if len(set(words)) > 2 else "values that do not say which it is"
    raise WrongTask(
        f"the event column has {fault}. It needs 1 or True for an event, and 0 or False for a "
        "censored row. For a file, map others with --label A=event --label B,C=censored"
    )


def read_targets(y: Any) -> Array:
    """The targets in `y`, as scikit-survival or a DataFrame holds them."""
    cells, events = time_and_event_of(y)
    if (times := np.asarray(cells)).dtype.kind in "mM":
        raise WrongTask("the time is a date or a duration, and must be a number, such as of days")
    try:
        times = times.astype(np.float64)
    except (TypeError, ValueError):
        raise WrongTask("the time must be a number in every row") from None
    if not (np.abs(times) < 1e100).all():
        raise WrongTask("the time is missing or infinite in some rows")
    if (times < 0).any():
        raise WrongTask("some times are negative, and must count from each row's start")
    return np.asarray(np.copysign(times, np.where(read_events(events), 1, -1)))


def times_and_events(targets: Array) -> tuple[Array, Array]:
    """The times in `targets`, and a mask of those at which the event was seen."""
    return np.abs(targets), ~np.signbit(targets)


def kaplan_meier(times: Array, events: Array, weights: Array, at: Array) -> tuple[Array, Array]:
    """The share without an event at each time in `at`, and the weight still at risk there.

    `times`, `events` and `weights` have one item a row.
    """
    distinct, inverse = np.unique(times, return_inverse=True)
    at_risk = np.bincount(inverse, weights, len(distinct))[::-1].cumsum()[::-1]
    hazards = np.bincount(inverse, weights * events, len(distinct)) / at_risk
    free = np.append(1, np.cumprod(1 - hazards))[distinct.searchsorted(at, "right")]
    return free, np.append(at_risk, 0)[distinct.searchsorted(at)]


@kernel
def _weigh_earlier(keys: Array, ranks: Array, weights: Array, tree: Array, higher: Array) -> None:
    """For rows in order of `keys`: the weight of those with a lower key and a higher rank.

    An equal rank counts half. `tree` is a zeroed Fenwick tree over the ranks, which start at 1.
    """
    n_added, total = 0, 0.0
    for row in range(len(keys)):
        while keys[n_added] < keys[row]:
            at = ranks[n_added]
            while at < len(tree):
                tree[at] += weights[n_added]
                at += at & -at
            total += weights[n_added]
            n_added += 1
        higher[row] = total
        for rank in range(ranks[row] - 1, ranks[row] + 1):
            at = rank
            while at:
                higher[row] -= tree[at] / 2
                at &= at - 1


def _pairs_with_earlier(keys: Array, ranks: Array, weights: Array) -> Array:
    """For each row, the weight of the earlier rows: those of higher rank, and all."""
    order, found = np.argsort(keys, kind="stable"), np.empty((2, len(keys)))
    keys, weights, higher = keys[order], weights[order], np.empty(len(keys))
    _weigh_earlier(keys, ranks[order], weights, np.zeros(ranks.max() + 1), higher)
    found[:, order] = higher, np.append(0, weights.cumsum())[keys.searchsorted(keys)]
    return found


def concordance(
    risks: Array, times: Array, events: Array, weights: Array
) -> tuple[float, float] | None:
    """Harrell's C-index of `risks`, and its variance. None if no two rows can be compared.

    `times`, `events` and `weights` have one item a row. A row that is censored at the time of
    another's event counts as the later one, and equal risks count half.
    """
    if not events.any():
        return None
    keys = 2 * np.unique(times, return_inverse=True)[1].astype(np.int64) + ~events
    ranks = 1 + np.unique(risks, return_inverse=True)[1].astype(np.int64)
    as_later = _pairs_with_earlier(keys, ranks, weights * events)
    as_earlier = _pairs_with_earlier(-keys, ranks.max() + 1 - ranks, weights) * events
    ordered, compared = as_later @ weights
    if compared <= 0:
        return None
    influence = np.array([1, -ordered / compared]) @ (as_later + as_earlier) / compared
    return float(ordered / compared), float(weights @ influence**2)
