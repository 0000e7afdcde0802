"""`simulate`: sites from files, a guarded run among them, and its report."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from rich.console import Console
from rich.progress import Progress

from drf_flower.checks import require
from drf_flower.cli.option_checks import refuse_beside_study
from drf_flower.cli.remarks import site_remarks
from drf_flower.cli.site_files import SiteFiles, check_division, read_sites, read_study_sites
from drf_flower.evaluation.baselines import pooled_out_of_bag
from drf_flower.evaluation.split import Pair, Split, pool
from drf_flower.federation.approval import policy_for
from drf_flower.federation.coordinator import Coordinator
from drf_flower.federation.policy import EVERY_METHOD, LEAST_MASKED_SITES, SitePolicy
from drf_flower.forest.model import Forest
from drf_flower.limits import MAX_TREES
from drf_flower.local import make_sites, run_locally
from drf_flower.methods import METHODS, check_study, load_study
from drf_flower.options import DIVISION, READING, take
from drf_flower.report.figures import Table
from drf_flower.report.results import MethodResult, Results
from drf_flower.report.wording import cell, some
from drf_flower.runner import Trained, run
from drf_flower.schema import Schema
from drf_flower.study import OUT_OF_BAG, Division, Study
from drf_flower.table.columns import Label
from drf_flower.table.labels import positions
from drf_flower.table.reading import Reading, fold, parse_reading

_ALL_ROWS = (
    "model.drf was then trained again, on the test rows too. The scores are the first model's."
)


def rehearse(
    files: Sequence[Path], given: Mapping[str, Any], rules: SitePolicy, out: Path, all_rows: bool
) -> str:
    """Train across sites in this process, and return the summary.

    Args:
        files: One for each site, or one to divide.
        given: The options of the study, by name.
        rules: The sites' floor and the columns that they keep. They answer every method.
        out: The folder for the results.
        all_rows: Save a model that is trained again, on the validation and test rows too.
    """
    options = {"random_state": 0, **given, "methods": _choose_methods(given)}
    check_division(len(files), given.keys() & DIVISION.keys(), given.get("partition"))
    study = Study.from_options(options, files)
    site_files = read_sites(study, rules)
    schema = study.schema and _public_schema(study.schema, given["schema"], site_files)
    return _train(
        dataclasses.replace(study, schema=schema), site_files, given, rules, out, all_rows
    )


def rehearse_study(
    files: Sequence[Path],
    path: Path,
    mappings: Sequence[str],
    given: Mapping[str, Any],
    out: Path,
    all_rows: bool,
) -> str:
    """As `rehearse`, for the study at `path`. The options `given` replace its settings.

    Each of the `mappings` is SITE=FILE, for one of the `files`. The results go to `out`. Where the
    method scores out of bag, the model has `all_rows` anyway.
    """
    check_division(len(files), given.keys() & DIVISION.keys(), given.get("partition"))
    settings = dict(given)
    reading, division = parse_reading(**take(settings, READING)), take(settings, DIVISION)
    refuse_beside_study(name for name in given if name in ("keep_columns", "event"))
    settings["division"] = Division(**division) if division or len(files) == 1 else None
    agreed = load_study(path)
    check_study(study := agreed.with_settings(settings | {"evaluate": False, "consortium": None}))
    # Otherwise a rehearsal sets its own test rows aside.
    out_of_bag = len(study.methods) == 1 and METHODS[study.methods[0]].out_of_bag
    if out_of_bag and study.tree.bootstrap and agreed.evaluate is not True:
        study = dataclasses.replace(study, evaluate=OUT_OF_BAG)
    study = dataclasses.replace(study, files=tuple(files))
    site_files = read_study_sites(study, mappings, reading)
    if not agreed.few_or_uneven_sites and any(METHODS[name].sums for name in study.methods):
        site_files.warnings.extend(_size_warnings(site_files.split))
    if tiny := [
        site for site, (_, y) in site_files.split.whole.items() if len(y) < study.leaf_floor
    ]:
        site_files.warnings.append(
            f"A real study cannot list {some(tiny)}, with under {study.leaf_floor} rows."
        )
    site_files.notes.append(f"The study is {path.name}, with the fingerprint {agreed.fingerprint}.")
    rules = policy_for(study, SitePolicy(leaf_floor=study.leaf_floor, secret=b"", folder=None))
    return _train(study, site_files, given, rules, out, all_rows, agreed.fingerprint)


def _size_warnings(split: Split) -> Iterator[str]:
    rows = {site: len(y) for site, (_, y) in split.train.items()}
    remedy = "Real sites refuse that, unless the study has accept_few_or_uneven_sites = true."
    if len(rows) < LEAST_MASKED_SITES:
        yield f"With fewer than {LEAST_MASKED_SITES} sites, each learns of the rest. {remedy}"
    elif 2 * max(rows.values()) > sum(rows.values()):
        largest = max(rows, key=rows.__getitem__)
        yield f"Site {largest} holds over half the rows, so the others learn of them. {remedy}"


def _converse(
    study: Study, tables: Mapping[str, Pair], rules: SitePolicy, reading: Reading
) -> tuple[Coordinator, list[str]]:
    """Run `study` among guarded sites with these `tables`. Also returns the sites' remarks."""
    secret = f"rehearsal {study.seed}".encode()
    policy = dataclasses.replace(rules, allow=[EVERY_METHOD], plain_sums=True, secret=secret)
    policy = dataclasses.replace(policy, max_trees=MAX_TREES)  # no tree leaves this machine
    sites = make_sites(tables, policy, study.n_jobs, study.group)
    for site in sites:
        site.reading = reading
    terminal = Console(stderr=True)
    bar = Progress(console=terminal, transient=True, disable=not terminal.is_terminal)
    job = bar.add_task("Training", total=Coordinator(study, METHODS).training_rounds + 1)
    with site_remarks() as remarks, bar if terminal.is_terminal else nullcontext():
        return run_locally(sites, study, lambda: bar.advance(job)), remarks


