"""A coordinator that departs from the protocol: is it caught, and if not, what does it gain?"""

import numpy as np
from msgspec.structs import replace

from benchmarks.privacy.cohorts import load
from benchmarks.privacy.membership import AUCS, joint_aucs
from benchmarks.privacy.recording import guarded_sites, read_slots, record
from drf_flower.methods.joint.messages import INSIDE, LEAF, OUTSIDE, CountNodes, Decisions
from drf_flower.methods.joint.splitter import decide
from drf_flower.packet import pack

HEADER = "The coordinator", "Caught", *AUCS


def _steered(honest, outline, slots, merits, least):
    """The `honest` decisions, but each split takes the candidate with the highest of `merits`.

    Only `slots` of `outline` that leave `least` rows on each side are considered.
    """
    rests = slots.sizes[slots.wholes] - slots.sizes
    merits = np.where(np.minimum(slots.sizes, rests) >= least, merits, -np.inf)
    firsts, split = outline.asked.slot_start[:-1], honest.picks > LEAF
    winners = np.lexsort((-merits, slots.wholes))[firsts[split]]
    picks = honest.picks.copy()
    picks[split] = winners - firsts[split]
    by_class = np.column_stack([slots.sizes - slots.amounts, slots.amounts])
    inside, whole = by_class[winners], by_class[firsts[split]]
    sides = INSIDE * (inside > 0) + OUTSIDE * (inside < whole)
    sizes = np.column_stack([slots.sizes[winners], rests[winners]])
    return Decisions(picks, sizes.ravel().astype(np.int32), sides.ravel().astype(np.int32))


def smallest_side(outline, sums, *rest, least=None):
    """As `decide`, but it cuts off as few rows as it may, or as few as `least`."""
    slots = read_slots(outline, sums)
    merits = abs(2 * slots.sizes - slots.sizes[slots.wholes])
    honest = decide(outline, sums, *rest)
    return _steered(honest, outline, slots, merits, least or outline.limits.min_leaf)


def one_class_apart(outline, sums, *rest):
    """As `decide`, but it cuts off the side that has the highest share of class 1."""
    slots = read_slots(outline, sums)
    sizes, ones = (np.array([each, each[slots.wholes] - each]) for each in slots[2:])
    merits = (ones / (sizes + 1e-3)).max(axis=0)
    return _steered(decide(outline, sums, *rest), outline, slots, merits, outline.limits.min_leaf)


def _roots_only(choose):
    """It uses `choose` at the roots and then stops, so that only the sites can object."""

    def at_roots(outline, sums, *rest):
        if not outline.levels.any():
            return choose(outline, sums, *rest)
        nothing = np.empty(0, np.int32)
        return Decisions(np.full(len(outline.asked.nodes), LEAF, np.int32), nothing, nothing)

    return at_roots


def _overstating(outline, sums, *rest):
    decisions = smallest_side(outline, sums, *rest, least=1)
    sizes = decisions.sizes.reshape(-1, 2)
    overstated = np.maximum(sizes + (sizes < sizes[:, ::-1]), outline.limits.min_leaf)
    return replace(decisions, sizes=overstated.ravel())


def _mislead(site):
    """From now on, `site` is told of other winners than the rest."""
    reply = site.reply

    def misled(packet, ask):
        if isinstance(ask.request, CountNodes):
            told = ask.request.decisions
            picks = np.where(told.picks > 1, told.picks - 1, told.picks)
            ask = replace(ask, request=CountNodes(replace(told, picks=picks)))
            packet = pack(ask)
        return reply(packet, ask)

    site.reply = misled


def refusal(cohort, n_trees, overstates=False, misleads=False):
    """Why the sites of `cohort` release none of `n_trees` trees, or None if they do.

    The coordinator `overstates` the smaller side of each split, or `misleads` one site.
    """
    sites = guarded_sites(cohort.tables(cohort.members(0)), 0)
    if misleads:
        _mislead(sites[0])
    try:
        record(sites, cohort.task, n_trees, _roots_only(_overstating if overstates else decide))
    except ValueError as error:
        return str(error)
    return None


def measure(effort):
    """The rows of the table, at this `effort`."""
    heart = load("heart", effort.n_rows)
    for what, lie in (
        ("Overstates sizes, to get under the floor", {"overstates": True}),
        ("Tells one site of other winners", {"misleads": True}),
    ):
        yield what, "yes" if refusal(heart, effort.n_trees, **lie) else "no", *[""] * len(AUCS)
    for what, choose in (
        ("Picks the most lopsided cut", smallest_side),
        ("Picks the cut that best sets the ill apart", one_class_apart),
    ):
        yield what, "no", *joint_aucs(heart, effort, choose)
