"""Forests whose samples are chosen elsewhere, so that they compare with another out of bag."""

import functools

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.forest.binning import bin_rows, find_bins
from drf_flower.forest.growth import BinnedRows, grow_trees
from drf_flower.forest.model import Forest
from drf_flower.forest.rare import rare_rows
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees
from drf_flower.schema import Schema
from drf_flower.threads import count_threads, in_order


def grow_on_samples(
    schema: Schema,
    values: Array,
    targets: Array,
    samples: Array,
    settings: TreeSettings,
    seed: int,
    n_jobs: int | None,
) -> Forest:
    """An ordinary forest, in which each tree grows on one row of the mask `samples`.

    Args:
        schema: That of the encoded `values` and `targets`.
        values: The rows.
        targets: Their targets.
        samples: Trees × rows. None may be empty.
        settings: Of each tree. They draw no further sample.
        seed: Of the features that nodes draw.
        n_jobs: Threads.
    """
    rare = rare_rows(schema.task, targets, np.asarray(samples.any(axis=0)))
    bins = find_bins(schema, values, rare=rare, max_bins=settings.max_bins)
    table = BinnedRows(schema, bins, bin_rows(bins, values, n_jobs), targets)
    whole = replace(settings, bootstrap=False, max_samples=None)
    calls = (
        functools.partial(grow_trees, table._replace(weights=sample), whole, [index], seed)
        for index, sample in enumerate(samples)
    )
    return Forest.averaging(schema, Trees.join(list(in_order(calls, count_threads(n_jobs)))))


def with_whole_people(samples: Array, people: Array | None) -> Array:
    """The mask `samples`, of trees × rows, with all rows of the `people` who have any in it."""
    if people is None:
        return samples
    sampled = np.zeros((len(samples), people.max(initial=-1) + 1), bool)
    for tree, sample in enumerate(samples):
        sampled[tree, people[sample]] = True
    return np.asarray(sampled[:, people])
