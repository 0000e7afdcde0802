"""The counts that a site returns about one model on its test rows, in place of predictions."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

CALIBRATION_BINS = 10
# Scores are ranked on a log-odds grid, which stays fine near 0 where rare classes score.
SCORE_BINS = 481
_LOG_ODDS = np.linspace(-12, 12, SCORE_BINS - 1)
_SCORE_EDGES = 1 / (1 + np.exp(-_LOG_ODDS))
_MAX_ROWS = 10**12
_MAX_SUM = 1e250

Histogram = list[tuple[int, int]]


class Ranking(msgspec.Struct, frozen=True, array_like=True):
    """How one class's probability ranks its rows: (score bin, rows), inside and outside it."""

    inside: Histogram
    outside: Histogram
    ordered_pairs: float


class Tally(msgspec.Struct, frozen=True, omit_defaults=True):
    """Sums over test rows. The per-class lists are empty for regression, and 0 where withheld.

    A row's loss is its squared error, summed over the classes if there are any. Its gain is how
    much better the model did than the rival: in being right, or in squared error.
    """

    rows: int = 0
    loss: float = 0.0
    gain: tuple[float, float] | None = None  # sum, sum of squares
    correct: int = 0
    class_rows: list[int] = []
    class_correct: list[int] = []
    class_predicted: list[int] = []
    rankings: list[Ranking] = []
    confusion: list[tuple[int, int, int]] = []  # true class, predicted class, rows
    calibration: list[tuple[int, float, int]] = []  # rows, sum of probabilities, rows it came true
    loss_squares: float = 0.0
    absolute_error: float = 0.0
    truth_mean: float = 0.0
    truth_spread: float = 0.0  # sum of squared deviations from the mean

    @property
    def complete(self) -> bool:
        """Whether no class was withheld."""
        return not self.class_rows or sum(self.class_rows) == self.rows

    def check(self, n_classes: int) -> None:
        """Raise ValueError unless a model of `n_classes` (0: regression) could give this tally."""

        def require(holds: bool, part: str) -> None:
            if not holds:
                raise ValueError(f"the evaluation counts are malformed: bad {part}")

        def fit(counts: Sequence[int]) -> bool:
            return min(counts, default=0) >= 0 and sum(counts) <= self.rows

        require(0 <= self.correct <= self.rows <= _MAX_ROWS, "row count")
        largest = 2.001 * self.rows if n_classes else _MAX_SUM
        sums = (self.loss, self.loss_squares, self.absolute_error, self.truth_spread)
        require(all(0 <= s <= largest for s in (*sums, self.truth_mean * self.truth_mean)), "sums")
        if self.gain:
            limit = self.rows if n_classes else _MAX_SUM
            total, squares = self.gain
            require(0 <= squares <= limit and total * total <= 1.001 * squares * self.rows, "gain")
        per_class = (self.class_rows, self.class_correct, self.class_predicted)
        require(all(len(c) == n_classes and fit(c) for c in per_class), "class counts")
        require(all(map(int.__le__, self.class_correct, self.class_rows)), "class counts")
        require(
            all(0 <= t < n_classes and 0 <= p < n_classes and n for t, p, n in self.confusion)
            and fit([n for _, _, n in self.confusion]),
            "confusion matrix",
        )
        require(
            all(n and 0 <= s <= 1.001 * n and 0 <= k <= n for n, s, k in self.calibration)
            and fit([n for n, _, _ in self.calibration]),
            "calibration",
        )
        require(len(self.rankings) == (n_classes if self.complete else 0), "rankings")
        for ranking, inside in zip(self.rankings, self.class_rows, strict=False):
            outside = self.rows - inside
            require(0 <= ranking.ordered_pairs <= inside * outside, "rankings")
            for bins, rows in ((ranking.inside, inside), (ranking.outside, outside)):
                require(all(0 <= b < SCORE_BINS and n > 0 for b, n in bins), "rankings")
                require(sum(n for _, n in bins) == rows, "rankings")


