"""The model file. docs/model-format.md describes it."""

import os
import zlib
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from drf_flower.atomic import write_atomically
from drf_flower.forest.model import Forest
from drf_flower.packet import Packet, from_tensors, pack, to_tensors, unpack

FORMAT = "drf-flower"
VERSION = 2  # version 1 lacks the schema's task and `grown_with`, both of which have defaults


def _checksum(packet: Packet) -> int:
    checksum = zlib.crc32(packet.header)
    for array in packet.arrays:
        checksum = zlib.crc32(array.dtype.str.encode(), zlib.crc32(array.data, checksum))
    return checksum


def file_bytes(packet: Packet) -> bytes:
    """The contents of a model file that holds `packet`."""
    tensors = to_tensors(packet)
    tensors[FORMAT] = np.array([VERSION, _checksum(packet)], np.uint32)
    return safetensors.numpy.save(tensors)


def save_forest(forest: Forest, path: str | os.PathLike[str]) -> None:
    """Write `forest` to `path`, whole or not at all."""
    write_atomically(path, file_bytes(pack(forest)))


def load_forest(path: str | os.PathLike[str]) -> Forest:
    """The checked forest in the file at `path`. A damaged or newer file is a ValueError."""
    data = Path(path).read_bytes()
    try:
        tensors = safetensors.numpy.load(data)
        version, checksum = tensors.pop(FORMAT).tolist()
        if 1 <= version <= VERSION:
            packet = from_tensors(tensors)
            if _checksum(packet) != checksum:
                raise ValueError("its checksum is wrong")
            forest: Forest = unpack(packet, Forest)
            forest.check()
            return forest
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a drf-flower model: {error}") from None
    raise ValueError(
        f"{path} has format version {version}, and this release reads up to {VERSION}: "
        "upgrade drf-flower to open a newer model"
    )
