"""Reads those columns of a site's file that a study lists, and no other."""

import os
import re
from collections.abc import Iterable
from typing import Any

import pandas as pd
from msgspec.structs import replace

from drf_flower.options import FILE_OPTIONS
from drf_flower.site_data.comparison import Mismatch
from drf_flower.site_data.conforming import TableCheck, cell_key, columns_read
from drf_flower.site_data.mapping import SiteMapping
from drf_flower.study import Study
from drf_flower.table.cells import are_words
from drf_flower.table.columns import Column, as_text
from drf_flower.table.files import column_names, read_blocks
from drf_flower.table.reading import Kind, Reading, fold, parse_reading

FilePath = str | os.PathLike[str]

_DEFAULTS = Reading()
_MOST_UNREADABLE = 20  # columns that are named at once: each costs a few passes over the file


def read_for_study(
    path: FilePath,
    study: Study,
    mapping_path: FilePath | None = None,
    reading: Reading = _DEFAULTS,
    *,
    site_column: str = "",
) -> tuple[pd.DataFrame, pd.Series, list[str]]:
    """A site's rows under a study's names, their targets, and notes for the site's operator.

    The rows include the study's group. Raises one ValueError that lists every mismatch, each with
    the line of a mapping file that would mend it.

    Args:
        path: The site's file.
        study: What to read.
        mapping_path: The site's mapping file.
        reading: How the file was saved, which overrides the mapping. Options that say what cells
            mean belong in the study or the mapping, and are refused.
        site_column: A column to pass on beside the study's, by which a rehearsal makes sites.
    """
    mapping = SiteMapping.load(mapping_path, columns_read(study)) if mapping_path else SiteMapping()
    saved_as = _saved_as(mapping, reading, study)
    names, check = column_names(path, saved_as), TableCheck(study, mapping)
    wanted = check.columns  # the check's own list, so it passes on a column that is added here
    if site_column and fold(site_column) not in (fold(column.name) for column in wanted):
        wanted.insert(0, Column(site_column, "category"))
    sources = {name: names[at] for name, at in check.find(wanted, names).items()}
    kinds = {sources[column.name]: column.kind for column in wanted if column.name in sources}
    missing = {}
    for name, source in sources.items():
        markers = [*study.reading.markers(name), *map(as_text, mapping.missing.get(name, ()))]
        if kinds[source] == "number":  # the check takes whole numbers out far more quickly
            markers = [marker for marker in markers if not marker.lstrip("-").isdecimal()]
        if markers:
            missing[source] = tuple(markers)
    forced = (source for name, source in sources.items() if study.reading.forces_number(name))
    saved_as = replace(saved_as, numbers=tuple(forced), missing=missing)
    words_of = {
        sources[name]: tuple(recode)
        for name, recode in mapping.recode.items()
        if name in sources and kinds[sources[name]] != "category"
        if not all(map(_is_number, recode))
    }
    # Recoded words such as "<1" are read apart, so that `decimal` and `dates` hold for the rest.
    hidden = {source: missing.get(source, ()) + words for source, words in words_of.items()}
    without_words = replace(saved_as, missing=missing | hidden)
    cells = _read_what_reads(path, without_words, kinds, check) if kinds else {}
    for source in words_of.keys() & cells.keys():
        texts = _texts(path, saved_as, source)
        cells[source] = _with_words(cells[source], texts, words_of[source])
    named = {name: cells[source] for name, source in sources.items() if source in cells}
    return check.finish(named, os.fspath(path))


def _saved_as(mapping: SiteMapping, given: Reading, study: Study) -> Reading:
    for option in Reading.__struct_fields__:
        meanings = getattr(_DEFAULTS, option), getattr(study.reading, option)
        if option not in FILE_OPTIONS and getattr(given, option) not in meanings:
            raise ValueError(f"with a study, {option} is set in the study or in a mapping file")
    mapped = parse_reading(**{option: getattr(mapping, option) for option in FILE_OPTIONS})
    changed = (name for name in FILE_OPTIONS if getattr(given, name) != getattr(_DEFAULTS, name))
    return replace(mapped, **{option: getattr(given, option) for option in changed})


def _is_number(text: str) -> bool:
    return text.lstrip("-").replace(".", "", 1).isdecimal()


def _read(path: FilePath, reading: Reading, kinds: dict[str, Kind]) -> tuple[Any, list[str]]:
    blocks = list(read_blocks(path, reading, kinds))
    return dict(pd.concat([b.X for b in blocks], ignore_index=True).items()), blocks[-1].notes


def _texts(path: FilePath, reading: Reading, name: str) -> Any:
    return _read(path, reading, {name: "category"})[0][name].astype(object)


def _with_words(values: pd.Series, texts: pd.Series, recoded: Iterable[str]) -> pd.Series:
    """A column's `values`, but its `texts` where those are to be `recoded` or are value labels."""
    to_recode = texts.map(cell_key, "ignore").isin(map(cell_key, recoded))
    # SPSS and Stata have a number behind each label, which must not pass for a recoded one.
    words = [text for text in texts.dropna().unique() if are_words([text])]
    labelled = values.notna() & texts.isin(words)
    return texts.where(to_recode | labelled, values.astype(object))


def _read_what_reads(
    path: FilePath, reading: Reading, kinds: dict[str, Kind], check: TableCheck
) -> dict[str, pd.Series]:
    """The columns of these `kinds`. The reader stops at a bad cell, so halving finds the others."""
    try:
        cells, notes = _read(path, reading, kinds)
    except ValueError as error:
        failure = error
    else:
        check.notes += notes
        return dict(cells)
    _read(path, reading, {next(iter(kinds)): "category"})  # fails if the fault is the whole file's
    cells, parts, n_unreadable = {}, [list(kinds)], 0
    while parts and n_unreadable < _MOST_UNREADABLE:
        part = parts.pop()
        try:
            cells |= _read(path, reading, {name: kinds[name] for name in part})[0]
        except ValueError as error:
            if len(part) > 1:
                parts += [part[len(part) // 2 :], part[: len(part) // 2]]
                continue
            n_unreadable += 1
            if (mixed := _values_and_text(path, reading, part[0], kinds[part[0]])) is not None:
                cells[part[0]] = mixed
            else:
                cause = str(error).removeprefix(f"{os.fspath(path)}: ")
                check.mismatches.append(Mismatch(part[0], cause))
    if not n_unreadable:
        raise failure
    if parts:
        check.mismatches.append(Mismatch("", "More columns may differ: the rest were not read."))
    return dict(cells)


def _values_and_text(path: FilePath, reading: Reading, name: str, kind: Kind) -> Any:
    """The column `name` with text where a cell is not of its `kind`, or None for other faults."""
    try:
        texts = _texts(path, reading, name)
        if kind == "number":
            lenient = replace(reading, numbers=(name,))
        else:
            words = (text for text in texts.dropna().unique() if not re.search(r"\d", text))
            lenient = replace(reading, missing={name: (*reading.markers(name), *words)})
        values = _read(path, lenient, {name: kind})[0][name]
    except ValueError:
        return None
    stray = texts.notna() & values.isna()
    return texts.where(stray, values.astype(object)) if stray.any() else None
