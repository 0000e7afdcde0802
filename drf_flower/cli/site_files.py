"""The files of `simulate`, read and made into sites."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from drf_flower.checks import Faults, refuse_past, require
from drf_flower.evaluation.split import Pair, Split, pool, sites_by_column
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.site_table import SiteTable
from drf_flower.limits import GUARDED_FLOOR
from drf_flower.report.wording import some
from drf_flower.site_data import read_for_study
from drf_flower.study import Study
from drf_flower.table.columns import Label, as_text, sorted_categories
from drf_flower.table.encoding import describe_columns
from drf_flower.table.files import ParsedTable, read_table
from drf_flower.table.reading import Reading, common_styles, fold

MAX_SITES = 1000
_PARTITIONS_TAKING = {
    "feature": ("by_feature", "sized"),
    "alpha": ("dirichlet",),
    "mu": ("skellam",),
}


class SiteFiles(msgspec.Struct, frozen=True):
    """The rows of a rehearsal, and what was learned in reading them.

    Args:
        split: Each site's rows.
        reading: The study's, with the decimal mark and order of dates if all files show the same.
        notes: What the reader skipped or assumed.
        classes: By site, every label that it holds, however rare.
        warnings: About sites whose labels differ.
    """

    split: Split
    reading: Reading
    notes: list[str]
    classes: dict[str, tuple[Label, ...]]
    warnings: list[str]


def read_sites(study: Study, policy: SitePolicy | None = None) -> SiteFiles:
    """Read the `study`'s files, and divide their rows as it says.

    Without a group, people are told apart as sites under `policy` would tell them.
    """
    tables = {name: read_table(path, study.reading) for name, path in _named(study.files).items()}
    return _divided(study, tables, policy)


def read_study_sites(study: Study, mappings: Sequence[str], reading: Reading) -> SiteFiles:
    """As `read_sites`, for a `study` that the files must fit. The error covers all of them.

    Each of the `mappings` is SITE=FILE. `reading` says how the files were saved.
    """
    files, tables, faults = _named(study.files), {}, list[str]()
    mapping_of = _mappings_by_site(mappings, files)
    site_column = study.division.site_column if study.division else ""
    for name, path in files.items():
        try:
            rows = read_for_study(
                path, study, mapping_of.get(name), reading, site_column=site_column
            )
            tables[name] = ParsedTable(*rows, study.reading)
        except Faults as error:
            faults += (
                line.replace("as --mapping", f"as --mapping {name}=FILE") for line in error.lines
            )
    if faults:
        raise Faults(*faults)
    # The study has settled what labels mean.
    return replace(_divided(study, tables), warnings=[])


def _mappings_by_site(mappings: Sequence[str], files: Mapping[str, Path]) -> dict[str, Path]:
    site_of = {str(path): site for site, path in files.items()} | {site: site for site in files}
    if len(files) == 1:
        site_of[""] = next(iter(files))
    paths: dict[str, Path] = {}
    for mapping in mappings:
        site, _, path = mapping.rpartition("=")
        require(site in site_of, f"--mapping takes SITE=FILE, for one of {some(list(files))}")
        require(site_of[site] not in paths, f"--mapping names {site_of[site]} twice")
        paths[site_of[site]] = Path(path).expanduser()
    return paths


def _found_group(sites: Mapping[str, Pair], policy: SitePolicy) -> str | None:
    policy = dataclasses.replace(policy, leaf_floor=max(policy.leaf_floor, GUARDED_FLOOR))
    large = ((name, X, y) for name, (X, y) in sites.items() if len(X) >= policy.leaf_floor)
    return next(filter(None, (SiteTable(*site, policy).found_group for site in large)), None)


def _divided(
    study: Study, tables: Mapping[str, ParsedTable], policy: SitePolicy | None = None
) -> SiteFiles:
    division, task = study.division, study.task
    sites: dict[str, Pair] = {name: (table.X, table.y) for name, table in tables.items()}
    _check_kinds(sites)
    if division and division.site_column:
        X, y = pool(sites.values())
        column, division = division.site_column, None
        sites = sites_by_column(X, y, column)
        if study.schema and fold(column) in map(fold, study.schema.names):  # it stays a feature
            sites = {site: (X.loc[rows.index], labels) for site, (rows, labels) in sites.items()}
    refuse_past(MAX_SITES, division.sites if division else len(sites), "sites")
    group = study.group or (_found_group(sites, policy) if policy else None)
    if division:
        split = Split.of_partition(pool(sites.values()), division, task.name, study.seed, group)
        refuse_past(MAX_SITES, len(split.train), "sites")
        sites = {name: pool([rows, split.test[name]]) for name, rows in split.train.items()}
    else:
        split = Split.of_sites(sites, task.name, study.seed, group)
    split.target.check_targets(split.target.encode(pool(sites.values())[1]))
    classes = {name: tuple(task.count_labels(y)) for name, (_, y) in sites.items()}
    return SiteFiles(
        split,
        replace(study.reading, **common_styles(table.reading for table in tables.values())),
        [f"{name}: {note}" for name, table in tables.items() for note in table.notes],
        classes if any(classes.values()) else {},
        [] if division else _label_warnings(classes),  # dealt rows differ by design
    )


def check_division(n_files: int, given: Collection[str], partition: str | None) -> None:
    """Refuse options for making sites that would have no effect.

    Args:
        n_files: How many files there are.
        given: The names of the options of `options.DIVISION` that were given.
        partition: The value of --partition.
    """
    if "site_column" in given and len(given) > 1:
        raise ValueError("--site-column makes the sites itself: leave out the partition's options")
    for option, partitions in _PARTITIONS_TAKING.items():
        if option in given and partition not in partitions:
            raise ValueError(f"--{option} goes with --partition {' or '.join(partitions)}")
    if partition in _PARTITIONS_TAKING["feature"] and "feature" not in given:
        raise ValueError(f"--partition {partition} needs --feature")
    if n_files > 1 and list(given) == ["sites"]:
        raise ValueError("each file is a site: add --partition to pool the rows and deal them anew")


def _named(files: Sequence[Path]) -> dict[str, Path]:
    if len({path.resolve() for path in files}) < len(files):
        raise ValueError("a file is given twice, so its rows would both train and test")
    for names in ([p.stem for p in files], [p.resolve().parent.name for p in files]):
        if len(set(names)) == len(files):
            return dict(zip(names, files, strict=True))
    return {str(path): path for path in files}


def _check_kinds(sites: Mapping[str, Pair]) -> None:
    first: dict[str, tuple[str, str]] = {}
    for site, (X, _) in sites.items() if len(sites) > 1 else ():
        for column, filled in zip(describe_columns(X), X.count(), strict=True):
            if filled:
                other, kind = first.setdefault(fold(column.name), (site, column.kind))
                if kind != column.kind:
                    raise ValueError(
                        f"column {column.name!r} is a {kind} in {other} but a {column.kind} in "
                        f"{site}: compare them with `drf-flower check`, then pass --missing, "
                        "--number, --category or --drop"
                    )


def _label_warnings(held: Mapping[str, Sequence[Label]]) -> list[str]:
    groups: dict[tuple[str, ...], list[str]] = {}
    for site, classes in held.items():
        groups.setdefault(tuple(sorted_categories(map(as_text, classes))), []).append(site)
    if len(groups) < 2:
        return []
    told = [f"{some(classes)} at {some(sites)}" for classes, sites in list(groups.items())[:4]]
    return [
        f"The sites' labels differ: {'; '.join(told)}{'; and more' * (len(groups) > 4)}. Make sure "
        "that a label means the same everywhere. If not, map labels with --label A,B=CLASS."
    ]
