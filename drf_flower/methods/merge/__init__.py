"""The four policies and `all`: sites grow their own trees, and the best of them are merged."""

import msgspec

from drf_flower.federation.method import Method, NoSettings
from drf_flower.methods.merge import coordinator, site
from drf_flower.methods.merge.coordinator import POLICIES, KeptTrees
from drf_flower.methods.merge.messages import Grow
from drf_flower.study import Study

_SUMMARIES = {
    "rf_s_dts_a": "each site's most accurate trees",
    "rf_s_dts_wa": "each site's best trees, by accuracy weighted by recall",
    "rf_s_dts_a_all": "the most accurate trees, from whichever site",
    "rf_s_dts_wa_all": "the best trees from whichever site, by accuracy weighted by recall",
    "all": "every tree of every site",
}


def _check(study: Study) -> None:
    for name in study.methods:
        if name in POLICIES and not POLICIES[name].per_site and study.validation is None:
            raise ValueError(
                f"{name} needs validation=(X, y): scores on different sites' rows do not compare"
            )
    if study.privacy:
        for name in msgspec.to_builtins(study.tree).keys() - {"max_depth"}:
            raise ValueError(f"a private forest shapes its own trees, so it does not take {name}")


def _is_in_study(study: Study, step: int, request: Grow) -> bool:
    return step == 0 and request.same_as(coordinator.request_for(study))


METHODS = tuple(
    Method(
        name=name,
        summary=summary,
        discloses="The coordinator gets each site's trees: their thresholds and their leaves.",
        sends="Decision trees grown on your rows, and how well each does on rows held back.",
        train=coordinator.train,
        rounds=lambda study: 1,
        answers={Grow: site.grow},
        private_answers={Grow: site.grow_privately},
        settings_type=KeptTrees if name in POLICIES else NoSettings,
        check=_check,
        is_in_study=_is_in_study,
        votes=True,
    )
    for name, summary in _SUMMARIES.items()
)
