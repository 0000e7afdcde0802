"""`refit`: merge all sites' trees, then set every leaf from the rows of all sites.

The sites send trees, then their sums in every leaf of every tree. Unless the coordinator has
validation rows, a last round measures how the refitted forest should be calibrated.
"""

from drf_flower.checks import require
from drf_flower.federation.method import Method
from drf_flower.methods.merge.messages import Grow
from drf_flower.methods.refit import coordinator, site
from drf_flower.methods.refit.messages import Calibrate, SumLeaves
from drf_flower.study import Study


def _is_in_study(study: Study, step: int, request: Grow | SumLeaves | Calibrate) -> bool:
    # The site cannot tell the others' trees from made-up ones, so `refit` trusts the coordinator.
    if isinstance(request, Grow):
        return step == 0 and request.same_as(coordinator.request_for(study))
    if isinstance(request, SumLeaves):
        return 1 <= step <= coordinator.MOST_SUM_ROUNDS
    return 2 <= step <= coordinator.MOST_SUM_ROUNDS + 1


def _check(study: Study) -> None:
    require(study.task.name != "survival", "refit is not for survival: use joint, or a merge")


METHOD = Method(
    name="refit",
    summary="the sites' trees, with leaves set from all sites' sums",
    discloses="The coordinator gets each site's trees, and the pooled counts in leaves of its own "
    "choice. From those it can rebuild the pooled rows to bin precision.",
    sends="Decision trees grown on your rows, and masked counts of your rows in all sites' trees.",
    discloses_to_sites="The other sites get all trees with their pooled counts, from which each "
    "can subtract its own.",
    train=coordinator.train,
    rounds=lambda study: 2 + (study.validation is None),
    answers={Grow: site.grow, SumLeaves: site.sum_leaves, Calibrate: site.sum_calibration},
    check=_check,
    is_in_study=_is_in_study,
)
