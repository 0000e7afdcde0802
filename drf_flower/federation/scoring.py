"""How the final model does on a site's rows, and how much of that may leave the site."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from drf_flower.cohort import Cohort
from drf_flower.compiled import Array
from drf_flower.federation.guarded_trees import GuardedGrower
from drf_flower.federation.people import cohort_of
from drf_flower.federation.protocol import Evaluation, Finish, Refused
from drf_flower.federation.site_rows import Sampled, SiteRows
from drf_flower.forest.explain import mean_absolute_shap
from drf_flower.forest.given_samples import grow_on_samples, with_whole_people
from drf_flower.forest.model import Forest
from drf_flower.packet import pack
from drf_flower.privacy.noise import gaussian
from drf_flower.tasks.noised_tallies import NOISED_TALLIES, Noise, Public
from drf_flower.tasks.rounding import to_digits

# The cost of one noised evaluation in zCDP. It moves the count of right answers by about 6 people.
EVALUATION_RHO = 0.05
# These bound the work and the reply for any model.
_MOST_FOREIGN_CLASSES = 500
_MOST_TREES = 100_000
_TOO_FEW = "it has too few test rows"


class Scores(NamedTuple):
    """A site's evaluation of the final model. Where a part is None, `reason` says why."""

    exact: Evaluation[Any] | None = None  # never leaves the site
    sent: Evaluation[Any] | None = None
    reason: str = ""


def _noised(
    guard: GuardedGrower, request: Finish, together: Array, alone: Array, truth: Array, held: Array
) -> Evaluation[Any]:
    """From one row of each person, all of the classes `held`. It costs one evaluation."""
    forest = request.forest
    tally_type: Any = forest.schema.task.tally_type
    if tally_type not in NOISED_TALLIES:
        raise Refused(f"it has no noised scores for {forest.schema.task_name}")
    leaves = np.zeros(1) if forest.has_shares else forest.trees.leaves.values
    people = max(1, round(len(truth) / guard.floor)) * guard.floor
    empty = forest.schema.task.empty_tally()
    public = Public(people, held, leaves if len(leaves) else np.zeros(1), empty)

    def draw() -> str:
        noise = Noise(gaussian, EVALUATION_RHO)
        tallies = NOISED_TALLIES[tally_type](together, truth, alone, public, noise)
        return msgspec.json.encode(Evaluation(*tallies)).decode()

    # The question is the model, never its outputs: that two models get one answer would show
    # that no row lies where they differ.
    model = pack(replace(request, forest=forest.without_records()))
    question = guard.digest(model.header, *model.arrays, guard.values, guard.targets)
    answer = guard.allowance.evaluation(question, draw)
    return msgspec.json.decode(answer, type=Evaluation[tally_type])


class _Outputs(NamedTuple):
    """What forests say of the `rows` in a mask."""

    rows: Array
    together: Array
    alone: Array | None


def _tally(rows: SiteRows, scored: Array, outputs: Array, floor: int, rival: Any = None) -> Any:
    """Of the `outputs` for the rows in the mask `scored`. Under a floor, one row a person."""
    task, people = rows.schema.task, rows.people
    if floor > 1 and rows.guard:
        counted = rows.guard.one_row_each(scored)
        kept = counted[scored]
        other = None if rival is None else rival[kept]
        return task.tally(outputs[kept], rows.targets[counted], floor, other)
    people = None if people is None else people[scored]
    return task.tally(outputs, rows.targets[scored], rival=rival, people=people)


def _cohort(rows: SiteRows, floor: int) -> Cohort | None:
    seed = rows.guard.row_seed if rows.guard else 0
    return cohort_of(rows.schema, rows.values, rows.targets, rows.people, floor, seed)


def _rounded_importances(rows: SiteRows, importances: list[float]) -> list[float]:
    """A column counts for nothing where its importance would show that a few people stand out."""
    assert rows.guard
    values = rows.values[rows.guard.one_row_each(np.ones(len(rows.values), bool))]
    commonest = (np.unique(column, return_counts=True)[1].max() for column in values.T)
    return [
        to_digits(importance) * bool(len(values) - n_alike >= rows.guard.floor)
        for importance, n_alike in zip(importances, commonest, strict=True)
    ]


