"""A site's half of `joint`: it moves the common state on, and counts its own rows by it."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from drf_flower.checks import refuse_past, require
from drf_flower.compiled import Array
from drf_flower.federation.fixed_point import count_type
from drf_flower.federation.protocol import Message, Refused
from drf_flower.federation.site_rows import Sampled, SiteRows
from drf_flower.forest.given_samples import with_whole_people
from drf_flower.forest.model import Forest
from drf_flower.forest.residuals import ResidualGrid
from drf_flower.forest.trees import Trees
from drf_flower.limits import MAX_TREES
from drf_flower.methods.joint.building import leaf_cells
from drf_flower.methods.joint.candidates import WHOLE_NODE
from drf_flower.methods.joint.carrier import JointRows
from drf_flower.methods.joint.census import count_census, first_cells
from drf_flower.methods.joint.common import OUT_OF_ORDER, Common
from drf_flower.methods.joint.counting import Frontier, Table
from drf_flower.methods.joint.messages import (
    Build,
    Built,
    CountNodes,
    CountRoots,
    SealLeaves,
    Start,
    Survey,
    digest_of,
)
from drf_flower.methods.joint.sampling import People
from drf_flower.methods.joint.targets import addends_of

Result = TypeVar("Result")


class Progress(msgspec.Struct, eq=False, dict=True):
    """What a site keeps between requests.

    Args:
        common: What all sites know.
        first_row: Where its rows start among all sites' rows, if it was told.
        frontier: Where its rows are in the growing trees.
        without_site: Once they are built, the trees that left this site out.
    """

    common: Common
    first_row: int | None
    frontier: Frontier | None = None
    without_site: Trees | None = None


def _in_common(
    rows: JointRows, request: Message, step: Callable[[Common], Result]
) -> tuple[Progress, Result]:
    """The site's progress, and what `step` makes of the common state in it."""
    progress: Progress | None = rows.progress
    if progress is None:
        raise Refused(OUT_OF_ORDER)
    try:
        return progress, rows.commons.once(request, lambda: step(progress.common))
    except ValueError as error:
        raise Refused(str(error)) from None


def _people(rows: JointRows, progress: Progress) -> People:
    return People(rows, progress.common.plan, progress.first_row)


def answer_start(rows: JointRows, request: Start) -> list[Array]:
    """The part of `rows` in the census, if they can accept the plan in `request`."""
    plan = request.plan
    if rows.progress is not None:
        raise Refused(OUT_OF_ORDER)
    if plan.leaf_floor < rows.policy.leaf_floor:
        raise Refused(f"it wants {rows.policy.leaf_floor} people behind each leaf")
    if plan.weighted and (rows.secret or plan.leaf_floor > 1):
        raise Refused("sample weights could name their rows, so only open sites take them")
    if rows.weights is not None and not plan.weighted:
        raise Refused("the request leaves out its sample weights")
    if plan.left_out and plan.left_out.count(rows.name) != 1:
        raise Refused("the sites to leave out must name it once")
    if plan.few_or_uneven and not rows.may_dominate:
        raise Refused("it does not accept sums among few or uneven sites")
    try:
        refuse_past(MAX_TREES, len(plan.all_trees), "trees")
        plan.tree.check(type(rows.schema.task))
    except ValueError as error:
        raise Refused(str(error)) from None
    rows.progress = progress = Progress(Common(plan), request.first_rows.get(rows.name))
    cells = rows.commons.once(request, lambda: first_cells(plan, rows.schema))
    return count_census(rows, _people(rows, progress), plan, cells)


def answer_survey(rows: JointRows, request: Survey) -> list[Array]:
    """The part of `rows` in the round of the survey that `request` asks for."""

    def step(common: Common) -> Common:
        common = common.surveyed(rows.schema, rows.seed, rows.sealed_total)
        require(common.census and not common.survey_is_done, OUT_OF_ORDER)
        return common

    progress, common = _in_common(rows, request, step)
    assert common.census
    people = _people(rows, progress)
    if 2 * people.count > common.census.n_people and not rows.may_dominate:
        raise Refused(
            "it holds over half of all people, so it and the other sites would learn much of each "
            "other's rows. To accept that, set accept_few_or_uneven_sites in the study, or "
            "without a study plain_sums in its policy"
        )
    progress.common = common
    return common.census.count_survey(rows, people)


