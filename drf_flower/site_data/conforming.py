"""Brings a table under a study's names and values, and collects every way in which it differs."""

import difflib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from drf_flower.checks import Faults, require
from drf_flower.site_data import comparison
from drf_flower.site_data.comparison import Mismatch, listed
from drf_flower.site_data.mapping import SiteMapping
from drf_flower.study import Study
from drf_flower.table.cells import clean, without_placeholders
from drf_flower.table.columns import Column, as_text
from drf_flower.table.encoding import match_names
from drf_flower.table.labels import WrongTask, positions
from drf_flower.table.reading import Reading, fold
from drf_flower.table.series import encode_series, factorize
from drf_flower.table.spelling import plain_spelling
from drf_flower.tasks.time_to_event import read_events

# A key of the targets' `attrs`. Mapping labels twice could swap classes, so it says they are done.
LABELLED_FOR = "drf_flower.labels"
_MICROSECONDS_A_DAY = 86_400e6
_MOST_LABELS_LOST = 0.05  # of a site's rows, even if they are fewer people than the floor


def columns_read(study: Study) -> list[Column]:
    """All that `study` reads of a table: any group, the features, any time, and the target."""
    if not study.schema:
        raise ValueError("the study lists no columns: draft one with `drf-flower study`")
    name, time = study.reading.target or "the target", _time_column(study)
    amount = Column(time or name, "number", bounds=study.target_range, unit=study.target_unit)
    outcome = [amount] * (not study.schema.classes)
    outcome += [Column(name, "category")] * bool(study.schema.classes or time)
    group = [Column(study.group, "category")] if study.group else []
    return [*group, *study.schema.columns, *outcome]


def _time_column(study: Study) -> str | None:
    assert study.schema
    return (study.reading.time or "the time") if study.schema.times else None


