"""A site's lasting key. It signs each approval, and Flower knows the site's node by it."""

import os
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

SiteKey = ec.EllipticCurvePrivateKey

_ECDSA = ec.ECDSA(hashes.SHA384())
_NOT_ECDSA = "it is not an ECDSA key, the only kind that Flower accepts"


def read_key(path: str | os.PathLike[str]) -> SiteKey:
    """The private key in the OpenSSH file at `path`."""
    try:
        key = serialization.load_ssh_private_key(Path(path).read_bytes(), password=None)
        if not isinstance(key, SiteKey):
            raise ValueError(_NOT_ECDSA)
    except (OSError, TypeError, ValueError, UnsupportedAlgorithm) as error:
        raise ValueError(f"cannot read the private key {path}: {error}") from error
    return key


def parse_public_key(text: str) -> ec.EllipticCurvePublicKey:
    """The public key whose OpenSSH line is `text`."""
    try:
        key = serialization.load_ssh_public_key(text.encode())
    except UnsupportedAlgorithm:
        raise ValueError(_NOT_ECDSA) from None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError(_NOT_ECDSA)
    return key


def spell_public_key(key: ec.EllipticCurvePublicKey) -> str:
    """The OpenSSH line of `key`, as a study lists it."""
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def _statement(study_digest: bytes, site: str, sum_key: bytes) -> bytes:
    # The name comes last, as it is the only part of no fixed length.
    return b"drf-flower approval 1\n" + study_digest + sum_key + site.encode()


def sign_approval(key: SiteKey, study_digest: bytes, site: str, sum_key: bytes) -> bytes:
    """The word of `site`, by its `key`, that it uses `sum_key` in the study of `study_digest`."""
    return key.sign(_statement(study_digest, site, sum_key), _ECDSA)


def is_signed(
    listed_key: str, study_digest: bytes, site: str, sum_key: bytes, signature: bytes
) -> bool:
    """Whether `signature` is what sign_approval gives for the holder of `listed_key`."""
    try:
        statement = _statement(study_digest, site, sum_key)
        parse_public_key(listed_key).verify(signature, statement, _ECDSA)
    except InvalidSignature:
        return False
    return True
