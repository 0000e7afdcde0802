"""One run, from its settings to its folder."""

import hashlib
import platform
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from drf_flower.forest.storage import save_forest
from drf_flower.report.folder import write_report
from drf_flower.report.imbalance import confusion_of
from drf_flower.scaling.checkpoints import Checkpoint
from drf_flower.scaling.experiments import Study
from drf_flower.scaling.ranks import Ranks, load_mpi
from drf_flower.scaling.record import RankRecord, Record, Settings
from drf_flower.scaling.report import results_of, summary
from drf_flower.scaling.sources import Source, open_file
from drf_flower.scaling.worker import Worker
from drf_flower.synthetic import Synthetic
from drf_flower.threads import count_threads

_WARM_UP_ROWS = 64


def _warm_up(settings: Settings, source: Source, n_rows: int) -> None:
    """Load or compile the kernels, so that no phase's time holds that."""
    tiny = replace(settings, experiment="strong", trees=1, inference="model")
    Study(Worker(Ranks(load_mpi().COMM_SELF), 1), tiny, source, n_rows, None).run()


def _identity(settings: Settings, source: Source) -> dict[str, Any]:
    """All that the trees depend on."""
    if settings.file:
        with open(settings.file, "rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    else:
        first_rows = source.features(np.arange(8), range(len(source.schema.columns)))
        digest = hashlib.sha256(first_rows.tobytes())
    job = msgspec.structs.asdict(replace(settings, file=None, threads=None, inference="voting"))
    return job | {"data checksum": digest.hexdigest(), "release": version("drf-flower")}


def _versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("drf-flower", "mpi4py", "numba", "numpy")}
    library = " ".join(load_mpi().Get_library_version().strip("\0").splitlines()[0].split())
    return packages | {"python": platform.python_version(), "mpi": library}


def run(
    ranks: Ranks, settings: Settings, out: Path, checkpoint_seconds: float, save_model: bool
) -> None:
    worker = Worker(ranks, count_threads(settings.threads or ranks.fair_threads()), verbose=True)
    worker.say(f"ranks: {ranks.size}, threads on rank 0: {worker.threads}")
    with ExitStack() as stack:
        source: Source
        if settings.file and settings.reading:
            path = Path(settings.file)
            opened = open_file(worker, path, settings.reading, settings.task, out / ".encoded-rows")
            source, notes = stack.enter_context(opened)
            n_rows, name = source.n_rows, f"{path.name}, "
        else:
            source = Synthetic(settings.features or 0, settings.classes or 0, seed=settings.seed)
            n_rows, name, notes = settings.samples or 0, "", []
        job = {} if ranks.rank else _identity(settings, source)
        sites = settings.sites or ranks.size
        checkpoint = Checkpoint(ranks, out / "checkpoint", job, sites, checkpoint_seconds)
        if checkpoint.n_trees:
            notes.append(f"Resumed with {checkpoint.n_trees:,} trees, whose time is not counted.")
        study = Study(worker, settings, source, n_rows, checkpoint)
        for note in notes:
            worker.say(note)
        _warm_up(settings, source, min(n_rows, _WARM_UP_ROWS))
        ranks.comm.Barrier()
        found = study.run()
    if settings.data == "partitioned" and study.model.n_trees < study.n_sites:
        notes.append("There are fewer trees than sites, so some sites' rows are not used.")
        worker.say(notes[-1])
    if save_model and len(settings.mu_data) * len(settings.mu_partition) <= 1:
        with worker.phase("save"):
            whole = study.model.whole(everywhere=False)
            if ranks.rank == 0:
                save_forest(whole, out / "model.drf")
    elif ranks.rank == 0 and (out / "model.drf").exists():
        notes.append("The model.drf in this folder is that of an earlier run.")
    own = RankRecord(platform.node(), worker.threads, worker.phases)
    records = ranks.gather(own, RankRecord, everywhere=False)
    if ranks.rank:
        return
    record = Record(
        settings=settings,
        dataset=f"{name}{n_rows:,} × {len(source.schema.columns):,}",
        ranks=records,
        versions=_versions(),
        resumed_trees=checkpoint.n_trees,
        classes=list(source.schema.classes),
        trees=study.model.n_trees,
        scores=study.tally.metrics(),
        confusion=confusion_of(study.tally),
        **found,
    )
    results = results_of(record, study.tally, notes)
    page = write_report(results, out)
    checkpoint.remove()
    print(f"{summary(results)}\n\nWrote {page.resolve()}", flush=True)
