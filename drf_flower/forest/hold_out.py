"""Choosing rows to hold out of training."""

import numpy as np

from drf_flower.compiled import Array

HELD_OUT_SHARE = 0.2


def stratified_places(strata: Array, seed: int, people: Array | None = None) -> Array:
    """A place between 0 and 1 for each row, spread evenly within each stratum in random order.

    A stratum's only row lands at 0.5, so a hold-out from either end leaves it to training.

    Args:
        strata: From Task.strata. Floats count as a single stratum.
        seed: Of the random order.
        people: Each row's person, numbered from 0. All of a person's rows get one place, within
            the stratum of the first.
    """
    if people is not None:
        firsts = np.unique(people, return_index=True)[1]
        return np.asarray(stratified_places(strata[firsts], seed)[people])
    strata = strata if strata.dtype.kind == "i" else np.zeros(len(strata), np.int32)
    shuffled = np.random.default_rng(seed).permutation(len(strata))
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    _, firsts, sizes = np.unique(strata[order], return_index=True, return_counts=True)
    places = np.empty(len(strata))
    places[order] = (np.arange(len(order)) - np.repeat(firsts, sizes) + 0.5) / np.repeat(
        sizes, sizes
    )
    return places
