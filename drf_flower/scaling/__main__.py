"""`python -m drf_flower.scaling`. An error on any rank ends the job, with one message."""

import logging
import os
import sys
import time
import traceback
from typing import Any, NoReturn

from drf_flower.scaling.commands import HELP_FLAGS, run_command
from drf_flower.scaling.ranks import load_mpi, refuse_unconnected

_ELECTION_SECONDS = 1.0  # a failed rank listens this long for a lower one that failed too
_ABORT_SECONDS = 30.0  # having heard one, it waits this long to be aborted before it speaks itself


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


def main() -> None:
    """Run the command in sys.argv."""
    os.environ.setdefault("MPIR_CVAR_SUPPRESS_ABORT_MESSAGE", "1")
    comm = None
    try:
        if sys.argv[1:2] not in ([], ["report"]) and not set(HELP_FLAGS) & set(sys.argv):
            comm = load_mpi().COMM_WORLD
            refuse_unconnected(comm)
            if comm.rank:
                logging.getLogger("drf_flower").setLevel(logging.ERROR)
        run_command(sys.argv[1:], comm)
    except (ValueError, OSError, MemoryError) as error:
        _fail(comm, str(error) or "out of memory")
    except Exception:
        _fail(comm, traceback.format_exc())
    except KeyboardInterrupt:
        _fail(comm, "interrupted. Run the same command to resume.")


if __name__ == "__main__":
    main()
