"""What was read from one file, and what a guarded site would say about it."""

from typing import Any

import msgspec
import pandas as pd

from drf_flower.cli.remarks import site_remarks
from drf_flower.deployment.disclosure import disclosure
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.site import Site
from drf_flower.federation.site_table import SiteTable
from drf_flower.methods import METHODS
from drf_flower.report import figures
from drf_flower.report.wording import cell, some
from drf_flower.schema import Schema
from drf_flower.table.columns import Column
from drf_flower.table.encoding import describe_columns
from drf_flower.table.files import ParsedTable
from drf_flower.table.reading import Reading
from drf_flower.tasks import find_task


def summary(name: str, table: ParsedTable, task: str, policy: SitePolicy, as_json: bool) -> str:
    if len(table.X) < policy.leaf_floor:
        raise ValueError(
            f"{name} has {len(table.X)} rows; a site needs {policy.leaf_floor} or more"
        )
    site = Site(name, table.X, table.y, policy, METHODS)
    with site_remarks():
        if as_json:
            told = site.table.describe(find_task(task))
            leaving = {
                "leaf_floor": told.leaf_floor,
                "classes": told.classes,
                "categories": {c.name: c.categories for c in told.columns if c.categories},
                "withheld_columns": told.withheld,
            }
            return msgspec.json.encode({**_as_read(table, task), "leaves_site": leaving}).decode()
        leaving_text = disclosure(site, task)
    return f"{_as_text(_as_read(table, task))}\n\n{leaving_text}"


def _as_read(table: ParsedTable, task: str) -> dict[str, Any]:
    assert table.y is not None
    counts = table.y.value_counts().sort_index() if task == "classification" else pd.Series()
    columns = describe_columns(table.X)
    return {
        "rows": len(table.X),
        "target": table.y.name,
        "columns": {column.name: column.kind for column in columns},
        "missing": table.X.isna().sum().to_dict(),
        "values": {column.name: _values(column, table.X[column.name]) for column in columns},
        "classes": counts.index.tolist(),
        "class_rows": counts.tolist(),
        "notes": table.notes,
    }


def _values(column: Column, cells: pd.Series) -> str:
    if column.kind == "category" or not cells.count():
        return some(column.categories, 4)
    form = "{:%Y-%m-%d}" if column.kind == "date" else "{:.10g}"
    return " to ".join(map(form.format, (cells.min(), cells.max())))


def _as_text(found: dict[str, Any]) -> str:
    kinds = found["columns"]
    columns = [[name, kinds[name], found["missing"][name], found["values"][name]] for name in kinds]
    classes = list(zip(map(str, found["classes"]), found["class_rows"], strict=True))
    parts = [
        f"{found['rows']:,} rows, {len(kinds):,} columns, and the target {found['target']!r}.",
        figures.Table("", ["Column", "Kind", "Missing", "Values"], columns).text(left=(0, 1, 3)),
        figures.Table("", ["Class", "Rows"], classes).text() if classes else "",
        "\n".join(map(cell, found["notes"])),
    ]
    return "\n\n".join(filter(None, parts))


def draft_schema(name: str, table: ParsedTable, task: str, policy: SitePolicy) -> Schema:
    """The schema of a public table, without its identifiers."""
    withheld = SiteTable(name, table.X, table.y, policy).describe(find_task(task)).withheld
    schema = Schema.infer(table.X.drop(columns=list(withheld)), table.y, task)
    # What cells mean carries over to prediction. How this one file was saved does not.
    reading = Reading(missing=table.reading.missing, numbers=table.reading.numbers)
    return msgspec.structs.replace(schema, reading=reading if reading != Reading() else None)
