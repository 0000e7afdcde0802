import numpy as np
import pandas as pd
import pytest
from auditing import SCHEMA, audit_local_forest
from in_process_flower import grid_of, run_classic
from wire import reply

from drf_flower import Schema
from drf_flower.client import DPForestClient
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.methods.merge.messages import Grow
from drf_flower.strategies import ForestStrategy
from drf_flower.table.columns import Column

pytest.importorskip("diffprivlib", reason="needs the extra `diffprivlib`", exc_type=ImportError)
pytestmark = pytest.mark.filterwarnings("error::diffprivlib.utils.PrivacyLeakWarning")

PUBLIC = Schema((Column("x", bounds=(0.0, 1.0)),), (30, 10, 20))
X = pd.DataFrame({"x": np.r_[np.linspace(0, 1, 2700), np.full(300, np.nan)]})
Y = np.where(X.x > 0.5, 30, 10)  # sorted, not 0..k-1, and without one of the public classes


def client(rows, schema=PUBLIC, **settings):
    return DPForestClient(X[rows], Y[rows], schema=schema, engine="diffprivlib", **settings)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("rf_s_dts_a", {"voting": "wv"}),
        ("rf_s_dts_wa", {}),
        ("rf_s_dts_a_all", {"validation": (X, Y)}),
        ("rf_s_dts_wa_all", {"validation": (X, Y)}),
    ],
)
def test_every_policy_learns_from_sorted_rows_with_any_labels(method, settings):
    grid = grid_of(lambda at: client(slice(at, None, 2), epsilon=2 + at), 2)
    model = run_classic(ForestStrategy(method, n_estimators=10, **settings), grid).model
    record = model.federation_
    assert model.score(X, Y) > 0.85 and len(model.forest_.trees) == 10
    assert (record.epsilon, record.delta) == (3, 0)
    assert any("no scores" in note for note in record.notes) == ("validation" not in settings)


@pytest.mark.real_entropy
def test_no_seed_reaches_it_and_no_rows_are_needed():
    def thresholds(name):
        np.random.seed(0)
        site = client(slice(0), epsilon=1).make_site(name)
        return reply(site, Grow(3, TreeSettings()), PUBLIC, seed=0).trees.cut_thresholds

    first, second = thresholds("a"), thresholds("b")
    assert not set(first) & set(second) and first.min() >= 0 and first.max() <= 1


def test_a_forest_too_deep_to_hold_is_refused():
    site = client(slice(9), SCHEMA, epsilon=1).make_site("a")
    assert "past the limit" in reply(site, Grow(3, TreeSettings(max_depth=500)), SCHEMA).reason


@pytest.mark.real_entropy
def test_the_audit_stays_under_the_claim_and_catches_weak_noise():
    """In a simulation, it fails by chance in under 1e-8 of runs."""
    assert audit_local_forest(450, "diffprivlib") <= 1 < audit_local_forest(450, "diffprivlib", 5)