class TableCheck:
    """Gathers the `mismatches` and `notes` of one table against `study`, under a site's `mapping`.

    Unless the table is `in_file`, it has no mapping file, and the mends are left out.
    """

    def __init__(self, study: Study, mapping: SiteMapping, in_file: bool = True) -> None:
        self.columns = columns_read(study)
        self._study, self._mapping, self._in_file = study, mapping, in_file
        self._people: Any = None
        self.mismatches: list[Mismatch] = []
        self.notes: list[str] = []

    def find(self, wanted: Sequence[Column], names: Sequence[str]) -> dict[str, int]:
        """The index among a table's `names` of each `wanted` column that it has."""
        mapping = self._mapping
        sources = {new: old for old, new in mapping.rename.items()}
        given_away = set(map(fold, mapping.rename))
        asked = {
            c.name: sources.get(c.name, c.name) for c in wanted if c.name not in mapping.constant
        }
        asked = {n: old for n, old in asked.items() if n in sources or fold(n) not in given_away}
        keys = set(map(fold, asked.values()))
        used = [at for at, name in enumerate(names) if fold(name) in keys]  # the rest may repeat
        matches = match_names(list(asked.values()), [names[at] for at in used])
        places = {n: used[at] for n, at in zip(asked, matches, strict=True) if at is not None}
        spare = {fold(name): name for name in names if fold(name) not in keys}
        for column in wanted:
            if column.name not in places and column.name not in mapping.constant:
                self._lacks(column, sources.get(column.name), spare)
        return places

    def _lacks(self, column: Column, source: str | None, spare: dict[str, str]) -> None:
        name, word = column.name, fold(source or column.name)
        close = []
        if len(self.mismatches) + len(self.notes) < 100:  # each search reads every spare name
            close = [key for key in spare if word in key] or difflib.get_close_matches(word, spare)
        hint = f" Is it {spare[close[0]]!r}?" if close else ""
        if column.optional and not source:
            self.notes.append(f"Optional column {name!r} is absent: it counts as missing.{hint}")
            return
        mends = [self._mapping.line("rename", spare[close[0]] if close else "ITS NAME HERE", name)]
        if not close and column.categories:
            mends.append(self._mapping.line("constant", name, "?") + "  # if it is fixed")
        renamed = f", which the mapping renames to {name!r}" if source else ""
        self.mismatches.append(
            Mismatch(name, f"There is no column {source or name!r}{renamed}.{hint}", mends)
        )

    def finish(self, cells: dict[str, pd.Series], site: str) -> tuple[Any, Any, list[str]]:
        """X, y and the notes, from the `cells` of each column of the table called `site`."""
        study, (*wanted, target) = self._study, self.columns
        n_rows = max(map(len, cells.values()), default=0)
        cells = cells | {n: pd.Series([v] * n_rows) for n, v in self._mapping.constant.items()}
        self._people, X = np.arange(n_rows), {}
        for column in wanted:
            if column.name not in cells:
                dtype = {"number": float, "category": "category", "date": "datetime64[us]"}
                X[column.name] = pd.Series(index=range(n_rows), dtype=dtype[column.kind])
            elif column.name == study.group:
                X[column.name] = self._group(column.name, cells[column.name])
            else:
                X[column.name] = self._feature(column, cells[column.name])
        y = self._target(target, cells[target.name]) if target.name in cells else None
        if self.mismatches or y is None:
            raise Faults(*self._report(site))
        y = y.rename(study.reading.target)
        if time := _time_column(study):
            y = pd.DataFrame({"time": X.pop(time), "event": y})
        labelled = pd.DataFrame(y).notna().all(axis=1).to_numpy()
        y = y[labelled]
        if n_unlabelled := n_rows - len(y):
            self.notes.append(f"Rows left out for having no label: {n_unlabelled:,}.")
        require(len(y), f"{site} has no rows with a label")
        y = y.reset_index(drop=True).infer_objects()
        y.attrs[LABELLED_FOR] = study.reading.labels
        return pd.DataFrame(X)[labelled].reset_index(drop=True), y, self.notes

    def _report(self, site: str) -> Iterable[str]:
        yield f"{site} does not fit the study:"
        for _, fault, mends in self.mismatches:
            yield f"- {fault}"
            for at, mend in enumerate(mends if self._in_file else ()):
                yield from ["  or"] * bool(at)
                yield f"    {mend}"
        if self._in_file and any(mismatch.mends for mismatch in self.mismatches):
            yield "Put the indented lines that are true in a file, and pass it as --mapping."
        yield "If it is the study that is wrong, ask whoever drafted it to edit it."

    def _mapped(self, name: str, cells: pd.Series, with_study_markers: bool = True) -> pd.Series:
        """`cells` without the markers of missing values, and recoded."""
        markers = [*self._mapping.missing.get(name, ())]
        markers += self._study.reading.markers(name) if with_study_markers else ()
        changes = {**self._mapping.recode.get(name, {}), **dict.fromkeys(map(as_text, markers))}
        return _replaced(cells, changes) if changes else cells

    def _by_person(self, cells: pd.Series) -> pd.Series:
        return cells.set_axis(self._people).dropna()

    def _group(self, name: str, cells: pd.Series) -> pd.Series:
        cells = self._mapped(name, cells)
        if n_blank := cells.isna().sum():
            fault = f"Column {name!r} names no person in {n_blank:,} rows. Fill them in."
            self.mismatches.append(Mismatch(name, fault))
        else:
            self._people = cells.factorize()[0]
        return cells

    def _feature(self, column: Column, cells: pd.Series) -> pd.Series:
        cells = self._mapped(column.name, cells)
        if column.kind == "category" and not column.categories:
            return cells
        if column.kind == "category":
            codes = encode_series(column, cells, None)
            known = pd.Series(~np.isnan(codes))
            held = pd.Categorical.from_codes(
                np.where(known, codes, -1).astype(int), column.categories
            )
            strays = _written(cells.mask(known)).map(as_text, "ignore")
            self._compare_values(column, strays.where(~known, held), known, column.categories)
            return pd.Series(held)
        if column.kind == "date":
            return self._dates(column, cells)
        numbers = self._numbers(column, cells)
        if column.coded and column.bounds:
            low, high = column.bounds
            known = numbers.between(low, high) & (numbers % 1 == 0)
            codes = range(int(low), int(min(high, low + 1000)) + 1)
            self._compare_values(column, numbers, known, codes)
            return numbers.where(known)
        if column.name == _time_column(self._study) and (n_negative := (numbers < 0).sum()):
            fault = f"The time {column.name!r} is negative in {n_negative:,} rows."
            self.mismatches.append(Mismatch(column.name, fault))
        self._compare_range(column, numbers)
        return numbers

    def _parsed(self, column: Column, cells: pd.Series) -> pd.Series:
        """`cells` as the numbers or days of `column`. Any that are neither are a mismatch."""
        name, forced = column.name, self._study.reading.forces_number(column.name)
        with suppress(ValueError):
            return pd.Series(encode_series(column, cells, None)).replace([np.inf, -np.inf], np.nan)
        cells = _written(cells, placeholders=True).map(as_text, "ignore")
        try:
            values = pd.Series(encode_series(column, cells, Reading(numbers=(name,))))
        except ValueError as error:
            self.mismatches.append(Mismatch(name, f"The {error}."))
            return pd.Series(np.nan, cells.index)
        texts = cells[values.isna()].value_counts()
        if forced and values.count():
            self.notes.append(f"Cells of {name!r} taken as missing: {texts.sum():,}.")
            return values
        # Forced reading drops symbols such as %, and then finds no cell to show.
        held = texts.index.tolist() or cells.dropna().unique().tolist()
        fault = f"Column {name!r} should hold {column.kind}s, but has {listed(held)}."
        self.mismatches.append(
            Mismatch(name, fault, comparison.recoding(name, held, (), self._mapping))
        )
        return values

    def _numbers(self, column: Column, cells: pd.Series) -> pd.Series:
        return self._parsed(column, cells) * self._mapping.scale.get(column.name, 1)

    def _dates(self, column: Column, cells: pd.Series) -> pd.Series:
        days = self._parsed(column, cells)
        self._compare_range(column, np.floor(days))
        if cells.dtype.kind == "M":
            return cells
        return pd.Series((days * _MICROSECONDS_A_DAY).round().to_numpy().astype("datetime64[us]"))

    def _compare_range(self, column: Column, numbers: pd.Series) -> None:
        values = numbers.dropna()
        n_outside = (~values.between(*column.bounds)).sum() if column.bounds else 0
        if n_outside > len(values) / 2:
            self.mismatches.append(comparison.out_of_range(column, values, self._mapping))
        elif n_outside:
            self.notes.append(
                f"Values of {column.name!r} outside {comparison.range_text(column)}, "
                f"which are used as they are: {n_outside:,}."
            )

    def _compare_values(
        self, column: Column, cells: pd.Series, known: pd.Series, allowed: Sequence[Any]
    ) -> None:
        values = self._by_person(cells)
        known = self._by_person(known.where(cells.notna())).astype(bool)
        if known.all():
            return
        name, unknown = column.name, values[~known].value_counts()
        shown = listed([comparison.plain(value) for value in unknown.index.tolist()])
        if comparison.are_strays(values, known, allowed, self._study.leaf_floor):
            self.notes.append(
                f"Cells of {name!r} with {shown}, taken as missing: {unknown.sum():,}."
            )
            return
        held = list(map(as_text, values.value_counts().index.tolist()))
        fault = f"Column {name!r} has unknown values in {unknown.sum():,} rows: {shown}. "
        fault += f"The study has {listed(allowed)}."
        self.mismatches.append(
            Mismatch(name, fault, comparison.recoding(name, held, allowed, self._mapping))
        )

    def _target(self, target: Column, cells: pd.Series) -> pd.Series:
        assert self._study.schema
        name, classes, labels = target.name, self._study.schema.classes, self._study.reading.labels
        done = cells.attrs.get(LABELLED_FOR) == labels
        cells = self._mapped(name, cells, with_study_markers=not done)
        if target.kind == "number":
            self._compare_range(target, numbers := self._numbers(target, cells))
            return numbers
        if _time_column(self._study):
            mapped = labels and not done and cells.dtype != bool
            return self._events(name, _replaced(cells, labels) if mapped else cells)
        if labels and not done:
            self._refuse_ambiguous(name, set(map(cell_key, cells.dropna().unique().tolist())))
            cells = _replaced(cells, labels)
        codes, distinct = cells.factorize()
        at = positions(classes, distinct.tolist())
        spelled = Column(name, "category", tuple(map(as_text, classes)))
        at = np.where(
            at < 0, [-1 if c is None else c for c in map(spelled.code, distinct.tolist())], at
        ).astype(int)
        y = pd.Series(np.array([*classes, None], object)[np.append(at, -1)[codes]])
        unknown = self._by_person(cells.astype(object).where(y.isna()))
        if len(unknown):
            shown = listed(list(map(as_text, unknown.value_counts().index.tolist())))
            fault = f"The target {name!r} has {shown} in {len(unknown):,} rows, "
            fault += f"but the study's classes are {listed(classes)}."
            few = unknown.index.nunique() < self._study.leaf_floor
            if few and len(unknown) <= _MOST_LABELS_LOST * len(y) and (at >= 0).sum() > 1:
                self.notes.append(f"{fault} Those rows count as having no label.")
            else:
                held = list(map(as_text, distinct.tolist()))
                self.mismatches.append(
                    Mismatch(name, fault, comparison.recoding(name, held, classes, self._mapping))
                )
        return y

    def _events(self, name: str, cells: pd.Series) -> pd.Series:
        cells = _written(cells)
        try:
            return pd.Series(read_events(cells.dropna()), cells.dropna().index).reindex(cells.index)
        except WrongTask:
            held = list(map(as_text, cells.dropna().unique().tolist()))
            fault = f"The event {name!r} has {listed(held)}, and needs 1 for an event, 0 for none."
            mend = self._mapping.line("recode", name, dict.fromkeys(held[:10], "?"))
            self.mismatches.append(Mismatch(name, fault, [mend]))
            return cells

    def _refuse_ambiguous(self, name: str, held: set[str]) -> None:
        """Labels such as 1=0 and 2=1 would merge the classes of a site that has 0 and 1 already."""
        assert self._study.schema
        labels = {
            cell_key(label): cell_key(new) for label, new in self._study.reading.labels.items()
        }
        moved = {label for label in held if labels.get(label, label) != label}
        if (
            moved
            and held - labels.keys()
            and held <= set(map(cell_key, self._study.schema.classes))
        ):
            back = {new: label for label, new in labels.items() if new in held}
            fault = (
                f"The target {name!r} seems to hold the study's classes already, but the study "
                f"takes {listed(sorted(moved))} for a label of another class."
            )
            self.mismatches.append(
                Mismatch(name, fault, [self._mapping.line("recode", name, back)])
            )


