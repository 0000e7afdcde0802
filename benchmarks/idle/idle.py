"""A Flower app that does nothing: the least that a run of so many rounds can take."""

import time

from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    return Message(RecordDict(), reply_to=message)


@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < context.run_config["nodes"]:
        time.sleep(0.1)
    for _ in range(context.run_config["rounds"]):
        replies = grid.send_and_receive([Message(RecordDict(), node, "train") for node in nodes])
        assert sum(reply.has_content() for reply in replies) == len(nodes)
    print("all rounds done", flush=True)
