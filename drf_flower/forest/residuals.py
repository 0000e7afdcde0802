"""How far off a regression forest's predictions are, from which prediction intervals follow.

Errors often grow with the prediction, so predictions are cut into a few *bands*, each with its own
quantiles. Residuals are first counted on a grid that follows from the forest alone. Sites can then
add up their counts in a secure sum, and no residual is stored.
"""

import msgspec
import numpy as np

from drf_flower.checks import require, within
from drf_flower.compiled import Array
from drf_flower.packet import Floats
from drf_flower.tasks.rounding import merged_starts

_MOST_BANDS = 8
_BAND_ROWS = 500  # enough to place a band's outer quantiles
_GRID_LEAVES = 4096  # about as many are looked at to lay the grid
# Either way from 0, in units of the leaves' spread: four steps in each doubling.
_SIZES = np.ldexp([[1.0, 1.25, 1.5, 1.75]], np.arange(-20, 20)[:, None]).ravel()
_STEPS = np.concatenate([-_SIZES[::-1], _SIZES])
_TAILS = np.array([0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2])
_LEVELS = np.concatenate([_TAILS, np.arange(5, 16) / 20, 1 - _TAILS[::-1]])


class Residuals(msgspec.Struct, frozen=True, eq=False, forbid_unknown_fields=True):
    """Quantiles of the target less the prediction.

    Args:
        edges: The predictions at which one band ends and the next begins.
        levels: The quantiles' levels, ascending.
        quantiles: Bands × levels, flattened.
    """

    edges: Floats
    levels: Floats
    quantiles: Floats

    def check(self) -> None:
        """Raise ValueError unless intervals can be read off this table."""
        fits = len(self.quantiles) == (len(self.edges) + 1) * len(self.levels) > 0
        finite = within(self.quantiles, -1e200, 1e200) and within(self.edges, -1e200, 1e200)
        require(fits and finite and within(self.levels, 0, 1), "the residuals are malformed")

    def interval(self, predictions: Array, coverage: float) -> tuple[Array, Array]:
        """Bounds around `predictions` that hold this share, the `coverage`, of their targets."""
        require(0 < coverage < 1, f"coverage must be a share such as 0.9, not {coverage!r}")
        most = 1 - 2 * self.levels[0]
        fault = f"this model's residuals are too few for a coverage above {most:.3g}"
        require(coverage <= most + 1e-9, fault)
        levels, bands = (
            [(1 - coverage) / 2, (1 + coverage) / 2],
            self.edges.searchsorted(predictions),
        )
        table = self.quantiles.reshape(-1, len(self.levels))
        low, high = np.array([np.interp(levels, self.levels, band) for band in table]).T
        return predictions + low[bands], predictions + high[bands]


class ResidualGrid:
    """Where the residuals of a forest with these `leaf_values` are counted."""

    size = _MOST_BANDS * (len(_STEPS) - 1)

    def __init__(self, leaf_values: Array) -> None:
        sample = np.sort(leaf_values[:: len(leaf_values) // _GRID_LEAVES + 1])
        sample = sample if len(sample) else np.zeros(1)
        self._edges = sample[np.arange(1, _MOST_BANDS) * len(sample) // _MOST_BANDS]
        spread = self._edges[-1] - self._edges[0] or np.ptp(sample) or abs(sample[0]) or 1.0
        self._steps = _STEPS * spread

    def count(self, predictions: Array, targets: Array) -> Array:
        """How many rows, with these `predictions` and `targets`, fall in each of `size` cells."""
        steps = self._steps[1:-1].searchsorted(targets - predictions)
        cells = self._edges.searchsorted(predictions) * (len(self._steps) - 1) + steps
        return np.bincount(cells, minlength=self.size)

    def residuals(self, counts: Array, floor: int = 1) -> Residuals | None:
        """The table for these `counts`, if any. `floor` rows lie beyond each quantile."""
        by_band = counts.reshape(_MOST_BANDS, -1).astype(np.int64)
        starts = merged_starts(by_band.sum(axis=1), _BAND_ROWS)
        by_band = np.add.reduceat(by_band, starts)
        fewest = by_band.sum(axis=1).min()
        levels = _LEVELS[np.minimum(_LEVELS, 1 - _LEVELS) * (fewest + 1) >= floor - 1e-9]
        if len(levels) < 3:
            return None
        quantiles = [self._quantiles(band, levels) for band in by_band]
        return Residuals(self._edges[np.array(starts[1:], int) - 1], levels, np.ravel(quantiles))

    def _quantiles(self, counts: Array, levels: Array) -> Array:
        """A cell's rows count as spread evenly over it."""
        through = counts.cumsum()
        ranks = (levels * (through[-1] + 1) - 0.5).clip(0.5, through[-1] - 0.5)
        cells = through.searchsorted(ranks)
        unused = (through[cells] - ranks) / counts[cells]
        return np.asarray(self._steps[cells + 1] - unused * np.diff(self._steps)[cells])
