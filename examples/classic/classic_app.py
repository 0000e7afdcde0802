"""A forest in an app of Flower's classic API. Nodes set `data` and `target` in --node-config."""

import pandas as pd
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import message_size_mod
from flwr.server import ServerAppComponents
from flwr.serverapp import ServerApp

from drf_flower.client import ForestClient
from drf_flower.strategies import PerClientWeightedAccuracy


def client_fn(context):
    rows = pd.read_csv(context.node_config["data"])
    labels = rows.pop(context.node_config["target"])
    return ForestClient(rows, labels).to_client()


def server_fn(context):
    config = context.run_config
    strategy = PerClientWeightedAccuracy(min_available_clients=config["sites"], out=config["out"])
    return ServerAppComponents(strategy=strategy, config=strategy.server_config())


client = ClientApp(client_fn=client_fn, mods=[message_size_mod])
server = ServerApp(server_fn=server_fn)
