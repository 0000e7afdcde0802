"""The coordinator's TLS certificates, and the address that they are for."""

import ipaddress
import os
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat

from drf_flower.keys import new_key

LIFETIME = timedelta(days=730)
_UNENCRYPTED = serialization.NoEncryption()
_CLOCK_SKEW = timedelta(days=1)
_SERVER = x509.Name.from_rfc4514_string("CN=drf-flower coordinator")


def tls_key_path(study_path: str | os.PathLike[str]) -> Path:
    """Where the coordinator of the study at `study_path` keeps its TLS key.

    The file holds the certificate too, so it is all that `ssl.SSLContext.load_cert_chain` needs.
    """
    return Path(study_path).with_suffix(".tls.key")


def new_certificate(host: str) -> tuple[str, bytes]:
    """A certificate for `host` and 127.0.0.1, and the content of its key's file.

    It signs itself and can sign no other, so whoever trusts it trusts one server.
    """
    key, names = new_key(), {_subject_name(host), _subject_name("127.0.0.1")}
    certificate = (
        _draft(key.public_key())
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA384())
        .public_bytes(Encoding.PEM)
    )
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, _UNENCRYPTED)
    return certificate.decode(), secret + certificate


def spell_certificate(text: str) -> str:
    """The one certificate in `text`, in PEM form and whatever the text's layout."""
    if "PRIVATE KEY" in text:
        raise ValueError(
            "the coordinator's certificate holds a private key, which must stay secret"
        )
    lines = filter(None, map(str.strip, text.splitlines()))
    try:
        (certificate,) = x509.load_pem_x509_certificates("\n".join(lines).encode())
    except ValueError:
        raise ValueError("the coordinator's certificate must be one, whole, in PEM form") from None
    return certificate.public_bytes(Encoding.PEM).decode()


def split_address(address: str) -> tuple[str, int]:
    """The host and the port of an `address` that is HOST:PORT. An IPv6 host stands in brackets."""
    parts = re.fullmatch(r"(?:\[(.+)\]|([^:/]+)):([0-9]{1,5})", address)
    if not parts or not 0 < int(parts[3]) < 2**16:
        raise ValueError(
            f"the address must be HOST:PORT, such as example.org:8443, not {address!r}"
        )
    _subject_name(host := parts[1] or parts[2])
    return host, int(parts[3])


def _subject_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9-]{1,63}(\.[A-Za-z0-9-]{1,63})*", host):
            raise ValueError(f"{host!r} is not a host name: give no scheme or port") from None
        return x509.DNSName(host)


def _draft(key: ec.EllipticCurvePublicKey) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=_SERVER,
        subject_name=_SERVER,
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _CLOCK_SKEW,
        not_valid_after=now + LIFETIME,
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
