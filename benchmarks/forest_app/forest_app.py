"""A forest in a Flower app, as docs/flower.md adds one. Node N has the file siteN.csv."""

import pandas as pd
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from drf_flower import SitePolicy
from drf_flower.client import ForestClient
from drf_flower.strategies.message import ForestStrategy

client = ClientApp()
server = ServerApp()


@client.train()
@client.evaluate()
def answer(message, context):
    path = f"{context.run_config['folder']}/site{context.node_config['partition-id']}.csv"
    rows = pd.read_csv(path, parse_dates=["seen"])
    site = ForestClient(rows.drop(columns="y"), rows["y"], policy=SitePolicy(allow=["joint"]))
    return site.handle(message, context)


@server.main()
def main(grid, context):
    config = context.run_config
    out = f"{config['folder']}/{config['method']}.drf"
    ForestStrategy(config["method"], min_available_nodes=config["nodes"], out=out).start(grid)
