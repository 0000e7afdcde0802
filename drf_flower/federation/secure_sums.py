"""Secure sums by pairwise masking.

Each pair of sites agrees a key by X25519. One adds that key's stream to its vectors and the other
subtracts it, so the masks cancel in the total over all sites, and only there.
"""

import hashlib
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from drf_flower.compiled import Array
from drf_flower.federation.protocol import Ask, Refused
from drf_flower.packet import Packet

KEY_BYTES = 32
_ZEROS = memoryview(bytes(2**17))


def new_private_key() -> bytes:
    return secrets.token_bytes(KEY_BYTES)


def public_key(private_key: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private_key).public_key().public_bytes_raw()


def mask(
    vectors: Sequence[Array], name: str, private_key: bytes, ask: Ask[Any], packet: Packet
) -> None:
    """Mask unsigned vectors in place. `packet` is the ask as it arrived."""
    if ask.peers.get(name) != public_key(private_key):
        raise Refused("the request does not list its key")
    request_hash = hashlib.sha256(packet.header)
    for array in packet.arrays:
        request_hash.update(f"{array.dtype.str}{array.size}".encode())
        request_hash.update(array.data)
    purpose = f"drf-flower sum {ask.run} {ask.round} {request_hash.hexdigest()}".encode()
    own = X25519PrivateKey.from_private_bytes(private_key)
    for peer, key in ask.peers.items():
        if peer == name:
            continue
        shared = own.exchange(X25519PublicKey.from_public_bytes(key))
        stream_key = HKDF(SHA256(), KEY_BYTES, salt=None, info=purpose).derive(shared)
        # The key serves this message alone, so a fixed counter start is safe.
        stream = Cipher(algorithms.AES(stream_key), modes.CTR(bytes(16))).encryptor()
        combine = np.add if name < peer else np.subtract
        for vector in vectors:
            step = len(_ZEROS) // vector.itemsize
            for first in range(0, len(vector), step):
                part = vector[first : first + step]
                pad = stream.update(_ZEROS[: part.nbytes])
                combine(part, np.frombuffer(pad, part.dtype.newbyteorder("<")), out=part)
