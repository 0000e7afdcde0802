"""The sizes and times on which our own node and SuperLink agree."""

from drf_flower.limits import MAX_MESSAGE_BYTES
from drf_flower.packet import Packet

HEARTBEAT_SECONDS = 2.0
# Flower cuts arrays into parts of 5 MiB, but a packet's header is one part, and holds the schema.
MAX_CALL_BYTES = 2**26
MAX_TRANSFER_BYTES = MAX_MESSAGE_BYTES + MAX_CALL_BYTES  # of all the parts of one message
_MAX_INLINE_BYTES = 2**22
_BYTES_AROUND_AN_ARRAY = 256  # its .npy header, shape and name


def fits_inline(packet: Packet) -> bool:
    """Whether `packet` is small enough to travel inside its envelope.

    That takes one call, where Flower's way takes one for each record and two for each array. A
    stock SuperLink never sends a message so, and a node replies so only to one that came so.
    """
    return packet.nbytes + _BYTES_AROUND_AN_ARRAY * len(packet.arrays) <= _MAX_INLINE_BYTES