def _table(rows: JointRows, progress: Progress, for_leaves: bool) -> Table:
    coding, outline = progress.common.coding, progress.common.outline
    assert coding and outline
    channels, targets = rows.schema.task.node_targets(rows.targets)
    if task_cells := coding.task_cells:
        targets = task_cells.scores[task_cells.places(rows.schema.task, rows.targets)]
    amounts = []
    if for_leaves:
        amounts = coding.leaf_targets.digits(targets) if coding.leaf_targets else []
    elif coding.targets:
        trees = range(outline.first_tree, outline.first_tree + outline.n_trees)
        noise = _people(rows, progress).streams("noise")
        amounts = [coding.targets.search_scores(targets, noise, trees)]
    weights = coding.whole_weights(rows) if outline.plan.weighted else None
    addends = addends_of(len(channels), weights, amounts)
    return Table(rows.binned(coding.bins), coding.lane_bins, channels, addends)


def _search_table(rows: JointRows, progress: Progress) -> Table:
    """It is kept while the same trees grow in the same process."""
    if vars(progress).get("table_of") is not progress.frontier:
        vars(progress).update(table_of=progress.frontier, table=_table(rows, progress, False))
    table: Table = vars(progress)["table"]
    return table


def _with_candidates(rows: JointRows, common: Common) -> Common:
    common.candidates(rows.commons.n_jobs)
    return common


def _count(rows: JointRows, progress: Progress) -> list[Array]:
    outline, slots = progress.common.outline, progress.common.candidates(rows.n_jobs)
    assert outline and progress.frontier
    table = _search_table(rows, progress)
    return progress.frontier.count(table, outline, outline.asked, slots, rows.n_jobs)


def _samples(rows: JointRows, people: People, common: Common, trees: range) -> list[Array]:
    """The rows of each of `trees`. There are none in those that leave the site out."""
    plan, coding = common.plan, common.coding
    assert coding
    usable = coding.class_sizes[rows.schema.task.node_targets(rows.targets).channels] > 0
    # If the rest may not grow by themselves, no site gives those trees a row.
    barred = [
        plan.trees_without(place)
        for place, site in enumerate(plan.left_out)
        if site == rows.name or not coding.can_leave[place]
    ]
    samples = zip(trees, people.samples(trees, usable), strict=True)
    return [
        sample[:0] if any(tree in each for each in barred) else sample for tree, sample in samples
    ]


def _sample_mask(rows: JointRows, progress: Progress) -> Array:
    """Which `rows` each tree of the model grew on, as trees × rows."""
    people, trees = _people(rows, progress), range(progress.common.plan.n_trees)
    mask = np.zeros((len(trees), len(rows.targets)), bool)
    for tree, sample in enumerate(_samples(rows, people, progress.common, trees)):
        mask[tree, sample] = True
    return mask


def answer_roots(rows: JointRows, request: CountRoots) -> list[Array]:
    """Sample `rows` for the trees that `request` starts, and count them at the roots."""

    def step(common: Common) -> Common:
        common = common.settled(rows.schema, rows.seed, rows.sealed_total)
        return _with_candidates(rows, common.started(request, rows.schema))

    progress, common = _in_common(rows, request, step)
    trees = range(request.first_tree, common.next_tree)
    samples = _samples(rows, _people(rows, progress), common, trees)
    progress.common, progress.frontier = common, Frontier.of_samples(samples)
    return _count(rows, progress)


def _move_down(rows: JointRows, progress: Progress, common: Common) -> None:
    before = progress.common.cuts
    assert progress.frontier and common.outline and common.cuts is not None and before is not None
    codes = _search_table(rows, progress).codes
    progress.frontier.split(codes, common.outline, common.cuts[len(before) :])
    progress.common = common