def tally(
    outputs: ArrayLike, truth: ArrayLike, floor: int = 1, rival: ArrayLike | None = None
) -> Tally:
    """Count how `outputs` (class probabilities, or 1-D values) did against `truth`.

    Groups of under `floor` rows are withheld or merged; a test set that small counts as empty.
    Totals over a larger group stay exact, so a class of 20 rows may show that 18 were right.
    """
    scores, labels = np.asarray(outputs, dtype=np.float64), np.asarray(truth)
    other = None if rival is None else np.asarray(rival, dtype=np.float64)
    if scores.ndim not in (1, 2) or labels.shape != scores.shape[:1]:
        raise ValueError(f"outputs of shape {scores.shape} do not match truth of {labels.shape}")
    if other is not None and other.shape != scores.shape:
        raise ValueError(f"the rival's outputs have shape {other.shape}, not {scores.shape}")
    if not (np.isfinite(scores).all() and np.isfinite(labels).all()):
        raise ValueError("outputs and truth must be finite")
    if len(labels) < floor:
        scores, labels, other = scores[:0], labels[:0], None
    if scores.ndim == 1:
        return _tally_values(scores, labels.astype(np.float64), other)
    if not np.isin(labels, np.arange(scores.shape[1])).all():
        raise ValueError(f"truth must hold class indices from 0 to {scores.shape[1] - 1}")
    return _tally_classes(scores, labels.astype(np.intp), floor, other)


def combine(tallies: Iterable[Tally]) -> Tally:
    """The tally of all the parts' rows together."""
    given = list(tallies)
    if len({len(part.class_rows) for part in given}) != 1:
        raise ValueError("combining needs one or more tallies, all with the same classes")
    parts = [part for part in given if part.rows]
    if not parts:
        return given[0]

    def total(field: str) -> Any:
        return np.sum([getattr(part, field) for part in parts], axis=0).tolist()

    rows = total("rows")
    mean = math.fsum(part.truth_mean * part.rows for part in parts) / rows
    cells: Counter[tuple[int, int]] = Counter()
    for true, predicted, count in chain.from_iterable(part.confusion for part in parts):
        cells[true, predicted] += count
    groups = np.array([group for part in parts for group in part.calibration]).reshape(-1, 3)
    return Tally(
        rows=rows,
        gain=tuple(total("gain")) if all(part.gain for part in parts) else None,
        rankings=[_join(r) for r in zip(*(part.rankings for part in parts), strict=False)],
        confusion=[(*cell, count) for cell, count in sorted(cells.items())],
        calibration=_calibrate(groups[:, 0], groups[:, 1], groups[:, 2], floor=1),
        truth_mean=mean,
        truth_spread=sum(p.truth_spread + p.rows * (p.truth_mean - mean) ** 2 for p in parts),
        **{name: total(name) for name in ("loss", "loss_squares", "absolute_error", "correct")},
        **{name: total(name) for name in ("class_rows", "class_correct", "class_predicted")},
    )


def _sums(values: NDArray[Any]) -> tuple[float, float]:
    return float(values.sum()), float(np.square(values).sum())


def _tally_values(values: NDArray[Any], truth: NDArray[Any], rival: NDArray[Any] | None) -> Tally:
    if not len(truth):
        return Tally()
    losses = (values - truth) ** 2
    loss, loss_squares = _sums(losses)
    return Tally(
        rows=len(truth),
        loss=loss,
        gain=None if rival is None else _sums((rival - truth) ** 2 - losses),
        loss_squares=loss_squares,
        absolute_error=float(np.abs(values - truth).sum()),
        truth_mean=float(truth.mean()),
        truth_spread=float(truth.var() * len(truth)),
    )


