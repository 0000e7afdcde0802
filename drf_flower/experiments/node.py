"""The ClientApp of every experiment. Each worker process imports it, so it imports little."""

import functools
import logging
import os
from pathlib import Path
from typing import Any

import pandas as pd
from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from drf_flower.client import ForestClient
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.site_table import remarks

SEAT = "seat"  # the record that tells a node which site it is, and where its rows are
TARGET = ""  # the file reader gives no feature an empty name

app = ClientApp()
_said: set[str] = set()


def _is_news(record: logging.LogRecord) -> bool:
    """An experiment trains many times on the same rows, and one warning about them is enough."""
    new = record.getMessage() not in _said
    _said.add(record.getMessage())
    return new


@functools.lru_cache(maxsize=1)
def _clients(folder: Path) -> dict[Path, ForestClient]:
    """Those of the current training. Nodes share workers, so a worker may meet every site."""
    return {}


@app.train()
def train(message: Message, context: Context) -> Message:
    """Answer the `message` in its `context`, as the site that its seat names."""
    seat: Any = message.content[SEAT]
    file = Path(seat["file"])
    clients = _clients(file.parent)
    if file not in clients:
        X = pd.read_feather(file)
        y = X.pop(TARGET)
        cores = int(os.environ.get("OMP_NUM_THREADS", -1))  # Ray sets it to the node's share
        clients[file] = ForestClient(
            X, y, name=seat["site"], policy=SitePolicy.open(), n_jobs=cores
        )
    remarks.addFilter(_is_news)
    try:
        return clients[file].handle(message, context)
    finally:
        remarks.removeFilter(_is_news)
