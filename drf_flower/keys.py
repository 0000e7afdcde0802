"""A site's lasting key pair, in OpenSSH's forms. Flower knows the site's node by it."""

import os
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from drf_flower.atomic import write_new

SiteKey = ec.EllipticCurvePrivateKey

_NOT_ECDSA = "it is not an ECDSA key, the only kind that Flower accepts"


def new_key() -> ec.EllipticCurvePrivateKey:
    """A fresh private key."""
    return ec.generate_private_key(ec.SECP384R1())


def write_node_keys(private_key: Path) -> Path:
    """Make a site's key pair in the file `private_key` and one beside it, which is returned."""
    key, public_key = new_key(), private_key.with_name(private_key.name + ".pub")
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption())
    line = spell_public_key(key.public_key()) + "\n"
    write_new(private={private_key: secret}, public={public_key: line.encode()})
    return public_key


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
