"""Reading a file for a model that is already trained."""

from pathlib import Path

import numpy as np
import pandas as pd
from msgspec.structs import asdict, replace

from drf_flower.compiled import Array
from drf_flower.schema import Schema
from drf_flower.table.columns import Features
from drf_flower.table.encoding import encode, in_schema_order
from drf_flower.table.files import ParsedTable, column_names
from drf_flower.table.reading import Kind, Reading, fold
from drf_flower.table.unknown import refuse_unknown_columns

_SAMPLED_ROWS = 4096  # a shorter file is judged whole, as a table of its size is


class CategorySample:
    """The cells in `schema`'s columns of categories, of rows drawn evenly from a file's blocks.

    Attributes:
        places: The indices of those columns.
    """

    def __init__(self, schema: Schema) -> None:
        self.places = [at for at, column in enumerate(schema.columns) if column.categories]
        self._schema, self._rng = schema, np.random.default_rng(0)
        self._rows: pd.DataFrame | None = None

    def add(self, block: ParsedTable) -> None:
        """Give each row of `block` a random number, and keep the rows with the lowest so far."""
        if not self.places:
            return
        cells = in_schema_order(self._schema, block.X, "the model").iloc[:, self.places]
        lots = self._rng.random(len(cells))
        drawn = np.argsort(lots)[:_SAMPLED_ROWS]
        # As plain values, since a block's categories are just those it holds, and declare nothing.
        rows = cells.iloc[drawn].astype(object).set_axis(lots[drawn])
        self._rows = pd.concat([self._rows, rows]).sort_index().iloc[:_SAMPLED_ROWS]

    def refuse_unknown(self) -> None:
        """Raise ValueError if most values in a column are unknown to the model."""
        if self._rows is not None:
            columns = tuple(self._schema.columns[at] for at in self.places)
            features = Features(columns=columns, named=False, reading=self._schema.reading)
            refuse_unknown_columns(features, self._rows, encode(features, self._rows))


def count_unknown(schema: Schema, block: ParsedTable, values: Array) -> dict[str, int]:
    """How many of a `block`'s cells, encoded as `values`, `schema` does not know, by fault."""
    missing = np.isnan(values)
    counts = {"Rows with no value to predict from": int(missing.all(axis=1).sum())}
    given = in_schema_order(schema, block.X, "the model")
    for at, column in enumerate(schema.columns):
        if column.kind == "category":
            what = f"Cells of {column.name!r} taken as missing, as the model does not know them"
            counts[what] = int((missing[:, at] & given.iloc[:, at].notna()).sum())
        elif column.bounds:
            outside = (values[:, at] < column.bounds[0]) | (values[:, at] > column.bounds[1])
            counts[f"Values of {column.name!r} outside the model's range"] = int(outside.sum())
    return counts


def as_in_training(schema: Schema, given: Reading) -> Reading:
    """The `schema`'s options. `given` markers and number columns add to them; others replace."""
    trained, defaults = schema.reading or Reading(), asdict(Reading())
    changes = {name: value for name, value in asdict(given).items() if value != defaults[name]}
    changes["numbers"] = trained.numbers + given.numbers
    changes["categories"] = tuple(c.name for c in schema.columns if "NA" in c.categories)
    changes["missing"] = trained.missing | {
        name: trained.missing.get(name, ()) + markers for name, markers in given.missing.items()
    }
    return replace(trained, **changes)


def model_kinds(schema: Schema, path: Path, reading: Reading) -> dict[str, Kind]:
    """The columns that `schema` needs of `path`, under `reading`. Without names, by position."""
    names = schema.names
    if not schema.named and not set(names) <= set(in_file := column_names(path, reading)):
        outcomes = set(map(fold, reading.outcome_columns))
        in_file = [name for name in in_file if fold(name) not in outcomes]
        if len(in_file) != len(names):
            raise ValueError(
                f"{path} has {len(in_file)} columns. The model's have no names, so it takes "
                f"exactly {len(names)}, in the order of training"
            )
        names = in_file
    absent = {fold(column.name) for column in schema.columns if column.optional}
    if absent:
        absent -= set(map(fold, column_names(path, reading)))
    columns = zip(names, schema.columns, strict=True)
    return {name: column.kind for name, column in columns if fold(name) not in absent}
