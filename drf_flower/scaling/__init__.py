"""One forest across MPI ranks: `python -m drf_flower.scaling`, or `fit_forest` in a script."""

from drf_flower.scaling.distributed import DistributedForest
from drf_flower.scaling.library import fit_forest

__all__ = ["DistributedForest", "fit_forest"]
