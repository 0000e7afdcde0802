"""The counts behind a classifier's metrics, with small groups withheld."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any, Self

import msgspec
import numpy as np

from drf_flower.compiled import Array
from drf_flower.tasks.tally import Estimate, Tally, require_part, sum_and_squares, total_of

CALIBRATION_BINS = 10
# Scores are ranked on a log-odds grid, which stays fine near 0 where rare classes score.
SCORE_BINS = 481
_SCORE_EDGES = 1 / (1 + np.exp(-np.linspace(-12, 12, SCORE_BINS - 1)))
_Z = 1.959964  # the normal quantile of a 95% interval

Histogram = list[tuple[int, int]]


class Ranking(msgspec.Struct, frozen=True, array_like=True):
    """How one class's probability ranks the rows, from which its AUC follows.

    Args:
        inside: (score bin, rows) for the rows of the class.
        outside: The same for all other rows.
        ordered_pairs: The pairs of a row inside and one outside in which the first scores higher.
    """

    inside: Histogram
    outside: Histogram
    ordered_pairs: float


class ClassTally(Tally, frozen=True, kw_only=True):
    """Counts of right and wrong predictions. A row's gain is 1, 0 or -1, by who was right.

    Totals over a group that meets the floor stay exact, so a class of 20 rows may show that 18
    were right.

    Args:
        correct: The rows that were predicted right.
        class_rows: By class, its rows; 0 where withheld.
        class_correct: By class, its rows that were predicted right.
        class_predicted: By class, the rows that were predicted to be of it.
        rankings: By class. There are none if a class is withheld.
        confusion: (true class, predicted class, rows).
        calibration: (rows, the sum of their probabilities, rows where the prediction came true).
    """

    headline_metric = "accuracy"
    second_metric = "auc"
    output_dimensions = 2

    correct: int
    class_rows: list[int]
    class_correct: list[int]
    class_predicted: list[int]
    rankings: list[Ranking]
    confusion: list[tuple[int, int, int]]
    calibration: list[tuple[int, float, int]]

    @property
    def complete(self) -> bool:
        """Whether no class was withheld."""
        return sum(self.class_rows) == self.rows

    @classmethod
    def _count(cls, outputs: Array, truth: Array, floor: int, rival: Array | None) -> Self:
        rows, n_classes = outputs.shape
        if not np.isin(truth, np.arange(n_classes)).all():
            raise ValueError(f"truth must hold class indices from 0 to {n_classes - 1}")
        truth, predicted = truth.astype(np.intp), outputs.argmax(axis=1)
        right = predicted == truth
        class_rows = _withhold(np.bincount(truth, minlength=n_classes), floor)
        shown = class_rows[truth] > 0
        cells, counts = np.unique((truth * n_classes + predicted)[shown], return_counts=True)
        binary = n_classes == 2
        claimed, came_true = (outputs[:, 1], truth) if binary else (outputs.max(axis=1), right)
        on_truth = outputs[np.arange(rows), truth]
        gains = None if rival is None else right.astype(int) - (rival.argmax(axis=1) == truth)
        ranked = range(n_classes if shown.all() else 0)
        return cls(
            rows=rows,
            loss=max(0.0, float(np.einsum("ij,ij", outputs, outputs) - 2 * on_truth.sum() + rows)),
            gain=None if gains is None else sum_and_squares(gains),
            correct=int(right.sum()),
            class_rows=class_rows.tolist(),
            class_correct=np.bincount(truth[right & shown], minlength=n_classes).tolist(),
            class_predicted=_withhold(np.bincount(predicted, minlength=n_classes), floor).tolist(),
            rankings=[_rank(outputs[:, label], truth == label, floor) for label in ranked],
            confusion=[
                (int(cell // n_classes), int(cell % n_classes), int(count))
                for cell, count in zip(cells, counts, strict=True)
                if count >= floor
            ],
            calibration=_calibrate(np.ones(rows), claimed, came_true, floor),
        )

    @classmethod
    def _combined_fields(cls, parts: Sequence[Self]) -> dict[str, Any]:
        if len({len(part.class_rows) for part in parts}) != 1:
            raise ValueError("combining needs tallies that all have the same classes")
        cells: Counter[tuple[int, int]] = Counter()
        for true, predicted, count in chain.from_iterable(part.confusion for part in parts):
            cells[true, predicted] += count
        groups = np.array([group for part in parts for group in part.calibration]).reshape(-1, 3)
        summed = ("correct", "class_rows", "class_correct", "class_predicted")
        return {
            "rankings": list(map(_join, zip(*(part.rankings for part in parts), strict=False))),
            "confusion": [(*cell, count) for cell, count in sorted(cells.items())],
            "calibration": _calibrate(groups[:, 0], groups[:, 1], groups[:, 2], floor=1),
            **{name: total_of(parts, name) for name in summed},
        }

    def rounded(self) -> Self:
        calibration = [(n, float(round(total)), hits) for n, total, hits in self.calibration]
        return msgspec.structs.replace(self, loss=float(round(self.loss)), calibration=calibration)

    def check(self, width: int) -> None:
        def fit(counts: Sequence[int]) -> bool:
            return min(counts, default=0) >= 0 and sum(counts) <= self.rows

        require_part(0 <= self.correct <= self.rows, "row count")
        self._check_shared(most_loss=2.001 * min(self.rows, 2**63), most_gain_squares=self.rows)
        per_class = (self.class_rows, self.class_correct, self.class_predicted)
        require_part(all(len(c) == width and fit(c) for c in per_class), "class counts")
        require_part(all(map(int.__le__, self.class_correct, self.class_rows)), "class counts")
        require_part(
            all(0 <= true < width and 0 <= said < width and n for true, said, n in self.confusion)
            and fit([n for _, _, n in self.confusion]),
            "confusion matrix",
        )
        require_part(
            all(n and 0 <= p <= 1.001 * n and 0 <= hits <= n for n, p, hits in self.calibration)
            and fit([n for n, _, _ in self.calibration]),
            "calibration",
        )
        ranked = self.complete and (self.rankings or not self.noise_variance)
        require_part(len(self.rankings) == (width if ranked else 0), "rankings")
        for ranking, inside in zip(self.rankings, self.class_rows, strict=False):
            outside = self.rows - inside
            require_part(0 <= ranking.ordered_pairs <= inside * outside, "rankings")
            for bins, rows in ((ranking.inside, inside), (ranking.outside, outside)):
                require_part(all(0 <= at < SCORE_BINS and n > 0 for at, n in bins), "rankings")
                require_part(sum(n for _, n in bins) == rows, "rankings")

    def metrics(self) -> dict[str, float]:
        """As Tally.metrics.

        With over two classes, AUC is the mean of one class against the rest and the Brier score
        runs from 0 to 2, as in scikit-learn.
        """
        if not (rows := self.rows):
            return {}
        metrics = {"accuracy": self.correct / rows}
        classes = list(zip(self.class_rows, self.class_correct, self.class_predicted, strict=True))
        if self.complete:
            metrics["balanced_accuracy"] = fmean(right / n for n, right, _ in classes if n)
        if self.complete and sum(self.class_predicted) == rows:
            metrics["macro_f1"] = fmean(
                2 * hit / (n + said) for n, hit, said in classes if n + said
            )
            chance = sum(n * said for n, _, said in classes)
            if chance < rows**2:
                metrics["kappa"] = (self.correct * rows - chance) / (rows**2 - chance)
        ranked = zip(self.rankings, self.class_rows, strict=False)
        if areas := [r.ordered_pairs / (n * (rows - n)) for r, n in ranked if 0 < n < rows]:
            metrics["auc"] = fmean(areas)
        if self.complete or not self.noise_variance:  # a site's own forest has no noised loss
            metrics["brier"] = self.loss / rows / (2 if len(classes) == 2 else 1)
        return metrics

    @classmethod
    def best(cls, tallies: Mapping[str, Self]) -> str:
        """Of the `tallies` within a standard error of the best accuracy, that of least loss.

        A few rows more are chance, and flatter a policy that ranked its trees on them. Loss alone
        would prefer a well calibrated forest to one that is clearly right more often.
        """
        top = max(tallies.values(), key=lambda tally: tally.correct)
        enough = top.correct - math.sqrt(top.correct * (1 - top.correct / top.rows))
        return super().best({name: t for name, t in tallies.items() if t.correct >= enough})

    def recalls(self) -> dict[int, Estimate]:
        """The recall of each class that has reported rows, by class index."""
        pairs = enumerate(zip(self.class_correct, self.class_rows, strict=True))
        return {label: proportion(right, rows) for label, (right, rows) in pairs if rows}

    def headline(self) -> Estimate | None:
        if not self.rows:
            return None
        exact, noise = proportion(self.correct, self.rows), _Z * math.sqrt(self.noise_variance)
        if not noise:
            return exact
        margin = math.hypot((exact.high - exact.low) / 2, noise / self.rows)
        return Estimate(exact.value, max(exact.value - margin, 0), min(exact.value + margin, 1))

    def paired_gain(self) -> Estimate | None:
        if self.gain is None or self.rows < 2:
            return None
        total, squares = self.gain
        # Agresti and Min's half row in each cell keeps the interval open when the models agree.
        rows = self.rows + 2
        margin = _Z * math.sqrt(max(squares - total**2 / rows, 0) + 1 + 2 * self.noise_variance)
        value = total / self.rows
        low, high = (total - margin) / rows, (total + margin) / rows
        return Estimate(value, max(min(low, value), -1), min(max(high, value), 1))


def proportion(hits: int, rows: int) -> Estimate:
    """The share of `hits` among `rows`, with Wilson's interval."""
    centre = (hits + _Z**2 / 2) / (rows + _Z**2)
    margin = _Z * math.sqrt(hits * (rows - hits) / rows + _Z**2 / 4) / (rows + _Z**2)
    return Estimate(hits / rows, max(centre - margin, 0), min(centre + margin, 1))


