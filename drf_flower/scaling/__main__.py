"""`python -m drf_flower.scaling`. An error on any rank ends the job, with one message."""

import json
import logging
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from threadpoolctl import threadpool_limits

from drf_flower.report.folder import write_report
from drf_flower.scaling import job, options
from drf_flower.scaling.ranks import Ranks, load_mpi
from drf_flower.scaling.report import report_folder, summary

_ELECTION_SECONDS = 1.0
_ABORT_SECONDS = 30.0


def _fail(comm: Any, message: str) -> NoReturn:
    """Many ranks may fail at once, and healthy ones do not listen: the lowest to fail speaks."""
    if comm is None or comm.size == 1:
        sys.exit(f"error: {message}")
    for higher in range(comm.rank + 1, comm.size):
        comm.Isend(b"", higher)
    deadline = time.monotonic() + _ELECTION_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_ABORT_SECONDS if comm.Iprobe() else 0.02)
    print(f"error on rank {comm.rank} of {comm.size}: {message}", file=sys.stderr, flush=True)
    time.sleep(0.2)  # for mpirun to pass the message on
    comm.Abort(1)
    sys.exit(1)


def _report(folder: Path, out: Path) -> None:
    results = report_folder(folder)
    earlier = out / "results.json"
    if earlier.exists() and "runs" not in json.loads(earlier.read_bytes()):
        raise ValueError(f"{out} holds a run's results: pass another --out")
    print(
        summary(results),
        *results.notes,
        f"Wrote {write_report(results, out).resolve()}",
        sep="\n\n",
    )


def main() -> None:
    os.environ.setdefault("MPIR_CVAR_SUPPRESS_ABORT_MESSAGE", "1")
    comm = None
    try:
        if sys.argv[1:2] != ["report"] and not {"-h", "--help"} & set(sys.argv):
            comm = load_mpi().COMM_WORLD
        given = options.parse()
        if comm is None:
            _report(given.folder, given.out or given.folder / "report")
            return
        if comm.rank:
            logging.getLogger("drf_flower").setLevel(logging.ERROR)
        settings = options.settings_of(given)
        with threadpool_limits(1):  # our own threads call BLAS
            job.run(Ranks(comm), settings, given.out, given.checkpoint_seconds, not given.no_model)
    except (ValueError, OSError, MemoryError) as error:
        _fail(comm, str(error) or "out of memory")
    except Exception:
        _fail(comm, traceback.format_exc())
    except KeyboardInterrupt:
        _fail(comm, "interrupted. Run the same command to resume.")


if __name__ == "__main__":
    main()
