"""Collectives on plain buffers of any size. Nothing is pickled."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.numpy

from drf_flower.compiled import Array
from drf_flower.packet import from_tensors, pack, to_tensors, unpack
from drf_flower.threads import count_threads

# Before MPI 4, which Open MPI 4 and 5 do not fully implement, counts and offsets are 32-bit.
BYTES_AT_ONCE = 2**28
_SHARED_MEMORY = "/dev/shm"
# Where Open MPI's mpirun, MPICH's and srun say how many processes they started. srun comes last,
# because an mpirun may use it to reach the hosts.
_LAUNCHED_COUNTS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def load_mpi() -> Any:
    """mpi4py's MPI module, whose import starts MPI, or a ValueError that says what to install."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ValueError(
            "MPI is not installed. Run `pip install mpi4py`, then load your cluster's MPI module "
            f"or run `pip install mpich`. The cause: {str(error).splitlines()[0]}"
        ) from None
    return MPI


def refuse_unconnected(comm: Any) -> None:
    """Raise a ValueError if a launcher started several processes, and `comm` holds only this one.

    MPI does not count that as an error. Each process would do the whole job, into the same folder.
    """
    started = next(filter(None, map(os.environ.get, _LAUNCHED_COUNTS)), "1")
    if comm.size == 1 and started != "1":
        raise ValueError(
            f"{started} processes were started, but MPI has not connected them. With srun, pass "
            "--mpi=pmi2 for MPICH or --mpi=pmix for Open MPI. With mpirun, use that of the MPI "
            f"which Python has loaded: {library_version()}."
        )


def library_version() -> str:
    """The MPI library's name and version, in one line."""
    return " ".join(load_mpi().Get_library_version().strip("\0").splitlines()[0].split())


def share(n_items: int, part: int, n_parts: int) -> range:
    """Stretch number `part`, when `n_items` are cut into `n_parts` that differ by one at most."""
    return range(-(-n_items * part // n_parts), -(-n_items * (part + 1) // n_parts))


class Ranks:
    """Every rank of the communicator `comm` must make the same calls, in the same order."""

    def __init__(self, comm: Any) -> None:
        self.comm = comm
        self.rank: int = comm.rank
        self.size: int = comm.size
        self.bytes_sent = 0

    def own_share(self, n_items: int) -> range:
        """This rank's stretch of `n_items`."""
        return share(n_items, self.rank, self.size)

    def add_up(self, array: Array) -> Array:
        """Replace a contiguous `array` by its sum over the ranks."""
        cells, step = array.reshape(-1), BYTES_AT_ONCE // array.itemsize
        for first in range(0, len(cells), step):
            self.comm.Allreduce(load_mpi().IN_PLACE, cells[first : first + step])
        self.bytes_sent += array.nbytes
        return array

    def gather_arrays(self, array: Array, everywhere: bool = True) -> list[Array]:
        """Each rank's `array`, flattened. Unless `everywhere`, only rank 0 gets any."""
        data, sizes = array.ravel().view(np.uint8), np.empty(self.size, np.int64)
        self.comm.Allgather(np.array([len(data)], np.int64), sizes)
        receives = everywhere or self.rank == 0
        parts = [np.empty(size, np.uint8) for size in sizes if receives]
        step, call = BYTES_AT_ONCE // self.size, "Allgatherv" if everywhere else "Gatherv"
        for first in range(0, sizes.max(), step):
            counts = (sizes - first).clip(0, step)
            arrived = np.empty(counts.sum() * receives, np.uint8)
            room = (arrived, counts.tolist()) if receives else None
            getattr(self.comm, call)(data[first : first + step], room)
            for part, piece in zip(parts, np.split(arrived, counts.cumsum()[:-1]), strict=False):
                part[first : first + step] = piece
        self.bytes_sent += len(data)
        return [part.view(array.dtype) for part in parts]

    def gather(self, record: object, record_type: Any, everywhere: bool = True) -> list[Any]:
        """Each rank's `record`, of `record_type`. Unless `everywhere`, only rank 0 gets any."""
        data = safetensors.numpy.save(to_tensors(pack(record)))
        parts, records = self.gather_arrays(np.frombuffer(data, np.uint8), everywhere), []
        while parts:
            tensors = safetensors.numpy.load(parts.pop(0).tobytes())
            records.append(unpack(from_tensors(tensors), record_type))
        return records

    def broadcast(self, record: object, record_type: Any) -> Any:
        """Rank 0's `record`, of `record_type`, on every rank."""
        return self.gather(None if self.rank else record, record_type | None)[0]

    @contextmanager
    def failing_together(self, *errors: type[Exception], prefix: str = "") -> Iterator[None]:
        """One of these `errors` on any rank is a ValueError on all, so that none is left waiting.

        Its message is the lowest such rank's, after that rank's `prefix`. The block must not
        communicate.
        """
        fault = None
        try:
            yield
        except errors as error:
            fault = f"{prefix}{error}"
        for sent in self.gather(fault, str | None):
            if sent is not None:
                raise ValueError(sent)

    @cached_property
    def host(self) -> "Ranks":
        """The ranks that share this one's memory."""
        return Ranks(self.comm.Split_type(load_mpi().COMM_TYPE_SHARED))

    def count_hosts(self) -> int:
        """The number of groups of ranks that share memory."""
        return sum(self.gather(self.host.rank == 0, bool))

    def close(self) -> None:
        """Free the communicator of `host`, if one was made. MPI has only a few thousand."""
        if host := vars(self).pop("host", None):
            host.comm.Free()

    def fair_threads(self) -> int:
        """This rank's cores, divided among the ranks that may also run on them."""
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        sharers = sum(bool(cores & other) for other in self.host.gather(cores, set[int]))
        return max(1, count_threads(-1) // sharers)

    @contextmanager
    def host_array(self, shape: tuple[int, int]) -> Iterator[Array]:
        """One byte array of this `shape` a host. Each rank fills a part and calls `join_parts`."""
        host, size = self.host, shape[0] * shape[1]
        if host.size == 1:
            yield np.zeros(shape, np.uint8)
            return
        # MPICH would die of SIGBUS, halfway through.
        if os.path.isdir(_SHARED_MEMORY) and shutil.disk_usage(_SHARED_MEMORY).free < size:
            raise ValueError(
                f"the binned rows need {size:,} bytes of {_SHARED_MEMORY}: enlarge it (Docker's "
                "--shm-size), or run one rank a host, with threads"
            )
        window = load_mpi().Win.Allocate_shared(0 if host.rank else size, comm=host.comm)
        array = np.frombuffer(window.Shared_query(0)[0], np.uint8, size)
        if host.size < self.size:  # `join_parts` sums over hosts, so unfilled parts must be zero
            part = host.own_share(size)
            array[part.start : part.stop] = 0
        window.Fence()
        yield array.reshape(shape)
        window.Free()  # not after an error, since it waits for all ranks

    def join_parts(self, array: Array) -> None:
        """Wait for all parts of an `array` from `host_array`, and fetch those of other hosts."""
        self.host.comm.Barrier()
        if self.host.size < self.size:
            # Each host's first rank sums its array with the others'. All ranks must call Split.
            leaders = Ranks(self.comm.Split(int(self.host.rank > 0)))
            if self.host.rank == 0:
                self.bytes_sent += leaders.add_up(array).nbytes
            leaders.comm.Free()
            self.host.comm.Barrier()
