"""The confusion matrix as a heat map."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence

from drf_flower.report.figures import HeatMap

_MAX_CLASSES = 250  # beyond this, cells are smaller than pixels and only add to the page's size


def confusion_map(
    title: str,
    counts: Sequence[tuple[int, int, int]],
    classes: Sequence[object],
    class_rows: Sequence[int] = (),
    remark: str = "",
) -> HeatMap:
    """The share of each true class's rows that went to each predicted class.

    Args:
        title: The figure's title.
        counts: (true class, predicted class, rows), with classes by index.
        classes: Their names.
        class_rows: Each true class's rows, where `counts` may leave some out.
        remark: Added to the caption.
    """
    cells = {(true, predicted): rows for true, predicted, rows in counts}
    totals = Counter(dict(enumerate(class_rows)))
    for true, _, rows in () if class_rows else counts:
        totals[true] += rows
    shown = sorted(heapq.nlargest(_MAX_CLASSES, range(len(classes)), totals.__getitem__))
    caption = f"The share of each true class's test rows.{remark}"
    if len(shown) < len(classes):
        caption += f" Only the {len(shown)} largest of {len(classes):,} classes are drawn."
    shares = [
        [cells.get((true, predicted), 0) / (totals[true] or math.nan) for predicted in shown]
        for true in shown
    ]
    names = [classes[at] for at in shown]
    return HeatMap(title, "Predicted", "True", names, names, shares, (0, 1), caption)
