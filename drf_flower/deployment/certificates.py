"""The coordinator's TLS certificates and the sites' keys."""

import ipaddress
import os
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

LIFETIME = timedelta(days=730)
_UNENCRYPTED = serialization.NoEncryption()
_CLOCK_SKEW = timedelta(days=1)
_AUTHORITY = x509.Name.from_rfc4514_string("CN=drf-flower authority")
_SERVER = x509.Name.from_rfc4514_string("CN=drf-flower coordinator")
# The sixth flag is key_cert_sign.
_SIGNS_CERTIFICATES_ONLY = x509.KeyUsage(
    False, False, False, False, False, True, False, False, False
)


class Certificates(msgspec.Struct, frozen=True):
    """The files that a TLS server needs. Sites get a copy of `authority` alone."""

    authority: Path
    server: Path
    server_key: Path


def write_certificates(folder: Path, host: str) -> Certificates:
    """Make an authority, and a server certificate for `host` and for 127.0.0.1.

    The authority's key is never stored, so it can vouch for no other server.
    """
    names = {_subject_name(host), _subject_name("127.0.0.1")}
    authority_key, server_key = _new_key(), _new_key()
    signer = authority_key.public_key()
    authority = (
        _draft(_AUTHORITY, signer)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_SIGNS_CERTIFICATES_ONLY, critical=True)
        .sign(authority_key, hashes.SHA384())
    )
    server = (
        _draft(_SERVER, server_key.public_key())
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer), critical=False)
        .sign(authority_key, hashes.SHA384())
    )
    folder = folder.resolve()
    files = Certificates(folder / "ca.crt", folder / "server.crt", folder / "server.key")
    secret = server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, _UNENCRYPTED)
    public = {files.authority: authority, files.server: server}
    _write_new(
        private={files.server_key: secret},
        public={path: each.public_bytes(Encoding.PEM) for path, each in public.items()},
    )
    return files


def write_node_keys(private_key: Path) -> Path:
    """Make a site's key pair, and return the file that `flwr supernode register` takes."""
    key = _new_key()
    public_key = private_key.with_name(private_key.name + ".pub")
    _write_new(
        private={private_key: key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, _UNENCRYPTED)},
        public={public_key: key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)},
    )
    return public_key


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _subject_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9-]{1,63}(\.[A-Za-z0-9-]{1,63})*", host):
            raise ValueError(f"{host!r} is not a host name: give no scheme or port") from None
        return x509.DNSName(host)


def _draft(subject: x509.Name, key: ec.EllipticCurvePublicKey) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=_AUTHORITY,
        subject_name=subject,
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _CLOCK_SKEW,
        not_valid_after=now + LIFETIME,
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)


def _write_new(private: dict[Path, bytes], public: dict[Path, bytes]) -> None:
    files = private | public
    for path in files:
        if path.exists():
            raise ValueError(f"{path} exists: keys and certificates are never overwritten")
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        mode = 0o600 if path in private else 0o644
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
