"""`evaluate`: a trained model on a new site's labelled rows, and the report on that."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from drf_flower import runner
from drf_flower.checks import require
from drf_flower.cli.model_reading import as_in_training, count_unknown, model_kinds
from drf_flower.cli.option_checks import refuse_beside_study
from drf_flower.compiled import Array
from drf_flower.evaluation.describing import with_codes
from drf_flower.federation.people import cohort_of
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.protocol import Evaluation
from drf_flower.federation.site_table import SiteTable, people_by_any_sign, split_off_people
from drf_flower.forest.explain import mean_absolute_shap
from drf_flower.forest.model import Forest
from drf_flower.forest.storage import load_forest
from drf_flower.methods import load_study
from drf_flower.options import READING, event_as_target, take
from drf_flower.report.results import MethodResult, Results
from drf_flower.report.wording import some
from drf_flower.schema import Schema
from drf_flower.site_data import read_for_study
from drf_flower.study import Study
from drf_flower.table.encoding import encode, in_schema_order
from drf_flower.table.files import ParsedTable, column_names, count_notes, read_table
from drf_flower.table.reading import Kind, Reading, fold, parse_reading
from drf_flower.table.unknown import refuse_unknown_columns

_MOST_SPARE_COLUMNS = 50  # that are searched for one that names people


def _read(schema: Schema, path: Path, given: Reading, group: str | None) -> tuple[ParsedTable, Any]:
    """The model's columns and the targets, and beside them the columns that may name people."""
    reading = as_in_training(schema, given)
    wanted = "--time and --event" if schema.times else "--target"
    fits = len(reading.outcome_columns) == 1 + bool(schema.times) and reading.target
    require(fits, f"the model is one for {schema.task_name}, and needs {wanted}")
    kinds = model_kinds(schema, path, reading)
    used = set(map(fold, [*kinds, *reading.outcome_columns]))
    names = [name for name in column_names(path, reading) if fold(name) not in used]
    require(not group or fold(group) not in used, f"--group names {group!r}, which the model uses")
    spare: dict[str, Kind] = dict.fromkeys(
        [group] if group else names[:_MOST_SPARE_COLUMNS], "category"
    )
    if any(isinstance(label, str) for label in schema.classes):
        reading = replace(reading, categories=(*reading.categories, str(reading.target)))
    table = read_table(path, reading, kinds | spare)
    return replace(table, X=table.X[list(kinds)]), table.X[list(spare)]


def _people(spare: Any, y: Any, group: str | None) -> Array | None:
    if group:
        return split_off_people(spare, group)[1]
    return people_by_any_sign(SiteTable("", spare, y, SitePolicy.open())) if spare.size else None


def _targets(schema: Schema, y: Any, path: Path) -> Array:
    targets = schema.task.encode(y)
    if not (usable := schema.task.usable(targets)).all():
        raise ValueError(
            f"{path} has the labels {some(y[~usable].unique().tolist())}, but the model's classes "
            f"are {some(schema.classes)}: map them with --label A,B=CLASS"
        )
    return targets


def _results(forest: Forest, path: Path, table: ParsedTable, people: Array | None) -> Results:
    schema = forest.schema
    values, targets = encode(schema, table.X), _targets(schema, table.y, path)
    refuse_unknown_columns(schema, in_schema_order(schema, table.X, "the model"), values, ())
    unknown = count_notes(count_unknown(schema, table, values))
    described = with_codes(schema, values)
    evaluation = Evaluation(
        schema.task.tally(forest.outputs(values, n_jobs=-1), targets, people=people),
        cohort=cohort_of(described, values, targets, people),
        importances=mean_absolute_shap(forest, values, n_jobs=-1).tolist(),
    )
    return Results(
        title=f"Predicting {table.reading.target} at {path.stem}",
        methods={
            "model": MethodResult(trees=len(forest.trees), evaluations={path.stem: evaluation})
        },
        schema=described,
        validation="external",
        notes=[*table.notes, *unknown],
    )


def validate(
    model: Path,
    path: Path,
    given: Mapping[str, Any],
    study_path: Path | None,
    mapping: Path | None,
    out: Path,
) -> str:
    """Score a model on a file, write the report, and return the text for a terminal.

    Args:
        model: The model's file.
        path: The rows, with their targets.
        given: Options by name, beside those that the model was trained with.
        study_path: A study that the rows must fit.
        mapping: How they differ from that.
        out: The folder for the report.
    """
    options, forest = event_as_target(given), load_forest(model)
    reading, group = parse_reading(**take(options, READING)), options.pop("group", None)
    schema = replace(forest.schema, **options)
    settings = {"model": model.name, "file": path.name, **given}
    if study_path:
        study = load_study(study_path)
        refuse_beside_study(["group"] if group and group != study.group else [])
        X, y, notes = read_for_study(path, study, mapping, reading)
        group = study.group
        table, spare = ParsedTable(X, y, notes, study.reading), X[[group] if group else []]
    else:
        table, spare = _read(schema, path, reading, group)
    results = _results(replace(forest, schema=schema), path, table, _people(spare, table.y, group))
    results = replace(
        results, settings=settings, fingerprint=study.fingerprint if study_path else None
    )
    return runner.run(Study.of(), lambda _: runner.Trained(results=results), out)
