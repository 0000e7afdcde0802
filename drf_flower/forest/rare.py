"""Rare targets: where they lie close together, a feature needs finer bins.

A bin holds about 0.4% of the rows, so it would drown a class of 0.1% that sits in a tail or in a
narrow band. `rare_rows` picks the sets of rows to watch. Along one feature, `claim_edges` finds the
*clusters* of such a set: stretches that hold more of it than chance explains. Each gap at or in a
cluster *claims* as many rows as an edge there would keep apart from the set. The ends of a cluster
so claim the most, and its pure inside nothing. binning.py gives edges in proportion to the claims.

A feature that says nothing about the set has hardly any cluster, and keeps its usual bins.
"""

import math

import numpy as np

from drf_flower.compiled import Array, inlined, kernel
from drf_flower.tasks.task import Task

_RARE_SHARE = 0.05  # a larger class fills a dozen bins, so it loses little at their ends
_WATCHED_SHARE = 0.25  # of all rows, which bounds the work where every class is small
_TAILS = (0.003, 0.03)  # of a numeric target: a spike of any rare size fills much of one of these
_DENSER = 4  # a cluster is at least this many times as dense as the set is in all
_SURPRISE = 1.0  # so that chance alone seldom makes even one cluster in a feature


def rare_classes(sizes: Array) -> Array:
    """The indices of the classes to watch, given each class's number of rows in `sizes`."""
    order, n_rows = np.argsort(sizes, kind="stable"), sizes.sum()
    rising = sizes[order]
    is_rare = (rising > 1) & (rising < _RARE_SHARE * n_rows)
    return np.asarray(order[is_rare & (rising.cumsum() <= _WATCHED_SHARE * n_rows)])


def rare_rows(task: Task, targets: Array, counted: Array | None = None) -> list[Array]:
    """The numbers of the rows in each rare class, or in each tail of a numeric target.

    Args:
        task: Says what a node keeps of each target.
        targets: As the task encodes them.
        counted: A mask of the rows whose targets may be looked at; by default all.
    """
    if counted is not None:
        numbers = np.flatnonzero(counted)
        return [numbers[rows] for rows in rare_rows(task, targets[numbers])]
    channels, amounts = task.node_targets(targets)
    if not len(amounts):
        return [np.flatnonzero(channels == at) for at in rare_classes(np.bincount(channels))]
    rising, sizes = np.sort(amounts), [int(share * len(amounts)) for share in _TAILS]
    tails = [amounts < rising[size] for size in sizes]
    tails += [amounts > rising[-1 - size] for size in sizes]
    return [rows for rows in map(np.flatnonzero, tails) if len(rows) > 1]


@inlined
def _is_cluster(n_members: float, by_chance: float, all_members: float) -> bool:
    """Whether `n_members` in a stretch are too many, where `by_chance` are expected.

    The first one only marks where the stretch starts. Chernoff's bound gives the chance of the
    others, and any of `all_members` could have been the first.
    """
    others = n_members - 1
    if others <= _DENSER * by_chance:
        return False
    surprise = others * math.log(others / by_chance) - others + by_chance
    return surprise > math.log(all_members) + _SURPRISE


@kernel
def claim_edges(rows_before: Array, groups: Array, members: Array, claims: Array) -> None:
    """Add one rare set's claims on the gaps between a feature's sorted groups of values.

    Args:
        rows_before: The rows in all groups before each one, and then the rows in all.
        groups: The groups that hold rows of the set, ascending.
        members: How many rows of the set each of those holds.
        claims: By gap, in rows. Gap g follows group g.
    """
    n_groups, n_rows, all_members = len(rows_before) - 1, rows_before[-1], 0.0
    for count in members:
        all_members += count
    # A loose cluster needs about log2(all_members) members to stand out from chance.
    longest, density = 2 + math.log2(max(all_members, 1.0)), all_members / n_rows
    clustered_until = 0
    for at in range(len(groups)):
        group, stop, in_stretch = groups[at], at, 0.0
        while stop < len(groups) and in_stretch < longest:
            in_stretch += members[stop]
            spanned = rows_before[groups[stop] + 1] - rows_before[group]
            stop += 1
            if _is_cluster(in_stretch, spanned * density, all_members):
                clustered_until = max(clustered_until, stop)
        if at >= clustered_until:
            continue
        if group > 0:
            since = rows_before[groups[at - 1]] + members[at - 1] if at else 0.0
            claims[group - 1] += rows_before[group] - since
        if group < n_groups - 1:
            is_last = at == len(groups) - 1
            until = n_rows if is_last else rows_before[groups[at + 1] + 1] - members[at + 1]
            claims[group] += until - rows_before[group + 1]