def _tally_classes(
    scores: NDArray[Any], truth: NDArray[Any], floor: int, rival: NDArray[Any] | None
) -> Tally:
    rows, n_classes = scores.shape
    predicted = scores.argmax(axis=1)
    right = predicted == truth
    class_rows = _withhold(np.bincount(truth, minlength=n_classes), floor)
    shown = class_rows[truth] > 0
    cells, counts = np.unique((truth * n_classes + predicted)[shown], return_counts=True)
    claimed, came_true = (scores[:, 1], truth) if n_classes == 2 else (scores.max(axis=1), right)
    on_truth = scores[np.arange(rows), truth]
    return Tally(
        rows=rows,
        loss=max(0.0, float(np.einsum("ij,ij", scores, scores) - 2 * on_truth.sum() + rows)),
        gain=None if rival is None else _sums(right.astype(int) - (rival.argmax(axis=1) == truth)),
        correct=int(right.sum()),
        class_rows=class_rows.tolist(),
        class_correct=np.bincount(truth[right & shown], minlength=n_classes).tolist(),
        class_predicted=_withhold(np.bincount(predicted, minlength=n_classes), floor).tolist(),
        rankings=[_rank(scores[:, c], truth == c, floor) for c in range(n_classes) if shown.all()],
        confusion=[
            (int(cell // n_classes), int(cell % n_classes), int(count))
            for cell, count in zip(cells, counts, strict=True)
            if count >= floor
        ],
        calibration=_calibrate(np.ones(rows), claimed, came_true, floor),
    )


def _withhold(counts: NDArray[Any], floor: int) -> NDArray[Any]:
    """Zero the small counts, and one more if subtraction from the total would give them away."""
    shown = np.where(counts >= floor, counts, 0)
    if 0 < counts.sum() - shown.sum() < floor:
        shown[np.where(shown > 0, shown, np.inf).argmin()] = 0
    return shown


def _merge(bins: NDArray[Any], floor: int, rows: NDArray[Any], *sums: NDArray[Any]) -> NDArray[Any]:
    """One line of (rows, *sums) for each run of neighbouring bins that holds `floor` rows."""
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
    rows: NDArray[Any], claimed: NDArray[Any], came_true: NDArray[Any], floor: int
) -> list[tuple[int, float, int]]:
    bins = np.clip(claimed / rows * CALIBRATION_BINS + 1e-9, 0, CALIBRATION_BINS - 1).astype(int)
    groups = _merge(bins, floor, rows, claimed, came_true)
    return [(int(n), float(total), int(hits)) for n, total, hits in groups]


def _rank(scores: NDArray[Any], member: NDArray[Any], floor: int) -> Ranking:
    def histogram(values: NDArray[Any]) -> Histogram:
        groups = _merge(_SCORE_EDGES.searchsorted(values), floor, np.ones(len(values)), values)
        return [(int(_SCORE_EDGES.searchsorted(total / n)), int(n)) for n, total in groups.tolist()]

    inside, outside = scores[member], np.sort(scores[~member])
    twice = outside.searchsorted(inside, "left") + outside.searchsorted(inside, "right")
    return Ranking(histogram(inside), histogram(outside), float(twice.sum() / 2))


def _join(parts: Sequence[Ranking]) -> Ranking:
    """Pairs of rows from one part stay exact; pairs across parts are ordered by their bins."""
    inside, outside = np.zeros((2, len(parts), SCORE_BINS))
    for i, part in enumerate(parts):
        for dense, bins in ((inside[i], part.inside), (outside[i], part.outside)):
            for score_bin, count in bins:
                dense[score_bin] += count
    elsewhere = outside.sum(axis=0) - outside
    across = float((inside * (elsewhere.cumsum(axis=1) - elsewhere / 2)).sum())
    joined = [[(b, int(n)) for b, n in enumerate(h.sum(axis=0)) if n] for h in (inside, outside)]
    return Ranking(joined[0], joined[1], across + sum(part.ordered_pairs for part in parts))
