"""Turns a run's results into one self-contained HTML page."""

import base64
import re
from collections.abc import Mapping
from datetime import date
from importlib.metadata import version

import jinja2

from drf_flower.methods import METHODS
from drf_flower.report import wording
from drf_flower.report.figures import Bars, Figure, Section, Table
from drf_flower.report.methods_text import methods_paragraph
from drf_flower.report.plots import svg_of
from drf_flower.report.results import Results
from drf_flower.report.sections import figure_of

_NARROW_CELLS = 50  # characters in a table's widest row, up to which two stand side by side


def _as_file(item: Figure | Table) -> tuple[str, str]:
    """A name to save `item` under, and its contents as a data URI."""
    stem = "-".join(re.findall(r"\w+", item.title.lower()))
    if isinstance(item, Table):
        name, kind, data = f"{stem}.csv", "text/csv", item.csv().encode("utf-8-sig")
    else:
        name, kind, data = f"{stem}.svg", "image/svg+xml", svg_of(item)
    return name, f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _is_wide(item: Figure | Table) -> bool:
    if isinstance(item, Table):
        return max(map(len, item.text().splitlines())) > _NARROW_CELLS
    return isinstance(item, Bars)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("drf_flower.report", "."),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(cell=wording.cell, plural=wording.plural, as_file=_as_file)
_TEMPLATES.tests.update(wide=_is_wide)


def render(results: Results, sections: Mapping[str, Section | None]) -> str:
    """The page for `results` and their `sections`, with its styles and images inside it."""
    name, method = results.subject()
    counts, summaries = method.counts, {each.name: each.summary for each in METHODS.values()}
    leading = counts.leading_metrics() if counts else []
    return _TEMPLATES.get_template("page.html").render(
        results=results,
        sections=sections,
        name=name,
        record=method.training,
        counts=counts,
        cards={metric: figure_of(counts, metric) for metric in leading[:4]},
        wording=wording,
        methods=METHODS,
        meanings=summaries | wording.BASELINE_MEANINGS,
        paragraph=methods_paragraph(results),
        version=version("drf-flower"),
        today=date.today(),
    )
