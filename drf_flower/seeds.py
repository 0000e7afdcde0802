"""Seeds that follow from a purpose, so that no draw depends on the order of other draws."""

import hashlib


def derive_seed(*parts: object, secret: bytes = b"") -> int:
    """63 bits that depend on the parts and the secret alone."""
    digest = hashlib.blake2b(repr((parts, secret)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
