"""A machine operation that turns rows into columns, a square at a time."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir

from drf_flower.compiled import Array, _machine_operation
from drf_flower.compiled.bits import _vector_at

SQUARE = 16  # items of 32 bits that fill a line of the cache


def _llvm_transpose(
    _: Any, source: Any, start: Any, step: Any, target: Any, to: Any, target_step: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def lines(kind: Any, array: Any, first: Any, stride: Any) -> list[Any]:
            starts = (
                builder.add(first, builder.mul(stride, stride.type(n))) for n in range(SQUARE)
            )
            return [_vector_at(context, builder, kind, (array, at), SQUARE) for at in starts]

        half, lanes = SQUARE // 2, ir.VectorType(ir.IntType(32), SQUARE)
        in_turns = [lane // 2 + SQUARE * (lane % 2) for lane in range(2 * SQUARE)]
        vectors = [builder.load(line, align=4) for line in lines(source, *arguments[:3])]
        # Interleaving the first half with the second rotates the bits of each item's index by one.
        for _round in range(half.bit_length()):
            vectors = [
                builder.shuffle_vector(upper, lower, lanes(part))
                for upper, lower in zip(vectors[:half], vectors[half:], strict=True)
                for part in (in_turns[:SQUARE], in_turns[SQUARE:])
            ]
        for vector, line in zip(vectors, lines(target, *arguments[3:]), strict=True):
            builder.store(vector, line, align=4)

    return numba.void(source, numba.intp, numba.intp, target, numba.intp, numba.intp), generate


@_machine_operation(_llvm_transpose)
def transpose_square(
    source: Array, start: int, step: int, target: Array, to: int, target_step: int
) -> None:
    """Copy SQUARE × SQUARE int32 between contiguous arrays, so that rows become columns.

    Args:
        source: Holds the square.
        start: The flat index of its first item.
        step: From one of its rows to the next.
        target: Takes the transposed square.
        to: The flat index of that one's first item.
        target_step: From one of that one's rows to the next.
    """
    rows, columns = np.indices((SQUARE, SQUARE))
    target.flat[to + columns * target_step + rows] = source.flat[start + rows * step + columns]
