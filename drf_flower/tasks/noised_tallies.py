"""Tallies made from a few noised counts, for a model that someone else chose.

Each function below takes one row of each person, and calls `noise` with shares that add up to 1
at most. All else is worked out from what `noise` returns, and from the `Public` facts.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.tasks.class_tally import ClassTally, brier_scores, ranked_classes
from drf_flower.tasks.error_tally import ErrorTally
from drf_flower.tasks.ranking import Groups, Ranking, chance_of
from drf_flower.tasks.tally import Tally

_UNIT = 1024  # the steps into which a person's part of a sum is divided, since noise is whole
# With more classes, or with fewer people in all or in each class, noise drowns the AUC.
_MOST_RANKED_CLASSES, _FEWEST_RANKED_PEOPLE, _FEWEST_RANKED_PER_CLASS = 32, 200, 25
_FINE_BINS_FROM = 1000  # people
_OCTAVES = 2.0 ** np.arange(-7, 3)  # sizes of errors, in units of the spread of the model's leaves


class Noise(NamedTuple):
    """Gaussian noise that costs `rho` in all. `draw` takes counts, their sensitivity and a cost."""

    draw: Callable[[Array, float, float], Array]
    rho: float

    def on_counts(self, counts: Array, share: float, sensitivity: float = 1) -> Array:
        """`counts`, which one person moves by `sensitivity` in L2, noised at this `share`."""
        return self.draw(counts, sensitivity, share * self.rho)

    def on_sum(self, parts: Array, most: float, share: float) -> float:
        """The sum of people's `parts`, each clipped to ± `most`, noised at this `share`."""
        steps = np.rint(np.clip(parts / most, -1, 1) * _UNIT).sum(keepdims=True)
        return float(self.on_counts(steps, share, _UNIT)[0]) * most / _UNIT

    def deviation(self, share: float) -> float:
        """The standard deviation of the noise on a count, at this `share`."""
        return 1 / math.sqrt(2 * share * self.rho)


class Public(NamedTuple):
    """What the coordinator may know beforehand."""

    people: int  # about how many are scored
    classes: Array  # those that the site holds, by index
    leaf_values: Array  # the model's
    empty: Tally  # its task's


def _adding_up(noisy: Array, total: int) -> Array:
    """The whole counts from 0 that add up to `total` and lie nearest to `noisy`."""
    falling = np.sort(noisy)[::-1]
    shift = ((falling.cumsum() - total) / np.arange(1, len(noisy) + 1)).max()
    return np.asarray(np.diff(np.rint(np.maximum(noisy - shift, 0).cumsum()), prepend=0), int)


def _score_histograms(outputs: Array, truth: Array, edges: Array, noise: Noise) -> Array:
    """Noised counts as classes × (outside, inside) × bins. Of two classes, only the second."""
    width = outputs.shape[1]
    ranked = ranked_classes(width)
    n_bins = len(edges) + 1
    cells = ((truth == c) * n_bins + edges.searchsorted(outputs[:, c]) for c in ranked)
    counts = np.array([np.bincount(at, minlength=2 * n_bins) for at in cells])
    # A person is outside all classes but one. Weighting the inside balances the two.
    weights = np.array([[1], [round(math.sqrt(width - 1))]])
    sensitivity = math.sqrt(weights[1, 0] ** 2 + len(ranked) - 1)
    noised = noise.on_counts(counts.reshape(-1, 2, n_bins) * weights, 0.3, sensitivity)
    return np.asarray(noised / weights)


def _rankings(
    outputs: Array, truth: Array, class_rows: Array, public: Public, noise: Noise
) -> list[Ranking]:
    rows, width = public.people, len(class_rows)
    fewest = max(_FEWEST_RANKED_PEOPLE, _FEWEST_RANKED_PER_CLASS * len(public.classes))
    if rows < fewest or not 2 <= width <= _MOST_RANKED_CLASSES:
        return []
    log_odds = np.linspace(-3, 3, 7) if rows < _FINE_BINS_FROM else np.linspace(-5, 5, 17)
    half_bin = (log_odds[1] - log_odds[0]) / 2
    middles = chance_of(np.append(log_odds - half_bin, log_odds[-1] + half_bin)).tolist()
    noised = _score_histograms(outputs, truth, chance_of(log_odds), noise)

    def groups(noisy: Array, total: int) -> Groups:
        counts = _adding_up(noisy, total).tolist()
        return [(middle, 0.0, n) for middle, n in zip(middles, counts, strict=True) if n]

    return [
        Ranking(groups(inside, n), groups(outside, rows - n))
        for (outside, inside), n in zip(noised, class_rows[-len(noised) :], strict=True)
    ]


