"""A classifier in detail: its curves, its decisions by threshold, and its mistakes."""

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np

from drf_flower.compiled import Array
from drf_flower.report.confusion import confusion_map
from drf_flower.report.figures import Figure, Lines, Section, Table
from drf_flower.report.results import Results
from drf_flower.tasks.class_tally import ClassTally
from drf_flower.tasks.estimates import proportion
from drf_flower.tasks.ranking import Ranking

_CURVE_POINTS = 200
_CALIBRATION_POINTS, _POINT_ROWS = 10, 20  # a point on fewer rows is mostly noise
_THRESHOLDS = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, *np.arange(1, 10) / 10])
_TOP_MISTAKES = 10
_MATRIX_AS_TABLE = 10
_UNIT = (-0.02, 1.02)


def _points(x: Array, y: Array) -> list[tuple[float, float]]:
    """At most _CURVE_POINTS, evenly along the curve, which is drawn without markers."""
    along = np.append(0, (np.abs(np.diff(x)) + np.abs(np.diff(y))).cumsum())
    marks = np.linspace(0, along[-1], _CURVE_POINTS)
    return list(zip(*(np.interp(marks, along, axis).tolist() for axis in (x, y)), strict=True))


def _curves(ranking: Ranking) -> list[Lines]:
    (_, inside, outside), (n_inside, n_outside) = ranking.table, ranking.sizes
    found, wrong, share = inside.cumsum(), outside.cumsum(), n_inside / (n_inside + n_outside)
    roc = _points(np.append(0, wrong) / n_outside, np.append(0, found) / n_inside)
    precise = _points(found / n_inside, found / (found + wrong))
    return [
        Lines(
            "ROC curve",
            "1 − specificity",
            "Sensitivity",
            {"Model": roc, "Chance": [(0, 0), (1, 1)]},
            dashed=["Chance"],
            caption="Each point is one threshold. The area under the curve is the AUC.",
            y_limits=_UNIT,
        ),
        Lines(
            "Precision and recall",
            "Recall (sensitivity)",
            "Precision (PPV)",
            {"Model": precise, "Chance": [(0, share), (1, share)]},
            dashed=["Chance"],
            caption="With a rare class, this shows more than the ROC curve does.",
            y_limits=_UNIT,
        ),
    ]


def calibration_groups(chances: Array, weights: Array) -> Array:
    """A group for each of the rising `chances`: up to ten, none with few of the `weights`."""
    through = weights.cumsum()
    # Half by rows and half by probability, so that a rare class's high scores get points too.
    places = ((through - weights / 2) / through[-1] + chances / (chances[-1] or 1)) / 2
    groups, first = (
        np.minimum(places * _CALIBRATION_POINTS, _CALIBRATION_POINTS - 1).astype(int),
        0.0,
    )
    for group in range(_CALIBRATION_POINTS - 1):
        end = weights[groups <= group].sum()
        if min(end - first, through[-1] - end) < _POINT_ROWS:
            groups[groups == group] += 1
        else:
            first = end
    return np.unique(groups, return_inverse=True)[1]


def calibration_plot(points: Sequence[tuple[float, float]], of: str, seen: str) -> Lines:
    """The `points` (predicted, observed), with the x axis `of` and the y axis `seen`."""
    top = min(1.0, 1.1 * max(map(max, points)))
    return Lines(
        "Calibration",
        of,
        seen,
        {"Model": points, "Perfect": [(0, 0), (top, top)]},
        dashed=["Perfect"],
        caption="Near the dashed line, probabilities can be taken at face value. Each point is a "
        f"group of {_POINT_ROWS} or more rows with like predictions, where there are that many.",
    )


def _calibration(ranking: Ranking, of: str) -> Lines:
    chances, inside, outside = (column[::-1] for column in ranking.table)
    groups = calibration_groups(chances, rows := inside + outside)
    sums = (
        np.bincount(groups, part) / np.bincount(groups, rows) for part in (chances * rows, inside)
    )
    points = list(zip(*(part.tolist() for part in sums), strict=True))
    return calibration_plot(points, f"Predicted probability of {of}", "Share where it was true")


def _net_benefit(found: Any, wrong: Any, thresholds: Array, rows: int) -> Array:
    return np.asarray(np.round((found - wrong * thresholds / (1 - thresholds)) / rows, 9) + 0.0)


