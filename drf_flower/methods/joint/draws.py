"""Secret draws: keys from HMAC-SHA256, and random bits from AES in counter mode.

The coordinator sees what many draws led to, and in the end the winning cuts. A generator that can
be run backwards would give it the losing cuts as well, so the engine's fast mixer is not used here.
"""

import hmac
import struct

import msgspec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from drf_flower.compiled import Array

KEY_BYTES = 32
_BLOCK_BYTES = 16
_ZEROS = memoryview(bytes(2**16))  # a stream is drawn in pieces that stay in the cache


def derive_key(secret: bytes, *purpose: object) -> bytes:
    """A key that depends on `secret` and on `purpose`, whose parts JSON must be able to hold."""
    return hmac.digest(secret, msgspec.json.encode(("drf-flower joint 1", *purpose)), "sha256")


class Streams:
    """The streams of random bits under one `key`, for one thread."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(_BLOCK_BYTES))).encryptor()

    def fill(self, out: Array, tree: int, level: int = 0, skip: int = 0) -> Array:
        """Fill the flat array `out` from the stream of a `tree` and `level`, after `skip` items."""
        block, unused = divmod(skip * out.itemsize, _BLOCK_BYTES)
        self._cipher.reset_nonce(struct.pack(">IIQ", tree, level, block))
        if unused:
            self._cipher.update(_ZEROS[:unused])
        room = out.data.cast("B")
        for start in range(0, len(room), len(_ZEROS)):
            piece = room[start : start + len(_ZEROS)]
            self._cipher.update_into(_ZEROS[: len(piece)], piece)
        return out
