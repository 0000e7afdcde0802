"""A forest in an app of Flower's Message API. Nodes set `data` and `target` in --node-config."""

import pandas as pd
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from drf_flower.client import ForestClient
from drf_flower.strategies.message import PerClientWeightedAccuracy

client = ClientApp()
server = ServerApp()


# The action "forest" leaves the app's other train and evaluate functions as they are.
@client.train("forest")
@client.evaluate("forest")
def forest(message, context):
    rows = pd.read_csv(context.node_config["data"])
    labels = rows.pop(context.node_config["target"])
    return ForestClient(rows, labels).handle(message, context)


@server.main()
def main(grid, context):
    sites, out = context.run_config["sites"], context.run_config["out"]
    PerClientWeightedAccuracy(action="forest", min_available_nodes=sites, out=out).start(grid)
