"""Numbers as the unsigned integers that secure sums add."""

import math
from typing import Any

import numpy as np

from drf_flower.compiled import Array
from drf_flower.federation.messages import Scale

TARGET_BITS = 23  # with its sign, the sum of under 256 targets fits 32 bits
ROUND_BYTES = 2**26  # a larger reply is split over more rounds
MOST_ROUND_BYTES = 2**31  # what a site refuses to build


def count_type(most: int) -> np.dtype[Any]:
    return np.min_scalar_type(most)


def scale_between(low: float, high: float) -> Scale:
    """A scale on which the range fits TARGET_BITS. Its step is a power of two, so it is exact."""
    half = max(high / 2 - low / 2, abs(high) * 2.0**-40, 1e-200)
    step = math.ldexp(1, math.frexp(half * 1.001)[1] - TARGET_BITS)
    return Scale(round((low / 2 + high / 2) / step) * step, step)


def in_steps(targets: Array, scale: Scale, bits: int) -> Array:
    limit = 2**bits - 1
    return np.asarray(np.rint((targets - scale.centre) / scale.step).clip(-limit, limit), np.int64)
