"""What was read from one file, and what a guarded site would say about it."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from drf_flower.cli.option_checks import refuse_beside_study
from drf_flower.cli.remarks import site_remarks
from drf_flower.cli.what_leaves import what_leaves
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.site import Site
from drf_flower.federation.site_table import SiteTable
from drf_flower.methods import METHODS, load_study
from drf_flower.options import READING, take
from drf_flower.report import figures
from drf_flower.report.wording import cell, some
from drf_flower.schema import Schema
from drf_flower.site_data import read_for_study
from drf_flower.study import Study
from drf_flower.table.columns import Column
from drf_flower.table.encoding import describe_columns
from drf_flower.table.files import ParsedTable
from drf_flower.table.reading import Reading, parse_reading
from drf_flower.tasks.task import Task


def summary(name: str, table: ParsedTable, study: Study, policy: SitePolicy, as_json: bool) -> str:
    """What `check` prints.

    Args:
        name: The site's name.
        table: Its rows.
        study: Gives the task that the target is checked for, and the group.
        policy: What may leave it.
        as_json: JSON, in place of tables and words.
    """
    if len(table.X) < policy.leaf_floor:
        raise ValueError(
            f"{name} has {len(table.X)} rows; a site needs {policy.leaf_floor} or more"
        )
    site, task = Site(name, table.X, table.y, policy, METHODS, group=study.group), study.task
    with site_remarks():
        if as_json:
            told = site.table.describe(task)
            leaving = {
                "leaf_floor": told.leaf_floor,
                "classes": told.classes,
                "categories": {c.name: c.categories for c in told.columns if c.categories},
                "withheld_columns": told.withheld,
            }
            return msgspec.json.encode({**_as_read(table, task), "leaves_site": leaving}).decode()
        leaving_text = what_leaves(site, task)
    return f"{_as_text(_as_read(table, task))}\n\n{leaving_text}"


def summary_in_study(
    path: Path, study_path: Path, mapping: Path | None, given: dict[str, Any], as_json: bool
) -> str:
    """What `check --study` prints if the file fits. Otherwise the error lists every mismatch.

    Args:
        path: The site's file.
        study_path: The study's.
        mapping: The site's mapping file.
        given: Options, of which only those that say how the file was saved apply.
        as_json: JSON, in place of tables and words.
    """
    study, reading = load_study(study_path), parse_reading(**take(given, READING))
    refuse_beside_study(given)
    X, y, notes = read_for_study(path, study, mapping, reading)
    features = X.drop(columns=[study.group] if study.group else [])
    facts = _as_read(ParsedTable(features, y, notes, study.reading), study.task)
    if as_json:
        return msgspec.json.encode({**facts, "fingerprint": study.fingerprint}).decode()
    return f"{_as_text(facts)}\n\nThe file fits the study.\nFingerprint: {study.fingerprint}"


def _as_read(table: ParsedTable, task: type[Task]) -> dict[str, Any]:
    assert table.y is not None
    counts = task.count_labels(table.y)
    if table.reading.time:
        outcomes = task.of(table.y)
        kinds, codes = outcomes.outcomes(outcomes.encode(table.y))
        counts = dict(zip(kinds, np.bincount(codes, minlength=len(kinds)).tolist(), strict=True))
    columns = describe_columns(table.X)
    return {
        "rows": len(table.X),
        "target": getattr(table.y, "name", table.reading.target),
        "columns": {column.name: column.kind for column in columns},
        "missing": table.X.isna().sum().to_dict(),
        "values": {column.name: _values(column, table.X[column.name]) for column in columns},
        "classes": list(counts),
        "class_rows": list(counts.values()),
        "notes": table.notes,
    }


def _values(column: Column, cells: pd.Series) -> str:
    if column.kind == "category" or not cells.count():
        return some(column.categories, 4)
    form = "{:%Y-%m-%d}" if column.kind == "date" else "{:.10g}"
    return " to ".join(map(form.format, (cells.min(), cells.max())))


def _as_text(facts: dict[str, Any]) -> str:
    kinds = facts["columns"]
    columns = [[name, kinds[name], facts["missing"][name], facts["values"][name]] for name in kinds]
    classes = list(zip(map(str, facts["classes"]), facts["class_rows"], strict=True))
    parts = [
        f"{facts['rows']:,} rows, {len(kinds):,} columns, and the target {facts['target']!r}.",
        figures.Table("", ["Column", "Kind", "Missing", "Values"], columns).text(left=(0, 1, 3)),
        figures.Table("", ["Class", "Rows"], classes).text() if classes else "",
        "\n".join(map(cell, facts["notes"])),
    ]
    return "\n\n".join(filter(None, parts))


def draft_schema(name: str, table: ParsedTable, task: type[Task], policy: SitePolicy) -> Schema:
    """The schema of the public `table` called `name`, for `task`.

    It leaves out the columns that a site under `policy` would take for identifiers.
    """
    withheld = SiteTable(name, table.X, table.y, policy).describe(task).withheld
    schema = Schema.infer(table.X.drop(columns=list(withheld)), table.y, task.name)
    # What cells mean carries over to prediction. How this one file was saved does not.
    reading = Reading(missing=table.reading.missing, numbers=table.reading.numbers)
    return msgspec.structs.replace(schema, reading=reading if reading != Reading() else None)
