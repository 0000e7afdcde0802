"""Machine operations on words of bits and on vectors. Arrays are one-dimensional."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from drf_flower.compiled import Array, _machine_operation, unsigned

LANES = 8  # doubles that fill one 512-bit register, or two of 256 bits
COUNTED = 2 * LANES
SUMMED = 4 * LANES


def _vector_at(context: Any, builder: Any, kind: Any, place: Any, size: int) -> Any:
    """A pointer to `size` items at `place`: an array of numba's type `kind`, and an index."""
    array, start = place
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [start])
    vector = ir.VectorType(context.get_value_type(kind.dtype), size)
    return builder.bitcast(first, vector.as_pointer())


def _repeated(builder: Any, value: Any, size: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, size)(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), size)(None))


def _add_to_lanes(builder: Any, address: Any, chosen: Any, amount: Any) -> None:
    before = builder.load(address, align=8)
    after = builder.fadd(before, _repeated(builder, amount, LANES))
    builder.store(builder.select(chosen, after, before), address, align=8)


def _llvm_lowest_bit(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return numba.int64(numba.uint64), generate


@_machine_operation(_llvm_lowest_bit)
def lowest_bit(word: int) -> int:
    """The place of the lowest bit that is set in `word`, which is not 0."""
    return (int(word) & -int(word)).bit_length() - 1


def _llvm_bits_above(_: Any, values: Any, start: Any, threshold: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        loaded = builder.load(_vector_at(context, builder, values, arguments[:2], 64), align=8)
        above = builder.fcmp_ordered(">", loaded, _repeated(builder, arguments[2], 64))
        return builder.bitcast(above, ir.IntType(64))

    return numba.uint64(values, numba.intp, numba.float64), generate


@_machine_operation(_llvm_bits_above)
def bits_above(values: Array, start: int, threshold: float) -> Any:
    """A word with a bit for each of 64 `values` from `start`, set if it is above `threshold`."""
    above = np.asarray(values[start : start + 64]) > threshold
    return np.packbits(above, bitorder="little").view("<u8")[0]


def _llvm_count_less(_: Any, values: Any, start: Any, limit: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _vector_at(context, builder, values, arguments[:2], COUNTED)
        limits = _repeated(builder, arguments[2], COUNTED)
        less = builder.fcmp_ordered("<", builder.load(address, align=8), limits)
        count = builder.ctpop(builder.bitcast(less, ir.IntType(COUNTED)))
        return builder.zext(count, ir.IntType(64))

    return numba.int64(values, numba.intp, numba.float64), generate


@_machine_operation(_llvm_count_less)
def count_less(values: Array, start: int, limit: float) -> int:
    """How many of COUNTED `values` from `start` are less than `limit`."""
    return int(np.count_nonzero(np.asarray(values[start : start + COUNTED]) < limit))


def _llvm_nonzero_bits(_: Any, cells: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        loaded = builder.load(_vector_at(context, builder, cells, arguments, 64), align=8)
        nonzero = builder.icmp_unsigned("!=", loaded, loaded.type(None))
        return builder.bitcast(nonzero, ir.IntType(64))

    return numba.uint64(cells, numba.intp), generate


@_machine_operation(_llvm_nonzero_bits)
def nonzero_bits(cells: Array, start: int) -> Any:
    """A word with a bit for each of 64 integer `cells` from `start`, set unless it is 0."""
    return np.packbits(np.asarray(cells[start : start + 64]) != 0, bitorder="little").view("<u8")[0]


def _llvm_add_where(_: Any, sums: Any, start: Any, word: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        lowest = builder.trunc(arguments[2], ir.IntType(LANES))
        chosen = builder.bitcast(lowest, ir.VectorType(ir.IntType(1), LANES))
        address = _vector_at(context, builder, sums, arguments[:2], LANES)
        _add_to_lanes(builder, address, chosen, arguments[3])

    return numba.void(sums, numba.intp, numba.uint64, numba.float64), generate


@_machine_operation(_llvm_add_where)
def add_where(sums: Array, start: int, word: int, amount: float) -> None:
    """Add `amount` to those of LANES `sums` from `start` whose bit in `word` is set."""
    chosen = (unsigned(word) >> np.arange(LANES, dtype=np.uint64)) % 2 == 1
    np.asarray(sums)[start : start + LANES][chosen] += amount


def _llvm_add_where_shared(
    _: Any, sums: Any, start: Any, words: Any, first: Any, word: Any, amount: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        loaded = builder.load(_vector_at(context, builder, words, arguments[2:4], LANES), align=8)
        shared = builder.and_(loaded, _repeated(builder, arguments[4], LANES))
        chosen = builder.icmp_unsigned("!=", shared, shared.type(None))
        address = _vector_at(context, builder, sums, arguments[:2], LANES)
        _add_to_lanes(builder, address, chosen, arguments[5])

    return numba.void(sums, numba.intp, words, numba.intp, numba.uint64, numba.float64), generate


@_machine_operation(_llvm_add_where_shared)
def add_where_shared(
    sums: Array, start: int, words: Array, first: int, word: int, amount: float
) -> None:
    """Add `amount` to some of LANES `sums` from `start`.

    They are those whose match among the `words` from `first` shares a bit with `word`.
    """
    chosen = np.asarray(words)[first : first + LANES] & unsigned(word) != 0
    np.asarray(sums)[start : start + LANES][chosen] += amount


def _llvm_sum_within(_: Any, codes: Any, start: Any, first: Any, n_more: Any, addends: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        loaded = builder.load(_vector_at(context, builder, codes, arguments[:2], SUMMED), align=1)
        first, n_more = (_repeated(builder, byte, SUMMED) for byte in arguments[2:4])
        within = builder.icmp_unsigned("<=", builder.sub(loaded, first), n_more)
        place = arguments[4], arguments[1].type(0)
        terms = builder.load(_vector_at(context, builder, addends, place, SUMMED), align=4)
        function_type = ir.FunctionType(terms.type.element, [terms.type])
        name = f"llvm.vector.reduce.add.v{SUMMED}i32"
        add_up = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(add_up, [builder.select(within, terms, terms.type(None))])

    return numba.uint32(codes, numba.intp, numba.uint8, numba.uint8, addends), generate


@_machine_operation(_llvm_sum_within)
def sum_within(codes: Array, start: int, first: int, n_more: int, addends: Array) -> int:
    """The sum, in 32 bits, of some of SUMMED uint32 `addends`.

    They are those whose match among the byte `codes` from `start` is `first`, or one of the
    `n_more` after it. After 255 comes 0.
    """
    offsets = (np.asarray(codes[start : start + SUMMED], np.int64) - first) % 256
    return int(np.asarray(addends[:SUMMED])[offsets <= n_more % 256].sum(dtype=np.uint32))
