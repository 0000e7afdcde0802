"""The ClientApp of a site with a file. `app` takes its settings from a stock node's config."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from flwr.app import Context, Error, Message, MessageType
from flwr.clientapp import ClientApp
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters

from drf_flower.client import ForestClient
from drf_flower.deployment.config import parse_config
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.protocol import PROTOCOL, Answer, Name, Refusal
from drf_flower.federation.run import log
from drf_flower.flower.internals import ClientAppCallable, ErrorCode, fitres_to_recorddict
from drf_flower.flower.records import scalars_of
from drf_flower.packet import pack
from drf_flower.schema import Schema
from drf_flower.table.files import read_table
from drf_flower.table.reading import Reading

UNUSABLE = "it cannot use its file or settings, as its own log explains"


class SiteSettings(msgspec.Struct, frozen=True, rename="kebab", forbid_unknown_fields=True):
    """The options of `drf-flower site`, and so the keys of a stock node's config."""

    data: str
    name: str = ""
    out: str | None = None
    allow: tuple[str, ...] = ()
    plain_sums: bool = False
    leaf_floor: int | None = None
    keep_column: tuple[str, ...] = ()
    epsilon: float | None = None
    delta: float = 1e-6
    schema: str | None = None

    @property
    def site_name(self) -> str | None:
        """A file's name may be telling, so the default is a lasting pseudonym."""
        # The ledger goes by name, so with a budget the client picks one that no move can change.
        if self.name or self.epsilon is not None:
            return self.name or None
        return SitePolicy().pseudonym(str(Path(self.data).resolve()))

    def policy(self) -> SitePolicy:
        if self.plain_sums and not self.allow:
            raise ValueError("--plain-sums needs --allow refit or --allow joint")
        if (self.epsilon is None) != (self.schema is None):
            raise ValueError("a privacy budget needs both --epsilon and a public --schema")
        rules: dict[str, Any] = {} if self.leaf_floor is None else {"leaf_floor": self.leaf_floor}
        if self.schema:
            rules |= {"budget": (self.epsilon, self.delta), "schema": Schema.load(self.schema)}
        return SitePolicy.guarded(
            allow=self.allow, plain_sums=self.plain_sums, keep_columns=self.keep_column, **rules
        )

    def open(self, reading: Reading) -> tuple[ForestClient, list[str]]:
        """The client, and the reader's notes on the file."""
        if not reading.target:
            raise ValueError("no target column is given")
        if self.out and Path(self.out).resolve() == Path(self.data).resolve():
            raise ValueError(f"--out would replace the rows in {self.data}")
        policy, table = self.policy(), read_table(self.data, reading)
        client = ForestClient(
            table.X,
            table.y,
            name=self.site_name,
            policy=policy,
            out=self.out,
            reading=table.reading,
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


def client_app(open_client: Callable[[Context], ForestClient]) -> ClientApp:
    return ClientApp(lambda context: open_client(context).to_client(), mods=[_keep_errors_here])


def _from_node_config(context: Context) -> ForestClient:
    settings, reading = parse_config(context.node_config, SiteSettings)
    return settings.open(reading)[0]


app = client_app(_from_node_config)
