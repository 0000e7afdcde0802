"""Figures and tables as plain data, which any run can add to its report."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from drf_flower.console import printable
from drf_flower.report.wording import cell
from drf_flower.tasks.estimates import Estimate


class Table(msgspec.Struct, frozen=True, tag=True):
    """`rows` of values under the headings in `columns`, with a `title` and a `caption`."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    caption: str = ""

    def text(self, left: Sequence[int] = (0,)) -> str:
        """For a terminal. The columns in `left` are aligned to the left."""
        lines = [[cell(value) for value in row] for row in (self.columns, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        forms = [f"{'<' if at in left else '>'}{width}" for at, width in enumerate(widths)]
        return "\n".join("  ".join(map(format, line, forms)).rstrip() for line in lines)

    def csv(self) -> str:
        """For a spreadsheet. A figure with an interval takes three columns."""
        from drf_flower.table.inert import inert  # brings in pyarrow

        columns: list[list[Any]] = []
        for heading, *values in zip(self.columns, *self.rows, strict=True):
            columns.append([heading, *(getattr(value, "value", value) for value in values)])
            if any(isinstance(value, Estimate) for value in values):
                for end in ("low", "high"):
                    columns.append([f"{heading}, {end}", *(getattr(v, end, None) for v in values)])
        texts = (["" if v is None else printable(str(v)) for v in column] for column in columns)
        csv.writer(out := io.StringIO()).writerows(
            zip(*(inert(column).to_pylist() for column in texts), strict=True)
        )
        return out.getvalue()


class Lines(msgspec.Struct, frozen=True, tag=True):
    """A line chart.

    Args:
        series: The (x, y) points of each line, by name.
        dashed: The lines that are references, such as an ideal.
        log_x: With `log_y`, which axes are logarithmic.
        y_limits: The ends of the y axis, if the lines are not to choose them.
    """

    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Sequence[tuple[float, float]]]
    dashed: Sequence[str] = ()
    log_x: bool = False
    log_y: bool = False
    caption: str = ""
    y_limits: tuple[float, float] | None = None


class HeatMap(msgspec.Struct, frozen=True, tag=True):
    """`values[row][column]`, NaN where there is none. Equal `limits` let two maps be compared."""

    title: str
    x_label: str
    y_label: str
    columns: Sequence[Any]
    rows: Sequence[Any]
    values: Sequence[Sequence[float]]
    limits: tuple[float, float] | None = None
    caption: str = ""


class Bars(msgspec.Struct, frozen=True, tag=True):
    """A bar for each of `values`, on an axis called `label`. All but `highlight` are faded."""

    title: str
    label: str
    values: Mapping[str, float]
    intervals: Mapping[str, tuple[float, float]] = {}
    highlight: str | None = None
    caption: str = ""


Figure = Lines | HeatMap | Bars


class Section(msgspec.Struct, frozen=True):
    """A part of the page: its `heading`, an opening `text`, and its `items`."""

    heading: str
    items: Sequence[Figure | Table]
    text: str = ""