def score_bin(scores: Array) -> Array:
    """The bin of a Ranking that each of `scores` falls in."""
    return np.asarray(_SCORE_EDGES.searchsorted(scores))


def _withhold(counts: Array, floor: int) -> Array:
    """Zero the small counts, and one more if subtraction from the total would give them away."""
    shown = np.where(counts >= floor, counts, 0)
    if 0 < counts.sum() - shown.sum() < floor:
        shown[np.where(shown > 0, shown, np.inf).argmin()] = 0
    return shown


def _merge(bins: Array, floor: int, rows: Array, *sums: Array) -> Array:
    """Sum items by bin, and join neighbouring bins until each group holds `floor` rows.

    `bins`, `rows` and each of `sums` have one number for each item. The result has a line of
    (rows, *sums) for each group. Rows left over at the end join the last group, and if all rows
    together are under the floor there is no group.
    """
    table = np.column_stack([np.bincount(bins, weights) for weights in (rows, *sums)])
    table = table[table[:, 0] > 0]
    starts, start, held = [], 0, 0
    for end, count in enumerate(table[:, 0].tolist(), 1):
        held += count
        if held >= floor:
            starts.append(start)
            start, held = end, 0
    return np.add.reduceat(table, starts) if starts else table[:0]


def _calibrate(
    rows: Array, claimed: Array, came_true: Array, floor: int
) -> list[tuple[int, float, int]]:
    """ClassTally.calibration, from items that are single rows or groups of them.

    An item has `rows` rows, whose probabilities sum to `claimed`, and of which `came_true` did.
    """
    # The 1e-9 keeps a probability on a bin's lower edge from being rounded into the bin below.
    bins = np.clip(claimed / rows * CALIBRATION_BINS + 1e-9, 0, CALIBRATION_BINS - 1).astype(int)
    groups = _merge(bins, floor, rows, claimed, came_true)
    return [(int(n), float(total), int(hits)) for n, total, hits in groups]


