"""Numbers as the unsigned integers that secure sums add."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from drf_flower.compiled import Array

ROUND_BYTES = 2**26  # a larger reply is split over more rounds
MOST_ROUND_BYTES = 2**31  # what a site refuses to build


Layout = Sequence[tuple[np.dtype[Any], int]]  # the type and length of each summed vector


class Scale(msgspec.Struct, frozen=True):
    """Targets are summed as whole numbers of `step`s from a `centre`."""

    centre: float = 0.0
    step: Annotated[float, msgspec.Meta(gt=0)] = 1.0


def bytes_of(layout: Layout) -> int:
    """The size of the vectors of this `layout`."""
    return sum(dtype.itemsize * length for dtype, length in layout)


def count_type(most: int) -> np.dtype[Any]:
    """The narrowest unsigned type that holds counts up to `most`."""
    return np.min_scalar_type(most)


def to_fixed_point(targets: Array, scale: Scale, bits: int) -> Array:
    """`targets` as whole steps on `scale`, clipped to what fits `bits` bits and a sign."""
    limit = 2**bits - 1
    return np.asarray(np.rint((targets - scale.centre) / scale.step).clip(-limit, limit), np.int64)
