"""The coordinator's ServerApp: a run config in, a model and its report out."""

import dataclasses
import sys
import time
from pathlib import Path
from typing import Any

from flwr.app import Context, Message
from flwr.serverapp import Grid, ServerApp
from msgspec.structs import replace

from drf_flower.options import READING, TRAINING, from_config
from drf_flower.report.results import Results
from drf_flower.report.wording import cell, holding
from drf_flower.runner import Trained, run
from drf_flower.strategies.message import ForestStrategy
from drf_flower.study import Study

app = ServerApp()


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


def _study(given: dict[str, Any], n_sites: int) -> Study:
    validation = given.pop("validation", None)
    if "schema" in given:
        given["schema"] = _existing(given["schema"])
    defaults = {"evaluate": "epsilon" not in given, "min_sites": min(2, n_sites)}
    study = Study.from_options({**defaults, **given, "secure_sums": True})
    if not validation:
        return study
    from drf_flower.table.files import read_table  # brings in pandas, which is slow to import

    if not study.reading.target:
        raise ValueError('a validation file needs target="COL"')
    table = read_table(_existing(validation), study.reading)
    return dataclasses.replace(study, validation=(table.X, table.y))


def _summary(results: Results) -> str:
    record = results.subject()[1].training
    assert record
    lines = [
        f"Site {site} took part"
        + (f", with classes: {holding(held, results.classes)}" if held else "")
        for site in record.sites
        for held in [record.site_classes.get(site)]
    ]
    lines += [f"Site {site} was left out: {why}" for site, why in record.left_out.items()]
    return "\n".join(["", results.table(), "", *map(cell, lines + results.all_notes())])


def coordinate(grid: Grid, context: Context) -> None:
    config = {key: value for key, value in context.run_config.items() if value != ""}
    given = from_config(config, [*READING, *TRAINING, "sites", "timeout", "validation", "out"])
    if not {"sites", "timeout"} <= given.keys():
        raise ValueError("the run config needs sites, from 1, and a timeout")
    out = Path(given.pop("out", f"runs/{time.strftime('%Y-%m-%d-%H%M')}-{context.run_id}"))
    n_sites, timeout = given.pop("sites"), given.pop("timeout")

    def carrier(study: Study) -> Trained:
        # The strategy saves the model as soon as it is trained, in case evaluation never ends.
        strategy = DeployedForest(
            study=study,
            out=out.expanduser() / "model.drf",
            timeout=timeout,
            min_available_nodes=n_sites,
        )
        print(f"Waiting up to {timeout:g} s for {n_sites} sites.", flush=True)
        strategy.start(grid)
        forest, evaluations = strategy.forests[study.methods[0]], strategy.evaluations
        assert forest.federation
        left_out, reading = dict(forest.federation.left_out), study.reading
        for node in sorted(set(grid.get_node_ids()) - strategy.invited):
            left_out[f"at node {node}"] = "it connected after the run began"
        record = replace(forest.federation, left_out=left_out)
        untested = [site for site in record.sites if evaluations and site not in evaluations]
        notes = [f"The scores leave out site {site}, which gave none." for site in untested]
        if study.validation and reading.labels != (forest.schema.reading or reading).labels:
            notes += ["The sites map labels otherwise than `label` does for the validation file."]
        title = f"A forest from {len(record.sites)} sites"
        return Trained(
            results=Results(title=title, notes=notes, settings=config),
            forests={study.methods[0]: replace(forest, federation=record)},
            evaluations=evaluations,
        )

    print(run(_study(given, n_sites), carrier, out, _summary))


@app.main()
def main(grid: Grid, context: Context) -> None:
    try:
        coordinate(grid, context)
    except (ValueError, OSError) as error:
        # Flower marks the run as failed only if it raises, and prints what it raised.
        sys.tracebacklimit = 0
        raise RuntimeError(f"The run failed: {error}") from None
