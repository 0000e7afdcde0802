"""A run's results as files."""

from pathlib import Path
from typing import Any

import msgspec

from drf_flower.atomic import replacing_files, write_atomically
from drf_flower.forest.model import Forest
from drf_flower.forest.storage import save_forest
from drf_flower.report.figures import Table
from drf_flower.report.results import Results
from drf_flower.report.sections import sections_of


def write_report(results: Results, folder: str | Path, model: Forest | None = None) -> Path:
    """Write `results` into `folder` as results.json and report.html, and return the page's path.

    A `model` goes beside them as model.drf. The files replace earlier ones all together or not at
    all, and results.json is the last to appear.
    """
    from drf_flower.report.page import render  # brings in matplotlib, which is slow to import

    sections = sections_of(results)
    tables = [
        item for part in sections.values() if part for item in part.items if isinstance(item, Table)
    ]
    encoded = msgspec.json.encode({**results.document(), "tables": tables}, enc_hook=_plain)
    with replacing_files(Path(folder)) as draft:
        write_atomically(draft / "results.json", msgspec.json.format(encoded) + b"\n")
        write_atomically(draft / "report.html", render(results, sections).encode("utf-8"))
        if model:
            save_forest(model, draft / "model.drf")
    return Path(folder, "report.html")


def _plain(value: Any) -> Any:
    """NumPy's arrays and scalars as Python's; anything else, such as a path, as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
