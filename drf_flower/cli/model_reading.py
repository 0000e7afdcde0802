"""Reading a file for a model that is already trained."""

from pathlib import Path

import numpy as np
from msgspec.structs import asdict, replace

from drf_flower.compiled import Array
from drf_flower.schema import Schema
from drf_flower.table.encoding import in_schema_order
from drf_flower.table.files import ParsedTable, column_names
from drf_flower.table.reading import Kind, Reading, fold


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
