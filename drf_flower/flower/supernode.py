"""A SuperNode that runs one installed ClientApp, whatever app the coordinator submits.

It speaks Flower's Fleet API and calls the ClientApp in its own process. It never downloads the
submitted bundle, starts no process and listens on no port.
"""

import logging
import pkgutil
import signal
import time
from functools import lru_cache, partial
from pathlib import Path

import httpx
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from cryptography.x509 import load_pem_x509_certificates
from flwr.app import Context, Error, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp

from drf_flower.flower import internals
from drf_flower.flower.internals import ErrorCode, ObjectTree, RunNotRunningException

FAILURE_REASON = "The site could not answer. Its own log says why."
_POLL_SECONDS = 0.5
_RUNS_REMEMBERED = 16  # nodes are not told when a run ends

_log = logging.getLogger("flwr")


def _retry_polls(response: httpx.Response) -> None:
    """A SuperLink answers 500 while a large model locks its database, which would end the node."""
    polling = response.url.path.endswith(("/pull-messages", "/send-node-heartbeat"))
    if polling and response.status_code == httpx.codes.INTERNAL_SERVER_ERROR:
        response.status_code = httpx.codes.SERVICE_UNAVAILABLE


def _configure(client: httpx.Client) -> None:
    # Redirects would let the coordinator aim requests at the site's network.
    client.follow_redirects = False
    client.event_hooks["response"].append(_retry_polls)


def check_address(superlink: str) -> None:
    """Raise ValueError unless `superlink` is HOST:PORT."""
    if "/" in superlink or not internals.parse_address(superlink):
        raise ValueError(f"the SuperLink's address must be HOST:PORT, not {superlink!r}")


def run_supernode(
    client_app: ClientApp | str,
    superlink: str,
    *,
    private_key: Path,
    root_certificates: Path | None = None,
    node_config: UserConfig | None = None,
) -> None:
    """Answer a SuperLink over TLS, until Ctrl-C or SIGTERM.

    Args:
        client_app: The app, or its `module:name`. Its `context.run_config` is empty, since that
            would come from the submitted bundle.
        superlink: HOST:PORT.
        private_key: The file of this node's key, which the coordinator has registered.
        root_certificates: The authorities to trust, in place of the public ones.
        node_config: The app's `context.node_config`.
    """
    check_address(superlink)
    key = _read_key(private_key)
    trusted = _read_certificates(root_certificates) if root_certificates else None
    app = pkgutil.resolve_name(client_app) if isinstance(client_app, str) else client_app
    if not isinstance(app, ClientApp):
        raise ValueError(f"{client_app} is not a ClientApp")

    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    try:
        _serve(app, superlink, key, trusted, node_config or {})
    except KeyboardInterrupt as stop:
        # Flower also interrupts its own process, when the SuperLink stops accepting the key.
        cause = stop.__context__
        if not (isinstance(cause, httpx.HTTPStatusError) and cause.response.status_code == 401):
            return
    except SystemExit:  # Flower has logged why it could not connect
        pass
    raise ConnectionError(
        f"{superlink} refused or dropped this node. Check the address, the certificate and this "
        "machine's clock, and that the coordinator has registered the key. A key serves one node "
        "at a time, and stays taken for a minute after its node is killed."
    )


def _serve(
    app: ClientApp,
    superlink: str,
    key: ec.EllipticCurvePrivateKey,
    trusted: bytes | None,
    node_config: UserConfig,
) -> None:
    """Returns only after a connection error, which Flower logs and swallows."""
    with internals.connect(superlink, trusted, key, _configure) as calls:
        node_id, receive, send, _get_run, _get_bundle, pull, push, confirm = calls
        _log.info("Connected to %s as node %s", superlink, node_id)

        @lru_cache(_RUNS_REMEMBERED)
        def context_of(run_id: int) -> Context:
            return Context(run_id, node_id, dict(node_config), RecordDict(), run_config={})

        def exchange(run_id: int, tree: ObjectTree) -> None:
            request = internals.download(tree, partial(pull, run_id), partial(confirm, run_id))
            started = time.monotonic()
            reply = _answer(app, request, context_of(run_id))
            internals.upload(reply, time.monotonic() - started, send, partial(push, run_id))

        while True:
            try:
                received = receive()
            except RunNotRunningException:
                received = None
            if received is None:
                time.sleep(_POLL_SECONDS)
                continue
            envelope, tree = received
            try:
                exchange(envelope.metadata.run_id, tree)
            except Exception as error:  # a stopped run or an expired message must not end the node
                _log.warning("Dropped a message of run %s: %r", envelope.metadata.run_id, error)


def _answer(app: ClientApp, request: Message, context: Context) -> Message:
    try:
        return app(request, context)
    except (Exception, SystemExit):
        _log.exception("The client failed in run %s", context.run_id)
        error = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, FAILURE_REASON)
        return Message(error, reply_to=request)


def _read_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = load_ssh_private_key(path.read_bytes(), password=None)
    except (OSError, TypeError, ValueError, UnsupportedAlgorithm) as error:
        raise ValueError(f"cannot read the private key {path}: {error}") from error
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError(f"{path} is not an ECDSA key, the only kind that Flower accepts")
    return key


def _read_certificates(path: Path) -> bytes:
    try:
        pem = path.read_bytes()
        load_pem_x509_certificates(pem)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read the certificates in {path}: {error}") from error
    return pem