def _of_classes(
    outputs: Array, truth: Array, rival: Array, public: Public, noise: Noise
) -> tuple[Tally, Tally]:
    rows, width, held = public.people, outputs.shape[1], public.classes
    right, rival_right = outputs.argmax(axis=1) == truth, rival.argmax(axis=1) == truth
    outcomes = noise.on_counts(np.bincount(2 * right + rival_right, minlength=4), 0.3)
    _, lost, won, both = _adding_up(outcomes, rows).tolist()
    correct = won + both
    by_class = np.bincount(2 * truth + right, minlength=2 * width).reshape(width, 2)[held]
    misses, hits = np.zeros((2, width), int)
    noised_misses, noised_hits = noise.on_counts(by_class, 0.15).T
    misses[held] = _adding_up(noised_misses, rows - correct)
    hits[held] = _adding_up(noised_hits, correct)
    confusion = [(at, at, n) for at, n in enumerate(hits.tolist())]
    predicted = nothing = [0] * width
    if width == 2:
        confusion += [(at, 1 - at, n) for at, n in enumerate(misses.tolist())]
        predicted = (hits + misses[::-1]).tolist()
    worst, losses = 1 + (width != 2), brier_scores(outputs, truth)
    loss = rows * worst / 2 + noise.on_sum(losses - worst / 2, worst / 2, 0.1)
    gain = noise.on_sum(brier_scores(rival, truth) - losses, worst, 0.15)
    # Rows differ most where only one forest is right. This errs on the side of a wide interval.
    gain_variance = worst**2 * ((won + lost) / 2 + rows / 50 + noise.deviation(0.15) ** 2)
    bare = replace(
        public.empty,
        rows=rows,
        noise_variance=noise.deviation(0.3) ** 2,
        class_correct=nothing,
        class_predicted=nothing,
    )
    federated = replace(
        bare,
        correct=correct,
        loss=min(max(loss, 0.0), float(worst * rows)),
        gain=(gain, gain * gain / rows + gain_variance),
        class_rows=(hits + misses).tolist(),
        class_correct=hits.tolist(),
        class_predicted=predicted,
        rankings=_rankings(outputs, truth, hits + misses, public, noise),
        confusion=sorted(cell for cell in confusion if cell[2]),
    )
    return federated, replace(bare, correct=lost + both)


def _error_bound(errors: Array, spread: float, noise: Noise) -> float:
    """Where to clip `errors`: a little past the largest size that clearly many people have."""
    octaves = np.minimum((spread * _OCTAVES).searchsorted(errors), len(_OCTAVES) - 1)
    counts = noise.on_counts(np.bincount(octaves, minlength=len(_OCTAVES)), 0.2)
    clear = _OCTAVES[counts > 3 * noise.deviation(0.2)]
    return float(1.4 * spread * (clear[-1] if len(clear) else 1))


def _of_numbers(
    outputs: Array, truth: Array, rival: Array, public: Public, noise: Noise
) -> tuple[Tally, Tally]:
    rows, leaves = public.people, public.leaf_values
    centre, spread = float(leaves.mean()), float(leaves.std()) or 1.0
    errors = np.abs(outputs - truth)
    bound = _error_bound(errors, spread, noise)

    def total(parts: Array, most: float, share: float) -> float:
        """Of `parts` from 0 to `most`. Centring them halves the noise."""
        centred = noise.on_sum(parts - most / 2, most / 2, share)
        return min(max(centred + rows * most / 2, most), rows * most)

    def squares(value: float, variance: float) -> float:
        """The sum of squares at which a sum of this `value` has this `variance`."""
        return value * value / rows + variance

    def tally(row_errors: Array, share: float) -> tuple[ErrorTally, float]:
        loss = total(row_errors**2, bound * bound, share)
        # The first term is what normal errors would give.
        variance = 2 * loss * loss / rows + (noise.deviation(share) * bound * bound / 2) ** 2
        counts = ErrorTally(
            rows=rows,
            loss=loss,
            noise_variance=noise.deviation(share) ** 2,
            loss_squares=squares(loss, variance),
            absolute_error=min(total(row_errors, bound, 0.05), math.sqrt(loss * rows)),
            truth_mean=centre + shift,
            truth_spread=truth_spread,
        )
        return counts, variance

    shift = noise.on_sum(truth - centre, 3 * spread, 0.1) / rows
    truth_spread = total((truth - centre - shift) ** 2, (3 * spread) ** 2, 0.15)
    (federated, variance), (alone, rival_variance) = (
        tally(errors, 0.3),
        tally(np.abs(rival - truth), 0.15),
    )
    gain = alone.loss - federated.loss
    return replace(federated, gain=(gain, squares(gain, variance + rival_variance))), alone


# By the type of a task's tally. Each takes a model's outputs, the truth, a rival's outputs, the
# Public facts and the Noise, and returns the tallies of the model and of the rival.
NOISED_TALLIES: dict[type[Tally], Callable[..., tuple[Tally, Tally]]] = {
    ClassTally: _of_classes,
    ErrorTally: _of_numbers,
}