def cell_key(value: Any) -> str:
    """The text by which a cell matches: 1, 1.0 and "1.0" are the same, but "01" is not."""
    if isinstance(value, pd.Timestamp):
        return str(value.isoformat()).removesuffix("T00:00:00")
    return plain_spelling(as_text(value))


def _written(cells: pd.Series, placeholders: bool = False) -> pd.Series:
    """`cells` without texts such as "?", which files use for missing, or `placeholders` as "-"."""
    indices, values = factorize(cells)
    texts = clean(pa.chunked_array([list(map(as_text, values))], pa.string()))
    filled = (without_placeholders(texts) if placeholders else texts).is_valid().to_numpy()
    return cells.astype(object).where(np.append(filled, False)[indices])


def _replaced(cells: pd.Series, changes: dict[str, Any]) -> pd.Series:
    """`cells` with all `changes` made at once."""
    by_key = {cell_key(old): new for old, new in changes.items()}
    if cells.dtype.kind == "f" and all(new is None for new in by_key.values()):
        # Numbers may all differ, and the way below takes a Python call for each.
        return cells.mask(cells.isin(pd.to_numeric(pd.Series(list(by_key)), errors="coerce")))
    codes, distinct = cells.factorize()
    values = [by_key.get(cell_key(v), v) for v in distinct.tolist()]
    return pd.Series(np.array([*values, None], object)[codes], dtype=object).infer_objects()
