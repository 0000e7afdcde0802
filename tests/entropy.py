"""Seeds for all that the product leaves to the operating system, so that no test fails by chance.

It reaches only this process. Sites may answer in threads, in any order, so each site and each
secret file draws from a stream of its own. Signatures stay random, and with them a study's masks,
which cancel.
"""

import random
import re
import secrets
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.site import Site
from drf_flower.privacy import noise

_drawer = ContextVar("drawer", default=None)


def _drawing_as(name_of, method):
    def wrapped(self, *given, **named):
        token = _drawer.set(name_of(self))
        try:
            return method(self, *given, **named)
        finally:
            _drawer.reset(token)

    return wrapped


def _place_of(policy):
    """Its folder, less the part that pytest numbers anew in each run."""
    return re.sub(r".*/pytest-\d+/(popen-gw\d+/)?[^/]+", "", str(policy.folder))


def _add_gaussian(exact, scale):
    """OpenDP takes no seed, so NumPy draws noise of the same size."""
    drawn = np.random.default_rng(secrets.randbits(128)).normal(0, scale, exact.shape)
    return exact.astype(np.int64) + np.rint(drawn).astype(np.int64)


def _add_laplace(exact, scale):
    rng = np.random.default_rng(secrets.randbits(128))
    up, down = rng.geometric(-np.expm1(-1 / scale), (2, *exact.shape))
    return exact.astype(np.int64) + up - down


def _new_key(curve):
    return ec.derive_private_key(1 + secrets.randbits(curve.key_size - 2), curve)


@contextmanager
def seeded_entropy(config, name):
    """All draws follow from `name`, and from the option `--entropy` in pytest's `config`."""
    seed, streams = f"{config.getoption('entropy')} {name}", {}

    def urandom(size):
        key = repr((seed, _drawer.get(), size))
        if key not in streams:
            streams.setdefault(key, random.Random(key))
        return streams[key].randbytes(size)

    random.seed(seed)
    np.random.seed(random.getrandbits(32))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(random, "_urandom", urandom)  # behind `secrets` and NumPy's unseeded draws
        patch.setattr(ec, "generate_private_key", _new_key)
        patch.setattr(noise, "_add_gaussian", _add_gaussian)
        patch.setattr(noise, "_add_laplace", _add_laplace)
        patch.setattr(Site, "reply", _drawing_as(lambda site: site.name, Site.reply))
        patch.setattr(SitePolicy, "load_secret", _drawing_as(_place_of, SitePolicy.load_secret))
        yield
