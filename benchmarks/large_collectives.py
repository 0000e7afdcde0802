"""Sends over 2 GiB through each collective. It needs about 16 GB of memory.

mpirun -n 2 python -m mpi4py -m benchmarks.large_collectives
"""

import zlib

import numpy as np
from mpi4py import MPI

from drf_flower.packet import Words
from drf_flower.scaling.ranks import Ranks

SIZE = 251 * 8_600_000
ranks = Ranks(MPI.COMM_WORLD)


def large():
    return np.tile(np.arange(251, dtype=np.uint8), SIZE // 251)


def own():
    """Rank 0 sends the large array, so that the next rank's offset is past 2 GiB too."""
    return np.ones(3, np.uint8) if ranks.rank else large()


def confirm(name, array):
    assert len(array) == SIZE > 2**31 and zlib.crc32(array) == CHECKSUM
    if ranks.rank == 0:
        print(f"{name}: {SIZE:,} bytes arrived intact", flush=True)


def gathered(name, parts):
    if parts:
        assert all(part.tolist() == [1, 1, 1] for part in parts[1:])
        confirm(name, parts[0])


CHECKSUM = zlib.crc32(large())
confirm("all-reduce", ranks.add_up(large() if ranks.rank == 1 else np.zeros(SIZE, np.uint8)))
gathered("all-gather", ranks.gather_arrays(own()))
gathered("gather", ranks.gather_arrays(own(), everywhere=False))
gathered("all-gather of records", ranks.gather(own(), Words))
with ranks.host_bytes((1, SIZE)) as shared:
    if ranks.rank == 1:
        shared[0] = large()
    ranks.complete(shared)
    confirm("shared memory", shared[0])
