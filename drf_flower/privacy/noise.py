"""Discrete noise and its accounting, both from OpenDP. The operating system seeds every draw."""

import functools
import math
from typing import Any

import numpy as np

from drf_flower.compiled import Array

_LARGEST_EPSILON = 100.0  # OpenDP's accounting overflows on much larger ones
_ROUND_UP = 1 + 1e-12  # so that floating-point error can only add noise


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
    return np.array(mechanism(exact.astype(np.int64).ravel()), np.float64).reshape(exact.shape)


def gaussian(exact: Array, sensitivity: float, rho: float) -> Array:
    """`exact` with discrete Gaussian noise.

    It is `rho`-zCDP, if one row moves the integers in `exact` by at most `sensitivity` in L2.
    """
    return _apply(_gaussian(_ROUND_UP * sensitivity / math.sqrt(2 * rho)), exact)


def laplace(exact: Array, epsilon: float) -> Array:
    """`exact` with discrete Laplace noise.

    It is `epsilon`-DP, if one row moves the integers in `exact` by at most 1 in L1.
    """
    dp = _opendp()
    metric = dp.metrics.l1_distance(T="i64")
    return _apply(dp.measurements.make_laplace(_integers(), metric, _ROUND_UP / epsilon), exact)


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
