"""The coordinator's half of `joint`: it relays the sealed sums, and picks from the open ones."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np
from msgspec.structs import replace

from drf_flower.checks import require
from drf_flower.federation.fixed_point import MOST_ROUND_BYTES, count_type
from drf_flower.federation.policy import LEAST_MASKED_SITES
from drf_flower.federation.protocol import Message
from drf_flower.federation.run import Conversation, Run
from drf_flower.forest.model import Federation, Forest
from drf_flower.forest.residuals import ResidualGrid
from drf_flower.methods.joint import survey
from drf_flower.methods.joint.carrier import SummingRun
from drf_flower.methods.joint.messages import (
    Build,
    Built,
    CountNodes,
    CountRoots,
    Plan,
    SealLeaves,
    Start,
    Survey,
    digest_of,
)
from drf_flower.methods.joint.outline import (
    DEEP_SHARE,
    MOST_LEVELS,
    MOST_REDRAWS,
    USUAL_LEVELS,
    Outline,
    trees_at_once,
)
from drf_flower.methods.joint.sampling import GUARDED_SHARE, sample_share
from drf_flower.methods.joint.splitter import decide, root_totals
from drf_flower.study import OUT_OF_BAG, Study

# Times to an event are noisy, and trees that share fewer rows average more of that away.
_SURVIVAL_DRAWS = 0.8  # for each row, which samples 55% of them


def rounds(study: Study) -> int:
    """The rounds of `study`: the survey, the levels, the leaves and the release."""
    depth = study.tree.max_depth
    return survey.ROUNDS + (min(depth, MOST_LEVELS) + MOST_REDRAWS if depth else USUAL_LEVELS) + 2


def start_of(study: Study, site_rows: Mapping[str, int], leaf_floor: int, weighted: bool) -> Start:
    """The first request of `study`.

    Args:
        study: What to train.
        site_rows: The rows of each site, in order.
        leaf_floor: The highest of the sites' floors.
        weighted: Whether any site has sample weights.
    """
    tree = study.tree
    if study.combiner == "curve" and tree.bootstrap and tree.max_samples is None:
        tree = replace(tree, max_samples=_SURVIVAL_DRAWS)
    plan = Plan(study.n_trees, tree, leaf_floor, sum(site_rows.values()), weighted)
    # A study whose validation is "none" lets no score leave.
    if (
        study.combiner == "mean"
        and study.tree.bootstrap
        and (study.evaluate or not study.consortium)
    ):
        plan = replace(plan, residuals=True)
    fewest_left = 2 if study.few_or_uneven_sites else LEAST_MASKED_SITES
    if study.evaluate == OUT_OF_BAG and study.leave_site_out and len(site_rows) > fewest_left:
        sites = tuple(sorted(site_rows))
        plan = replace(plan, left_out=sites, few_or_uneven=study.few_or_uneven_sites)
    if leaf_floor > 1 or study.consortium:
        return Start(plan)
    return Start(
        plan, dict(zip(site_rows, accumulate(site_rows.values(), initial=0), strict=False))
    )


def is_in_study(study: Study, step: int, request: Message) -> bool:
    """Whether `request` can be this `step` of `study`. The site's half checks the later ones."""
    if step or not isinstance(request, Start):
        return step > 0 and not isinstance(request, Start)
    # The sites check the number of rows themselves, in the census.
    assert study.consortium
    first, *others = study.consortium.sites
    site_rows = {first: request.plan.total_rows} | dict.fromkeys(others, 0)
    return request.same_as(start_of(study, site_rows, study.leaf_floor, False))


def prepare(run: SummingRun, start: Start) -> Conversation[None]:
    """Have the sites of `run` agree their secret and their bins, beginning with `start`."""
    yield from run.seal(start, MOST_ROUND_BYTES)
    for _ in range(survey.ROUNDS - 1):
        yield from run.seal(Survey(), MOST_ROUND_BYTES)


