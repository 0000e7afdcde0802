"""A ready ClientApp for a stock SuperNode whose rows are in a file. Its node config sets it up."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from flwr.app import Context, Error, Message, MessageType
from flwr.client import Client
from flwr.clientapp import ClientApp

from drf_flower.checks import require
from drf_flower.client import ForestClient
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.protocol import PROTOCOL, Answer, Name, Refusal
from drf_flower.federation.run import log
from drf_flower.flower.internals import ClientAppCallable, ErrorCode
from drf_flower.flower.records import reply_to
from drf_flower.methods import load_study
from drf_flower.options import POLICY, READING, SITE, from_config, take
from drf_flower.packet import pack
from drf_flower.privacy.budget import DEFAULT_DELTA
from drf_flower.schema import Schema
from drf_flower.site_data import read_for_study
from drf_flower.table.files import read_table
from drf_flower.table.reading import parse_reading

UNUSABLE = "it cannot use its file or settings, as its own log explains"
_STUDY_OPTIONS = ("data", "study", "key", "mapping", "leaf_floor", "out")


def _site_name(given: Mapping[str, Any]) -> str | None:
    """The name among the options `given`. By default a pseudonym, as a file's may tell."""
    # The ledger goes by name, so with a budget the client picks one that no move can change.
    if given.get("name") or "epsilon" in given:
        return given.get("name") or None
    return SitePolicy().pseudonym(str(Path(given["data"]).resolve()))


def _policy(given: Mapping[str, Any]) -> SitePolicy:
    rules = take(dict(given), POLICY)
    if rules.get("plain_sums") and "allow" not in rules:
        raise ValueError("plain-sums needs allow")
    if ("epsilon" in given) != ("schema" in given):
        raise ValueError("a privacy budget needs both epsilon and a public schema")
    if "schema" in given:
        rules["budget"] = given["epsilon"], given.get("delta", DEFAULT_DELTA)
        rules["schema"] = Schema.load(given["schema"])
    return SitePolicy.guarded(**rules)


def _model_file(given: Mapping[str, Any]) -> str | None:
    if "out" in given and Path(given["out"]).resolve() == Path(given["data"]).resolve():
        raise ValueError(f"out would replace the rows in {given['data']}")
    return given.get("out")


def _client(given: Mapping[str, Any]) -> ForestClient:
    reading = parse_reading(**take(dict(given), READING))
    require("data" in given and reading.target, "a site needs data and target in its node config")
    policy, out, table = _policy(given), _model_file(given), read_table(given["data"], reading)
    return ForestClient(
        table.X, table.y, name=_site_name(given), policy=policy, out=out, reading=table.reading
    )


def _client_in_study(given: Mapping[str, Any]) -> ForestClient:
    require({"data", "key"} <= given.keys(), "a site in a study needs data and key beside it")
    study, out = load_study(given["study"]), _model_file(given)
    X, y, _ = read_for_study(given["data"], study, given.get("mapping"))
    return ForestClient(X, y, study=study, key=given["key"], policy=_policy(given), out=out)


def _keep_errors_here(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """A stock node would send the server an exception's text, which may quote a cell or a path."""
    try:
        return call_next(message, context)
    except Exception:
        log.exception("This site cannot answer.")
    with suppress(msgspec.ValidationError):  # without a name, only an error can go
        name = msgspec.convert(context.node_config.get("name"), Name)
        if message.metadata.message_type == MessageType.TRAIN:
            return reply_to(message, pack(Answer(PROTOCOL, name, Refusal(UNUSABLE))))
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, UNUSABLE), reply_to=message)


def _client_fn(context: Context) -> Client:
    config = dict(context.node_config)
    take(config, ("partition-id", "num-partitions"))  # Flower's own keys
    if "study" in config:
        return _client_in_study(from_config(config, _STUDY_OPTIONS)).to_client()
    return _client(from_config(config, ["data", *READING, *SITE])).to_client()


app = ClientApp(_client_fn, mods=[_keep_errors_here])