def answer_nodes(rows: JointRows, request: CountNodes) -> list[Array]:
    """Move `rows` down the splits in `request`, and count them at the nodes that are next."""

    def step(common: Common) -> Common:
        return _with_candidates(rows, common.decided(request.decisions, False, rows.commons.n_jobs))

    _move_down(rows, *_in_common(rows, request, step))
    return _count(rows, rows.progress)


def answer_leaves(rows: JointRows, request: SealLeaves) -> list[Array]:
    """Move `rows` down the last splits, in `request`, and sum them by leaf and by class."""

    def step(common: Common) -> tuple[Common, Any, Array]:
        common = common.decided(request.decisions, True, rows.commons.n_jobs)
        assert common.outline and common.coding
        cells = leaf_cells(common.outline, common.coding)
        return common, cells, np.full(len(cells.nodes), WHOLE_NODE)

    progress, (common, cells, slots) = _in_common(rows, request, step)
    _move_down(rows, progress, common)
    frontier, table = progress.frontier, _table(rows, progress, for_leaves=True)
    assert frontier and common.outline and common.coding
    rows.progress = Progress(common, progress.first_row)
    sums = frontier.count(table, common.outline, cells, slots, rows.n_jobs)
    sums.append(frontier.class_totals(table.channels, common.outline))
    if task_cells := common.coding.task_cells:
        places = task_cells.places(rows.schema.task, rows.targets)
        weights = common.coding.whole_weights(rows) if common.plan.weighted else None
        sums.append(frontier.cell_totals(common.outline, places, len(task_cells.cells), weights))
    return sums


def take_trees(rows: JointRows) -> Trees:
    """The trees that `rows` have helped to grow since this was last called, once verified."""
    progress: Progress = rows.progress
    common = progress.common.settled(rows.schema, rows.seed, rows.sealed_total)
    progress.common = replace(common, finished=())
    return _joined(common.finished)


def _joined(parts: tuple[Trees, ...]) -> Trees:
    return parts[0] if len(parts) == 1 else Trees.join(parts)


def _count_residuals(rows: SiteRows, progress: Progress, model: Forest) -> Array:
    in_bag = with_whole_people(_sample_mask(rows, progress), rows.people)
    counted = _people(rows, progress).surveyed
    scored, predictions = model.out_of_bag(rows.values, in_bag | ~counted, rows.n_jobs)
    counts = ResidualGrid(model.trees.leaves.values).count(predictions, rows.targets[scored])
    return counts.astype(count_type(progress.common.plan.total_rows))


def answer_build(rows: SiteRows, request: Build) -> Built:
    """The model's hash and residuals, and its trees too if `request` names the site of `rows`."""

    def step(common: Common) -> tuple[Common, Trees, Forest, bytes]:
        common, plan = common.settled(rows.schema, rows.seed, rows.sealed_total), common.plan
        require(sum(map(len, common.finished)) == len(plan.all_trees), OUT_OF_ORDER)
        grown = _joined(common.finished)
        trees = grown.take(range(plan.n_trees)) if plan.left_out else grown
        model = Forest.averaging(rows.schema, trees)
        return replace(common, finished=()), grown, model, digest_of(trees)

    progress, (common, grown, model, digest) = _in_common(rows, request, step)
    progress.common, rows.built, plan = common, model, common.plan
    assert common.coding
    if plan.left_out and common.coding.can_leave[place := plan.left_out.index(rows.name)]:
        progress.without_site = grown.take(plan.trees_without(place))
    if plan.residuals and model.combiner != "mean":
        raise Refused("only a model of numbers has residuals")
    counts = (_count_residuals(rows, progress, model),) if plan.residuals else ()
    return Built(counts, digest, model.trees if request.sender == rows.name else None)


def sampled(rows: SiteRows) -> Sampled:
    """Which of the model's trees grew on which `rows`, and the trees that left them all out."""
    trees = rows.progress.without_site
    without_site = Forest.averaging(rows.schema, trees) if trees else None
    return Sampled(_sample_mask(rows, rows.progress), without_site)
