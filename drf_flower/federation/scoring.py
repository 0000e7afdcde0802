"""How the final model does on a site's test rows, and how much of that may leave the site."""

from typing import Any, NamedTuple

from drf_flower.federation.protocol import Evaluation, Finish
from drf_flower.federation.site_rows import SiteRows


class Scores(NamedTuple):
    """A site's evaluation of the final model. Either part is None if it has too few rows."""

    exact: Evaluation[Any] | None = None  # never leaves the site
    sent: Evaluation[Any] | None = None


def evaluate(rows: SiteRows, request: Finish, built_here: bool) -> Scores:
    """Score the `request`'s model on the test `rows`, beside a forest of the site's own.

    `built_here` says that the sites of a study built the model, so the coordinator did not pick it.
    """
    assert request.alone
    values, truth = rows.values[rows.test_rows], rows.targets[rows.test_rows]
    if len(truth) < rows.policy.leaf_floor:
        return Scores()
    alone = rows.grow(*request.alone, rows.training_rows).outputs(values, rows.n_jobs)
    tally, together = rows.schema.task.tally, request.forest.outputs(values, rows.n_jobs)
    exact, sent = (
        Evaluation(tally(together, truth, floor, rival=alone), tally(alone, truth, floor))
        for floor in (1, rows.policy.leaf_floor)
    )
    return Scores(exact, sent)
