"""The coordinator's ServerApp: a run config in, a model and its report out."""

import sys
import time
from pathlib import Path
from typing import Annotated, Any

import msgspec
from flwr.app import Context, Message
from flwr.serverapp import Grid, ServerApp

from drf_flower.deployment.config import parse_config
from drf_flower.forest.model import Federation
from drf_flower.report.folder import write_report
from drf_flower.report.results import MethodResult, Results
from drf_flower.report.wording import cell, holding
from drf_flower.schema import Schema
from drf_flower.strategies.message import ForestStrategy
from drf_flower.table.reading import Reading

Count = Annotated[int, msgspec.Meta(ge=1)]

app = ServerApp()


class RunSettings(msgspec.Struct, frozen=True, rename="kebab", forbid_unknown_fields=True):
    """pyproject.toml.jinja has the defaults, and says what each setting does."""

    method: str
    task: str
    sites: Count
    timeout: Annotated[float, msgspec.Meta(gt=0)]
    min_sites: Count | None = None
    trees: Count | None = None
    keep_trees: Count | None = None
    max_depth: Count | None = None
    seed: int | None = None
    evaluate: bool | None = None
    validation: str | None = None
    epsilon: float | None = None
    delta: float | None = None
    schema: str | None = None
    out: str | None = None


class DeployedForest(ForestStrategy):
    """Remembers which nodes were there at the start, so that latecomers can be named."""

    invited: frozenset[int] = frozenset()

    def configure_train(self, *arguments: Any, **named: Any) -> list[Message]:
        messages = super().configure_train(*arguments, **named)
        self.invited |= {message.metadata.dst_node_id for message in messages}
        return messages

    def aggregate_evaluate(self, *arguments: Any, **named: Any) -> None:
        """Returns no metrics, of which Flower would print a page before our summary."""
        super().aggregate_evaluate(*arguments, **named)


def _existing(path: str) -> Path:
    if not (file := Path(path).resolve()).is_file():
        raise ValueError(f"there is no file {file}: paths start in the SuperLink's folder")
    return file


def _strategy(settings: RunSettings, reading: Reading, model_file: Path) -> DeployedForest:
    chosen: dict[str, Any] = {
        "task": settings.task,
        "timeout": settings.timeout,
        "min_available_nodes": settings.sites,
        "min_train_nodes": settings.min_sites,
        "n_estimators": settings.trees,
        "n_total_trees": settings.keep_trees,
        "max_depth": settings.max_depth,
        "random_state": settings.seed,
        "evaluate": settings.evaluate,
        "epsilon": settings.epsilon,
        "delta": settings.delta,
        "schema": settings.schema and Schema.load(_existing(settings.schema)),
    }
    if settings.validation:
        from drf_flower.table.files import read_table  # brings in pandas, which is slow to import

        if not reading.target:
            raise ValueError('a validation file needs target="COL"')
        table = read_table(_existing(settings.validation), reading)
        chosen["validation"] = table.X, table.y
    given = {name: value for name, value in chosen.items() if value is not None}
    return DeployedForest(settings.method, out=model_file, **given)


def _summary(results: Results, record: Federation) -> str:
    lines = [
        f"Site {site} took part"
        + (f", with classes: {holding(held, results.classes)}" if held else "")
        for site in record.sites
        for held in [record.site_classes.get(site)]
    ]
    lines += [f"Site {site} was left out: {why}" for site, why in record.left_out.items()]
    return "\n".join(["", results.table(), "", *map(cell, lines + results.all_notes())])


def coordinate(grid: Grid, context: Context) -> None:
    settings, reading = parse_config(context.run_config, RunSettings)
    out = Path(settings.out or f"runs/{time.strftime('%Y-%m-%d-%H%M')}-{context.run_id}").resolve()
    strategy = _strategy(settings, reading, out / "model.drf")
    out.mkdir(parents=True, exist_ok=True)  # fails now, and not after the sites have answered
    print(f"Waiting up to {settings.timeout:g} s for {settings.sites} sites.", flush=True)
    strategy.start(grid)

    forest = strategy.forests[settings.method]
    evaluations: dict[str, Any] = strategy.evaluations
    record = forest.federation or Federation(settings.method)
    for node in sorted(set(grid.get_node_ids()) - strategy.invited):
        record.left_out[f"at node {node}"] = "it connected after the run began"
    untested = [site for site in record.sites if evaluations and site not in evaluations]
    notes = [f"The scores leave out site {site}, which gave none." for site in untested]
    if settings.validation and reading.labels != (forest.schema.reading or reading).labels:
        notes += ["The sites map labels otherwise than `label` does for the validation file."]
    results = Results(
        title=f"A forest from {len(record.sites)} sites",
        methods={
            settings.method: MethodResult(
                trees=len(forest.trees), training=record, evaluations=evaluations
            )
        },
        classes=forest.schema.classes,
        importances=dict(zip(forest.schema.names, forest.feature_importances(), strict=True)),
        notes=notes,
        settings={key: value for key, value in context.run_config.items() if value != ""},
    )
    write_report(results, out)
    print(
        _summary(results, record),
        f"Wrote model.drf, results.json and report.html in {out}",
        sep="\n",
    )


@app.main()
def main(grid: Grid, context: Context) -> None:
    try:
        coordinate(grid, context)
    except (ValueError, OSError) as error:
        # Flower marks the run as failed only if it raises, and prints what it raised.
        sys.tracebacklimit = 0
        raise RuntimeError(f"The run failed: {error}") from None
