"""All that we use of Flower beyond its public API, which any release of Flower may move.

Import each name by itself, so that tests/test_flower_internals.py can say which one has moved.
The top of the file imports only what Flower has loaded anyway. What the pinned node alone needs
is imported in the functions, since a stock node starts a new process for every message.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Context, Message
from flwr.client.message_handler.message_handler import handle_legacy_message_from_msgtype
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import ErrorCode
from flwr.compat.common.recorddict_compat import (
    evaluateins_to_recorddict,
    evaluateres_to_recorddict,
    fitins_to_recorddict,
    fitres_to_recorddict,
    recorddict_to_evaluateins,
    recorddict_to_evaluateres,
    recorddict_to_fitins,
    recorddict_to_fitres,
)
from flwr.proto.message_pb2 import ObjectTree
from flwr.server.client_proxy import ClientProxy
from flwr.supercore.address import parse_address
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.run import RunNotRunningException

__all__ = [
    "ClientAppCallable",
    "ClientProxy",
    "ErrorCode",
    "ObjectTree",
    "RunNotRunningException",
    "classic_context",
    "connect",
    "download",
    "evaluateins_to_recorddict",
    "evaluateres_to_recorddict",
    "fitins_to_recorddict",
    "fitres_to_recorddict",
    "parse_address",
    "recorddict_to_evaluateins",
    "recorddict_to_evaluateres",
    "recorddict_to_fitins",
    "recorddict_to_fitres",
    "upload",
]


def classic_context() -> Context | None:
    """The context of the message that a `ClientApp(client_fn=...)` is handling, if any.

    Flower gives the context to `client_fn` and to mods, and never to the client that `client_fn`
    returns. A client that needs no help from the app can only read it from Flower's own frame.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not handle_legacy_message_from_msgtype.__code__:
        frame = frame.f_back
    return frame.f_locals["context"] if frame else None


def connect(
    superlink: str,
    trusted: bytes | None,
    key: ec.EllipticCurvePrivateKey,
    configure: Callable[[httpx.Client], None],
) -> AbstractContextManager[Any]:
    """A TLS connection to `superlink` as the node with `key`. It yields the Fleet API's calls.

    `trusted` holds the root certificates, and `configure` gets the HTTP client before any call.
    """
    from flwr.supernode import fleet_http_connection
    from flwr.supernode.fleet_http_client import FleetHttpClient
    from flwr.supernode.fleet_http_connection import http_request_response

    class ConfiguredClient(FleetHttpClient):
        def __enter__(self) -> Self:
            configure(self._client)
            return self

    fleet_http_connection.FleetHttpClient = ConfiguredClient  # type: ignore[attr-defined]
    return http_request_response(superlink, False, trusted, (key, key.public_key()))


def download(
    tree: ObjectTree, pull: Callable[[str], bytes], confirm: Callable[[str], None]
) -> Message:
    """The message whose parts `tree` lists. `pull` fetches a part, and `confirm` ends the job."""
    from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree

    message = pull_and_inflate_object_from_tree(tree, pull, confirm, return_type=Message)
    _set_message_id(message, tree.object_id)
    return message


def upload(
    reply: Message,
    seconds: float,
    send: Callable[[Message, ObjectTree, float], tuple[set[str], str]],
    push: Callable[[str, str, bytes], None],
) -> None:
    """`send` the list of the parts of `reply`, which took `seconds`, and `push` those wanted."""
    from flwr.supercore.inflatable.inflatable_utils import push_objects

    _set_message_id(reply, reply.object_id)
    with no_object_id_recompute():
        wanted, session = send(reply, get_object_tree(reply), seconds)
        parts = get_all_nested_objects(reply)
        push_objects(parts, partial(push, session), object_ids_to_push=wanted)


def _set_message_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id  # Flower has no setter
