"""What a request must be before Flower sees it: a node's call, with a listed key, of known size."""

from base64 import b64encode
from collections.abc import Iterable
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from drf_flower.flower.internals import FLEET_HTTP_PUBLIC_KEY_HEADER
from drf_flower.flower.wire import MAX_CALL_BYTES

_SMALL_CALL_BYTES = 2**12
# Each open path as it must be spelt, with the largest body that it takes.
_OPEN_CALLS = {
    b"/v1/fleet/activate-node": _SMALL_CALL_BYTES,
    b"/v1/fleet/deactivate-node": _SMALL_CALL_BYTES,
    b"/v1/fleet/send-node-heartbeat": _SMALL_CALL_BYTES,
    b"/v1/fleet/pull-messages": _SMALL_CALL_BYTES,
    b"/v1/fleet/pull-object": _SMALL_CALL_BYTES,
    b"/v1/fleet/confirm-message-received": _SMALL_CALL_BYTES,
    b"/v1/fleet/push-messages": MAX_CALL_BYTES,
    b"/v1/fleet/push-object": MAX_CALL_BYTES,
}


class Gate:
    """The ASGI `app`, for the holders of `public_keys` alone. It refuses before it reads a body."""

    def __init__(self, app: ASGIApp, public_keys: Iterable[bytes]) -> None:
        self._app, self._keys = app, {b64encode(key).decode() for key in public_keys}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = self._refusal(scope)
        app = Response(None, status, {"connection": "close"}) if status else self._app
        await app(scope, receive, send)

    def _refusal(self, scope: Scope) -> HTTPStatus | None:
        headers, largest = Headers(scope=scope), _OPEN_CALLS.get(scope["raw_path"])
        if largest is None or scope["method"] != "POST":
            return HTTPStatus.NOT_FOUND
        if headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER) not in self._keys:
            return HTTPStatus.UNAUTHORIZED
        if "transfer-encoding" in headers or "content-length" not in headers:
            return HTTPStatus.LENGTH_REQUIRED
        if int(headers["content-length"]) > largest:
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        return None