def grow(run: SummingRun, plan: Plan, trees: range) -> Conversation[None]:
    """Grow these `trees` of `plan`. The sites of `run` then have what they need to build them."""
    at_once, stopped_rows = trees_at_once(plan, run.schema), 0
    for first in range(0, len(trees), at_once):
        outline = yield from _grow_together(run, plan, trees[first : first + at_once])
        stopped_rows += outline.stopped_rows
    stopped = stopped_rows / (len(trees) * plan.total_rows * sample_share(plan))
    if not plan.tree.max_depth and stopped > DEEP_SHARE / 2:
        run.note(
            f"{stopped:.0%} of the rows were in nodes that could still be split when their trees "
            "ran out of levels. A large max_depth grows them further, at one round a level."
        )


def _grow_together(run: SummingRun, plan: Plan, trees: range) -> Conversation[Outline]:
    outline, schema = Outline.of_roots(plan, run.schema, trees), run.schema
    weights = np.ones((len(trees), max(len(schema.classes), 1)))
    request: CountRoots | CountNodes = CountRoots(trees.start, len(trees))
    while True:
        sums = yield from run.total(request, outline.asked.layout)
        if plan.tree.class_weight is not None and not outline.levels.all():
            roots, totals = root_totals(outline, sums)
            weights[roots] = outline.class_weights(schema, totals)
        decisions = decide(outline, sums, weights, run.study.n_jobs)
        outline, request = outline.descend(decisions), CountNodes(decisions)
        if not len(outline.queue.nodes):
            yield from run.seal(SealLeaves(decisions), MOST_ROUND_BYTES)
            return outline


def _note_exposure(run: Run, plan: Plan, site_rows: Mapping[str, int]) -> None:
    if plan.leaf_floor == 1:
        return
    if len(site_rows) < LEAST_MASKED_SITES:
        run.note("With fewer than three sites, each can work out the other's counts in joint.")
    elif 2 * site_rows[largest := max(site_rows, key=site_rows.__getitem__)] > plan.total_rows:
        run.note(
            f"Site {largest} holds over half of the rows. By subtracting its own counts in joint, "
            "it can learn much of the other sites' rows."
        )
    if sample_share(plan) > GUARDED_SHARE:
        run.note(
            f"A guarded site gives each tree of joint at most {GUARDED_SHARE:.0%} of its people."
        )


def _note_idle_classes(run: Run, forest: Forest) -> None:
    nodes, classes = forest.trees.nodes, run.schema.classes
    in_leaves = np.zeros(run.schema.width, bool)
    in_leaves[-1 - nodes[nodes < 0]] = in_leaves[forest.trees.leaves.columns] = True
    if idle := [repr(label) for label, held in zip(classes, in_leaves, strict=False) if not held]:
        run.note(f"Too few people over all sites have the class {' or '.join(idle[:10])} to train.")


def _collect(run: Run, plan: Plan) -> Conversation[Forest]:
    """The forest from the first site, if every site vouches for it."""
    sender, replies = next(iter(run.nodes)), dict[str, Built]()
    layout = [(count_type(plan.total_rows), ResidualGrid.size)] * plan.residuals
    counts = yield from run.total(Build(sender), layout, Built, replies.__setitem__)
    trees = replies[sender].trees
    same = trees is not None and {sent.digest for sent in replies.values()} == {digest_of(trees)}
    require(same, "The sites built different models.")
    assert trees is not None
    settings = plan.tree.with_floor(plan.leaf_floor, plan.total_rows)
    unnamed = replace(trees, sites=("",) * len(trees.sites))
    forest = Forest.averaging(run.schema, unnamed, Federation("joint"), settings)
    forest.check()
    if not plan.residuals:
        return forest
    grid = ResidualGrid(trees.leaves.values)
    return replace(forest, residuals=grid.residuals(counts[0], plan.leaf_floor))


def train(run: Run) -> Conversation[dict[str, Forest]]:
    """The forest that the sites of `run` grow together. If any site fails, so does the run."""
    described = {site: run.descriptions[site] for site in run.nodes}
    site_rows = {site: told.rows for site, told in described.items()}
    weighted = any(told.weighted for told in described.values())
    start = start_of(run.study, site_rows, run.leaf_floor, weighted)
    yield from prepare(run, start)
    _note_exposure(run, start.plan, site_rows)
    yield from grow(run, start.plan, start.plan.all_trees)
    forest = yield from _collect(run, start.plan)
    if start.plan.leaf_floor > 1:
        _note_idle_classes(run, forest)
    return {"joint": forest}
