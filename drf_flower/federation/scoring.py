"""How the final model does on a site's test rows, and how much of that may leave the site."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.federation.guarded_trees import GuardedGrower
from drf_flower.federation.protocol import Evaluation, Finish, Refused
from drf_flower.federation.site_rows import SiteRows
from drf_flower.packet import pack
from drf_flower.privacy.noise import gaussian
from drf_flower.tasks.noised_tallies import NOISED_TALLIES, Noise, Public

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


def _tallies(rows: SiteRows, together: Array, alone: Array, truth: Array, floor: int) -> Any:
    tally = rows.schema.task.tally
    return tally(together, truth, floor, rival=alone), tally(alone, truth, floor)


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
    public = Public(people, held, leaves if len(leaves) else np.zeros(1))

    def draw() -> str:
        noise = Noise(gaussian, EVALUATION_RHO)
        tallies = NOISED_TALLIES[tally_type](together, truth, alone, public, noise)
        return msgspec.json.encode(Evaluation(*tallies)).decode()

    # The question is the model, never its outputs: that two models get one answer would show
    # that no row lies where they differ.
    model = pack(replace(request, forest=replace(forest, federation=None, grown_with=None)))
    question = guard.digest(model.header, *model.arrays, guard.values, guard.targets)
    answer = guard.allowance.evaluation(question, draw)
    return msgspec.json.decode(answer, type=Evaluation[tally_type])


def evaluate(rows: SiteRows, request: Finish, built_here: bool) -> Scores:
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
    values, truth = rows.values[test], rows.targets[test]
    rival = rows.grow(n_trees, settings, rows.training_rows, leaving=False)
    together, alone = (each.outputs(values, rows.n_jobs) for each in (forest, rival))
    exact = Evaluation(*_tallies(rows, together, alone, truth, 1))
    if not guard:
        return Scores(exact, exact)
    together, alone, truth = (part[counted[test]] for part in (together, alone, truth))
    if built_here:
        tallies = _tallies(rows, together, alone, truth, floor)
        return Scores(exact, Evaluation(*(tally.rounded() for tally in tallies)))
    try:
        return Scores(exact, _noised(guard, request, together, alone, truth, held))
    except Refused as refusal:
        return Scores(exact, reason=str(refusal))
