"""The library's checks that need several ranks. test_scaling_ranks.py runs this under mpirun.

Its argument is the number of ranks on the first host.
"""

import sys

import numpy as np
import pandas as pd
import pytest
from mpi4py import MPI

from drf_flower import RandomForestClassifier, RandomSurvivalForest, federate
from drf_flower.scaling import fit_forest, ranks
from drf_flower.scaling.binning import bin_together
from drf_flower.scaling.sources import Selection
from drf_flower.scaling.worker import Worker
from drf_flower.synthetic import Synthetic

comm, ranks_on_first_host = MPI.COMM_WORLD, int(sys.argv[1])
ranks.BYTES_AT_ONCE = 4096  # so that every collective takes several pieces
world = ranks.Ranks(comm)
source = Synthetic(20, 3)
X, y = source.rows(range(900))


def check_collectives():
    expected = [np.arange(3000 * rank) for rank in range(comm.size)]
    np.testing.assert_equal(world.gather_arrays(expected[comm.rank]), expected)
    at_first = world.gather_arrays(expected[comm.rank], everywhere=False)
    np.testing.assert_equal(at_first, [] if comm.rank else expected)
    np.testing.assert_equal(world.add_up(np.arange(3000)), np.arange(3000) * comm.size)


def check_each_host_holds_one_copy_of_all_rows():
    rows, alone = Selection(source, np.arange(900)), Worker(ranks.Ranks(MPI.COMM_SELF), 1)
    with bin_together(Worker(world, 1), rows) as table, bin_together(alone, rows) as expected:
        np.testing.assert_equal(table.codes, expected.codes)
        comm.Barrier()
        if comm.rank == 0:
            table.codes[:] = 7
        comm.Barrier()
        assert (table.codes == 7).all() == (comm.rank < ranks_on_first_host)


def check_shared_equals_the_estimator():
    forest = fit_forest(comm, X, y, 7, random_state=5)
    alone = RandomForestClassifier(7, random_state=5).fit(X, y)
    np.testing.assert_equal(forest.predict_proba(X), alone.predict_proba(X))
    np.testing.assert_equal(forest.gather().predict_proba(X), alone.predict_proba(X))


def check_sampled_bins_do_not_depend_on_the_ranks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("drf_flower.scaling.binning._LEAST_SAMPLE", 100)
        patch.setattr("drf_flower.scaling.binning._SAMPLE_CELLS", 100)
        together, alone = (fit_forest(each, X, y, 3) for each in (comm, MPI.COMM_SELF))
    np.testing.assert_equal(together.predict_proba(X), alone.predict_proba(X))


def check_joint_equals_federate_with_one_class_a_rank():
    frame = pd.DataFrame(X).add_prefix("f").assign(kind=np.array(list("abc"))[y])
    for task, targets in (
        ("classification", np.array(list("xyz"))[y]),
        ("regression", X[:, 0] + y),
    ):
        sites = [(frame[y == rank], targets[y == rank]) for rank in range(comm.size)]
        settings = {"task": task, "n_estimators": 4, "random_state": 3}
        forest = fit_forest(comm, *sites[comm.rank], data="joint", **settings)
        expected = federate(sites, "joint", **settings)
        np.testing.assert_equal(forest.gather().forest_.trees.nodes, expected.forest_.trees.nodes)
        np.testing.assert_equal(forest.predict(frame), expected.predict(frame))
        assert expected.score(frame, targets) > 0.95


def check_survival_equals_the_estimator_and_federate():
    outcome = np.rec.fromarrays([y > 0, np.exp(X[:, 0] / 4)], names="event,time")
    settings = {"n_estimators": 4, "random_state": 3}
    shared = fit_forest(comm, X, outcome, task="survival", **settings)
    np.testing.assert_equal(
        shared.predict(X), RandomSurvivalForest(**settings).fit(X, outcome).predict(X)
    )
    sites = [(X[y == rank], outcome[y == rank]) for rank in range(comm.size)]  # rank 0 has no event
    joint = fit_forest(comm, *sites[comm.rank], data="joint", task="survival", **settings).gather()
    expected = federate(sites, task="survival", **settings)
    curves = (each.predict_survival_function(X, return_array=True) for each in (joint, expected))
    np.testing.assert_equal(*curves)


def check_regression_votes_on_one_scale():
    own = slice(comm.rank, None, comm.size)
    targets = X[own, 0] * 1000.0**comm.rank
    forest = fit_forest(comm, X[own], targets, 5, data="partitioned", task="regression")
    np.testing.assert_equal(forest.predict(X), forest.gather().predict(X))


def check_mistakes_are_errors_on_every_rank():
    with pytest.raises(ValueError, match="different rows"):
        fit_forest(comm, X + comm.rank, y, 3)
    with pytest.raises(ValueError, match="different settings"):
        fit_forest(comm, X, y, 3, random_state=comm.rank)
    with pytest.raises(ValueError, match=r"rank 1: .*columns"):
        fit_forest(comm, X[:, comm.rank % 2 :], y, 3, data="joint")
    with pytest.raises(ValueError, match=r"rank 2: .*weight"):
        fit_forest(comm, X, y, 3, data="joint", sample_weight=np.ones(900 - comm.rank // 2))
    with pytest.raises(ValueError, match="different rows"):
        fit_forest(comm, X, y, 3).predict(X[comm.rank :])


if __name__ == "__main__":
    checks = [check for name, check in list(vars().items()) if name.startswith("check_")]
    for check in checks:
        check()
    if comm.rank == 0:
        print(len(checks), "checks passed")
