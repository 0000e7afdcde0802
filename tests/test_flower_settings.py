"""Client mods, metric callbacks and minimum-site settings, under Flower's own names."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import arrays_size_mod, message_size_mod
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords
from in_process_flower import LocalGrid, grid_of, run_classic

from drf_flower import strategies
from drf_flower.client import ForestClient
from drf_flower.strategies import message


def client(site):
    X = np.random.default_rng(site).normal(size=(100 * (site + 1), 3))
    return ForestClient(X, X[:, 0] > 0)


def classic_api(grid, least=None, **settings):
    names = {"min_available_clients": least, "min_fit_clients": least}
    strategy = strategies.PerClientAccuracy(
        n_estimators=4, min_evaluate_clients=least, **names, **settings
    )
    return run_classic(strategy, grid)


def message_api(grid, least=None, **settings):
    names = {"min_available_nodes": least, "min_train_nodes": least, "min_evaluate_nodes": least}
    strategy = message.PerClientAccuracy(n_estimators=4, **names, **settings)
    strategy.start(grid)
    return strategy


both_apis = pytest.mark.parametrize("run", [classic_api, message_api])


def failing_at(site):
    def mod(request, context, call_next):
        if context.node_config["partition-id"] == site:
            raise RuntimeError("not today")
        return call_next(request, context)

    return mod


@both_apis
def test_mods_see_every_message_and_leave_the_model_alone(run):
    def mod(request, context, call_next):
        kinds = context.state.setdefault("seen", ConfigRecord({"kinds": ""}))
        kinds["kinds"] += f"{request.metadata.message_type} "
        return call_next(request, context)

    grid = grid_of(client, 2, mods=[message_size_mod, arrays_size_mod, mod])
    models = [run(each, random_state=0).model for each in (grid, grid_of(client, 2))]
    for context in grid.contexts.values():
        assert context.state["seen"]["kinds"] == "train train evaluate "
    np.testing.assert_array_equal(*(model.predict_proba(np.eye(3)) for model in models))


@both_apis
def test_a_run_waits_for_the_minimum_of_sites(run):
    grid = grid_of(client, 3)
    nodes, looks = grid.get_node_ids(), iter([1, 2])
    grid.get_node_ids = lambda: nodes[: next(looks, 3)]
    assert run(grid, least=3).model.federation_.sites == ("0", "1", "2")


@both_apis
def test_a_run_goes_on_only_while_the_minimum_remains(run):
    grid = grid_of(client, 3, mods=[failing_at(1)])
    assert run(grid, least=2).model.federation_.sites == ("0", "2")
    with pytest.raises(ValueError, match="2 sites can train, and 3 must"):
        run(grid, least=3)


def test_classic_callbacks_get_each_sites_rows_and_metrics():
    def mod(request, context, call_next):
        reply = call_next(request, context)
        if request.metadata.message_type == "train":
            reply.content["fitres.metrics"]["watts"] = 7
        return reply

    fits, evaluations, finals = [], [], []
    strategy = classic_api(
        grid_of(client, 2, mods=[mod]),
        fit_metrics_aggregation_fn=lambda found: fits.append(found) or {},
        evaluate_metrics_aggregation_fn=lambda found: evaluations.append(found) or {},
        evaluate_fn=lambda number, *_: finals.append(number),
    )
    assert fits == [[(1, {"watts": 7})] * 2] * 2 and finals == [2]
    [evaluated] = evaluations
    sent = [own.federated for own in strategy.evaluations.values()]
    expected = sorted((tally.rows, tally.correct / tally.rows) for tally in sent)
    assert sorted((rows, found["accuracy"]) for rows, found in evaluated) == expected
    assert len(expected) == 2


def test_message_callbacks_take_flowers_own_aggregation():
    def mod(request, context, call_next):
        reply = call_next(request, context)
        reply.content["meter"] = MetricRecord({"watts": 2 * context.node_config["partition-id"]})
        return reply

    app = ClientApp()

    @app.train("forest", mods=[mod])
    @app.evaluate("forest")
    def forest(request, context):
        return client(context.node_config["partition-id"]).handle(request, context)

    strategy = message.PerClientAccuracy(
        action="forest",
        n_estimators=4,
        train_metrics_aggr_fn=aggregate_metricrecords,
        evaluate_metrics_aggr_fn=aggregate_metricrecords,
    )
    result = strategy.start(
        LocalGrid(app, 2),
        evaluate_fn=lambda *_: MetricRecord({"sites": len(strategy.model.federation_.sites)}),
    )
    assert result.train_metrics_clientapp[2]["watts"] == 1
    sent = [own.federated for own in strategy.evaluations.values()]
    accuracy = sum(tally.correct for tally in sent) / sum(tally.rows for tally in sent)
    assert result.evaluate_metrics_clientapp[2]["accuracy"] == pytest.approx(accuracy)
    assert {at: dict(found) for at, found in result.evaluate_metrics_serverapp.items()} == {
        2: {"sites": 2}
    }