def _scores(
    rows: SiteRows, forest: Forest, found: _Outputs, unseen: Forest | None = None
) -> Scores:
    """The exact evaluation, and beside it the rounded one that a guarded site may send."""
    usable = rows.schema.task.usable(rows.targets)
    as_unseen = unseen.outputs(rows.values[usable], rows.n_jobs) if unseen else None
    seed = rows.secret_seed("importances")
    importances = mean_absolute_shap(forest, rows.values, seed, rows.n_jobs).tolist()

    def evaluation(floor: int, importances: list[float]) -> Evaluation[Any]:
        return Evaluation(
            _tally(rows, found.rows, found.together, floor, found.alone),
            None if found.alone is None else _tally(rows, found.rows, found.alone, floor),
            None if as_unseen is None else _tally(rows, usable, as_unseen, floor),
            _cohort(rows, floor),
            importances,
        )

    exact = evaluation(1, importances)
    if not rows.guard:
        return Scores(exact, exact)
    sent = evaluation(rows.guard.floor, _rounded_importances(rows, importances))
    if sent.own and (gain := sent.federated.gain):  # so that the three rounded figures agree
        sent = replace(sent, own=replace(sent.own, loss=max(sent.federated.loss + gain[0], 0.0)))
    return Scores(exact, sent) if sent.federated.rows else Scores(exact, reason=_TOO_FEW)


def score_out_of_bag(rows: SiteRows, request: Finish, sampled: Sampled) -> Scores:
    """Score the `request`'s model on all `rows`, each by the trees that `sampled` says lack it.

    The site's own forest grows on the same samples, so that the two are on equal terms.
    """
    assert request.alone
    schema, samples, floor = rows.schema, sampled.samples, rows.policy.leaf_floor
    in_bag = with_whole_people(samples, rows.people) | ~schema.task.usable(rows.targets)
    scored, together = request.forest.out_of_bag(rows.values, in_bag, rows.n_jobs)
    if not scored.any():
        return Scores(reason=_TOO_FEW)
    alone = None
    if samples.any(axis=1).all():
        settings = request.alone[1].with_floor(floor, len(rows.values))
        table = schema, rows.values, rows.targets
        own = grow_on_samples(*table, samples, settings, rows.seed, rows.n_jobs)
        alone = own.out_of_bag(rows.values, in_bag, rows.n_jobs)[1]
    return _scores(rows, request.forest, _Outputs(scored, together, alone), sampled.without_site)


def score_held_out(rows: SiteRows, request: Finish, built_here: bool) -> Scores:
    """Score the `request`'s model on the test `rows`, beside a forest of the site's own.

    `built_here` says that the sites of a study built the model, so the coordinator did not pick it.
    """
    assert request.alone
    forest, (n_trees, settings), guard = request.forest, request.alone, rows.guard
    test, floor = rows.test_rows, rows.policy.leaf_floor
    counted, held = test, np.zeros(1, int)
    if guard:
        if rows.schema.task.statistic == "counts":
            held = guard.common_classes(np.ones(len(test), bool))
            counted = test if built_here else test & np.isin(rows.targets, held)
        if rows.schema.width > len(held) + _MOST_FOREIGN_CLASSES or len(forest.trees) > _MOST_TREES:
            return Scores(reason="the model has more classes or trees than it scores")
        counted, n_trees = guard.one_row_each(counted), min(n_trees, rows.policy.max_trees)
    if np.count_nonzero(counted) < floor:
        return Scores(reason=_TOO_FEW)
    rival = rows.grow(n_trees, settings, rows.training_rows, leaving=False)
    together, alone = (each.outputs(rows.values[test], rows.n_jobs) for each in (forest, rival))
    if built_here:
        return _scores(rows, forest, _Outputs(test, together, alone))
    exact = Evaluation(_tally(rows, test, together, 1, alone), _tally(rows, test, alone, 1))
    if not guard:
        return Scores(exact, exact)
    together, alone = together[counted[test]], alone[counted[test]]
    try:
        sent = _noised(guard, request, together, alone, rows.targets[counted], held)
    except Refused as refusal:
        return Scores(exact, reason=str(refusal))
    if guard.in_study:  # the study chose the columns, so their summary answers no one's question
        exact, sent = (
            replace(exact, cohort=_cohort(rows, 1)),
            replace(sent, cohort=_cohort(rows, floor)),
        )
    return Scores(exact, sent)
