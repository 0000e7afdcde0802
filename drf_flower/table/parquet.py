"""Parquet files as blocks of cells.

Arrow gets its own files, never Python's; delimited.py says why.
"""

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from drf_flower.table.layout import BLOCK_CELLS, Block, Source, check_width


class ParquetSource(Source):
    """The Parquet file at `path`. Narrow its `row_groups` to get the blocks of only those."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with pa.OSFile(str(path)) as file:
            parquet = pyarrow.parquet.ParquetFile(file)
            schema, self.row_groups = parquet.schema_arrow, range(parquet.num_row_groups)
        names, from_pandas = schema.names, schema.pandas_metadata or {}
        check_width(len(names))
        self.names = ["" if name.startswith("__index_level_") else name.strip() for name in names]
        index = from_pandas.get("index_columns", ())
        self.index = {at for at, name in enumerate(names) if name in index}
        # Parquet itself marks only categories that are text.
        self._categorical = {
            column.get("field_name")
            for column in from_pandas.get("columns", ())
            if column.get("pandas_type") == "categorical"
        }

    def blocks(self, numbers: Collection[int] = ()) -> Iterator[Block]:
        rows = max(256, BLOCK_CELLS // max(1, len(self.names)))
        with pa.OSFile(str(self.path)) as file:
            # In nanoseconds, the default, old timestamps wrap around after the year 2262.
            parquet = pyarrow.parquet.ParquetFile(
                file, buffer_size=2**14, pre_buffer=False, coerce_int96_timestamp_unit="us"
            )
            skipped = map(parquet.metadata.row_group, range(self.row_groups.start))
            start = 1 + sum(group.num_rows for group in skipped)
            for batch in parquet.iter_batches(rows, self.row_groups):
                columns = [
                    cells.dictionary_encode() if name in self._categorical else cells
                    for name, cells in zip(batch.schema.names, pa.table(batch).columns, strict=True)
                ]
                yield Block(columns, np.arange(start, start + len(batch)))
                start += len(batch)
