"""Figures and tables as plain data, which any run can add to its report."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from drf_flower.report.wording import cell


class Table(msgspec.Struct, frozen=True, tag=True):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    caption: str = ""

    def text(self) -> str:
        lines = [[cell(value) for value in row] for row in (self.columns, *self.rows)]
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, values, widths)])
            for name, *values in lines
        )


class Lines(msgspec.Struct, frozen=True, tag=True):
    """`series` maps a name to (x, y) points. Those in `dashed` are references, such as an ideal."""

    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Sequence[tuple[float, float]]]
    dashed: Sequence[str] = ()
    log_x: bool = False
    log_y: bool = False
    caption: str = ""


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
    title: str
    label: str
    values: Mapping[str, float]
    intervals: Mapping[str, tuple[float, float]] = {}
    highlight: str | None = None
    caption: str = ""


Figure = Lines | HeatMap | Bars
