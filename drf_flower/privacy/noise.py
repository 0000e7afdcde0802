"""Discrete noise and its accounting, both from OpenDP. The operating system seeds every draw."""

import functools
import math
from typing import Any

import numpy as np

from drf_flower.compiled import Array

_LARGEST_EPSILON = 100.0  # OpenDP's accounting overflows on much larger ones
_ROUND_UP = 1 + 1e-12  # so that floating-point error can only add noise
# A scale is rounded up to this many bits, since OpenDP draws faster with small exact fractions.
_SCALE_BITS = 12
# A sum of h discrete Gaussians of scale σ ≥ 1/2 is not quite one itself. Over d values it is
# ε²/2-zCDP for ε = sensitivity / (σ √h) + τ √d, where τ = 10 Σ exp(-2π²σ² k / (k + 1)) over k from
# 1 to h - 1 (Kairouz, Liu and Steinke 2021, Proposition 14). From this σ on, τ is under h × 1e-67,
# which _ROUND_UP pays for many times over.
_LEAST_SHARE_SCALE = 4


@functools.cache
def _opendp() -> Any:
    """The opendp package, which is slow to import and so waits until it is needed."""
    # opendp.prelude would import scikit-learn, and slow a site's every message.
    import opendp.combinators
    import opendp.domains
    import opendp.measurements
    import opendp.metrics
    import opendp.mod

    opendp.mod.enable_features("contrib")
    return opendp


@functools.cache
def _integers() -> Any:
    domains = _opendp().domains
    return domains.vector_domain(domains.atom_domain(T="i64"))


@functools.lru_cache
def _gaussian(scale: float) -> Any:
    dp = _opendp()
    return dp.measurements.make_gaussian(_integers(), dp.metrics.l2_distance(T="f64"), scale=scale)


def _apply(mechanism: Any, exact: Array) -> Array:
    return np.array(mechanism(exact.astype(np.int64).ravel()), np.int64).reshape(exact.shape)


def _add_gaussian(exact: Array, scale: float) -> Array:
    return _apply(_gaussian(scale), exact)


def _add_laplace(exact: Array, scale: float) -> Array:
    dp = _opendp()
    metric = dp.metrics.l1_distance(T="i64")
    return _apply(dp.measurements.make_laplace(_integers(), metric, scale), exact)


def _scale(sensitivity: float, rho: float) -> float:
    fraction, exponent = math.frexp(_ROUND_UP * sensitivity / math.sqrt(2 * rho))
    return math.ldexp(math.ceil(fraction * 2**_SCALE_BITS), exponent - _SCALE_BITS)


def gaussian(exact: Array, sensitivity: float, rho: float) -> Array:
    """`exact` with discrete Gaussian noise.

    It is `rho`-zCDP, if one row moves the integers in `exact` by at most `sensitivity` in L2.
    """
    return _add_gaussian(exact, _scale(sensitivity, rho)).astype(np.float64)


def share_factor(sensitivity: float, rho: float, n_shares: int) -> int:
    """What `gaussian_share` multiplies by, for this `sensitivity`, `rho` and `n_shares`."""
    return math.ceil(_LEAST_SHARE_SCALE / _scale(sensitivity, rho * n_shares))


def gaussian_share(exact: Array, sensitivity: float, rho: float, n_shares: int) -> Array:
    """`exact` × `share_factor`, with one of `n_shares` equal parts of the noise's variance.

    A sum of `n_shares` such results is `rho`-zCDP, for the `sensitivity` of `gaussian`. One alone
    is not.
    """
    factor = share_factor(sensitivity, rho, n_shares)
    return _add_gaussian(factor * exact, factor * _scale(sensitivity, rho * n_shares))


def laplace(exact: Array, epsilon: float) -> Array:
    """`exact` with discrete Laplace noise.

    It is `epsilon`-DP, if one row moves the integers in `exact` by at most 1 in L1.
    """
    return _add_laplace(exact, _ROUND_UP / epsilon).astype(np.float64)


@functools.cache
def rho_for(epsilon: float, delta: float) -> float:
    """The largest ρ for which ρ-zCDP implies (`epsilon`, `delta`)-DP."""
    dp, epsilon = _opendp(), min(epsilon, _LARGEST_EPSILON)

    def mechanism(scale: float) -> Any:
        approximate = dp.combinators.make_zCDP_to_approxDP(_gaussian(scale))
        return dp.combinators.make_fix_delta(approximate, delta)

    # OpenDP searches for the least noise scale that is enough. These lie on either side of it.
    bounds = 0.5 / math.sqrt(epsilon + 1), 100 / min(epsilon, 1)
    scale = dp.mod.binary_search_param(mechanism, 1.0, (epsilon, delta), bounds)
    return float(_gaussian(scale).map(1.0))
