"""What was read from one file, and what a guarded site would say about it."""

from typing import Any

import pandas as pd

from drf_flower.federation.holding import Holding
from drf_flower.federation.policy import SitePolicy
from drf_flower.report.figures import Table as TextTable
from drf_flower.report.wording import cell, some
from drf_flower.table.encoding import describe_columns
from drf_flower.table.files import Table
from drf_flower.table.schema import Column, Schema, Task


def inspect(table: Table, task: Task, policy: SitePolicy) -> dict[str, Any]:
    """What `check --json` prints."""
    assert table.y is not None
    told = Holding("here", table.X, table.y, policy).describe(task)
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
        "leaves_site": {
            "leaf_floor": told.leaf_floor,
            "classes": told.classes,
            "categories": {c.name: c.categories for c in told.columns if c.kind == "category"},
            "withheld_columns": told.withheld,
        },
    }


def _values(column: Column, cells: pd.Series) -> str:
    if column.kind == "category" or not cells.count():
        return some(column.categories)
    form = "{:%Y-%m-%d}" if column.kind == "date" else "{:.10g}"
    return " to ".join(map(form.format, (cells.min(), cells.max())))


def as_text(found: dict[str, Any]) -> str:
    told, kinds = found["leaves_site"], found["columns"]
    floor, withheld = told["leaf_floor"], told["withheld_columns"]
    rows = [[name, kinds[name], found["missing"][name], found["values"][name]] for name in kinds]
    lines = [
        f"{found['rows']:,} rows, {len(kinds):,} columns, and the target {found['target']!r}.\n",
        TextTable("", ["Column", "Kind", "Missing", "Values"], rows).text(left=(0, 1, 3)),
    ]
    if found["classes"]:
        classes = list(zip(map(str, found["classes"]), found["class_rows"], strict=True))
        lines += ["", TextTable("", ["Class", "Rows"], classes).text()]
    if found["notes"]:
        lines += ["", *map(cell, found["notes"])]
    lines += [
        "\nWhat would leave a guarded site:",
        "  The row count, the columns' names and kinds, and the reading options.",
        f"  Trees, with their split thresholds. Each leaf stands on {floor} rows or more.",
        f"  If an evaluation is asked for, counts over groups of {floor} rows or more.",
    ]
    named = {name: values for name, values in told["categories"].items() if name not in withheld}
    if found["classes"]:
        named = {found["target"]: told["classes"], **named}
    if named:
        lines.append(f"  The names of classes and categories that {floor} rows or more hold:")
        lines += [f"    {cell(name)}: {some(values)}" for name, values in named.items()]
    if withheld:
        names = ", ".join(map(cell, withheld))
        lines.append(f"  No value of these, which look like identifiers or free text: {names}")
    return "\n".join(lines)


def draft_schema(table: Table, task: Task, policy: SitePolicy) -> Schema:
    """The schema of a public table, without its identifiers."""
    withheld = Holding("here", table.X, table.y, policy).describe(task).withheld
    return Schema.infer(table.X.drop(columns=list(withheld)), table.y, task)
