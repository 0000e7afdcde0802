"""Drafts a study from a sample table. Every site reads the draft, so it shows no one row."""

import dataclasses
import math
import tempfile
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from drf_flower.atomic import write_new
from drf_flower.certificates import new_certificate, split_address, tls_key_path
from drf_flower.checks import require
from drf_flower.cli.study_text import study_text
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.site_table import SiteTable
from drf_flower.keys import parse_public_key, spell_public_key
from drf_flower.methods import METHODS, load_study
from drf_flower.schema import Schema
from drf_flower.site_data.comparison import count_people
from drf_flower.study import OUT_OF_BAG, Consortium, Evaluating, Study
from drf_flower.study_file import EPOCH, cell_terms
from drf_flower.table.columns import Column, Features, as_text
from drf_flower.table.encoding import describe_features, encode
from drf_flower.table.files import read_table
from drf_flower.table.labels import positions, sorted_classes
from drf_flower.tasks.rounding import to_digits
from drf_flower.tasks.time_grid import public_times
from drf_flower.toml_file import spell

# Whole numbers under _CODES_BELOW, of at most _MOST_CODES values, are taken for codes. With more
# they are likelier counts or scores, of which another site may well have higher ones.
_MOST_CODES, _CODES_BELOW = 7, 100
# Only a fifth of the trees score a row. With 20, their noise takes a tenth off the calibration
# slope. Small tables can afford more.
_TREES_OUT_OF_BAG, _SMALL_SAMPLE = 300, 5000
_GROUP = "It looks like an identifier and repeats, so it is the study's group."
_RARE = "Some {} of the sample are left out, as too few people have them. Add any that count."


def write_study(
    sample: Path,
    given: Mapping[str, Any],
    sites: Sequence[str],
    address: str,
    few_or_uneven_sites: bool,
    out: Path,
) -> tuple[Study, list[str]]:
    """Write a draft, and the coordinator's key beside it. Returns the study, and notes.

    Args:
        sample: The table.
        given: The options of the study, by name.
        sites: Each is NAME=FILE, with the file of that site's public key.
        address: The coordinator's, or none.
        few_or_uneven_sites: As in Study.
        out: The study file.
    """
    require(sites or not address, "--address needs a --site NAME=FILE.pub for each site")
    options = {"random_state": 0, **given}
    kept = options.pop("keep_columns", ())
    study = Study.from_options(options)
    require(len(study.methods) == 1, "a study has one --method")
    _refuse_lost_markers(study)
    method = METHODS.get(study.methods[0])
    scores: Evaluating = OUT_OF_BAG if method and method.out_of_bag else True
    study = dataclasses.replace(
        study, evaluate=not study.privacy and scores, few_or_uneven_sites=few_or_uneven_sites
    )
    certificate, tls_key = new_certificate(split_address(address)[0]) if address else ("", b"")
    consortium = Consortium(sites=_read_keys(sites), address=address, certificate=certificate)
    table = read_table(sample, study.reading)
    if study.evaluate == OUT_OF_BAG and not study.n_estimators and len(table.X) <= _SMALL_SAMPLE:
        study = dataclasses.replace(study, n_estimators=_TREES_OUT_OF_BAG)
    draft = _Draft(study, table.X, table.y, kept)
    study = dataclasses.replace(draft.study(), consortium=consortium)
    text = study_text(study, draft.remarks, draft.left_out).encode()
    with tempfile.TemporaryDirectory() as folder:  # nothing is written that sites would refuse
        (trial := Path(folder, out.name)).write_bytes(text)
        try:
            study = load_study(trial)
        except ValueError as error:
            raise ValueError(str(error).replace(str(trial), "the draft")) from None
    write_new(public={out: text}, private={tls_key_path(out): tls_key} if address else {})
    remarks = [f"{spell(name)}: {remark}" for name, remark in draft.remarks.items()]
    return study, [*table.notes, *remarks, *draft.left_out]


def _refuse_lost_markers(study: Study) -> None:
    """The file has no `missing` for the time or the group, so sites would use those cells."""
    for name in filter(None, [study.reading.time, study.group]):
        if markers := cell_terms(name, study.reading)["missing"]:
            raise ValueError(
                f"a study cannot hold --missing for {name!r} alone. Give --missing {markers[0]} "
                "for all columns, or empty those cells in the sample and have each site list "
                "the marker in its mapping file"
            )


def _read_keys(sites: Sequence[str]) -> dict[str, str]:
    keys = {}
    for site in sites:
        name, _, path = site.partition("=")
        require(name and path, f"--site takes NAME=FILE.pub, not {site!r}")
        require(name not in keys, f"--site names {name!r} twice")
        try:
            line = Path(path).expanduser().read_text("utf-8-sig").strip()
            require("PRIVATE KEY" not in line, "it is a private key: give the .pub file")
            keys[name] = spell_public_key(parse_public_key(line))
        except ValueError as error:
            raise ValueError(f"{path} is no site's public key: {error}") from None
    return keys