def _on_all_rows(study: Study, site_files: SiteFiles, rules: SitePolicy, method: str) -> Forest:
    split, whole = site_files.split, dataclasses.replace(study, methods=(method,), validation=None)
    tables = split.whole
    try:
        check_study(whole)
    except ValueError:  # it ranks trees on the validation rows, which therefore cannot train
        whole = dataclasses.replace(whole, validation=study.validation)
        tables = {site: pool([rows, split.test[site]]) for site, rows in split.train.items()}
    return _converse(whole, tables, rules, site_files.reading)[0].forests[method]


def _train(
    study: Study,
    site_files: SiteFiles,
    given: Mapping[str, Any],
    rules: SitePolicy,
    out: Path,
    all_rows: bool,
    fingerprint: str | None = None,
) -> str:
    split, out_of_bag = site_files.split, study.evaluate == OUT_OF_BAG
    require(not (all_rows and study.privacy), "--all-rows would spend epsilon a second time")
    study = dataclasses.replace(study, validation=None if out_of_bag else split.validation)
    study = dataclasses.replace(study, classes=_as_in_files(study.classes, split.classes))
    tables = split.whole if out_of_bag else split.train
    if max(len(y) for _, y in tables.values()) < rules.leaf_floor:
        raise ValueError(f"no site has the {rules.leaf_floor} training rows that a leaf needs")
    check_study(study)

    def carrier(study: Study) -> Trained:
        _announce(site_files, out_of_bag)
        coordinator, remarks = _converse(study, tables, rules, site_files.reading)
        if remarks:
            print(f"{cell(remarks[0])} The report's notes have all such remarks.", file=sys.stderr)
        forests, schema = coordinator.forests, coordinator.run.schema
        results = Results(
            title=f"Predicting {study.reading.target} across sites",
            site_classes=None if out_of_bag else site_files.classes,
            notes=[*site_files.notes, *remarks, *[_ALL_ROWS] * (all_rows and not out_of_bag)],
            warnings=site_files.warnings,
            settings={**_shown_settings(study, given), "leaf_floor": rules.leaf_floor},
            fingerprint=fingerprint,
        )
        if out_of_bag:
            pooled = MethodResult(
                tally=pooled_out_of_bag(split, schema, study), trees=study.n_trees
            )
            results = replace(results, methods={"pooled": pooled})
            return Trained(results=results, forests=forests, evaluations=coordinator.evaluations)
        final = partial(_on_all_rows, study, site_files, rules) if all_rows else None
        return Trained(results=results, forests=forests, split=_as_for(schema, split), final=final)

    return run(study, carrier, out)


