"""How numbers and names are written, on the page and in the terminal."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from rich.filesize import decimal

from drf_flower.console import printable

METRIC_NAMES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "Macro F1",
    "kappa": "Kappa",
    "auc": "AUC",
    "brier": "Brier score",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
}

BASELINE_MEANINGS = {
    "mean_site": "each site's own forest on all sites' test rows, averaged over sites",
    "best_site": "the own forest of the site that did best on the validation rows",
    "pooled": "one forest on all rows in one place, which is what sharing the rows would give",
}


def cell(value: Any) -> str:
    """One `value` of a table, with no character that a terminal or an SVG file would act on."""
    if value is None or value != value:
        return "–"
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if isinstance(value, Integral) or 100 <= abs(number) < 1e12:
            return f"{number:,.0f}"
        return f"{number:.3f}" if 0.001 <= abs(number) < 100 or not number else f"{number:.2g}"
    return printable(str(value))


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
