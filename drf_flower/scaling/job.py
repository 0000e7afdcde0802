"""One run, from its study to its folder."""

import dataclasses
import hashlib
import platform
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from drf_flower import runner
from drf_flower.report.imbalance import confusion_of
from drf_flower.report.imbalance import figures as cell_figures
from drf_flower.report.results import MethodResult, Results
from drf_flower.scaling.checkpoints import Checkpoint, JobIdentity, TreeLimits
from drf_flower.scaling.experiments import ExperimentRun
from drf_flower.scaling.options import Experiment, as_settings
from drf_flower.scaling.ranks import Ranks, library_version, load_mpi
from drf_flower.scaling.report import TITLES, TRAINING_PHASES, law_figures, phase_table, summary
from drf_flower.scaling.sources import Source, open_file
from drf_flower.scaling.worker import RankCosts, Worker, cost_of
from drf_flower.study import Study
from drf_flower.synthetic import Synthetic
from drf_flower.threads import count_threads

_WARM_UP_ROWS = 64  # enough for a tree to split


def _warm_up(study: Study, experiment: Experiment, source: Source, n_rows: int) -> None:
    """Load or compile the kernels, so that no phase's time holds that."""
    alone = Worker(Ranks(load_mpi().COMM_SELF), 1)
    one_tree = dataclasses.replace(study, n_estimators=1)
    plain = replace(experiment, name="strong", inference="model")
    run = ExperimentRun(alone, one_tree, plain, source, min(n_rows, _WARM_UP_ROWS), None)
    run.train_and_score()


def _identity(study: Study, experiment: Experiment, source: Source) -> JobIdentity:
    if experiment.file:
        with open(experiment.file, "rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    else:  # a few rows show whether the generator is still the same
        first_rows = source.features(np.arange(8), range(len(source.schema.columns)))
        digest = hashlib.sha256(first_rows.tobytes())
    return JobIdentity(
        experiment=experiment.name,
        trees=study.n_trees,
        seed=study.seed,
        task=study.task.name,
        data=experiment.data_mode,
        growth=TreeLimits(study.tree.max_depth, study.tree.min_samples_leaf, study.tree.max_bins),
        reading=study.reading if experiment.file else None,
        samples=experiment.samples,
        features=experiment.features,
        classes=experiment.classes,
        sites=experiment.sites,
        steps=experiment.steps,
        scale=experiment.scale,
        mu_data=experiment.mu_data,
        mu_partition=experiment.mu_partition,
        data_checksum=digest.hexdigest(),
    )


def _versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("drf-flower", "mpi4py", "numba", "numpy")}
    return packages | {"python": platform.python_version(), "mpi": library_version()}


def _results(
    run: ExperimentRun, dataset: str, ranks: list[RankCosts], resumed_trees: int, notes: list[str]
) -> Results:
    """What a finished `run` found. docs/mpi.md lists the keys in `extra`."""
    tally, classes, scores = run.tally, run.model.schema.classes, run.tally.metrics()
    methods = {"global": MethodResult(tally=tally, trees=run.model.n_trees)}
    if run.local_scores:
        methods["local (mean)"] = MethodResult(scores=run.local_scores)
    if len(run.cells) > 1:  # no single forest stands for a grid
        methods = {}
    figures = law_figures(run.laws, tally.headline_metric)
    figures += cell_figures(run.cells, classes) if run.cells else []
    extra: dict[str, object] = {
        **{key: scores[key] for key in ("accuracy", "rmse", "r2", "c_index") if key in scores},
        "train_seconds": cost_of(ranks, *TRAINING_PHASES).seconds,
        "gather_seconds": cost_of(ranks, "gather").seconds,
        "predict_seconds": cost_of(ranks, "predict").seconds,
        "gathered_bytes": cost_of(ranks, "gather").bytes_sent,
        "dataset": dataset,
        "ranks": ranks,
        "versions": _versions(),
        "resumed_trees": resumed_trees,
        "trees": run.model.n_trees,
        "scores": scores,
        "local_scores": run.local_scores,
        "confusion": confusion_of(tally),
        "laws": run.laws,
        "cells": run.cells,
    }
    return Results(
        title=f"{TITLES[run.experiment.name]}: {dataset}",
        methods=methods,
        chosen="global" if methods else None,
        classes=classes,
        figures=[*figures, phase_table(ranks)],
        notes=notes,
        settings=as_settings(run.study, run.experiment) | {"ranks": len(ranks)},
        extra=msgspec.to_builtins(extra),
    )


