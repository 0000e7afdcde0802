"""The requests of `refit`, beside the one for trees that it shares with the merges."""

from drf_flower.federation.fixed_point import Scale
from drf_flower.federation.protocol import Count, Summed
from drf_flower.forest.trees import Trees
from drf_flower.packet import Floats

CALIBRATION_UNIT = 2.0**20  # calibration sums travel as whole multiples of its inverse


class SumLeaves(Summed, frozen=True):
    """Asks for a site's sums in every leaf of `trees`.

    Args:
        trees: The splits alone.
        total_rows: Of all sites, which bounds the counts.
        scale: On which targets are summed.
    """

    trees: Trees
    total_rows: Count
    scale: Scale


class Calibrate(Summed, frozen=True):
    """Asks how the refitted forest does on rows that shaped no tree.

    Args:
        trees: Their leaves hold the pooled sums.
        total_rows: As in SumLeaves.
        prior: The pooled share of each class, or a single 1.
        scale: As in SumLeaves.
    """

    trees: Trees
    total_rows: Count
    prior: Floats
    scale: Scale
