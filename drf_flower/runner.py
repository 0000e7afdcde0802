"""One study and one carrier in, a results folder out. Every kind of run ends here."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from drf_flower.federation.protocol import Evaluation
from drf_flower.forest.model import Forest
from drf_flower.forest.storage import save_forest
from drf_flower.report.folder import write_report
from drf_flower.report.results import MethodResult, Results
from drf_flower.study import OUT_OF_BAG, Study

if TYPE_CHECKING:
    from drf_flower.evaluation.split import Split


class Trained(msgspec.Struct, frozen=True, kw_only=True):
    """What a carrier hands back.

    Args:
        results: What the carrier knows of the run: its title, settings and notes, and any methods
            that it scored itself. The runner adds the rest.
        forests: Each method's forest. With none, no model is saved.
        evaluations: The sites' scores for the first forest, on test rows that stay with them.
        split: The rows, if they are all at hand. The forests are then compared with baselines.
        site_forests: Each site's own forest, if training gave them. Otherwise the comparison grows
            them.
        final: Trains the model to keep, by the chosen method, if that is not the one scored.
    """

    results: Results
    forests: Mapping[str, Forest] = {}
    evaluations: Mapping[str, Evaluation[Any]] = {}
    split: "Split | None" = None
    site_forests: Mapping[str, Forest] | None = None
    final: Callable[[str], Forest] | None = None


# Trains a study: in this process, on Flower's nodes or on MPI ranks. Where several processes run
# it together, all but the one that is to write the folder return None.
Carrier = Callable[[Study], Trained | None]


def run(
    study: Study,
    carrier: Carrier,
    out: str | Path,
    summarise: Callable[[Results], str] = Results.table,
) -> str:
    """Train, write results.json, report.html and model.drf, and return the text for a terminal.

    Args:
        study: What to train.
        carrier: Trains it. If it returns None, nothing is written and the text is empty.
        out: The folder. It is made first, so that a bad path fails before any training.
        summarise: The results in words. The model's name and the files' paths follow them.
    """
    folder = Path(out).expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if (trained := carrier(study)) is None:
        return ""
    results, model = conclude(study, trained)
    paths = [folder / "report.html", folder / "results.json"]
    lines = [summarise(results), ""]
    if model:
        paths.append(folder / "model.drf")
    elif (folder / "model.drf").exists():
        lines.append("The model.drf in this folder is that of an earlier run.")
        results = replace(results, notes=[*results.notes, lines[-1]])
    try:
        write_report(results, folder, model)
    except Exception as error:
        # Training may have spent hours or a privacy budget, so a fault in the report must not lose
        # the model. An OSError is the disk's, which would refuse this too.
        if model and not isinstance(error, OSError):
            save_forest(model, folder / "unreported-model.drf")
            error.add_note(f"The model is saved as {folder / 'unreported-model.drf'}")
        raise
    if model and trained.split:
        reason = ", the best on the validation rows" if len(trained.forests) > 1 else ""
        lines.append(f"The model is {results.chosen}{reason}.")
    return "\n".join([*lines, *(f"Wrote {path}" for path in paths)])


def conclude(study: Study, trained: Trained) -> tuple[Results, Forest | None]:
    """The whole results of what was `trained` for `study`, and the forest to keep, if any."""
    results, forests = trained.results, trained.forests
    if not forests:
        return results, None
    if trained.split:
        from drf_flower.evaluation.comparison import compare  # brings in pandas and scikit-learn

        results = compare(trained.split, forests, study, results, trained.site_forests)
    chosen = results.chosen if results.chosen in forests else next(iter(forests))
    model = forests[str(chosen)]
    if trained.evaluations or not results.methods:
        scored = MethodResult(
            trees=len(model.trees), training=model.federation, evaluations=trained.evaluations
        )
        results = replace(
            results,
            methods={str(chosen): scored, **results.methods},
            chosen=chosen,
            validation="out-of-bag" if study.evaluate == OUT_OF_BAG else "hold-out",
        )
    results = replace(results, schema=results.schema or model.schema, tree=model.grown_with)
    if not results.importances():
        by_impurity = zip(model.schema.names, model.feature_importances().tolist(), strict=True)
        results = replace(results, impurity=dict(by_impurity))
    return results, trained.final(str(chosen)) if trained.final else model
