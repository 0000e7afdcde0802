"""The commands for one machine: their options, and what they print."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from drf_flower.cli.option_checks import check_mapping, require_target
from drf_flower.command_line import with_options
from drf_flower.options import DIVISION, READING, SUBJECT, take
from drf_flower.table.reading import parse_reading

if TYPE_CHECKING:
    from drf_flower.federation.policy import SitePolicy

File = Annotated[Path, Argument(help="A CSV, Parquet, Excel, ODS, SPSS, Stata or SAS file.")]
Model = Annotated[Path, Argument(help="A model file, such as a run's model.drf.")]

StudyFile = Annotated[
    Path | None, Option("--study", metavar="FILE", help="A study, in place of --target.")
]

MappingFile = Annotated[
    Path | None, Option(metavar="FILE", help="How the file differs from the study.")
]

_RULES = ("leaf_floor", "keep_columns")
_OUTCOME = ("task", "event", "horizon", "group", "positive", "declared_classes")
_TRAINING = ("methods", "random_state", "n_estimators", "max_depth", "max_bins")
_PRIVACY = ("epsilon", "delta", "honest_sites", "schema")
# The rest say what to predict, which the model has settled.
_READING_TO_PREDICT = [
    n for n in READING if n not in ("target", "time", "drop", "labels", "categories")
]


def _take_policy(given: dict[str, Any]) -> "SitePolicy":
    """A guarded site's rules, out of those `given`, with nothing kept on disk."""
    from drf_flower.federation.policy import SitePolicy

    return SitePolicy(**take(given, _RULES), secret=b"", folder=None)


def _require_target_or_study(given: dict[str, Any], study: Path | None, mapping: object) -> None:
    if not study:
        require_target(given, ", or --study")
    check_mapping(mapping, study)


def _tell(notes: Iterable[str]) -> None:
    for note in notes:
        print(note, file=sys.stderr)


@with_options([*READING, "event", "task", "group", *_RULES])
def check(
    file: File,
    given: dict[str, Any],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    study_file: StudyFile = None,
    mapping: MappingFile = None,
) -> None:
    """Show how a file is read, and what would leave the site or whether it fits a study."""
    from drf_flower.cli.inspection import summary, summary_in_study
    from drf_flower.study import Study
    from drf_flower.table.files import read_table

    _require_target_or_study(given, study_file, mapping)
    if study_file:
        print(summary_in_study(file, study_file, mapping, given, as_json))
        return
    policy, study = _take_policy(given), Study.from_options(given)
    print(summary(file.stem, read_table(file, study.reading), study, policy, as_json))


@with_options(
    [*(name for name in READING if name != "time"), "task", "keep_columns"], required=["target"]
)
def schema(
    file: Annotated[Path, Argument(help="A public or made-up table with the sites' columns.")],
    out: Annotated[Path, Option(metavar="FILE", help="The JSON file to write.")],
    given: dict[str, Any],
) -> None:
    """Draft the schema that private training needs."""
    from drf_flower.cli.inspection import draft_schema
    from drf_flower.study import Study
    from drf_flower.table.files import read_table

    if out.exists():
        raise ValueError(f"{out} exists, and may hold your edits: remove it, or change --out")
    policy, study = _take_policy(given), Study.from_options(given)
    table = read_table(file, study.reading)
    draft = draft_schema(file.stem, table, study.task, policy)
    out.parent.mkdir(parents=True, exist_ok=True)
    draft.save(out)
    _tell(table.notes)
    print(
        f"Wrote {out}. Its bounds, categories and classes are values from {file}, and every site "
        "and every user of the model will see them: edit any that are not public."
    )