class _Draft:
    """What the rows `X` and targets `y` add to a study. `kept` are no identifiers."""

    def __init__(self, study: Study, X: Any, y: Any, kept: Sequence[str]) -> None:
        self._study, self._floor, self._y = study, study.leaf_floor, y
        require(len(X) >= self._floor, f"the sample needs {self._floor} rows or more")
        policy = SitePolicy(leaf_floor=self._floor, keep_columns=kept, secret=b"", folder=None)
        self._table = SiteTable("sample", X, y, policy, study.group)
        people = self._table.people
        self._people = np.arange(len(X)) if people is None else people
        self._target = str(study.reading.target if study.reading.time else y.name)
        self.remarks: dict[str, str] = {}
        self.left_out: list[str] = []

    def study(self) -> Study:
        study, table = self._study, self._table.table
        features, columns = describe_features(table), []
        for column, values in zip(features.columns, encode(features, table).T, strict=True):
            if column.name == self._table.found_group:
                self.remarks[column.name] = _GROUP
                continue
            if column.name in self._table.withheld:
                why = "it looks like an identifier or free text"
            elif drafted := self._column(column, pd.Series(values, self._people).dropna()):
                columns.append(drafted)
                continue
            else:
                why = "too few people in the sample have a value, or the same one"
            self.left_out.append(f"The column {spell(column.name)} is left out: {why}.")
        require(columns, "no column of the sample can be used: " + " ".join(self.left_out[:5]))
        task, target = study.task.of(self._y), self._target
        amounts, bounds = task.amounts(task.encode(self._y)), None
        if amounts is not None:
            bounds = self._range(pd.Series(amounts, self._people))
        if task.classes:
            classes = self._classes(task.classes, pd.Series(self._y.to_numpy(), self._people))
            fault = f"the sample needs two classes that {self._floor} people have"
            require(len(classes) > 1, f"{fault}: name others by --class")
            task = replace(task, classes=classes)
        if task.times:
            require(bounds, f"the sample needs {self._floor} people or more")
            assert bounds and amounts is not None
            horizon = study.horizon or to_digits(float(np.quantile(amounts, 0.6)), 1)
            bounds = 0.0, max(bounds[1], horizon)
            task = replace(task, times=public_times(bounds[1]), horizon=horizon)
        reading = replace(study.reading, target=target)
        schema = Schema.of(Features(columns=tuple(columns), reading=reading), task)
        group = study.group or self._table.found_group
        return dataclasses.replace(
            study, classes=(), schema=schema, reading=reading, target_range=bounds, group=group
        )

    def _classes(self, labels: Sequence[Any], targets: pd.Series) -> Any:
        people = count_people(targets)
        study = self._study
        named = [*map(as_text, study.classes), *study.reading.labels.values()]  # by the drafter
        shown = {*named, study.positive}
        common = [c for c in labels if people[c] >= self._floor or as_text(c) in shown]
        if len(common) < len(labels):
            self.remarks[self._target] = _RARE.format("classes")
        unseen = [c for c, at in zip(named, positions(labels, named), strict=True) if at < 0]
        numbered = not isinstance(labels[0], str) and all(map(str.isdecimal, unseen))
        return sorted_classes([*common, *(map(int, unseen) if numbered else unseen)])

    def _column(self, column: Column, values: pd.Series) -> Column | None:
        """`values` are encoded, and indexed by person."""
        people = count_people(values)
        common = people.index[people >= self._floor].sort_values()
        if column.kind == "category":
            if 0 < len(common) < len(people):
                self.remarks[column.name] = _RARE.format("categories")
            categories = tuple(column.categories[int(code)] for code in common)
            return replace(column, categories=categories) if categories else None
        if not (bounds := self._range(values)):
            return None
        if column.kind == "date":
            return replace(column, bounds=_whole_years(*bounds))
        if _are_codes(values, common, self._floor):
            flag = common.isin([0, 1]).all()  # of which the sample may show one side only
            ends = (0.0, 1.0) if flag else (float(common[0]), float(common[-1]))
            return replace(column, bounds=ends, coded=True)
        return replace(column, bounds=bounds)

    def _range(self, values: pd.Series) -> tuple[float, float] | None:
        by_person = values.groupby(level=0)
        if by_person.ngroups < self._floor:
            return None
        low = by_person.min().nsmallest(self._floor).iloc[-1]
        high = by_person.max().nlargest(self._floor).iloc[-1]
        return widened(*sorted([float(low), float(high)]))


def _are_codes(values: pd.Series, common: pd.Index, floor: int) -> bool:
    if not 0 < len(common) <= _MOST_CODES:
        return False
    if len(common) == 1 and not values.isin([0, 1]).all():
        return False
    if len(common) > 3 and (values == common[-1] + 1).any():  # it tails off, as counts do
        return False
    inside = values.between(common[0], common[-1])
    whole = (values[inside] % 1 == 0).all() and np.abs(common).max() < _CODES_BELOW
    few = values[inside].nunique() <= _MOST_CODES and values[~inside].index.nunique() < floor
    return bool(whole and few and inside.mean() > 0.9)


def widened(low: float, high: float) -> tuple[float, float]:
    """Round ends, half the span beyond `low` and `high`.

    An end goes at most halfway to zero, so that values in a much larger unit still fall outside.
    """
    margin = (high - low) / 2 or abs(high) / 2 or 1.0

    def below(end: float) -> float:
        room = min(margin, end / 2) if end >= 0 else margin
        if not room:
            return 0.0
        digits = -math.floor(math.log10(room))
        return round(math.floor((end - room) / 10.0**-digits) * 10.0**-digits, digits)

    return below(low), -below(-high) or (0.0 if low else 1.0)


def _whole_years(first: float, last: float) -> tuple[float, float]:
    start, end = (np.datetime64(int(day), "D").astype("datetime64[Y]") for day in (first, last))
    years = np.clip([start.astype(int) + EPOCH.year, end.astype(int) + EPOCH.year], 1, 9999)
    return (date(years[0], 1, 1) - EPOCH).days, (date(years[1], 12, 31) - EPOCH).days