def _choose_methods(given: Mapping[str, Any]) -> list[str]:
    """Those named. By default the private ones if there is an ε, and otherwise the rest."""
    private = [name for name, method in METHODS.items() if not method.answers]
    plain = [name for name in METHODS if name not in (*private, "all")]  # `all` selects nothing
    plain = [name for name in plain if name != "refit" or "time" not in given]  # it has no survival
    wants_privacy = "epsilon" in given or "delta" in given
    methods: list[str] = given.get("methods") or (private[:1] if wants_privacy else plain)
    if named_private := [name for name in methods if name in private]:
        option = f"--method {named_private[0]}"
        if len(set(methods)) > 1:
            raise ValueError(f"{option} runs alone, so that the saved model is the private one")
        if "epsilon" not in given or "schema" not in given:
            raise ValueError(
                f"{option} needs --epsilon and --schema: "
                "`drf-flower schema` drafts one from a public table"
            )
    elif wants_privacy:
        raise ValueError(f"--epsilon and --delta go only with --method {' or '.join(private)}")
    return methods


def _shown_settings(study: Study, given: Mapping[str, Any]) -> dict[str, Any]:
    """The report's list of settings: those `given`, and the defaults that matter most."""
    shown: dict[str, Any] = {"files": ", ".join(path.name for path in study.files)}
    shown |= _in_words(study.reading)
    if study.division and not study.division.site_column:
        shown["partition"] = study.division.partition
    shown |= {name: given[name] for name in DIVISION if name in given}
    shown |= {"task": study.task.name, "seed": study.seed}
    if not study.privacy:  # a private forest chooses its own size
        shown["n_estimators"] = study.n_trees
    training = "n_estimators", "max_depth", "epsilon", "delta", "honest_sites", "schema"
    listed = *training, "group", "positive", "horizon"
    return shown | {name: given[name] for name in listed if name in given}


def _in_words(reading: Reading) -> dict[str, str]:
    words = {}
    for option, value in msgspec.to_builtins(reading).items():
        if option == "missing":
            value = [f"{name}={mark}" for name, marks in value.items() for mark in marks]
        elif option == "labels":
            value = [f"{label}={name}" for label, name in value.items()]
        words[option] = ", ".join(value) if isinstance(value, list | tuple) else str(value)
    return words


def _announce(site_files: SiteFiles, out_of_bag: bool) -> None:
    split, held = site_files.split, site_files.classes
    parts = (
        {"Rows": split.whole}
        if out_of_bag
        else {"Training rows": split.train, "Test rows": split.test}
    )
    headings = ["Site", *parts, *["Classes"] * bool(held)]
    rows = []
    for site in split.train:
        sizes = [len(part[site][1]) for part in parts.values()]
        rows.append([site, *sizes, some(held.get(site, ()))] if held else [site, *sizes])
    print(Table("", headings, rows).text(left=(0, len(parts) + 1)), end="\n\n", flush=True)
    for line in [*site_files.notes, *(f"Warning: {warning}" for warning in site_files.warnings)]:
        print(cell(line), file=sys.stderr)


def _as_in_files(declared: Sequence[Label], labels: Sequence[Label]) -> tuple[Label, ...]:
    """The `declared` classes, which an option gives as text, as the files' own `labels`."""
    places = positions(labels, declared).tolist()
    if -1 in places:
        raise ValueError(f"--class {declared[places.index(-1)]} is none of {some(labels)}")
    return tuple(labels[at] for at in places)


def _public_schema(schema: Schema, path: str, site_files: SiteFiles) -> Schema:
    labels = site_files.split.classes
    if set(positions(schema.classes, labels).tolist()) == {-1}:  # it knows none of them
        raise ValueError(
            f"{path} has the classes {some(schema.classes)}, but the files have {some(labels)}: "
            "edit it, or map labels with --label"
        )
    # Private sites tell nothing of how they read their files, and predict must know.
    return replace(schema, reading=site_files.reading)


def _as_for(schema: Schema, split: Split) -> Split:
    """Baselines get the federation's columns: no identifiers, and empty ones of the right kind."""
    kinds = {fold(column.name): column.kind for column in schema.columns}
    dtypes = {"category": "category", "date": "datetime64[us]"}
    train = {}
    for site, (X, y) in split.train.items():
        used = {name: kinds[fold(name)] for name in X.columns if fold(name) in kinds}
        retyped = {name: dtypes[kind] for name, kind in used.items() if kind in dtypes}
        train[site] = X[list(used)].astype(retyped), y
    task = replace(schema.task, classes=split.classes, positive=None)
    if schema.positive is not None:
        task = replace(task, positive=split.classes[positions(split.classes, [schema.positive])[0]])
    return replace(split, train=train, declared=task)
