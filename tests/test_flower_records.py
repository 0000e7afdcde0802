"""Arrays in Flower's records, which we read without NumPy's parser."""

import numpy as np
import pytest
from flwr.common import ndarray_to_bytes

from drf_flower.flower.records import read_arrays

GOOD = ndarray_to_bytes(np.arange(5, dtype=np.int32))
BAD = {
    "empty": b"",
    "cut in the header": GOOD[:40],
    "cut in the values": GOOD[:-4],
    "too long": GOOD + bytes(4),
    "absurd length": GOOD.replace(b"(5,)", b"(9999999999999999999,)"),
    "negative length": GOOD.replace(b"(5,)", b"(-5,)"),
    "objects": GOOD.replace(b"<i4", b"|O"),
    "no such type": GOOD.replace(b"<i4", b"<f1"),
    "text": ndarray_to_bytes(np.array(["a"])),
    "matrix": ndarray_to_bytes(np.eye(2)),
}


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"])
def test_arrays_come_back_as_flower_wrote_them(dtype):
    arrays = [np.arange(length).astype(dtype) for length in (0, 1, 100_000)]
    for read, written in zip(read_arrays(map(ndarray_to_bytes, arrays)), arrays, strict=True):
        np.testing.assert_array_equal(read, written, strict=True)


@pytest.mark.parametrize("case", BAD)
def test_any_other_bytes_are_refused(case):
    with pytest.raises(ValueError, match="an array cannot be read"):
        read_arrays([GOOD, BAD[case]])
