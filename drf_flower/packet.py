"""Typed records as a JSON header and plain arrays, for the wire and the model file alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

# A record's arrays are one-dimensional. Ints and Floats travel in the narrowest type that keeps
# their values; Words keep their width, because they are summed modulo it.
Ints = np.ndarray[Any, np.dtype[np.int32]]
Floats = np.ndarray[Any, np.dtype[np.float64]]
Words = np.ndarray[Any, np.dtype[np.unsignedinteger]]


class Packet(NamedTuple):
    """A record's JSON `header`, in which each array is replaced by its index in `arrays`."""

    header: bytes
    arrays: Sequence[np.ndarray[Any, Any]]

    @property
    def nbytes(self) -> int:
        """The size of the header and the arrays together."""
        return len(self.header) + sum(array.nbytes for array in self.arrays)


def to_tensors(packet: Packet) -> dict[str, np.ndarray[Any, Any]]:
    """`packet` as named arrays: "0", "1" and so on, and the bytes of its "header"."""
    tensors = {str(at): array for at, array in enumerate(packet.arrays)}
    return tensors | {"header": np.frombuffer(packet.header, np.uint8)}


def from_tensors(tensors: Mapping[str, np.ndarray[Any, Any]]) -> Packet:
    """The packet that `to_tensors` turned into `tensors`. Any other names are a KeyError."""
    return Packet(tensors["header"].tobytes(), [tensors[str(at)] for at in range(len(tensors) - 1)])


def _narrowed(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """The array in the smallest type of its kind that keeps every value."""
    if array.dtype.kind == "i":
        largest = max(-int(array.min(initial=0)) - 1, int(array.max(initial=0)))
        return array.astype(np.min_scalar_type(-largest - 1), copy=False)
    if array.dtype.kind == "f":
        with np.errstate(over="ignore"):
            single = array.astype(np.float32)
        return single if np.array_equal(single, array) else array
    return array


def pack(record: object) -> Packet:
    """`record`, a msgspec struct whose arrays are Ints, Floats or Words, as a packet."""
    arrays = []

    def set_aside(array: np.ndarray[Any, Any]) -> int:
        arrays.append(np.ascontiguousarray(_narrowed(array)))
        return len(arrays) - 1

    return Packet(msgspec.json.encode(record, enc_hook=set_aside), arrays)


def unpack(packet: Packet, record_type: Any) -> Any:
    """The record of `record_type` that `packet` holds. Anything else is a ValueError."""
    # Each array serves once. A header that named one many times could fill the memory with copies.
    unused = dict(enumerate(packet.arrays))

    def take(annotation: Any, index: Any) -> np.ndarray[Any, Any]:
        wanted = annotation.__args__[1].__args__[0]  # T, in ndarray[Any, dtype[T]]
        if type(index) is not int or index not in unused:
            raise ValueError("an array is missing")
        array = unused.pop(index)
        kind = "u" if wanted is np.unsignedinteger else np.dtype(wanted).kind
        fits = array.dtype.kind == kind and array.dtype.isnative and array.ndim == 1
        if not fits or (kind != "u" and not np.can_cast(array.dtype, wanted)):
            raise ValueError("an array has the wrong type or shape")
        ready = array.flags.carray and (kind == "u" or array.dtype == wanted)
        with np.errstate(invalid="ignore"):
            return array if ready else array.astype(array.dtype if kind == "u" else wanted)

    try:
        return msgspec.json.decode(packet.header, type=record_type, dec_hook=take)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
