"""A run's results as files."""

from pathlib import Path
from typing import Any

import msgspec

from drf_flower.report.results import Results


def write_report(results: Results, folder: str | Path) -> Path:
    """Write `results` into `folder` as results.json and report.html, and return the page's path."""
    from drf_flower.report.page import render  # brings in matplotlib, which is slow to import

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    encoded = msgspec.json.encode(results.document(), enc_hook=_plain)
    (folder / "results.json").write_bytes(msgspec.json.format(encoded) + b"\n")
    page = folder / "report.html"
    page.write_text(render(results), encoding="utf-8")
    return page


def _plain(value: Any) -> Any:
    """NumPy's arrays and scalars as Python's; anything else, such as a path, as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
