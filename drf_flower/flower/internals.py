"""All that we use of Flower beyond its public API, which any release of Flower may move.

Import each name by itself, so that tests/test_flower_internals.py can say which one has moved.
The top of the file imports only what Flower has loaded anyway. What our own node and SuperLink
alone need is imported in the functions, since a stock node starts a new process for every message.
"""

import inspect
import ssl
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Context, Message
from flwr.app.message import make_message, remove_content_from_message
from flwr.client.message_handler.message_handler import handle_legacy_message_from_msgtype
from flwr.clientapp.typing import ClientAppCallable
from flwr.common.constant import (
    HEARTBEAT_MIN_INTERVAL,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    SUPERLINK_NODE_ID,
    SYSTEM_TIME_TOLERANCE,
    TIMESTAMP_TOLERANCE,
    ErrorCode,
)
from flwr.common.serde import message_from_proto, message_to_proto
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
from flwr.supercore.constant import (
    FLEET_HTTP_PUBLIC_KEY_HEADER,
    FLWR_IN_MEMORY_DB_NAME,
    NOOP_FEDERATION_ID,
    TaskType,
)
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

if TYPE_CHECKING:
    import httpx
    from fastapi import FastAPI, Request
    from flwr.server.superlink.linkstate import InMemoryLinkState

__all__ = [
    "FLEET_HTTP_PUBLIC_KEY_HEADER",
    "HEARTBEAT_MIN_INTERVAL",
    "NOOP_ACCOUNT_NAME",
    "NOOP_FLWR_AID",
    "SUPERLINK_NODE_ID",
    "SYSTEM_TIME_TOLERANCE",
    "TIMESTAMP_TOLERANCE",
    "ClientAppCallable",
    "ClientProxy",
    "ErrorCode",
    "ObjectTree",
    "evaluateins_to_recorddict",
    "evaluateres_to_recorddict",
    "fitins_to_recorddict",
    "fitres_to_recorddict",
    "iterate_object_tree",
    "make_message",
    "message_from_proto",
    "message_to_proto",
    "public_key_to_bytes",
    "recorddict_to_evaluateins",
    "recorddict_to_evaluateres",
    "recorddict_to_fitins",
    "recorddict_to_fitres",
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


def is_remote(grid: object) -> bool:
    """Whether `grid` reaches real nodes, which upload their replies in parts."""
    from flwr.superlink.grid import HttpGrid

    return isinstance(grid, HttpGrid)


def take_apart(message: Message, inline: bool) -> tuple[Message, ObjectTree, dict[str, Any]]:
    """`message` as it travels: an envelope, the tree of its parts' ids, and each part by its id.

    A part's `deflate()` gives its bytes. With `inline` the envelope is the whole message.
    """
    with no_object_id_recompute():
        message.metadata.__dict__["_message_id"] = message.object_id  # Flower has no setter
        if inline:
            return message, ObjectTree(object_id=message.object_id), {}
        parts = get_all_nested_objects(message)
        return remove_content_from_message(message), get_object_tree(message), parts


def put_together(tree: ObjectTree, parts: dict[str, bytes]) -> Message:
    """The message that `tree` describes, from the bytes of its `parts`, which it uses up."""
    from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

    try:
        message = inflate_object_from_contents(tree.object_id, parts)
        if not isinstance(message, Message):
            raise TypeError(type(message))
    except Exception as error:  # Flower raises whatever a peer's bytes lead it to
        raise ValueError("its parts make no message") from error
    message.metadata.__dict__["_message_id"] = tree.object_id
    return message


def fleet_client(
    address: str, tls: ssl.SSLContext, key: ec.EllipticCurvePrivateKey
) -> tuple["httpx.Client", Callable[..., Any]]:
    """An HTTP client for the SuperLink at `address`, and `call(name, **fields)`, which uses it.

    Each call of the Fleet API is signed with `key`, and is tried once.
    """
    from flwr.proto.fleet_pb2 import (
        ActivateNodeRequest,
        DeactivateNodeRequest,
        PullMessagesRequest,
        PushMessagesRequest,
    )
    from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
    from flwr.proto.message_pb2 import (
        ConfirmMessageReceivedRequest,
        PullObjectRequest,
        PushObjectRequest,
    )
    from flwr.supernode.fleet_http_client import FleetHttpClient
    from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

    requests: dict[str, Any] = {
        "ActivateNode": ActivateNodeRequest,
        "ConfirmMessageReceived": ConfirmMessageReceivedRequest,
        "DeactivateNode": DeactivateNodeRequest,
        "PullMessages": PullMessagesRequest,
        "PullObject": PullObjectRequest,
        "PushMessages": PushMessagesRequest,
        "PushObject": PushObjectRequest,
        "SendNodeHeartbeat": SendNodeHeartbeatRequest,
    }
    signer = NodeAuthHttpInterceptor(key, key.public_key())
    client = FleetHttpClient(f"https://{address}", interceptors=[signer], verify=tls)
    return client._client, lambda name, **fields: getattr(client, name)(requests[name](**fields))


def fleet_app(attend: Callable[..., Any]) -> tuple["FastAPI", "InMemoryLinkState", int]:
    """A SuperLink with only the Fleet API, its state in memory, and the id of its one run.

    `attend` is a FastAPI dependency around every call that a registered node has signed.
    """
    from fastapi import Depends, FastAPI
    from flwr.server.superlink.linkstate import InMemoryLinkState, LinkStateFactory
    from flwr.supercore.error import http_error_translator
    from flwr.supercore.object_store import ObjectStoreFactory
    from flwr.supercore.protobuf.translation import ProtobufTranslationMiddleware
    from flwr.superlink.federation import NoOpFederationManager
    from flwr.superlink.routers.fleet.node_auth import authenticate_node
    from flwr.superlink.routers.fleet.router import router

    factory = LinkStateFactory(
        FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager(), ObjectStoreFactory()
    )
    state = factory.state()
    assert isinstance(state, InMemoryLinkState)
    run_id = state.create_run(
        None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
    )
    task_id = state.run_ids[run_id].run.primary_task_id
    assert task_id and state.claim_task(task_id) and state.activate_task(task_id)
    state.task_token_store.clear()  # or the run would end for want of a ServerApp's heartbeat

    app = FastAPI(openapi_url=None)
    app.state.linkstate_factory, app.state.enable_supernode_auth = factory, True
    app.add_middleware(ProtobufTranslationMiddleware)
    app.middleware("http")(http_error_translator)
    checks = [Depends(authenticate_node), Depends(attend, scope="function")]
    app.include_router(router, dependencies=checks)
    return app, state, run_id


def fleet_request(request: "Request") -> Any:
    """The protobuf message in a `request` to `fleet_app`."""
    return request.state.protobuf_request