@dataclasses.dataclass
class Job:
    """The ranks as the carrier of one experiment. All of them must call `run`.

    Args:
        ranks: Those of the job.
        experiment: Which forests to train, on what data, and how they predict.
        out: The run's folder, which all ranks can reach.
        checkpoint_seconds: Of growth between two saves.
        save_model: Whether rank 0 gathers the forest for model.drf.
    """

    ranks: Ranks
    experiment: Experiment
    out: Path
    checkpoint_seconds: float
    save_model: bool
    _checkpoint: Checkpoint = dataclasses.field(init=False)

    def run(self, study: Study) -> None:
        """Train `study`, or finish it from its checkpoint, and write the folder."""
        text = runner.run(study, self._carry, self.out, summary)
        if self.ranks.rank == 0:
            self._checkpoint.remove()  # only now that the folder is whole
            print(text, flush=True)

    def _carry(self, study: Study) -> runner.Trained | None:
        ranks, experiment = self.ranks, self.experiment
        threads = count_threads(experiment.threads or ranks.fair_threads())
        worker = Worker(ranks, threads, verbose=True)
        worker.say(
            f"ranks: {ranks.size}, hosts: {ranks.count_hosts()}, threads on rank 0: {threads}"
        )
        run, dataset, notes = self._train(worker, study)
        if experiment.data_mode == "partitioned" and run.model.n_trees < run.n_sites:
            notes.append("There are fewer trees than sites, so some sites' rows are not used.")
            worker.say(notes[-1])
        forests = {}
        if self.save_model and len(run.cells) <= 1:
            with worker.phase("save"):
                forests["global"] = run.model.whole(everywhere=False)
        costs = RankCosts(platform.node(), threads, worker.phases)
        all_costs = ranks.gather(costs, RankCosts, everywhere=False)
        if ranks.rank:
            return None
        results = _results(run, dataset, all_costs, self._checkpoint.n_trees, notes)
        return runner.Trained(results=results, forests=forests)

    def _train(self, worker: Worker, study: Study) -> tuple[ExperimentRun, str, list[str]]:
        """The finished experiment, the name and size of its table, and notes."""
        ranks, experiment, out = self.ranks, self.experiment, self.out
        with ExitStack() as stack:
            source: Source
            if experiment.file:
                path = Path(experiment.file)
                opened = open_file(worker, path, study.reading, study.task, out / ".encoded-rows")
                source, notes = stack.enter_context(opened)
                n_rows, name = source.n_rows, f"{path.name}, "
            else:
                source = Synthetic(
                    experiment.features or 0, experiment.classes or 0, seed=study.seed
                )
                n_rows, name, notes = experiment.samples or 0, "", []
            identity = None if ranks.rank else _identity(study, experiment, source)
            sites, seconds = experiment.sites or ranks.size, self.checkpoint_seconds
            self._checkpoint = Checkpoint(ranks, out / "checkpoint", identity, sites, seconds)
            if n_resumed := self._checkpoint.n_trees:
                notes.append(f"Resumed with {n_resumed:,} trees, whose time is not counted.")
            run = ExperimentRun(worker, study, experiment, source, n_rows, self._checkpoint)
            for note in notes:
                worker.say(note)
            _warm_up(study, experiment, source, n_rows)
            ranks.comm.Barrier()
            run.train_and_score()
        return run, f"{name}{n_rows:,} × {len(source.schema.columns):,}", notes
