"""Reads one column of a file, block after block, as one kind and in one style."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from drf_flower.table import cells
from drf_flower.table.layout import Block, Source
from drf_flower.table.reading import Kind, Reading, fold

STYLE_OPTIONS: dict[Kind, str] = {"number": "--decimal", "date": "--dates"}


class ColumnReader:
    """The column called `name`, at `index` in `source`, under `reading`.

    Args:
        kind: What it is read as. None leaves that to its cells.
        is_target: Whether it holds the labels.
        for_model: Whether a model has settled its kind, so that no option can change that.

    Attributes:
        style: Its decimal mark or date order, once that is known.
        n_unreadable: How many of its cells were taken as missing under --number.
    """

    def __init__(
        self,
        name: str,
        index: int,
        source: Source,
        reading: Reading,
        kind: Kind | None,
        is_target: bool,
        for_model: bool,
    ) -> None:
        self.name, self.index, self.kind = name, index, kind
        self.style: str | None = None
        self.n_unreadable = 0
        self._source, self._is_target, self._for_model = source, is_target, for_model
        self._markers, self._forced_number = reading.markers(name), reading.forces_number(name)
        self._may_keep_na = fold(name) in map(fold, reading.categories)
        self._missing = cells.MISSING_BUT_NA if self._may_keep_na and for_model else cells.MISSING
        self._classes = reading.labels if is_target else {}
        self._value_labels = source.value_labels.get(index, {})
        # An option may name a labelled value by its code or by its label.
        self._markers += tuple(c for c, text in self._value_labels.items() if text in self._markers)
        if self._classes:
            by_label = {
                code: self._classes[text]
                for code, text in self._value_labels.items()
                if text in self._classes
            }
            self._classes = by_label | self._classes
            if cells.plain_numbers(pa.chunked_array([list(self._classes.values())])) is None:
                self.kind = "category"

    def cleaned(self, block: Block) -> pa.ChunkedArray:
        """Its cells in `block`, with null for what is missing, and with labels mapped."""
        raw = block.columns[self.index]
        if pa.types.is_nested(raw.type):
            advice = "save it as plain values" if self._for_model else "pass --drop"
            raise ValueError(f"column {self.name!r} holds lists or records: {advice}")
        are_declared = self.kind == "category" and pa.types.is_dictionary(raw.type)
        cleaned = cells.clean(raw, self._markers, [""] if are_declared else self._missing)
        if self._classes:
            cleaned = _renamed(cleaned, {**self._value_labels, **self._classes})
        elif self._value_labels and self.kind == "category":
            cleaned = _renamed(cleaned, self._value_labels)
        return cleaned

    def settle_kind(self, block: Block) -> list[str]:
        """Fix the column's kind if it has values in `block`, and return notes on it."""
        raw, notes = block.columns[self.index], []
        if pa.types.is_dictionary(raw.type):
            self.kind = self.kind or "category"
        if self._for_model:
            return []
        if self._may_keep_na and not cells.is_typed(raw):
            others, with_na = self.cleaned(block), cells.clean(raw, self._markers, [""])
            if others.null_count == len(others) or cells.plain_numbers(others) is None:
                self._missing = cells.MISSING_BUT_NA
                if pc.any(pc.equal(with_na.cast(pa.string()), "NA")).as_py():
                    notes.append(
                        f"NA is a value in column {self.name!r}, which --category names: if it "
                        f"stands for none, pass --missing {self.name + '=NA'!r}."
                    )
        if self.kind or (sample := self.cleaned(block)).null_count == len(sample):
            return notes
        if self._value_labels and not self._classes:
            codes = cells.to_categories(sample, None).categories
            labelled = [code for code in codes if code in self._value_labels]
            if 2 * len(labelled) > len(codes):
                self.kind = "category"
                return notes
            if labelled:
                notes.append(
                    f"Most values of {self.name!r} have no label, so {labelled[0]} is not read as "
                    f"{self._value_labels[labelled[0]]!r}: if it stands for none, pass --missing."
                )
        self.kind = cells.infer_kind(sample)
        if self.kind == "category" and (doubt := cells.doubt(sample)):
            notes.append(f"Column {self.name!r} holds categories: {doubt}.")
        if self._is_target and (self.kind == "date" or cells.are_class_names(sample)):
            self.kind = "category"
        if self.kind == "date" and cells.has_short_years(sample):
            first = cells.FIRST_SHORT_YEAR
            notes.append(f"Two-digit years in {self.name!r} are read as {first} to {first + 99}.")
        return notes

    def has_decimal_points(self, decimal: str | None) -> bool:
        """Whether 1.234 is near 1, given the file's `decimal` mark.

        Files with semicolons come from places where it may not be.
        """
        mark = self.style or decimal
        return mark == "." if mark else self._source.separator != ";"

    def read(self, block: Block, styles: Mapping[Kind, str | None]) -> Any:
        """Its values in `block`. `styles` are the file's, for cells that read two ways."""
        text = self.cleaned(block)
        if self.kind == "category":
            return cells.to_categories(text, styles["number"], self._declared_order(block))
        values: Any = None
        if self.kind == "number" and (
            cells.is_typed(text) or self.has_decimal_points(styles["number"])
        ):
            values = cells.plain_numbers(text)
            if values is not None and not np.isinf(values).any():
                return values
        text = cells.without_placeholders(text)
        if self.kind == "date":
            values = cells.to_dates(text, self._style("date", text, styles) or "dmy")
        elif values is None and (values := cells.to_seconds(text)) is None:
            decimal = self._style("number", text, styles) or "."
            values = cells.to_numbers(text, decimal, self._forced_number)
        unreadable = ~np.isfinite(values) & ~text.is_null(nan_is_null=True).to_numpy()
        if self._forced_number and self.kind == "number":
            self.n_unreadable += int(unreadable.sum())
            values = np.where(unreadable, np.nan, values)
        elif unreadable.any():
            row = int(unreadable.argmax())
            raise self._misfit(str(text[row].as_py())[:40], block.positions[row])
        return self._without_markers(values)

    def _without_markers(self, values: Any) -> Any:
        """A marker stands for its value however that is written: 9999 matches 9,999."""
        if not self._markers:
            return values
        is_date = self.kind == "date"
        markers = cells.encoded_markers(self._markers, "date" if is_date else "number", self.style)
        marked = np.isin(cells.to_days(values) if is_date else values, markers)
        return np.where(marked, np.datetime64("NaT", "us") if is_date else np.nan, values)

    def _declared_order(self, block: Block) -> list[str]:
        raw = block.columns[self.index]
        if self._is_target:
            return []
        if self._value_labels:
            return list(self._value_labels.values())
        if not (pa.types.is_dictionary(raw.type) and raw.type.ordered):
            return []
        levels = pa.chunked_array([chunk.dictionary for chunk in raw.chunks])
        return list(cells.clean(levels, self._markers, [""]).drop_null().cast("str").to_pylist())

    def _style(
        self, kind: Kind, text: pa.ChunkedArray, styles: Mapping[Kind, str | None]
    ) -> str | None:
        if self.style is None:
            proven, two_ways = cells.styles(text, kind)
            self.style = max(proven) if proven else styles[kind]
            if self.style is None and two_ways:
                if kind == "number" and "," not in two_ways and self.has_decimal_points(None):
                    return "."
                choices = "dmy or mdy" if kind == "date" else "'.' or ','"
                raise ValueError(
                    f"{two_ways!r} in column {self.name!r} can be read two ways: "
                    f"pass {STYLE_OPTIONS[kind]} {choices}"
                )
        return self.style

    def _misfit(self, cell: str, position: int) -> ValueError:
        options = [f"--missing {f'{self.name}={cell}'!r}"]
        if self.kind == "number":
            options.append(f"--number {self.name!r}")
        if not self._for_model:
            options += [f"--drop {self.name!r}"] * (self.kind == "date")
            options.append(f"--category {self.name!r}")
        return ValueError(
            f"{self._source.unit} {position}: {cell!r} in column {self.name!r} is not a "
            f"{self.kind} like {'those of training' if self._for_model else 'the others'}: "
            f"correct it, or pass {' or '.join(options)}"
        )


def _renamed(text: pa.ChunkedArray, names: Mapping[str, str]) -> pa.ChunkedArray:
    """`text` with the values that `names` has, in this spelling or another, replaced."""
    loose = {cells.loose_spelling(old): new for old, new in names.items()}
    written = cells.to_categories(text, None)
    new = [
        names.get(old) or loose.get(cells.loose_spelling(old), old) for old in written.categories
    ]
    indices = pa.array(written.codes, mask=written.codes < 0)
    return pa.chunked_array([pa.array(new, pa.string()).take(indices)])
