"""Targets: classes of any kind as indices, and regression targets as floats."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drf_flower.checks import refuse_past
from drf_flower.limits import MAX_CLASSES
from drf_flower.table.columns import Label, as_text
from drf_flower.table.spelling import Spellings, merge_spellings, plain_spelling

# Whole numbers are taken for prices or scores if there are over _MANY_VALUES of them, with gaps,
# and over _SINGLES_SHARE occur once. Class numbers can look so at a small site, so numbers that
# start within _NEAR_ZERO of 0 and stay within MAX_CLASSES pass. These are rules of thumb.
_MANY_VALUES, _SINGLES_SHARE, _NEAR_ZERO = 100, 0.1, 20


class WrongTask(ValueError):
    """The target does not suit the task. The message shows no value."""


def _vector(y: Any) -> Any:
    if y is None:
        raise ValueError("training requires y to be passed, but the target y is None")
    if getattr(y, "ndim", None) == 1 and hasattr(y, "factorize"):
        return y
    # As objects, a NaN in a list of strings stays missing instead of becoming the class "nan".
    vector = np.asarray(y, dtype=object if isinstance(y, list | tuple) else None)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.ndim != 1:
        raise ValueError(f"y should be a 1d array, one target a row, but has shape {vector.shape}")
    if vector.dtype.kind == "c":
        raise ValueError("Complex data not supported")
    return vector


def join_classes(sources: Iterable[Iterable[Label]]) -> tuple[Label, ...]:
    """The distinct labels of all `sources`, in order. If some are text, all are taken as text."""
    held = [set(labels) for labels in sources]
    distinct = set().union(*held)
    if not any(isinstance(label, str) for label in distinct):
        return tuple(np.sort(np.array(list(distinct))).tolist())
    texts = [set(map(as_text, labels)) for labels in held]
    every_text = set().union(*texts)
    if all(plain_spelling(text).removeprefix("-").isdecimal() for text in every_text):
        texts = [{text} for text in every_text]  # among class numbers, 1.0 beside 1 is no code
    return tuple(sorted(set(merge_spellings(texts).values())))


def sorted_classes(labels: Iterable[Label]) -> tuple[Label, ...]:
    """The distinct `labels` of one table, in order."""
    return join_classes([labels])


def _looks_continuous(classes: NDArray[Any], codes: NDArray[Any]) -> bool:
    if classes.dtype.kind not in "iuf" or not len(classes):
        return False
    if (classes % 1 != 0).any():
        return True
    lowest, highest = float(classes[0]), float(classes[-1])
    scattered = len(classes) > _MANY_VALUES and highest - lowest >= len(classes)
    unlike_classes = abs(lowest) > _NEAR_ZERO or highest > MAX_CLASSES
    return scattered and unlike_classes and bool((np.bincount(codes) == 1).mean() > _SINGLES_SHARE)


def factorize(y: Any) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """The sorted classes of `y`, and each row's index among them.

    Raises WrongTask if `y` looks continuous, and ValueError if a row has no label.
    """
    vector = _vector(y)
    if isinstance(vector, np.ndarray) and vector.dtype.kind in "biuf":
        classes, codes = np.unique(vector, return_inverse=True)
        missing = ~np.isfinite(vector)
    else:
        import pandas as pd

        codes, distinct = pd.factorize(vector)
        missing = codes < 0
        plain = (
            item.item() if isinstance(item, np.generic) else item for item in distinct.tolist()
        )
        labels = [item if isinstance(item, bool | int | float) else str(item) for item in plain]
        classes = np.array(sorted_classes(labels))
        codes = np.append(positions(classes.tolist(), labels), -1)[codes]
    if missing.any():
        raise ValueError(f"y has no label (NaN or infinity) in {missing.sum():,} rows")
    if _looks_continuous(classes, codes):
        raise WrongTask(
            'Unknown label type: the target looks continuous. Use task="regression" '
            "(--task regression, RandomForestRegressor), or give the classes as text."
        )
    refuse_past(MAX_CLASSES, len(classes), "classes")
    return classes, codes.astype(np.int32)


def positions(classes: Sequence[Label], labels: Sequence[Label]) -> NDArray[np.int32]:
    """The index of each of `labels` among `classes`, matched by value or spelling, or -1."""
    spellings = Spellings(list(map(as_text, classes)))
    index: dict[Label, int | None] = {label: at for at, label in enumerate(classes)}  # True is 1
    for label in set(labels).difference(index):
        index[label] = spellings.find(as_text(label), is_number=not isinstance(label, str))
    indices = [-1 if (at := index[label]) is None else at for label in labels]
    return np.array(indices, dtype=np.int32)


def as_numbers(y: Any) -> NDArray[np.float64]:
    """`y` as finite floats. Raises WrongTask if it holds anything but numbers."""
    vector = _vector(y)
    try:
        targets = np.array(vector, dtype=np.float64)
    except (TypeError, ValueError):
        raise WrongTask("regression needs a target of numbers, but y holds other values") from None
    if not (np.abs(targets) < 1e100).all():
        raise ValueError("y holds NaN, infinity or a value past 1e100")
    return targets