def _rank(scores: Array, member: Array, floor: int) -> Ranking:
    """How one class's probabilities, `scores`, rank its rows (the mask `member`) above the rest.

    Score bins of under `floor` rows are merged, and reported at the bin of their mean score.
    """

    def histogram(values: Array) -> Histogram:
        groups = _merge(_SCORE_EDGES.searchsorted(values), floor, np.ones(len(values)), values)
        return [(int(_SCORE_EDGES.searchsorted(total / n)), int(n)) for n, total in groups.tolist()]

    inside, outside = scores[member], np.sort(scores[~member])
    # Counts each lower score outside twice and each equal one once, so a tie is half a pair.
    twice = outside.searchsorted(inside, "left") + outside.searchsorted(inside, "right")
    return Ranking(histogram(inside), histogram(outside), float(twice.sum() / 2))


def _join(parts: Sequence[Ranking]) -> Ranking:
    """One ranking of all the parts' rows.

    Pairs of rows from one part stay exact. Pairs across parts are ordered by their bins, and count
    half within one bin.
    """
    inside, outside = np.zeros((2, len(parts), SCORE_BINS))
    for i, part in enumerate(parts):
        for dense, bins in ((inside[i], part.inside), (outside[i], part.outside)):
            for score_bin, count in bins:
                dense[score_bin] += count
    elsewhere = outside.sum(axis=0) - outside
    across = float((inside * (elsewhere.cumsum(axis=1) - elsewhere / 2)).sum())
    joined = [[(b, int(n)) for b, n in enumerate(h.sum(axis=0)) if n] for h in (inside, outside)]
    return Ranking(joined[0], joined[1], across + sum(part.ordered_pairs for part in parts))
