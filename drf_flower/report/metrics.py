"""Metrics and their 95% intervals, from a tally's counts."""

import math

import msgspec

from drf_flower.federation.tally import Tally

_Z = 1.959964


class Estimate(msgspec.Struct, frozen=True, order=True):
    value: float
    low: float
    high: float


def metrics(tally: Tally) -> dict[str, float]:
    """Every metric that is defined on these rows, and that no withheld count would bias.

    With over two classes, AUC is the mean of one class against the rest and the Brier score runs
    from 0 to 2, as in scikit-learn.
    """
    rows = tally.rows
    if not rows:
        return {}
    if not tally.class_rows:
        found = {"rmse": math.sqrt(tally.loss / rows), "mae": tally.absolute_error / rows}
        if math.sqrt(tally.truth_spread / rows) > 1e-14 * abs(tally.truth_mean):
            found["r2"] = 1 - tally.loss / tally.truth_spread
        return found
    found = {"accuracy": tally.correct / rows}
    classes = list(zip(tally.class_rows, tally.class_correct, tally.class_predicted, strict=True))
    if tally.complete:
        found["balanced_accuracy"] = _mean([right / n for n, right, _ in classes if n])
    if tally.complete and sum(tally.class_predicted) == rows:
        found["macro_f1"] = _mean(
            [2 * right / (n + said) for n, right, said in classes if n + said]
        )
        chance = sum(n * said for n, _, said in classes)
        if chance < rows**2:
            found["kappa"] = (tally.correct * rows - chance) / (rows**2 - chance)
    ranked = zip(tally.rankings, tally.class_rows, strict=False)
    if areas := [r.ordered_pairs / (n * (rows - n)) for r, n in ranked if 0 < n < rows]:
        found["auc"] = _mean(areas)
    found["brier"] = tally.loss / rows / (2 if len(classes) == 2 else 1)
    return found


def share(hits: int, rows: int) -> Estimate:
    """A proportion with Wilson's interval."""
    centre = (hits + _Z**2 / 2) / (rows + _Z**2)
    margin = _Z * math.sqrt(hits * (rows - hits) / rows + _Z**2 / 4) / (rows + _Z**2)
    return Estimate(hits / rows, max(centre - margin, 0), min(centre + margin, 1))


def recalls(tally: Tally) -> dict[int, Estimate]:
    """The recall of each class that has reported rows, by class index."""
    return {c: share(tally.class_correct[c], n) for c, n in enumerate(tally.class_rows) if n}


def headline(tally: Tally) -> Estimate | None:
    """Accuracy, or for regression RMSE."""
    if tally.rows < (1 if tally.class_rows else 2):
        return None
    if tally.class_rows:
        return share(tally.correct, tally.rows)
    squared = _mean_estimate(tally.loss, tally.loss_squares, tally.rows)
    return Estimate(*(math.sqrt(max(bound, 0)) for bound in msgspec.structs.astuple(squared)))


def gain(tally: Tally) -> Estimate | None:
    """The paired gain over the rival: accuracy won, or RMSE saved."""
    if tally.gain is None or tally.rows < 2:
        return None
    total, squares = tally.gain
    if not tally.class_rows:
        # A difference of two mean squares, over the sum of their roots, is that of the roots.
        roots = sum(math.sqrt(max(tally.loss + extra, 0) / tally.rows) for extra in (0, total))
        saved = msgspec.structs.astuple(_mean_estimate(total, squares, tally.rows))
        return Estimate(*(bound / (roots or 1) for bound in saved))
    # Agresti and Min's half row in each cell keeps the interval open when the models agree.
    rows = tally.rows + 2
    margin = _Z * math.sqrt(max(squares - total**2 / rows, 0) + 1)
    value = total / tally.rows
    low, high = (total - margin) / rows, (total + margin) / rows
    return Estimate(value, max(min(low, value), -1), min(max(high, value), 1))


def _mean(values: list[float]) -> float:
    return math.fsum(values) / len(values)


def _mean_estimate(total: float, squares: float, rows: int) -> Estimate:
    from scipy.special import stdtrit  # slow to import, and only regression needs it

    mean = total / rows
    variance = max(squares - total * mean, 0) / (rows - 1)
    margin = float(stdtrit(rows - 1, 0.975)) * math.sqrt(variance / rows)
    return Estimate(mean, mean - margin, mean + margin)
