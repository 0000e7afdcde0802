"""The study file's format, which docs/study.md describes.

The keys and their defaults are stored, and enter fingerprints: add keys, but change none.
"""

import os
from collections.abc import Iterable, Sequence
from datetime import date, timedelta
from typing import Any, Literal

import msgspec

from drf_flower import toml_file
from drf_flower.checks import check_count, require
from drf_flower.options import Seed
from drf_flower.schema import Schema
from drf_flower.table.columns import Column, Label, as_text, refuse_repeats
from drf_flower.table.labels import positions, sorted_classes
from drf_flower.table.reading import Reading, fold

VERSION = 1
EPOCH = date(1970, 1, 1)  # from which a Column's bounds count days


class ColumnEntry(msgspec.Struct, kw_only=True):
    """One [[columns]] table."""

    name: str
    kind: Literal["number", "code", "category", "date"]
    unit: str = ""
    range: tuple[float | date, float | date] | None = None
    categories: list[Label] = []
    missing: list[Label] = []
    text_is_missing: bool = False
    optional: bool = False

    def column(self) -> Column:
        """The entry as a schema's column. Raises ValueError if its keys do not suit its kind."""
        kind, it = self.kind, f"column {self.name!r} is a {self.kind}, so"
        require(self.name.strip(), "a column has no name")
        require(kind != "category" or self.categories, f"{it} it needs categories")
        require(kind == "category" or not self.categories, f"{it} it takes no categories")
        require(kind != "category" or not self.range, f"{it} it takes no range")
        require(kind != "code" or self.range, f"{it} it needs a range")
        numeric = kind in ("number", "code")
        require(numeric or not self.text_is_missing, f"{it} it takes no text_is_missing")
        ends = []
        for end in self.range or ():
            wanted = "numbers" if numeric else "dates, such as 2020-12-31"
            require(isinstance(end, date) != numeric, f"{it} its range takes {wanted}")
            number = (end - EPOCH).days if isinstance(end, date) else end
            ends.append(float(number) + 0.0)  # turns -0.0 into 0.0
        return Column(
            self.name,
            "number" if kind == "code" else kind,
            tuple(map(as_text, self.categories)),
            (ends[0], ends[1]) if ends else None,
            unit=self.unit,
            optional=self.optional,
            coded=kind == "code",
        )


class TargetEntry(msgspec.Struct, kw_only=True):
    """The [target] table."""

    column: str
    time: str | None = None
    task: str = "classification"
    times: list[float] = []
    horizon: float | None = None
    classes: list[Label] = []
    positive: Label | None = None
    labels: dict[str, Label] = {}
    unit: str = ""
    range: tuple[float, float] | None = None
    missing: list[Label] = []
    text_is_missing: bool = False


class MethodEntry(msgspec.Struct, kw_only=True):
    """The [method] table. What is None is left to the method or the task."""

    name: str | None = None
    seed: Seed = 0
    trees: int | None = None
    epsilon: float | None = None
    delta: float | None = None
    honest_sites: int = 1
    voting: str = "soft"
    criterion: str | None = None
    max_depth: int | None = None
    max_features: Literal["sqrt", "log2"] | int | float | None = None
    min_samples_split: int | float | None = None
    min_samples_leaf: int | float | None = None
    bootstrap: bool | None = None
    max_samples: int | float | None = None
    class_weight: str | dict[str, float] | None = None
    max_bins: int | None = None
    settings: dict[str, Any] = {}


class CoordinatorEntry(msgspec.Struct, kw_only=True):
    """The [coordinator] table."""

    address: str = ""
    certificate: str = ""


