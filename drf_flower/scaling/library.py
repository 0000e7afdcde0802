"""Training from a script's own arrays, on its own communicator."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, closing
from typing import Any, Literal, get_args

import numpy as np

from drf_flower.checks import check_count, require
from drf_flower.federation.agreement import agree
from drf_flower.federation.method import methods_of
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.protocol import Description
from drf_flower.federation.site_table import SiteTable
from drf_flower.forest.sampling import checked_weights
from drf_flower.methods import METHODS
from drf_flower.options import DataMode
from drf_flower.scaling.distributed import DistributedForest, require_same
from drf_flower.scaling.joint import RankRows
from drf_flower.scaling.ranks import Ranks
from drf_flower.scaling.sources import BlockSource, Selection
from drf_flower.scaling.training import METHOD_OF, ForestGrower
from drf_flower.scaling.worker import Worker
from drf_flower.schema import Schema
from drf_flower.study import Study
from drf_flower.table.encoding import encode
from drf_flower.tasks.task import Task
from drf_flower.threads import count_threads


def _checking_input(ranks: Ranks) -> AbstractContextManager[None]:
    """Bad input on one rank is an error on all, which names that rank."""
    return ranks.failing_together(TypeError, ValueError, prefix=f"rank {ranks.rank}: ")


def _agreed_schema(ranks: Ranks, X: Any, y: Any, task: type[Task]) -> Schema:
    with _checking_input(ranks):
        own = SiteTable(str(ranks.rank), X, y, SitePolicy.open()).describe(task)
    by_rank = {str(rank): sent for rank, sent in enumerate(ranks.gather(own, Description))}
    schema, misfits, _ = agree(by_rank, task, None)
    for rank, reason in misfits.items():
        raise ValueError(f"rank {rank}: {reason}")
    return schema


def _fit(
    ranks: Ranks, X: Any, y: Any, sample_weight: Any, study: Study, data: DataMode
) -> DistributedForest:
    terms = f"{study.n_trees} {data} {study.task.name} {study.seed} {study.tree}"
    if len(set(ranks.gather(terms, str))) > 1:
        raise ValueError("the ranks passed different settings or seeds")
    threads = ranks.fair_threads()
    worker = Worker(ranks, threads if study.n_jobs in (None, -1) else count_threads(study.n_jobs))
    schema = _agreed_schema(ranks, X, y, study.task)
    values, targets = encode(schema, X), schema.task.encode(y)
    if schema.task.n_cells:
        sizes = np.bincount(schema.task.cells(targets), minlength=schema.task.n_cells)
        schema.task.check_cells(ranks.add_up(sizes), 1)
    weights = None
    with _checking_input(ranks):
        if sample_weight is not None:
            require(data == "joint", 'sample_weight goes only with data="joint"')
            weights = checked_weights(sample_weight, len(targets))
    rows = Selection(BlockSource(schema, targets, [0], lambda _: values), np.arange(len(values)))
    grower = ForestGrower(worker, study, schema, study.n_trees, ranks.size)
    if data == "shared":
        require_same(ranks, 'for rows of its own, use data="joint"', values, targets)
        return grower.on_shared(rows)
    if data == "partitioned":
        if study.n_trees < ranks.size:
            raise ValueError("with fewer trees than ranks, some ranks' rows would go unused")
        return grower.on_partitioned(lambda site: rows)
    return grower.on_joint(RankRows(worker, rows, study.seed, weights))


def fit_forest(
    comm: Any,
    X: Any,
    y: Any,
    n_estimators: int = 100,
    *,
    sample_weight: Any = None,
    data: DataMode = "shared",
    task: str = "classification",
    criterion: str | None = None,
    max_depth: int | None = None,
    max_features: Literal["default", "sqrt", "log2"] | float | None = "default",
    min_samples_split: float = 2,
    min_samples_leaf: float | None = None,
    bootstrap: bool = True,
    max_samples: float | None = None,
    max_bins: int | None = None,
    class_weight: str | Mapping[Any, float] | None = None,
    random_state: int = 0,
    n_jobs: int | None = None,
) -> DistributedForest:
    """Grow one forest across MPI ranks. Every rank must call this, with the same settings.

    Args:
        comm: An mpi4py communicator.
        X: This rank's rows, as an array or a DataFrame.
        y: Their targets.
        n_estimators: The trees in all.
        sample_weight: Each row's weight, for data="joint".
        data: With "shared", all ranks pass the same rows. Otherwise each passes its own, and grows
            its share of the trees on them ("partitioned") or all trees with the others ("joint").
        task: "classification", "regression" or "survival".
        criterion: As in the estimators, like the eight settings below. The default is the task's.
        max_depth: The longest path in a tree.
        max_features: How many features a split considers. The default is the task's.
        min_samples_split: The fewest rows that are split.
        min_samples_leaf: The fewest rows in a leaf: 1, or for survival 3.
        bootstrap: Whether each tree takes a sample of the rows.
        max_samples: The size of that sample.
        max_bins: The most bins of a feature.
        class_weight: A dict, "balanced" or "balanced_subsample".
        random_state: The seed.
        n_jobs: Threads; by default the rank's share of its host's cores.
    """
    settings = dict(locals())
    for name in ("comm", "X", "y", "sample_weight", "data"):
        del settings[name]
    if data not in get_args(DataMode):
        raise ValueError(f"data must be one of {get_args(DataMode)}, not {data!r}")
    check_count("random_state", random_state, 0, 2**63 - 1)  # None would differ by rank
    study = Study.of(METHOD_OF[data], **settings)
    methods_of(study, METHODS)  # refuses settings that the method does not take
    with closing(Ranks(comm)) as ranks:
        return _fit(ranks, X, y, sample_weight, study, data)
