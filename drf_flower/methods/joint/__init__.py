"""`joint`: all trees grow together, one level a round, from histograms summed over the sites."""

from drf_flower.federation.method import Method
from drf_flower.methods.joint import binning, coordinator, site
from drf_flower.methods.joint.messages import CountValues, Histograms
from drf_flower.study import Study


def _check(study: Study) -> None:
    if study.tree.class_weight is not None:
        raise ValueError("joint does not take class_weight")


METHOD = Method(
    name="joint",
    summary="trees grown together from all sites' sums",
    discloses="The coordinator gets pooled histograms at nodes of its own choice. From those it "
    "can rebuild the pooled rows to bin precision.",
    train=coordinator.train,
    rounds=coordinator.rounds,
    answers={CountValues: binning.count_values, Histograms: site.answer_histograms},
    progress_type=site.Frontier,
    check=_check,
)
