"""How numbers and names are written, on the page and in the terminal."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from rich.filesize import decimal

from drf_flower.console import printable
from drf_flower.tasks.estimates import Estimate

METRIC_NAMES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "Macro F1",
    "kappa": "Kappa",
    "auc": "AUC",
    "average_precision": "Average precision",
    "brier": "Brier score",
    "calibration_slope": "Calibration slope",
    "calibration_intercept": "Calibration intercept",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "c_index": "C-index",
    "integrated_brier": "Integrated Brier score",
}

METRIC_MEANINGS = {
    "accuracy": "the share that is right",
    "balanced_accuracy": "every class counts equally",
    "auc": "0.5 is chance, 1 is perfect",
    "average_precision": "chance is the class's share",
    "calibration_slope": "1 is ideal; under 1 is too sure",
    "calibration_intercept": "0 is ideal; over 0 is too low",
    "r2": "0 is no better than the mean",
    "c_index": "0.5 is chance, 1 is perfect",
}
ALL_SITES = "All sites"
LOWER_IS_BETTER = ("brier", "rmse", "mae", "integrated_brier")

BASELINE_MEANINGS = {
    "mean_site": "each site's own forest on all sites' test rows, averaged over sites",
    "best_site": "the own forest of the site that did best on the validation rows",
    "pooled": "one forest on all rows in one place, which is what sharing the rows would give",
}


def cell(value: Any) -> str:
    """One `value` of a table, with no character that a terminal or an SVG file would act on."""
    if isinstance(value, Estimate):
        return f"{cell(value.value)} ({cell(value.low)} to {cell(value.high)})"
    if value is None or value != value:
        return "–"
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if isinstance(value, Integral) or 100 <= abs(number) < 1e12:
            return f"{number:,.0f}"
        return f"{number:.3f}" if 0.001 <= abs(number) < 100 or not number else f"{number:.2g}"
    return printable(str(value))


def plural(count: int, noun: str) -> str:
    """So many, the `count`, of a `noun` that takes an s."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size(n_bytes: int | None) -> str:
    """`n_bytes` with a unit, such as 1.5 kB."""
    return cell(None) if n_bytes is None else decimal(n_bytes)


def some(values: Sequence[Any], most: int = 8) -> str:
    """The first `most` of `values`, short enough for one line."""
    texts = [cell(str(value)) for value in values[:most]]
    shown = ", ".join(text if len(text) <= 30 else f"{text[:29]}…" for text in texts)
    return f"{shown} and {len(values) - most:,} more" if len(values) > most else shown or "none"


def holding(held: Sequence[Any], classes: Sequence[Any]) -> str:
    """Which of all `classes` are `held` or, where that is much shorter, which are not."""
    names = dict.fromkeys(map(str, held))
    lacking = [str(label) for label in classes if str(label) not in names]
    if len(names) > 8 and len(names) + len(lacking) == len(classes) < 1.5 * len(names):
        return f"all except {', '.join(lacking)}" if lacking else f"all {len(names)}"
    return ", ".join(names) or "none named"
