"""The ClientApp of a site with a file. `app` takes its settings from a stock node's config."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from flwr.app import Context, Error, Message, MessageType
from flwr.clientapp import ClientApp
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters

from drf_flower.client import ForestClient
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.protocol import PROTOCOL, Answer, Name, Refusal
from drf_flower.federation.run import log
from drf_flower.flower.internals import ClientAppCallable, ErrorCode, fitres_to_recorddict
from drf_flower.flower.records import scalars_of
from drf_flower.options import POLICY, READING, SITE, from_config, take
from drf_flower.packet import pack
from drf_flower.privacy.budget import DEFAULT_DELTA
from drf_flower.schema import Schema
from drf_flower.table.files import read_table
from drf_flower.table.reading import parse_reading

UNUSABLE = "it cannot use its file or settings, as its own log explains"


def site_name(given: Mapping[str, Any]) -> str | None:
    """The name among the options `given`. By default a pseudonym, as a file's may tell."""
    # The ledger goes by name, so with a budget the client picks one that no move can change.
    if given.get("name") or "epsilon" in given:
        return given.get("name") or None
    return SitePolicy().pseudonym(str(Path(given["data"]).resolve()))


def _policy(given: Mapping[str, Any]) -> SitePolicy:
    rules = take(dict(given), POLICY)
    if rules.get("plain_sums") and "allow" not in rules:
        raise ValueError("--plain-sums needs --allow METHOD")
    if ("epsilon" in given) != ("schema" in given):
        raise ValueError("a privacy budget needs both --epsilon and a public --schema")
    if "schema" in given:
        rules["budget"] = given["epsilon"], given.get("delta", DEFAULT_DELTA)
        rules["schema"] = Schema.load(given["schema"])
    return SitePolicy.guarded(**rules)


def open_client(given: Mapping[str, Any]) -> tuple[ForestClient, list[str]]:
    """The client for the options `given`, and the reader's notes on its file."""
    reading, out = parse_reading(**take(dict(given), READING)), given.get("out") or None
    if "data" not in given or not reading.target:
        raise ValueError("a site needs a data file and a target column")
    if out and Path(out).resolve() == Path(given["data"]).resolve():
        raise ValueError(f"--out would replace the rows in {given['data']}")
    policy, table = _policy(given), read_table(given["data"], reading)
    client = ForestClient(
        table.X, table.y, name=site_name(given), policy=policy, out=out, reading=table.reading
    )
    return client, table.notes


def _keep_errors_here(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """A stock node would send the server an exception's text, which may quote a cell or a path."""
    try:
        return call_next(message, context)
    except Exception:
        log.exception("This site cannot answer.")
    with suppress(msgspec.ValidationError):  # without a name, only an error can go
        name = msgspec.convert(context.node_config.get("name"), Name)
        if message.metadata.message_type == MessageType.TRAIN:
            refusal = scalars_of(pack(Answer(PROTOCOL, name, Refusal(UNUSABLE))))
            result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([]), 1, refusal)
            return Message(fitres_to_recorddict(result, False), reply_to=message)
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, UNUSABLE), reply_to=message)


def client_app(client_for: Callable[[Context], ForestClient]) -> ClientApp:
    return ClientApp(lambda context: client_for(context).to_client(), mods=[_keep_errors_here])


def _from_node_config(context: Context) -> ForestClient:
    config = dict(context.node_config)
    take(config, ("partition-id", "num-partitions"))  # Flower's own keys
    return open_client(from_config(config, ["data", *READING, *SITE]))[0]


app = client_app(_from_node_config)
