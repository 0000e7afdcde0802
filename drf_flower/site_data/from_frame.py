"""The check against a study, for a table that a program has read already."""

import logging
from typing import Any

import numpy as np
import pandas as pd

from drf_flower.checks import Faults, require
from drf_flower.site_data.comparison import listed
from drf_flower.site_data.conforming import LABELLED_FOR, TableCheck
from drf_flower.site_data.mapping import SiteMapping
from drf_flower.study import Study
from drf_flower.table.encoding import as_table, names_of
from drf_flower.tasks.time_to_event import time_and_event_of

_remarks = logging.getLogger("drf_flower.rows")


def conform(X: Any, y: Any, study: Study, site: str, discreet: bool = False) -> tuple[Any, Any]:
    """The rows and targets as a study has them. What is left out is logged.

    Raises one ValueError that lists every mismatch.

    Args:
        X: A DataFrame, or an array with the study's group and columns in their order.
        y: The targets.
        study: What they must fit.
        site: What messages call the table.
        discreet: The error's text names columns alone, and its notes have the rest. Flower sends
            the text of a client's error to the coordinator, and mismatches show cells.
    """
    check = TableCheck(study, SiteMapping(), in_file=False)
    *wanted, target = check.columns
    require(y is not None and len(y) == len(X), f"X has {len(X):,} rows, and y must have as many")
    if not len(X) or (study.schema and not study.schema.named):
        return X, y
    table, attrs, times = as_table(X), getattr(y, "attrs", {}), {}
    if study.schema and study.schema.times:
        times[wanted.pop().name], y = map(pd.Series, time_and_event_of(y))
    if (names := names_of(table)) is None:
        names = [column.name for column in wanted]
        fault = f"{site} has no column names, so it needs the study's {len(names)}, in their order"
        require(table.shape[1] == len(names), fault)
        table = pd.DataFrame(table)
    places = check.find(wanted, names)
    cells = {name: table.iloc[:, at].reset_index(drop=True) for name, at in places.items()}
    cells |= {name: column.reset_index(drop=True) for name, column in times.items()}
    labels = y if isinstance(y, pd.Series) else pd.Series(np.asarray(y, object).ravel())
    cells[target.name] = labels.reset_index(drop=True).infer_objects()
    cells[target.name].attrs = attrs
    try:
        X, y, notes = check.finish(cells, site)
    except Faults as faults:
        if not discreet:
            raise
        columns = listed([mismatch.column for mismatch in check.mismatches])
        error = ValueError(f"{site} does not fit the study in {columns}")
        error.add_note("\n".join(faults.lines[1:]))
    else:
        for note in notes if LABELLED_FOR not in attrs else ():  # else they were given once
            _remarks.warning("%s: %s", site, note)
        return X, y
    raise error  # outside the handler, so that it carries no cause that shows cells
