"""The study of class imbalance: a grid of µ_data × µ_partition, whoever trains its cells."""

from collections.abc import Callable, Sequence

from drf_flower.report.imbalance import Cell
from drf_flower.tasks.tally import Tally

# From (µ_data, µ_partition) to the tallies of the global forest and of each site's own.
ScoreCell = Callable[[float, float], tuple[Tally, Sequence[Tally]]]


def walk_grid(
    mu_data: Sequence[float], mu_partition: Sequence[float], score_cell: ScoreCell
) -> list[Cell]:
    """Every cell of the grid. The partition varies fastest, so a caller can keep its rows.

    Args:
        mu_data: How uneven the classes are in the data; infinity is even.
        mu_partition: How unevenly they are dealt out to the sites.
        score_cell: Trains one cell, and scores all its forests on the same test rows.
    """
    return [
        Cell.of(data, partition, *score_cell(data, partition))
        for data in mu_data
        for partition in mu_partition
    ]
