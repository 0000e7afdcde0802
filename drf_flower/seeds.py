"""Seeds that follow from a purpose, so that no draw depends on the order of other draws."""

import hashlib


def derive_seed(*parts: object, secret: bytes = b"") -> int:
    """A seed of 63 bits that depends on `parts` and `secret` alone.

    The parts name the purpose, as in ("rows", seed, site, tree). They are hashed by their repr, so
    pass Python's own numbers and strings: a NumPy integer gives another seed.
    """
    digest = hashlib.blake2b(repr((parts, secret)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