@with_options(
    [*READING, *_OUTCOME, *_TRAINING, *DIVISION, *_PRIVACY, *_RULES],
    helps={
        "methods": "One of docs/methods.md; repeat it to compare. By default, most of them.",
        "random_state": "The same seed gives the same result; by default 0.",
        "n_estimators": "Trees that each site grows: by default 100, or as many as suit --epsilon.",
        "sites": "Sites in a partition; by default 4.",
    },
)
def simulate(
    files: Annotated[list[Path], Argument(help="One file for each site, or one to divide.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the report and the model.")],
    given: dict[str, Any],
    study_file: StudyFile = None,
    mapping: Annotated[
        list[str] | None,
        Option(metavar="SITE=FILE", help="How a site's file differs from the study."),
    ] = None,
    all_rows: Annotated[
        bool, Option("--all-rows", help="After scoring, train the saved model again on all rows.")
    ] = False,
) -> None:
    """Rehearse a federation on this machine, and write a report."""
    from drf_flower.cli.rehearsal import rehearse, rehearse_study

    _require_target_or_study(given, study_file, mapping)
    if study_file:
        print(rehearse_study(files, study_file, mapping or [], given, out, all_rows))
    else:
        policy = _take_policy(given)
        print(rehearse(files, given, policy, out, all_rows))


@with_options([*(name for name in READING if name not in ("drop", "categories")), *SUBJECT])
def evaluate(
    model: Model,
    file: File,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the report.")],
    given: dict[str, Any],
    study_file: Annotated[
        Path | None, Option("--study", metavar="FILE", help="A study that the file must fit.")
    ] = None,
    mapping: MappingFile = None,
) -> None:
    """Validate a model on a new site's labelled rows, and write a report.

    The file is read with the options that the model was trained with, and any that are given.
    """
    from drf_flower.cli.external_validation import validate

    check_mapping(mapping, study_file)
    print(validate(model, file, given, study_file, mapping, out))


@with_options([*_READING_TO_PREDICT, "positive"])
def predict(
    model: Model,
    file: File,
    given: dict[str, Any],
    copy: Annotated[
        list[str] | None, Option(metavar="COL", help="Put a column, such as an id, in front.")
    ] = None,
    threshold: Annotated[
        float | None, Option(metavar="P", help="Predict the positive class from this probability.")
    ] = None,
    at: Annotated[
        list[float] | None,
        Option(metavar="TIME", help="Give the chance of the event by this time."),
    ] = None,
    coverage: Annotated[
        float | None, Option(metavar="P", help="Add an interval that holds this share of targets.")
    ] = None,
    explain: Annotated[
        int | None, Option(metavar="N", min=1, help="Add each row's N strongest reasons.")
    ] = None,
    background: Annotated[
        Path | None,
        Option(metavar="FILE", help="Typical rows for --explain to compare with. Default: FILE."),
    ] = None,
) -> None:
    """Predict each row of a file, as CSV on standard output.

    The file is read with the options that the model was trained with, and any that are given.
    """
    from msgspec.structs import replace

    from drf_flower.cli.decisions import Wanted
    from drf_flower.cli.prediction import write_predictions
    from drf_flower.forest.storage import load_forest

    if background and not explain:
        raise BadParameter("--background needs --explain")
    forest, wanted = load_forest(model), Wanted(threshold, at or (), coverage)
    forest = replace(forest, schema=replace(forest.schema, **take(given, ["positive"])))
    reading, out = parse_reading(**given), sys.stdout.buffer
    _tell(write_predictions(forest, file, reading, copy or (), out, wanted, explain, background))
    out.flush()


def export(
    model: Model, out: Annotated[Path, Option(metavar="FILE", help="The ONNX file to write.")]
) -> None:
    """Write a model as ONNX."""
    from drf_flower.atomic import write_atomically
    from drf_flower.forest.storage import load_forest

    try:
        from drf_flower.export import to_onnx
    except ModuleNotFoundError:
        raise ValueError("export needs drf-flower's onnx extra: pip install onnx") from None
    exported = to_onnx(load_forest(model))
    if out.exists() and out.samefile(model):
        raise ValueError(f"--out would overwrite {model}")
    write_atomically(out, exported.SerializeToString())
    print(f"Wrote {out}")
