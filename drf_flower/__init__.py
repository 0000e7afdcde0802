"""One random forest across sites that cannot pool their rows."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from drf_flower.federation.policy import SitePolicy
    from drf_flower.forest.estimators import (
        RandomForestClassifier,
        RandomForestRegressor,
        from_sklearn,
        load,
    )
    from drf_flower.forest.survival_estimator import RandomSurvivalForest
    from drf_flower.local import federate
    from drf_flower.schema import Schema
    from drf_flower.study import Study

__all__ = [
    "RandomForestClassifier",
    "RandomForestRegressor",
    "RandomSurvivalForest",
    "Schema",
    "SitePolicy",
    "Study",
    "federate",
    "from_sklearn",
    "load",
]

_HOMES = {
    "RandomSurvivalForest": "forest.survival_estimator",
    "Schema": "schema",
    "SitePolicy": "federation.policy",
    "Study": "study",
    "federate": "local",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line and sites start without scikit-learn.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _HOMES.get(name, "forest.estimators")
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    return __all__
