"""The counts behind a classifier's metrics."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any, Self

import numpy as np

from drf_flower.compiled import Array
from drf_flower.tasks.estimates import Estimate, Z, proportion, share_estimate
from drf_flower.tasks.ranking import Groups, Ranking, exact_groups, rounded_groups
from drf_flower.tasks.rounding import apportion, in_steps, rounded_counts
from drf_flower.tasks.tally import Tally, require_part, total_of

_EXACT_VALUES = 200_000  # over the number of classes squared: the probabilities that a side keeps


class ClassTally(Tally, frozen=True, kw_only=True):
    """Counts of right and wrong predictions. A row's loss is its Brier score.

    With over two classes, the Brier score runs from 0 to 2 and the AUC is the mean of one class
    against the rest, as in scikit-learn.

    Args:
        class_rows: By class, its rows; 0 where withheld.
        positive: The index of the class that figures such as sensitivity are about, if any.
        correct: The rows that were predicted right.
        class_correct: By class, its rows that were predicted right.
        class_predicted: By class, the rows that were predicted to be of it.
        rankings: By class. Of two classes there is one, the second's.
        confusion: (true class, predicted class, rows).
    """

    headline_metric = "accuracy"
    loss_metric = "brier"
    ranking_metric = "auc"
    output_dimensions = 2

    class_rows: list[int]
    positive: int | None = None
    correct: int = 0
    class_correct: list[int] = []
    class_predicted: list[int] = []
    rankings: list[Ranking] = []
    confusion: list[tuple[int, int, int]] = []

    @property
    def complete(self) -> bool:
        """Whether every row that is counted is counted by class too."""
        return sum(self.class_rows) == self.rows

    def reportable(self, truth: Array, floor: int) -> Array:
        """As Tally.reportable: all but those of small classes, if even together they are few."""
        width = len(self.class_rows)
        if not np.isin(truth, np.arange(width)).all():
            raise ValueError(f"truth must hold class indices from 0 to {width - 1}")
        small = (np.bincount(truth.astype(np.intp), minlength=width) < floor)[truth.astype(np.intp)]
        return np.asarray(~small | (np.count_nonzero(small) >= floor))

    def _squared_errors(self, outputs: Array, truth: Array) -> Array:
        return brier_scores(outputs, truth)

    def _own_fields(self, outputs: Array, truth: Array, errors: Array) -> dict[str, Any]:
        width, rows, step = len(self.class_rows), self.rows, self.step
        truth, predicted = truth.astype(np.intp), outputs.argmax(axis=1)
        sizes, wrong = np.bincount(truth, minlength=width), predicted != truth
        class_rows = rounded_counts(sizes, rows, step)
        shown = class_rows[truth] > 0
        missed = np.bincount(truth[wrong & shown], minlength=width)
        mistaken_for = np.bincount(predicted[wrong], minlength=width)
        n_wrong = int(wrong.sum())
        cells, counts = np.unique((truth * width + predicted)[shown & wrong], return_counts=True)
        if step > 1:
            n_wrong = in_steps(round(wrong.mean() * rows), step)
            scaled = missed * class_rows / np.maximum(sizes, 1)
            n_missed = n_wrong if shown.all() else in_steps(round(scaled.sum()), step)
            missed = np.minimum(apportion(scaled, min(n_missed, n_wrong), step), class_rows)
            mistaken_for = missed[::-1] if width == 2 else apportion(mistaken_for, n_wrong, step)
            of_class = np.split(counts, np.searchsorted(cells, np.arange(1, width) * width))
            counts = np.concatenate(list(map(rounded_counts, of_class, missed, [step] * width)))
        hits = class_rows - missed
        cells, counts = np.append(cells, np.arange(width) * (width + 1)), np.append(counts, hits)
        confusion = zip(*np.divmod(cells, width), counts, strict=True)
        return {
            "correct": int(hits.sum()) if shown.all() else rows - n_wrong,
            "class_rows": class_rows.tolist(),
            "class_correct": hits.tolist(),
            "class_predicted": (hits + mistaken_for).tolist(),
            "rankings": self._rank(outputs[shown], truth[shown], class_rows),
            "confusion": sorted((int(true), int(said), int(n)) for true, said, n in confusion if n),
        }

    def _rank(self, outputs: Array, truth: Array, class_rows: Array) -> list[Ranking]:
        def groups(chances: Array, rows: int) -> Groups:
            if self.step > 1:
                return rounded_groups(chances, rows, self.step)
            return exact_groups(chances, _EXACT_VALUES // len(class_rows) ** 2)

        return [
            Ranking(
                groups(outputs[truth == at, at], int(class_rows[at])),
                groups(outputs[truth != at, at], int(class_rows.sum() - class_rows[at])),
            )
            for at in ranked_classes(len(class_rows))
        ]

    @classmethod
    def _combined_fields(cls, parts: Sequence[Self]) -> dict[str, Any]:
        if len({len(part.class_rows) for part in parts}) != 1:
            raise ValueError("combining needs tallies that all have the same classes")
        cells: Counter[tuple[int, int]] = Counter()
        for true, predicted, count in chain.from_iterable(part.confusion for part in parts):
            cells[true, predicted] += count
        ranked = zip(*(part.rankings for part in parts if part.rankings), strict=True)
        summed = ("correct", "class_rows", "class_correct", "class_predicted")
        return {
            "rankings": list(map(Ranking.join, ranked)),
            "confusion": [(*cell, count) for cell, count in sorted(cells.items())],
            **{name: total_of(parts, name) for name in summed},
        }

    def check(self, empty: Self) -> None:
        def fit(counts: Sequence[int]) -> bool:
            return min(counts, default=0) >= 0 and sum(counts) <= self.rows

        super().check(empty)
        width = len(empty.class_rows)
        require_part(0 <= self.correct <= self.rows, "row count")
        require_part(self.loss <= 2.1 * self.rows and self.positive == empty.positive, "sums")
        per_class = self.class_rows, self.class_correct, self.class_predicted
        sized = all(len(counts) == width for counts in per_class[: 3 if self.rows else 1])
        require_part(sized and all(map(fit, per_class)), "class counts")
        require_part(all(map(int.__le__, self.class_correct, self.class_rows)), "class counts")
        require_part(
            all(0 <= true < width and 0 <= said < width and n for true, said, n in self.confusion)
            and fit([n for _, _, n in self.confusion]),
            "confusion matrix",
        )
        sized = len(self.rankings) in (0, len(ranked_classes(width)))
        require_part(sized and all(r.is_possible(self.rows) for r in self.rankings), "rankings")

    @property
    def positive_ranking(self) -> Ranking | None:
        """The ranking of the positive class, if it has rows both inside and outside."""
        if self.positive is None or not self.rankings:
            return None
        ranking = self.rankings[0 if len(self.class_rows) == 2 else self.positive]
        if len(self.class_rows) == 2 and self.positive == 0:
            ranking = ranking.mirrored()
        return ranking if all(ranking.sizes) else None

    def _figures(self) -> dict[str, Estimate | float]:
        found = self._figures_of_counts() | self._figures_of_rankings()
        if self.complete or not self.noise_variance:  # a site's own forest has no noised loss
            found["brier"] = self._mean_loss()
        if not self.noise_variance:
            return found
        # Noise would make any other interval too narrow.
        exact = proportion(self.correct / self.rows, self.rows)
        margin = math.hypot((exact.high - exact.low) / 2, Z * self.noise_variance**0.5 / self.rows)
        accuracy = Estimate(
            exact.value, max(exact.value - margin, 0.0), min(exact.value + margin, 1.0)
        )
        rough = {k: v.value if isinstance(v, Estimate) else v for k, v in found.items()}
        return {**rough, "accuracy": accuracy}

    def _figures_of_counts(self) -> dict[str, Estimate | float]:
        rows, effect = self.rows, self.design_effect
        found: dict[str, Estimate | float] = {
            "accuracy": proportion(self.correct / rows, rows / effect)
        }
        classes = list(zip(self.class_rows, self.class_correct, self.class_predicted, strict=True))
        if recalls := [(right / n, n) for n, right, _ in classes if n]:
            variance = sum(r * (1 - r) / n for r, n in recalls) / len(recalls) ** 2 * effect
            mean, fewest = fmean(r for r, _ in recalls), min(n for _, n in recalls)
            found["balanced_accuracy"] = share_estimate(mean, variance, fewest / effect)
        if self.complete and sum(self.class_predicted) == rows:
            found["macro_f1"] = fmean(2 * hit / (n + said) for n, hit, said in classes if n + said)
            chance = sum(n * said for n, _, said in classes)
            if chance < rows**2:
                found["kappa"] = (self.correct * rows - chance) / (rows**2 - chance)
        return found

    def _figures_of_rankings(self) -> dict[str, Estimate]:
        def mean(parts: list[tuple[float, float]], fewest: int) -> Estimate:
            # A mistake counts against two classes, so their figures do not err independently.
            variance = sum(variance for _, variance in parts) / len(parts) ** 2 * min(len(parts), 2)
            effect = self.design_effect
            return share_estimate(fmean(v for v, _ in parts), variance * effect, fewest / effect)

        if not (ranked := [ranking for ranking in self.rankings if all(ranking.sizes)]):
            return {}
        found = {"auc": mean([r.auc() for r in ranked], min(min(r.sizes) for r in ranked))}
        if self.noise_variance:  # its few, wide bins are too coarse for the rest
            return found
        if positive := self.positive_ranking:
            ranked = [positive]
            found |= positive.calibration(self.design_effect)
        elif self.positive is not None:
            return found
        precisions = [ranking.average_precision() for ranking in ranked]
        return found | {"average_precision": mean(precisions, min(r.sizes[0] for r in ranked))}

    def leading_metrics(self) -> list[str]:
        """As Tally.leading_metrics. Accuracy leads only among classes of like size."""
        held = [n for n in self.class_rows if n]
        even = self.complete and 2 * min(held, default=0) * len(self.class_rows) >= self.rows
        order = ["accuracy", "balanced_accuracy", "auc", "brier"]
        if self.positive is not None:
            order = ["auc", "average_precision", "brier", "calibration_slope"]
            order += ["calibration_intercept", *["accuracy"] * even]
        elif not even:
            order = ["balanced_accuracy", "auc", "average_precision", "brier"]
        return [name for name in order if name in self._found]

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
        pairs = enumerate(zip(self.class_correct, self.class_rows, strict=False))
        return {at: proportion(right / n, n / self.design_effect) for at, (right, n) in pairs if n}


def ranked_classes(width: int) -> range:
    """Those of so many classes, the `width`, that have a ranking of their own."""
    return range(width == 2, width)


def brier_scores(outputs: Array, truth: Array) -> Array:
    """The Brier score of each row of `outputs`, whose class index is in `truth`."""
    on_truth = outputs[np.arange(len(truth)), truth.astype(np.intp)]
    squares = np.maximum(np.einsum("rc,rc->r", outputs, outputs) - 2 * on_truth + 1, 0)
    return np.asarray(squares / (2 if outputs.shape[1] == 2 else 1))
