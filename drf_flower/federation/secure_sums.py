"""Sums over the sites that show no site's own part. docs/protocol.md states the whole protocol.

Each pair of sites agrees a key by X25519. One adds that key's stream to its vectors and the other
subtracts it, so the masks cancel in the total over all sites, and only there. That is an *open*
sum, whose total the coordinator reads. For a *sealed* sum each site also encrypts its masked
vectors for the other sites, so the coordinator can only relay them, and the sites add.

Every key is derived for one step from the transcript: a hash of all requests so far. Sites that
were ever told different things therefore use masks that do not cancel, and seals that do not open.
"""

import hashlib
import secrets
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from drf_flower.compiled import Array
from drf_flower.federation.fixed_point import Layout, bytes_of
from drf_flower.federation.protocol import Refused, SealedPart
from drf_flower.packet import Packet

KEY_BYTES = 32
TAG_BYTES = 16  # what AES-GCM adds to a message
_ZEROS = memoryview(bytes(2**17))  # a stream is drawn in pieces that stay in the cache
# Each derived key encrypts one message only, so the counter and the nonce can be fixed.
_COUNTER, _NONCE = bytes(16), bytes(12)


def new_private_key() -> bytes:
    """An X25519 key, for one run or one approval."""
    return secrets.token_bytes(KEY_BYTES)


def public_key(private_key: bytes) -> bytes:
    """The public half of `private_key`."""
    return X25519PrivateKey.from_private_bytes(private_key).public_key().public_bytes_raw()


def extended(transcript: bytes, request: Packet) -> bytes:
    """The hash of the requests behind `transcript`, and then of `request`."""
    # Empty arrays are left out, since a carrier may add one to a request that has none.
    shapes = [(at, a.dtype.str, a.size) for at, a in enumerate(request.arrays) if a.size]
    digest = hashlib.sha256(msgspec.json.encode((transcript, len(request.header), shapes)))
    digest.update(request.header)
    for array in request.arrays:
        digest.update(array.data)
    return digest.digest()


def hash_of(packet: Packet) -> bytes:
    """The hash of one `packet` by itself."""
    return extended(b"", packet)


def _derive(secret: bytes, *context: object) -> bytes:
    info = msgspec.json.encode(("drf-flower sums 2", *context))
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=info).derive(secret)


class Peers:
    """One site's keys with all the others.

    Args:
        name: The site's.
        private_key: The site's.
        public_keys: Those of all sites by name, its own included.
    """

    def __init__(self, name: str, private_key: bytes, public_keys: Mapping[str, bytes]) -> None:
        if public_keys.get(name) != public_key(private_key):
            raise Refused("the request does not list its key")
        if len(set(public_keys.values())) < len(public_keys):
            raise Refused("the request lists a key twice")
        self._name, self._private_key, self._keys = name, private_key, public_keys
        exchange = X25519PrivateKey.from_private_bytes(private_key).exchange
        self._shared = {
            peer: exchange(X25519PublicKey.from_public_bytes(key))
            for peer, key in public_keys.items()
            if peer != name
        }

    def _pair_key(self, purpose: str, first: str, second: str, transcript: bytes) -> bytes:
        shared = self._shared[second if first == self._name else first]
        pair = [(site, self._keys[site]) for site in (first, second)]
        return _derive(shared, purpose, pair, transcript)

    def mask(self, vectors: Sequence[Array], transcript: bytes) -> None:
        """Mask unsigned `vectors` in place, for the step that ends `transcript`."""
        for peer in self._shared:
            first, second = sorted((self._name, peer))
            key = self._pair_key("mask", first, second, transcript)
            stream = Cipher(algorithms.AES(key), modes.CTR(_COUNTER)).encryptor()
            combine = np.add if self._name == first else np.subtract
            for vector in vectors:
                step = len(_ZEROS) // vector.itemsize
                for start in range(0, len(vector), step):
                    part = vector[start : start + step]
                    pad = stream.update(_ZEROS[: part.nbytes])
                    combine(part, np.frombuffer(pad, part.dtype.newbyteorder("<")), out=part)

    def _sealing_key(self, transcript: bytes) -> bytes:
        return _derive(self._private_key, "seal", self._name, transcript)

    def seal(self, masked: Sequence[Array], transcript: bytes) -> SealedPart:
        """The `masked` vectors of the step that ends `transcript`, for the sites' eyes only."""
        key = self._sealing_key(transcript)
        plain = b"".join(vector.astype(vector.dtype.newbyteorder("<")).data for vector in masked)
        boxes = {
            peer: AESGCM(self._pair_key("box", self._name, peer, transcript)).encrypt(
                _NONCE, key, None
            )
            for peer in self._shared
        }
        sealed = AESGCM(key).encrypt(_NONCE, plain, transcript + self._name.encode())
        return SealedPart(np.frombuffer(sealed, np.uint8), boxes)

    def add_sealed(
        self, parts: Mapping[str, SealedPart], layout: Layout, transcript: bytes
    ) -> list[Array]:
        """The total of all sites' `parts`, of this `layout`, sealed at the end of `transcript`."""
        if parts.keys() != self._keys.keys():
            raise Refused("a sealed sum does not hold every site's part")
        totals: list[Array] = [np.zeros(length, dtype) for dtype, length in layout]
        for site, part in parts.items():
            plain, start = self._unseal(site, part, transcript), 0
            if len(plain) != bytes_of(layout):
                raise Refused("a sealed sum has the wrong size")
            for total in totals:
                total += np.frombuffer(plain, total.dtype.newbyteorder("<"), len(total), start)
                start += total.nbytes
        return totals

    def _unseal(self, site: str, part: SealedPart, transcript: bytes) -> bytes:
        try:
            key = self._sealing_key(transcript)
            if site != self._name:
                box_key = self._pair_key("box", site, self._name, transcript)
                key = AESGCM(box_key).decrypt(_NONCE, part.boxes.get(self._name, b""), None)
            return AESGCM(key).decrypt(_NONCE, part.sealed.tobytes(), transcript + site.encode())
        except InvalidTag:
            raise Refused(
                "a sealed sum does not open: it was changed, or sites were told different things"
            ) from None
