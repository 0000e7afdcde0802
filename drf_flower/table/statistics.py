"""SPSS, Stata and SAS files as cells, through pyreadstat. Declared missing values are missing."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from drf_flower.checks import refuse_past
from drf_flower.limits import MAX_STATISTICS_CELLS
from drf_flower.table.columns import as_text
from drf_flower.table.layout import BLOCK_CELLS, Block, Source, check_width
from drf_flower.table.reading import Reading

_PROGRAMS = {"sav": "SPSS", "dta": "Stata", "sas7bdat": "SAS", "xport": "SAS"}
_STARTS = {
    b"$FL2": "sav",
    b"$FL3": "sav",
    b"<stata_dta>": "dta",
    bytes(12) + b"\xc2\xea\x81\x60": "sas7bdat",
    b"HEADER RECORD*******LIB": "xport",
}
# Before Stata 13, a file starts with its version, its byte order and a 1.
_STARTS |= {bytes([version, order, 1]): "dta" for version in range(104, 116) for order in (1, 2)}


def statistics_format(start: bytes) -> str | None:
    """pyreadstat's name for the format of a file that has this `start`, or None."""
    return next((name for magic, name in _STARTS.items() if start.startswith(magic)), None)


class StatisticsSource(Source):
    """The file at `path`, in this `file_format`. Of `reading`, only the encoding applies."""

    def __init__(self, path: Path, file_format: str, reading: Reading) -> None:
        import pyreadstat

        read = getattr(pyreadstat, f"read_{file_format}")
        encoding = None if reading.encoding == "utf-8" else reading.encoding  # files name theirs
        try:
            _, about = read(path, metadataonly=True, encoding=encoding)
            width = max(1, about.number_columns)
            check_width(width)
            refuse_past(MAX_STATISTICS_CELLS, (about.number_rows or 0) * width, "cells")
            # Some files do not say how many rows they have.
            most_rows = 0 if about.number_rows else MAX_STATISTICS_CELLS // width + 1
            columns, about = read(
                path, encoding=encoding, output_format="dict", row_limit=most_rows
            )
            labels = about.variable_value_labels
            if file_format == "sas7bdat" and (catalog := _catalog_beside(path)):
                formats = pyreadstat.read_sas7bcat(catalog, encoding=encoding)[1].value_labels
                labels = {n: formats[f] for n, f in about.variable_to_label.items() if f in formats}
                self.notes = [f"Took value labels from {catalog.name}."] * bool(labels)
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, OverflowError) as error:
            raise ValueError(
                f"this {_PROGRAMS[file_format]} file cannot be read: {error}"
            ) from None
        except UnicodeError:
            raise ValueError("the file's text is not UTF-8: pass --encoding") from None
        self.names = [name.strip() for name in columns]
        types = about.readstat_variable_types
        self._columns = [_as_cells(values, types[name]) for name, values in columns.items()]
        self._n_rows = len(self._columns[0]) if columns else 0
        refuse_past(MAX_STATISTICS_CELLS, self._n_rows * width, "cells")
        self.value_labels = {
            at: _in_order(labels[name], types[name] == "string")
            for at, name in enumerate(columns)
            if name in labels
        }

    def blocks(self, numbers: Collection[int] = ()) -> Iterator[Block]:
        step = max(256, BLOCK_CELLS // max(1, len(self.names)))
        for start in range(0, self._n_rows, step):
            columns = [cells.slice(start, step) for cells in self._columns]
            yield Block(columns, np.arange(len(columns[0])) + start + 1)


def _catalog_beside(path: Path) -> Path | None:
    """SAS keeps value labels apart: in a catalog of the same name, or the folder's only one."""
    if (same_name := path.with_suffix(".sas7bcat")).is_file():
        return same_name
    catalogs = list(path.parent.glob("*.sas7bcat"))
    return catalogs[0] if len(catalogs) == 1 else None


def _as_cells(values: Any, stored_type: str) -> pa.ChunkedArray:
    cells = pa.chunked_array([pa.array(values, from_pandas=True)])
    if stored_type == "float" and cells.type == pa.float64():
        # Stata's single precision makes 5.1 into 5.0999999. Its shortest digits are what was typed.
        return cells.cast(pa.float32()).cast(pa.string()).cast(pa.float64())
    if pa.types.is_time(cells.type):
        return pa.chunked_array([[time and time.isoformat() for time in cells.to_pylist()]])
    return cells


def _in_order(labels: dict[Any, str], of_text: bool) -> dict[str, str]:
    """The labels by their codes' text. In a column of numbers, letters are missing values."""
    codes = sorted(code for code in labels if isinstance(code, str) == of_text)
    return {as_text(code).strip(): labels[code].strip() for code in codes if labels[code].strip()}
