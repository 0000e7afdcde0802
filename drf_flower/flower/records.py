"""A packet in Flower's records: in a message, and in a node's state.

Flower holds each array as the bytes of a .npy file, and its mods expect that. We write such files
too, but do not read them with `np.load`. That hands a peer's header to Python's own parser, which
in some releases, such as 3.11.7, fails at random while another thread is parsing too.
"""

import re
from collections.abc import Iterable

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MessageType, RecordDict
from flwr.common import (
    Code,
    EvaluateRes,
    FitIns,
    FitRes,
    NDArray,
    NDArrays,
    Scalar,
    Status,
    ndarrays_to_parameters,
)

from drf_flower.flower import internals
from drf_flower.packet import Packet, from_tensors, to_tensors

KEY = "drf-flower"  # of a packet's header in config and metrics, and of our state in the context
OK = Status(Code.OK, "Success")

# What `np.save` writes before a one-dimensional array of numbers, the only kind in a packet.
_NPY_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00..\{'descr': '([<>|](?:[iu][1248]|f[48]))', 'fortran_order': False, "
    rb"'shape': \((\d{1,19}),\), \} {0,128}\n",
    re.DOTALL,
)


def _read_array(data: bytes) -> NDArray:
    if header := _NPY_HEADER.match(data):
        dtype, length = np.dtype(header[1].decode()), int(header[2])
        if len(data) == header.end() + length * dtype.itemsize:
            return np.frombuffer(data, dtype, offset=header.end())
    raise ValueError("an array cannot be read")


def read_arrays(files: Iterable[bytes]) -> NDArrays:
    """Read-only views of the arrays in these .npy `files`. Any of another kind is a ValueError."""
    return [_read_array(data) for data in files]


def packet_from(arrays: NDArrays, scalars: dict[str, Scalar]) -> Packet:
    """The packet in a message's `arrays`, and its config or metrics as `scalars`."""
    header = scalars.get(KEY)
    return Packet(header.encode() if isinstance(header, str) else b"", arrays)


def arrays_of(packet: Packet) -> NDArrays:
    """The arrays to send for `packet`."""
    # For an empty list Flower sends a placeholder, which its own arrays_size_mod cannot read.
    return list(packet.arrays) or [np.empty(0)]


def scalars_of(packet: Packet) -> dict[str, Scalar]:
    """The config or metrics to send for `packet`."""
    return {KEY: packet.header.decode()}


def request_content(request: Packet) -> RecordDict:
    """The content of a training message that carries `request`."""
    parameters = ndarrays_to_parameters(arrays_of(request))
    return internals.fitins_to_recorddict(FitIns(parameters, scalars_of(request)), False)


def _evaluates(message: Message) -> bool:
    return message.metadata.message_type.startswith(MessageType.EVALUATE)


def request_in(message: Message) -> Packet:
    """The packet in a training or evaluation `message`. It is empty if there is none of ours."""
    read = (
        internals.recorddict_to_evaluateins
        if _evaluates(message)
        else internals.recorddict_to_fitins
    )
    try:
        instruction = read(message.content, False)
        return packet_from(read_arrays(instruction.parameters.tensors), instruction.config)
    except (KeyError, TypeError, ValueError):
        return Packet(b"", [])


def reply_to(message: Message, answer: Packet) -> Message:
    """The reply to `message` that carries `answer`, and no count or metric beside it."""
    if _evaluates(message):
        content = internals.evaluateres_to_recorddict(EvaluateRes(OK, 0.0, 0, scalars_of(answer)))
    else:
        result = FitRes(OK, ndarrays_to_parameters(arrays_of(answer)), 1, scalars_of(answer))
        content = internals.fitres_to_recorddict(result, False)
    return Message(content, reply_to=message)


def answer_in(result: FitRes | EvaluateRes) -> Packet | str:
    """The packet in a node's `result`, or the reason why there is none."""
    try:
        arrays = read_arrays(result.parameters.tensors) if isinstance(result, FitRes) else []
        return packet_from(arrays, result.metrics)
    except ValueError as error:
        return f"its reply is malformed: {error}"


def keep_state(context: Context, state: Packet) -> None:
    """Keep a site's `state` in the node's `context`, which outlives the process."""
    tensors = to_tensors(state)
    context.state[KEY] = ArrayRecord({name: Array(tensors[name]) for name in tensors})


def kept_state(context: Context) -> Packet | None:
    """What `keep_state` last put in `context`, if anything."""
    if (record := context.state.array_records.get(KEY)) is None:
        return None
    return from_tensors({name: _read_array(array.data) for name, array in record.items()})