class StudyFile(msgspec.Struct, kw_only=True):
    """A whole study file."""

    version: int
    group: str | None = None
    missing: list[Label] = []
    validation: Literal["out-of-bag", "hold-out", "none"] = "none"
    leave_site_out: bool = True
    leaf_floor: int = 5
    accept_few_or_uneven_sites: bool = False
    target: TargetEntry
    method: MethodEntry = msgspec.field(default_factory=MethodEntry)
    columns: list[ColumnEntry]
    sites: dict[str, str] = {}
    coordinator: CoordinatorEntry = msgspec.field(default_factory=CoordinatorEntry)

    def reading(self) -> Reading:
        """What cells mean, at every site."""
        entries: dict[str, ColumnEntry | TargetEntry] = {e.name: e for e in self.columns}
        entries[self.target.column] = self.target
        missing = {"*": self.missing} | {name: entry.missing for name, entry in entries.items()}
        return Reading(
            target=self.target.column,
            time=self.target.time,
            missing={name: _texts(markers) for name, markers in missing.items() if markers},
            labels={label: as_text(name) for label, name in sorted(self.target.labels.items())},
            numbers=tuple(name for name, entry in entries.items() if entry.text_is_missing),
        )

    def schema(self) -> Schema:
        """The columns, task and classes."""
        target = self.target
        names = [
            target.column,
            *filter(None, [target.time, self.group]),
            *(c.name for c in self.columns),
        ]
        refuse_repeats(map(fold, names), "among the target, the group and the columns, the name")
        refuse_repeats(map(as_text, target.classes), "class")
        survival = target.task == "survival"
        require(survival == bool(target.time), "a target has a time if its task is survival")
        for label, name in () if survival else target.labels.items():
            fault = f"the label {label!r} stands for {name!r}, which is not among the classes"
            require(positions(target.classes, [name])[0] >= 0, fault)
        require(not (target.classes and target.range), "a target has classes or a range, not both")
        Column(target.column, bounds=target.range)  # checks the range
        columns = tuple(entry.column() for entry in self.columns)
        aims = target.positive, tuple(target.times), target.horizon
        classes = sorted_classes(target.classes)
        return Schema(columns, classes, target.task, *aims, reading=self.reading())

    def training(self) -> dict[str, Any]:
        """The method and its settings, as `Study.of` takes them."""
        method = self.method
        if method.trees is not None:
            check_count("trees", method.trees, 1)
        renamed = {"name": "methods", "seed": "random_state", "trees": "n_estimators"}
        given: dict[str, Any] = {"methods": "joint" if method.epsilon is None else "private"}
        for key, value in msgspec.structs.asdict(method).items():
            if value is not None and key != "settings":
                given[renamed.get(key, key)] = value
        if isinstance(method.class_weight, dict):  # sites with one fingerprint must agree on order
            given["class_weight"] = dict(sorted(method.class_weight.items()))
        return given

    def site_keys(self) -> dict[str, str]:
        """Each site's public key in one spelling, in the order of their names."""
        from drf_flower.keys import parse_public_key, spell_public_key

        refuse_repeats(map(fold, self.sites), "the site name")
        sites: dict[str, str] = {}
        for name, line in sorted(self.sites.items()):
            require(name.strip() and name.isprintable(), f"{name!r} cannot be a site's name")
            try:
                key = spell_public_key(parse_public_key(line.strip()))
            except ValueError as error:
                raise ValueError(f"the key of site {name!r} cannot be used: {error}") from None
            if key in sites:
                raise ValueError(f"the sites {sites[key]!r} and {name!r} have the same key")
            sites[key] = name
        return {name: key for key, name in sites.items()}


def _texts(values: Iterable[Label]) -> tuple[str, ...]:
    return tuple(sorted(set(map(as_text, values))))


def read_study_file(path: str | os.PathLike[str]) -> StudyFile:
    """The file at `path`, with its keys and the types of their values checked."""
    document = toml_file.read_toml(path)
    version = document.get("version", VERSION)
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"it has version {version}, from a newer release. This one reads up to version "
            f"{VERSION}: upgrade drf-flower"
        )
    written = toml_file.convert(document, StudyFile)
    check_count("version", written.version, 1, VERSION)
    return written


def cell_terms(name: str, reading: Reading) -> dict[str, Any]:
    """The keys that say what `reading` makes of the cells in the column called `name`."""
    markers = [m for key, each in reading.missing.items() if fold(key) == fold(name) for m in each]
    forced = fold(name) in map(fold, reading.numbers)
    return {"missing": list(_texts(markers)), "text_is_missing": forced}


def column_terms(column: Column, reading: Reading) -> dict[str, Any]:
    """The [[columns]] table of a `column` whose cells mean what `reading` says."""
    return {
        "name": column.name,
        "kind": "code" if column.coded else column.kind,
        "unit": column.unit,
        "range": range_terms(column.bounds, column.kind == "date"),
        "categories": list(column.categories),
        **cell_terms(column.name, reading),
        "optional": column.optional,
    }


def range_terms(bounds: Sequence[float] | None, of_dates: bool = False) -> list[float | date]:
    """`bounds` as the file writes them: whole numbers with no point, or as days if `of_dates`."""
    ends = [end if end % 1 or abs(end) > 2**53 else int(end) for end in bounds or ()]
    return [EPOCH + timedelta(end) if of_dates and not end % 1 else end for end in ends]


def without_defaults(terms: dict[str, Any], entry_type: type[msgspec.Struct]) -> dict[str, Any]:
    """`terms` without those that are empty, or that `entry_type` has as its defaults."""
    defaults = {field.name: field.default for field in msgspec.structs.fields(entry_type)}
    return {
        key: value
        for key, value in terms.items()
        if value not in (None, [], {}) and value != defaults.get(key)
    }
