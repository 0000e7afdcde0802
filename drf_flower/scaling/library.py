"""Training from a script's own arrays, on its own communicator."""

from typing import Any, get_args

import numpy as np

from drf_flower.checks import check_count
from drf_flower.compiled import Array
from drf_flower.federation.agreement import agree
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.protocol import Description, Refused
from drf_flower.federation.site_table import SiteTable
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.scaling.binning import choose_bins, sample_stride
from drf_flower.scaling.distributed import DistributedForest, require_same
from drf_flower.scaling.ranks import Ranks
from drf_flower.scaling.sources import Selection, Stored
from drf_flower.scaling.training import DataMode, Training
from drf_flower.scaling.worker import Worker
from drf_flower.schema import Schema
from drf_flower.table.encoding import encode
from drf_flower.tasks import find_task
from drf_flower.threads import count_threads


def _in_memory(schema: Schema, values: Array, targets: Array) -> Selection:
    return Selection(Stored(schema, targets, [0], lambda _: values), np.arange(len(values)))


def _agreed_schema(ranks: Ranks, X: Any, y: Any, task: str) -> Schema:
    """Bad rows on one rank are an error on all, so that none is left waiting."""
    own: Description | str
    try:
        own = SiteTable(str(ranks.rank), X, y, SitePolicy.open()).describe(find_task(task))
    except (Refused, TypeError, ValueError) as error:
        own = str(error)
    found = {str(at): sent for at, sent in enumerate(ranks.gather(own, Description | str))}
    if not (faults := {rank: sent for rank, sent in found.items() if isinstance(sent, str)}):
        schema, faults, _ = agree(found, find_task(task), None)
    if faults:
        raise ValueError("rank {}: {}".format(*next(iter(faults.items()))))
    return schema


def fit_forest(
    comm: Any,
    X: Any,
    y: Any,
    n_estimators: int = 100,
    *,
    data: DataMode = "shared",
    task: str = "classification",
    random_state: int = 0,
    n_jobs: int | None = None,
    **growth: Any,
) -> DistributedForest:
    """Grow `n_estimators` trees in all. Every rank of the mpi4py communicator must call this.

    With "shared" data all ranks pass the same rows. Otherwise each passes its own, and grows its
    share of the trees on them ("partitioned") or all trees with the others ("joint"). `n_jobs`
    defaults to the rank's share of its host's cores. `growth` takes RandomForestClassifier's
    settings for a tree, such as `max_depth`.
    """
    for name, value, choices in (("data", data, DataMode),):
        if value not in get_args(choices):
            raise ValueError(f"{name} must be one of {get_args(choices)}, not {value!r}")
    check_count("random_state", random_state, 0, 2**63 - 1)
    ranks, seed = Ranks(comm), int(random_state)
    rules = TreeSettings.of(find_task(task), **growth)
    if data == "joint" and rules.class_weight is not None:
        raise ValueError('class_weight is not a setting for data="joint"')
    if len(set(ranks.gather(f"{n_estimators} {data} {task} {seed} {rules}", str))) > 1:
        raise ValueError("the ranks passed different settings or seeds")
    threads = ranks.fair_threads()
    worker = Worker(ranks, threads if n_jobs in (None, -1) else count_threads(n_jobs))
    schema = _agreed_schema(ranks, X, y, task)
    values, targets = encode(schema, X), schema.task.encode(y)
    rows = _in_memory(schema, values, targets)
    training = Training(worker, schema, rules, n_estimators, ranks.size, seed)
    if data == "shared":
        require_same(ranks, 'for rows of its own, use data="joint"', values, targets)
        return training.on_shared(rows)
    if data == "partitioned":
        if n_estimators < ranks.size:
            raise ValueError("with fewer trees than ranks, some ranks' rows would go unused")
        return training.on_partitioned(lambda site: rows)
    sizes = ranks.gather(len(values), int)
    stride = sample_stride(schema, sum(sizes))
    own = values[-sum(sizes[: ranks.rank]) % stride :: stride].astype(np.float64)
    sample = np.concatenate(ranks.gather_arrays(own)).reshape(-1, values.shape[1])
    bins = choose_bins(worker, _in_memory(schema, sample, np.empty(0)), together=True)
    return training.on_joint(rows, bins)
