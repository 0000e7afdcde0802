"""Flower's own server loops and ClientApps joined in one process, for tests that need no Ray."""

import random

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.server import ServerAppComponents
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity


class LocalGrid(Grid):
    """Node ids and the order of replies are random, as in a real run. `inbox` has all replies."""

    def __init__(self, client_app, n_nodes):
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        self.client_app, self.inbox = client_app, []
        self.contexts = {
            node: Context(1, node, {"partition-id": at}, RecordDict(), {})
            for at, node in enumerate(random.sample(range(2, 10**9), n_nodes))
        }

    run = property(lambda self: Run.create_empty(1))
    set_run = create_message = push_messages = pull_messages = None

    def get_node_ids(self):
        return sorted(self.contexts)

    def send_and_receive(self, messages, *, timeout=None):
        replies = []
        for message in messages:
            try:
                context = self.contexts[message.metadata.dst_node_id]
                replies.append(self.client_app(message, context))
            except Exception as error:
                replies.append(Message(Error(2, str(error)), reply_to=message))
        random.shuffle(replies)
        self.inbox += replies
        return replies


def grid_of(make_client, n_nodes, mods=None):
    """`make_client(partition_id)` is called for every message, as Flower does."""

    def client_fn(context):
        return make_client(context.node_config["partition-id"]).to_client()

    return LocalGrid(ClientApp(client_fn=client_fn, mods=mods), n_nodes)


def run_classic(strategy, grid, config=None):
    def server_fn(context):
        return ServerAppComponents(strategy=strategy, config=config or strategy.server_config())

    ServerApp(server_fn=server_fn)(grid, Context(1, 0, {}, RecordDict(), {}))
    return strategy