def _decision_curve(ranking: Ranking) -> Lines:
    (n_inside, n_outside), rows = ranking.sizes, sum(ranking.sizes)
    share = n_inside / rows
    thresholds = np.linspace(0, min(0.95, 5 * share), 96)
    flagged = {
        "Model": ranking.flagged(thresholds),
        "Act on all": (n_inside, n_outside),
        "Act on none": (0, 0),
    }
    series = {
        name: list(
            zip(thresholds.tolist(), _net_benefit(*pair, thresholds, rows).tolist(), strict=True)
        )
        for name, pair in flagged.items()
    }
    return Lines(
        "Net benefit",
        "Threshold",
        "Net benefit",
        series,
        dashed=["Act on all", "Act on none"],
        caption="True cases found for each person, less false alarms weighted by the threshold's "
        "odds. The model is of use at thresholds where it lies above both dashed lines.",
        y_limits=(-share / 5, 1.1 * share),
    )


def _decisions(ranking: Ranking, effect: float, positive: str) -> Table:
    (n_inside, n_outside), n_rows = ranking.sizes, sum(ranking.sizes)
    thresholds = _THRESHOLDS[n_inside / n_rows / 10 <= _THRESHOLDS]
    found, wrong = ranking.flagged(thresholds)
    benefits, rows = _net_benefit(found, wrong, thresholds, n_rows).tolist(), []
    for threshold, hits, alarms, benefit in zip(
        thresholds, found.tolist(), wrong.tolist(), benefits, strict=True
    ):
        clear, flagged = n_outside - alarms, hits + alarms
        parts = (hits, n_inside), (clear, n_outside), (hits, flagged), (clear, n_rows - flagged)
        shares = (proportion(part / n, n / effect) if n > 0.5 else None for part, n in parts)
        rows.append([f"{threshold:g}", flagged / n_rows, *shares, benefit])
        if not flagged:
            break
    columns = [
        "Threshold",
        "Share flagged",
        "Sensitivity",
        "Specificity",
        "PPV",
        "NPV",
        "Net benefit",
    ]
    caption = (
        f"A row is flagged as “{positive}” if its probability reaches the threshold, as with "
        "predict --threshold. PPV and NPV hold only where the class is as common as it is here."
    )
    return Table("Decisions by threshold", columns, rows, caption)


def _recalls(counts: ClassTally, labels: list[str]) -> Table:
    recalls = sorted(counts.recalls().items(), key=lambda pair: pair[1])
    rows = [[labels[at], counts.class_rows[at], recall] for at, recall in recalls]
    return Table("Recall of each class, lowest first", ["True class", "Rows", "Share found"], rows)


def _confusion(counts: ClassTally, labels: list[str]) -> list[Table | Figure]:
    hidden = counts.rows > sum(n for _, _, n in counts.confusion)
    caption = " Cells may read low: each site withheld its small ones." * hidden
    if len(labels) > _MATRIX_AS_TABLE:
        wrong = [(n, true, said) for true, said, n in counts.confusion if true != said]
        mistakes = [[labels[t], labels[p], n] for n, t, p in heapq.nlargest(_TOP_MISTAKES, wrong)]
        table = Table("Most common mistakes", ["True class", "Predicted", "Rows"], mistakes)
        drawn = confusion_map(
            "Confusion matrix", counts.confusion, labels, counts.class_rows, caption
        )
        return [drawn, table] if mistakes else [drawn]
    cells = {(true, said): n for true, said, n in counts.confusion}
    rows = [
        [name, *(cells.get((true, said), None if hidden else 0) for said in range(len(labels)))]
        for true, name in enumerate(labels)
    ]
    caption = "Rows by true class (down) and most probable class (across)." + caption
    return [Table("Confusion matrix", ["True class", *labels], rows, caption)]


def class_section(results: Results, counts: ClassTally) -> Section:
    """The detail of the model that `results` describe, from its `counts`."""
    labels = list(map(str, results.classes or range(len(counts.class_rows))))
    items: list[Figure | Table] = []
    text = ""
    if (ranking := counts.positive_ranking) and counts.positive is not None:
        positive = labels[counts.positive]
        text = f"These figures are about the class “{positive}”."
        if not (results.schema and results.schema.positive is not None):
            text += " If that is the wrong one, name the other with --positive, or in the study."
        items += [
            *_curves(ranking),
            _calibration(ranking, f"“{positive}”"),
            _decision_curve(ranking),
        ]
        if not counts.noise_variance:  # whose bins are wider than the thresholds' steps
            items.append(_decisions(ranking, counts.design_effect, positive))
    elif (
        len(labels) > 2 and counts.rankings and any((joined := Ranking.join(counts.rankings)).sizes)
    ):
        items.append(_calibration(joined, "a class"))
    # Rounded by themselves, two classes' counts would seem to contradict the thresholds' table.
    if not (len(labels) == 2 and ranking and counts.step > 1):
        items += [_recalls(counts, labels)] * bool(len(labels) > 2 and counts.recalls())
        items += _confusion(counts, labels)
    return Section("Where the model is right and wrong", items, text)
