"""The strategies for Flower's classic API. `strategies.message` has them for the Message API."""

from drf_flower.strategies.classic import ForestStrategy as ForestStrategy


class PerClientAccuracy(ForestStrategy):
    """Keeps each site's best trees by accuracy."""

    methods = "rf_s_dts_a"


class PerClientWeightedAccuracy(ForestStrategy):
    """Keeps each site's best trees by accuracy × mean recall."""

    methods = "rf_s_dts_wa"


class GlobalAccuracy(ForestStrategy):
    """Keeps the best trees of all sites by accuracy on `validation`."""

    methods = "rf_s_dts_a_all"


class GlobalWeightedAccuracy(ForestStrategy):
    """Keeps the best trees of all sites by accuracy × mean recall on `validation`."""

    methods = "rf_s_dts_wa_all"


class RefitForest(ForestStrategy):
    """Merges all trees, then sets their leaves from the rows of all sites."""

    methods = "refit"


class JointForest(ForestStrategy):
    """Grows all trees together, as if the rows were pooled."""

    methods = "joint"


class PrivateForest(ForestStrategy):
    """Fits shared trees to noisy sums, with differential privacy at `epsilon` and `delta`."""

    methods = "private"
