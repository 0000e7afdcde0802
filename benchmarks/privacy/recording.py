"""A real run of `joint` among guarded sites, with all that its coordinator can read.

That is every open sum once the masks have cancelled, its own decisions, and the trees as the sites
sent them. The rest is encrypted. With two classes, the *amount* of some rows is how many have class
1. In regression it is the sum of their noised scores.
"""

from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from drf_flower import SitePolicy, Study
from drf_flower.forest.model import Forest
from drf_flower.forest.sparse import starts_of
from drf_flower.local import make_sites, run_locally
from drf_flower.methods.joint import coordinator
from drf_flower.methods.joint.outline import Outline
from drf_flower.methods.joint.splitter import decide


class Slots(NamedTuple):
    """One open sum, by slot. A node's first slot is all of it, and each other is a candidate."""

    nodes: np.ndarray
    wholes: np.ndarray  # the first slot of the same node
    sizes: np.ndarray
    amounts: np.ndarray


def read_slots(outline, sums):
    """The `sums` that `outline` asked for."""
    cells, flat = outline.asked, np.concatenate(sums).astype(np.float64)
    n_slots = np.diff(cells.slot_start)
    at = np.repeat(np.arange(len(n_slots)), n_slots)
    nodes, wholes = cells.nodes[at], cells.slot_start[at]
    firsts = starts_of(cells.lengths)[cells.types] + cells.firsts
    places = firsts[at] + (np.arange(len(at)) - wholes)[:, None]
    if len(outline.bounds) > 1:
        scores = flat[places[:, 1]] * 2.0 ** cells.shifts[at, 1]
        return Slots(nodes, wholes, flat[places[:, 0]], scores)
    # A node of one class is never asked for, so each has the counts of both.
    ones = flat[places[:, 0] + n_slots[at]]
    return Slots(nodes, wholes, flat[places[:, 0]] + ones, ones)


class Record(NamedTuple):
    """What the coordinator has at the end. Arrays are by node of the outline, or by lone row."""

    forest: Forest
    outline: Outline
    sizes: np.ndarray
    amounts: np.ndarray
    lone_nodes: np.ndarray  # where a candidate had exactly one row on a side
    lone_amounts: np.ndarray


def guarded_sites(tables, run, **changes):
    """A guarded site for each of `tables`, with a secret of its own in each `run`."""
    secrets = (f"run {run} site {site}".encode() for site in range(len(tables)))
    policies = [SitePolicy.guarded(secret=key, folder=None, **changes) for key in secrets]
    return make_sites(tables, policies, 1)


def record(sites, task, n_trees, choose=decide):
    """The Record of `n_trees` trees for `task` at `sites`. `choose` stands in for `decide`."""
    levels = []

    def listening(outline, sums, *rest):
        decisions = choose(outline, sums, *rest)
        levels.append((outline, read_slots(outline, sums), decisions))
        return decisions

    classes = (0, 1) if task == "classification" else None  # one may be rare at every site
    settings = {"task": task, "classes": classes, "n_estimators": n_trees, "n_jobs": 1}
    study = Study.of("joint", random_state=0, **settings)
    with (
        patch.object(coordinator, "decide", listening),
        patch.object(coordinator, "digest_of", wraps=coordinator.digest_of) as collected,
    ):
        schema = run_locally(sites, study).run.schema
    outline = levels[-1][0].descend(levels[-1][2])
    totals, lone_nodes, lone_amounts = np.zeros((2, len(outline.sizes))), [], []
    for before, slots, decisions in levels:
        sums, firsts = np.array([slots.sizes, slots.amounts]), before.asked.slot_start[:-1]
        rests = sums[:, slots.wholes] - sums
        winners = (firsts + decisions.picks)[decisions.picks > 0]
        children = len(before.sizes) + 2 * np.arange(len(winners))
        totals[:, before.asked.nodes] = sums[:, firsts]
        totals[:, children], totals[:, children + 1] = sums[:, winners], rests[:, winners]
        for sizes, amounts in (sums, rests):
            lone_nodes.append(slots.nodes[sizes == 1])
            lone_amounts.append(amounts[sizes == 1])
    forest = Forest.averaging(schema, collected.call_args.args[0])
    return Record(forest, outline, *totals, *map(np.concatenate, (lone_nodes, lone_amounts)))
