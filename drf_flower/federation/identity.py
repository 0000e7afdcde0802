"""A site's signature on its approval of a study."""

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from drf_flower.keys import SiteKey, parse_public_key

_ECDSA = ec.ECDSA(hashes.SHA384())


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
