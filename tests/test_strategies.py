import inspect
import pydoc

import numpy as np
import pytest
from flwr.clientapp import ClientApp
from flwr.server import ServerConfig
from in_process_flower import LocalGrid, grid_of, run_classic
from sklearn.ensemble import ExtraTreesClassifier
from tables import blobs, contents, deal, leaf_rows, patients

from drf_flower import SitePolicy, federate, load, strategies
from drf_flower.client import DPForestClient, ForestClient
from drf_flower.strategies import message

SITES = deal(*patients(900), 3)
SETTINGS = {"n_estimators": 6, "random_state": 0, "validation": patients(200, seed=1)}
NAMES = {
    "PerClientAccuracy": "rf_s_dts_a",
    "PerClientWeightedAccuracy": "rf_s_dts_wa",
    "GlobalAccuracy": "rf_s_dts_a_all",
    "GlobalWeightedAccuracy": "rf_s_dts_wa_all",
    "RefitForest": "refit",
    "JointForest": "joint",
}


@pytest.mark.parametrize("name", NAMES)
def test_both_apis_give_the_model_of_federate(name, tmp_path):
    policy = SitePolicy.guarded(allow=["refit", "joint"])
    expected = federate(SITES, NAMES[name], policy=policy, evaluate=True, **SETTINGS)

    def grid():
        return grid_of(
            lambda at: ForestClient(*SITES[at], policy=policy, out=tmp_path / f"{at}"), 3
        )

    run_classic(getattr(strategies, name)(out=tmp_path / "classic", **SETTINGS), grid())
    result = getattr(message, name)(out=tmp_path / "message", **SETTINGS).start(grid())
    for path in ("classic", "message", "2"):
        assert contents(load(tmp_path / path)) == contents(expected)
        assert load(tmp_path / path).federation_ == expected.federation_
    (reported,) = result.evaluate_metrics_clientapp.values()
    counts = expected.evaluations_["1"].federated
    assert reported["accuracy/1"] == counts.correct / counts.rows


def test_reading_the_model_too_early_gives_the_rounds_needed():
    strategy = strategies.PerClientAccuracy()
    run_classic(strategy, grid_of(lambda at: ForestClient(*SITES[at]), 3), ServerConfig(1))
    with pytest.raises(RuntimeError, match="takes 2 rounds"):
        _ = strategy.model


def test_a_failing_node_and_a_wrong_table_are_left_out():
    def client(at):
        if at == 3:
            raise OSError("no such file")
        X, y = SITES[at]
        return ForestClient(X.drop(columns="age") if at == 1 else X, y)

    record = run_classic(
        strategies.GlobalAccuracy(**SETTINGS), grid_of(client, 4)
    ).model.federation_
    assert record.sites == ("0", "2")
    assert record.left_out["1"] == "it lacks the column 'age'"
    assert len(record.left_out) == 2


def test_a_site_can_bring_its_own_estimator_and_keeps_its_floor():
    X, y = blobs()
    sites = deal(X, y, 2)
    grid = grid_of(lambda at: ForestClient(*sites[at], estimator=ExtraTreesClassifier()), 2)
    model = run_classic(strategies.ForestStrategy("all", n_estimators=10), grid).model
    assert model.n_estimators == 20
    assert leaf_rows(model, X).min() >= 5
    assert np.mean(model.predict(X) == y) > 0.85


def test_a_run_of_many_rounds_never_needs_numpys_parser(monkeypatch):
    def load_array(*_, **__):
        raise SystemError("AST constructor recursion depth mismatch")

    def client(at):
        return ForestClient(*SITES[at], policy=SitePolicy.guarded(allow=["joint"]))

    app = ClientApp()

    @app.train()
    @app.evaluate()
    def forest(request, node_context):
        return client(node_context.node_config["partition-id"]).handle(request, node_context)

    monkeypatch.setattr(np, "load", load_array)
    classic = run_classic(strategies.JointForest(**SETTINGS), grid_of(client, 3))
    modern = message.JointForest(**SETTINGS)
    modern.start(LocalGrid(app, 3))
    assert contents(classic.model) == contents(modern.model)
    assert list(classic.evaluations) == list(modern.evaluations) == ["0", "1", "2"]


def test_a_site_whose_arrays_are_damaged_is_left_out():
    def damage(request, context, call_next):
        reply = call_next(request, context)
        if context.node_config["partition-id"] == 1:
            reply.content["fitres.parameters"]["0"].data += b"?"
        return reply

    grid = grid_of(lambda at: ForestClient(*SITES[at]), 3, mods=[damage])
    record = run_classic(strategies.PerClientAccuracy(**SETTINGS), grid).model.federation_
    assert record.sites == ("0", "2")
    assert list(record.left_out.values()) == ["its reply is malformed: an array cannot be read"]


def test_both_apis_have_the_same_strategies():
    def declared(api):
        kinds = (kind for kind in vars(api).values() if kind in api.ForestStrategy.__subclasses__())
        return {kind.__name__: (kind.methods, kind.__doc__) for kind in kinds}

    assert declared(strategies) == declared(message)
    assert declared(strategies).keys() == {*NAMES, "PrivateForest"}


@pytest.mark.parametrize(
    "kind", [strategies.JointForest, message.JointForest, ForestClient, DPForestClient]
)
def test_help_explains_every_parameter(kind):
    text = pydoc.render_doc(kind, renderer=pydoc.plaintext)
    names = inspect.signature(kind).parameters
    assert "out" in names
    assert [name for name in names if f"    {name}: " not in text] == []


@pytest.mark.parametrize("api", [strategies, message])
@pytest.mark.parametrize("name", ["n_estimator", "min_available_client", "fraction_fit"])
def test_a_misspelt_setting_is_named(api, name):
    with pytest.raises(TypeError, match=f"'{name}'"):
        api.JointForest(**{name: 2})
