"""The commands for one machine: their options, and what they print."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from drf_flower.cli.options import reads_files
from drf_flower.federation.policy import GUARDED_FLOOR, SitePolicy
from drf_flower.table.reading import Reading

File = Annotated[Path, Argument(help="A CSV, TSV or Parquet file.")]
Model = Annotated[Path, Argument(help="A model file, such as a run's model.drf.")]
TaskOption = Annotated[str, Option("--task", help="Predict a class, or a number.")]
LeafFloor = Annotated[int, Option(min=1, metavar="N", help="The fewest rows behind a leaf.")]
KeepColumns = Annotated[
    list[str] | None, Option(metavar="COL", help="Use a column that looks like an identifier.")
]


def _policy(leaf_floor: int, keep_columns: list[str] | None) -> SitePolicy:
    """A guarded site's rules, with nothing kept on disk."""
    return SitePolicy(
        leaf_floor=leaf_floor, keep_columns=keep_columns or (), secret=b"", folder=None
    )


def _tell(notes: Iterable[str]) -> None:
    for note in notes:
        print(note, file=sys.stderr)


@reads_files()
def check(
    file: File,
    reading: Reading,
    task: TaskOption = "classification",
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    leaf_floor: LeafFloor = GUARDED_FLOOR,
    keep_column: KeepColumns = None,
) -> None:
    """Show how a file is read, and what would leave the site."""
    from drf_flower.cli.inspection import summary
    from drf_flower.table.files import read_table

    policy = _policy(leaf_floor, keep_column)
    print(summary(file.stem, read_table(file, reading), task, policy, as_json))


@reads_files()
def schema(
    file: Annotated[Path, Argument(help="A public or made-up table with the sites' columns.")],
    out: Annotated[Path, Option(metavar="FILE", help="The JSON file to write.")],
    reading: Reading,
    task: TaskOption = "classification",
    keep_column: KeepColumns = None,
) -> None:
    """Draft the schema that private training needs."""
    from drf_flower.cli.inspection import draft_schema
    from drf_flower.table.files import read_table

    if out.exists():
        raise ValueError(f"{out} exists, and may hold your edits: remove it, or change --out")
    table = read_table(file, reading)
    draft = draft_schema(file.stem, table, task, _policy(GUARDED_FLOOR, keep_column))
    out.parent.mkdir(parents=True, exist_ok=True)
    draft.save(out)
    _tell(table.notes)
    print(
        f"Wrote {out}. Its bounds, categories and classes are values from {file}, and every site "
        "and every user of the model will see them: edit any that are not public."
    )


@reads_files()
def simulate(
    files: Annotated[list[Path], Argument(help="One file for each site, or one to divide.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the report and the model.")],
    reading: Reading,
    task: TaskOption = "classification",
    method: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="rf_s_dts_a, rf_s_dts_wa, rf_s_dts_a_all, rf_s_dts_wa_all, refit, joint, all or "
            "private. Repeat it to compare. By default, the first six.",
        ),
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="The same seed, the same result.")] = 0,
    site_column: Annotated[
        str | None, Option(metavar="COL", help="Make a site of each value of a column.")
    ] = None,
    partition: Annotated[
        str | None,
        Option(metavar="NAME", help="uniform, by_feature, sized, skellam or dirichlet."),
    ] = None,
    sites: Annotated[
        int | None, Option(min=1, metavar="N", help="Sites in a partition; by default 4.")
    ] = None,
    feature: Annotated[
        str | None, Option(metavar="COL", help="The column of by_feature and sized.")
    ] = None,
    alpha: Annotated[
        float | None, Option(metavar="X", help="The α of dirichlet; by default 0.5.")
    ] = None,
    mu: Annotated[
        float | None, Option(metavar="X", help="The µ of skellam; by default 0.5.")
    ] = None,
    trees: Annotated[int, Option(min=1, metavar="N", help="Trees that each site grows.")] = 100,
    max_depth: Annotated[int | None, Option(min=1, metavar="N", help="Limit their depth.")] = None,
    epsilon: Annotated[float | None, Option(metavar="X", help="The ε of private.")] = None,
    delta: Annotated[float | None, Option(metavar="X", help="The δ of private.")] = None,
    schema: Annotated[
        Path | None, Option(metavar="FILE", help="A public schema, which private needs.")
    ] = None,
    leaf_floor: LeafFloor = GUARDED_FLOOR,
    keep_column: KeepColumns = None,
) -> None:
    """Rehearse a federation on this machine, and write a report."""
    from drf_flower.cli import rehearsal

    def given(**options: Any) -> dict[str, Any]:
        return {name: value for name, value in options.items() if value is not None}

    methods = rehearsal.choose_methods(method or [], epsilon, delta, schema)
    division = given(
        site_column=site_column,
        partition=partition,
        sites=sites,
        feature=feature,
        alpha=alpha,
        mu=mu,
    )
    settings = given(
        n_estimators=trees, max_depth=max_depth, epsilon=epsilon, delta=delta, schema=schema
    )
    sources = rehearsal.read_sites(files, reading, division, task, seed)
    rehearsal.rehearse(sources, methods, seed, settings, _policy(leaf_floor, keep_column), out)


@reads_files(without=("target", "drop", "labels", "categories"))
def predict(
    model: Model,
    file: File,
    reading: Reading,
    copy: Annotated[
        list[str] | None, Option(metavar="COL", help="Put a column, such as an id, in front.")
    ] = None,
) -> None:
    """Predict each row of a file, as CSV on standard output.

    The file is read with the options that the model was trained with, and any that are given.
    """
    from drf_flower.cli.prediction import write_predictions
    from drf_flower.forest.storage import load_forest

    _tell(write_predictions(load_forest(model), file, reading, copy or (), sys.stdout.buffer))
    sys.stdout.buffer.flush()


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
