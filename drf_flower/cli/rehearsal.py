"""`simulate`: sites from files, a guarded run among them, and its report."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from rich.console import Console
from rich.progress import Progress

from drf_flower.checks import refuse_past
from drf_flower.cli.remarks import site_remarks
from drf_flower.evaluation.split import Pair, Split, pool, sites_by_column
from drf_flower.federation.coordinator import Coordinator
from drf_flower.federation.policy import EVERY_METHOD, SitePolicy
from drf_flower.forest.model import Forest
from drf_flower.local import make_sites, run_locally
from drf_flower.methods import METHODS
from drf_flower.methods.merge.coordinator import POLICIES
from drf_flower.report.figures import Table
from drf_flower.report.results import Results
from drf_flower.report.wording import cell, some
from drf_flower.runner import Trained, conclude, run
from drf_flower.schema import Schema
from drf_flower.study import Study
from drf_flower.table.columns import Label, as_text, sorted_categories
from drf_flower.table.encoding import describe_columns
from drf_flower.table.files import read_table
from drf_flower.table.labels import positions, sorted_classes
from drf_flower.table.reading import Reading, fold

MAX_SITES = 1000
_DEFAULT_SITES = 4
_PARTITIONS_TAKING = {
    "feature": ("by_feature", "sized"),
    "alpha": ("dirichlet",),
    "mu": ("skellam",),
}


class Sources(msgspec.Struct, frozen=True):
    split: Split
    reading: Reading
    notes: list[str]
    settings: dict[str, Any]
    classes: dict[str, tuple[Label, ...]]  # by site
    warnings: list[str]


def choose_methods(
    named: Sequence[str], epsilon: float | None, delta: float | None, schema: Path | None
) -> Sequence[str]:
    wants_privacy = epsilon is not None or delta is not None
    methods = named or (["private"] if wants_privacy else [*POLICIES, "refit", "joint"])
    if wants_privacy and "private" not in methods:
        raise ValueError("--epsilon and --delta go only with --method private")
    if "private" in methods and len(set(methods)) > 1:
        raise ValueError("--method private runs alone, so that the saved model is the private one")
    if "private" in methods and (epsilon is None or schema is None):
        raise ValueError(
            "--method private needs --epsilon and --schema: "
            "`drf-flower schema` drafts one from a public table"
        )
    return methods


def read_sites(
    files: Sequence[Path], reading: Reading, division: Mapping[str, Any], task: str, seed: int
) -> Sources:
    """`division` holds the options that were given for making sites of the rows."""
    _check_division(len(files), division)
    tables = {name: read_table(path, reading) for name, path in _named(files).items()}
    sites: dict[str, Pair] = {name: (table.X, table.y) for name, table in tables.items()}
    _check_kinds(sites)
    if "site_column" in division:
        sites = sites_by_column(*pool(sites.values()), division["site_column"])
    count = division.get("sites", _DEFAULT_SITES)
    real = "site_column" in division or not (division or len(files) == 1)
    refuse_past(MAX_SITES, len(sites) if real else count, "sites")
    if real:
        split = Split.of_sites(sites, task, seed)
    else:
        division = {"partition": "uniform", **division}
        shape = {name: division[name] for name in _PARTITIONS_TAKING if name in division}
        rows = pool(sites.values())
        split = Split.of_partition(rows, division["partition"], count, task, seed, **shape)
        refuse_past(MAX_SITES, len(split.train), "sites")
        sites = {name: pool([own, split.test[name]]) for name, own in split.train.items()}
    classes = {name: sorted_classes(y.unique().tolist()) for name, (_, y) in sites.items()}
    classes = classes if task == "classification" else {}
    orders = {table.reading.dates for table in tables.values()} - {None}
    return Sources(
        split,
        replace(reading, dates=orders.pop() if len(orders) == 1 else None),
        [f"{name}: {note}" for name, table in tables.items() for note in table.notes],
        {"files": ", ".join(path.name for path in files), **_in_words(reading), **division},
        classes,
        _label_warnings(classes) if real else [],
    )


def _check_division(n_files: int, division: Mapping[str, Any]) -> None:
    if "site_column" in division and len(division) > 1:
        raise ValueError("--site-column makes the sites itself: leave out the partition's options")
    for option, partitions in _PARTITIONS_TAKING.items():
        if option in division and division.get("partition") not in partitions:
            raise ValueError(f"--{option} goes with --partition {' or '.join(partitions)}")
    if division.get("partition") in _PARTITIONS_TAKING["feature"] and "feature" not in division:
        raise ValueError(f"--partition {division['partition']} needs --feature")
    if n_files > 1 and list(division) == ["sites"]:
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


def _in_words(reading: Reading) -> dict[str, str]:
    words = {}
    for option, value in msgspec.to_builtins(reading).items():
        if option == "missing":
            value = [f"{name}={mark}" for name, marks in value.items() for mark in marks]
        elif option == "labels":
            value = [f"{label}={name}" for label, name in value.items()]
        words[option] = ", ".join(value) if isinstance(value, list | tuple) else str(value)
    return words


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


def _announce(sources: Sources) -> None:
    split, held = sources.split, sources.classes
    headings = ["Site", "Training rows", "Test rows", *["Classes"] * bool(held)]
    rows = [
        [site, len(y), len(split.test[site][1]), some(held.get(site, ()))][: len(headings)]
        for site, (_, y) in split.train.items()
    ]
    print(Table("", headings, rows).text(left=(0, 3)), end="\n\n", flush=True)
    for line in [*sources.notes, *(f"Warning: {warning}" for warning in sources.warnings)]:
        print(cell(line), file=sys.stderr)


def rehearse(
    sources: Sources,
    methods: Sequence[str],
    seed: int,
    settings: dict[str, Any],
    rules: SitePolicy,
    out: Path,
) -> None:
    split = sources.split
    shown = {**sources.settings, "task": split.task, "seed": seed, **settings}
    if "schema" in settings:
        settings = {**settings, "schema": _public_schema(settings["schema"], sources)}
    plan = Study.of(
        methods, random_state=seed, task=split.task, validation=split.validation, **settings
    )
    if max(len(y) for _, y in split.train.values()) < rules.leaf_floor:
        raise ValueError(f"no site has the {rules.leaf_floor} training rows that a leaf needs")
    rounds = Coordinator(plan, METHODS).training_rounds
    out.mkdir(parents=True, exist_ok=True)
    _announce(sources)
    secret = f"rehearsal {seed}".encode()
    policy = dataclasses.replace(rules, allow=[EVERY_METHOD], plain_sums=True, secret=secret)
    sites = make_sites(split.train, policy, plan.n_jobs)
    for site in sites:
        site.reading = sources.reading
    terminal = Console(stderr=True)
    bar = Progress(console=terminal, transient=True, disable=not terminal.is_terminal)
    with bar, site_remarks() as remarks:
        job = bar.add_task("Training", total=rounds + 1)
        forests = run_locally(sites, plan, lambda: bar.advance(job)).forests
        bar.update(job, description="Comparing", completed=rounds)
        known = Results(
            title=f"Predicting {sources.reading.target} across sites",
            notes=[*sources.notes, *remarks],
            settings={**shown, "leaf_floor": policy.leaf_floor},
        )
        compared = _on_columns_of(forests[methods[0]], split)
        results, _ = conclude(plan, Trained(results=known, forests=forests, split=compared))
    if remarks:
        print(f"{cell(remarks[0])} The report's notes have all such remarks.", file=sys.stderr)
    chosen, results = str(results.chosen), _with_holdings(results, sources)
    print(run(plan, lambda _: Trained(results=results, forests={chosen: forests[chosen]}), out))


def _public_schema(path: Path, sources: Sources) -> Schema:
    schema, classes = Schema.load(path), sources.split.classes
    if schema.classes and classes and (positions(schema.classes, classes) < 0).all():
        raise ValueError(
            f"{path} has the classes {some(schema.classes)}, but the files have {some(classes)}: "
            "edit it, or map labels with --label"
        )
    # Private sites tell nothing of how they read their files, and predict must know.
    return replace(schema, reading=sources.reading)


def _on_columns_of(forest: Forest, split: Split) -> Split:
    """Baselines get the federation's columns: no identifiers, and empty ones of the right kind."""
    kinds = {fold(column.name): column.kind for column in forest.schema.columns}
    dtypes = {"category": "category", "date": "datetime64[us]"}
    train = {}
    for site, (X, y) in split.train.items():
        used = {name: kinds[fold(name)] for name in X.columns if fold(name) in kinds}
        retyped = {name: dtypes[kind] for name, kind in used.items() if kind in dtypes}
        train[site] = X[list(used)].astype(retyped), y
    return replace(split, train=train)


def _with_holdings(results: Results, sources: Sources) -> Results:
    """A rehearsal knows all of a site's classes, even those too rare for the site to name."""
    name, method = results.subject()
    assert name and method.training
    method = replace(method, training=replace(method.training, site_classes=sources.classes))
    return replace(results, methods={**results.methods, name: method}, warnings=sources.warnings)
