"""A site as a Flower client."""

import dataclasses
import inspect
import os
from contextlib import suppress
from typing import Any, get_args

import msgspec
import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MessageType
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar
from flwr.compat.common import recorddict_compat as records

from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.protocol import Evaluation
from drf_flower.federation.site import Site
from drf_flower.federation.spending import Engine, OwnPrivacy
from drf_flower.methods import METHODS
from drf_flower.packet import Packet, unpack
from drf_flower.privacy.budget import DEFAULT_DELTA, Privacy
from drf_flower.privacy.diffprivlib_forest import require_diffprivlib
from drf_flower.privacy.sketch import check_schema
from drf_flower.schema import Schema
from drf_flower.table.reading import Reading

KEY = "drf-flower"  # of a packet's header in config and metrics, and of our state in the context


def packet_from(arrays: NDArrays, scalars: dict[str, Scalar]) -> Packet:
    header = scalars.get(KEY)
    return Packet(header.encode() if isinstance(header, str) else b"", arrays)


def arrays_of(packet: Packet) -> NDArrays:
    """Never none: Flower then sends a placeholder, which its own arrays_size_mod cannot read."""
    return list(packet.arrays) or [np.empty(0)]


def scalars_of(packet: Packet) -> dict[str, Scalar]:
    return {KEY: packet.header.decode()}


def _calling_context() -> Context | None:
    """The context of the message being handled. Flower passes it to client_fn, not to clients."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("context"), Context):
        frame = frame.f_back
    return frame.f_locals["context"] if frame else None


class _Mode(msgspec.Struct):
    privacy: Privacy | None = None


def _is_private(request: Packet) -> bool:
    with suppress(ValueError):
        return unpack(request, _Mode).privacy is not None
    return True


class ForestClient(NumPyClient):
    """Answers a drf-flower strategy from the rows X and y, by default under the guarded policy.

    The site's name defaults to the node config's `name` or `partition-id`. `estimator` is a
    scikit-learn forest to grow with, and `out` a file in which to keep the final model.
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        name: str | int | None = None,
        policy: SitePolicy | None = None,
        estimator: Any = None,
        out: str | os.PathLike[str] | None = None,
        reading: Reading | None = None,
        n_jobs: int | None = -1,
    ) -> None:
        self._name, self._table, self._policy = name, (X, y), policy or SitePolicy.guarded()
        self._options = {"estimator": estimator, "out": out, "reading": reading, "n_jobs": n_jobs}
        self._own_privacy: OwnPrivacy | None = None
        self._sites: dict[bool, Site] = {}  # by whether the run is private

    def make_site(self, name: str | int | None, private: bool = False) -> Site:
        if name is None:  # the same from run to run, and meaningless without the secret
            # A name that changed with one row would show that the row is there.
            private = private or bool(self._own_privacy or self._policy.budget)
            labels = [] if private else np.asarray(self._table[1]).tolist()
            name = self._policy.pseudonym(labels)
        return Site(
            name,
            *self._table,
            self._policy,
            METHODS,
            own_privacy=self._own_privacy,
            **self._options,
        )

    def _reply(self, request: Packet) -> Packet:
        context, private = _calling_context(), _is_private(request)
        if private not in self._sites:
            config: Any = context.node_config if context else {}
            default = config.get("name", config.get("partition-id"))
            name = default if self._name is None else self._name
            self._sites[private] = self.make_site(name, private)
        site = self._sites[private]
        if context is None:
            return site.reply(request)
        # Each message may meet a new process, so the run's state lives in the context.
        saved = None
        if KEY in context.state.array_records:
            header, *arrays = context.state.array_records[KEY].to_numpy_ndarrays()
            saved = Packet(header.tobytes(), arrays)
        site.load_state(saved)
        answer, state = site.reply(request), site.save_state()
        kept = [np.frombuffer(state.header, np.uint8), *state.arrays]
        context.state[KEY] = ArrayRecord({str(at): Array(array) for at, array in enumerate(kept)})
        return answer

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """Every training request. It counts as one example, so that no row count leaves unasked."""
        answer = self._reply(packet_from(parameters, config))
        return arrays_of(answer), 1, scalars_of(answer)

    def evaluate(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[float, int, dict[str, Scalar]]:
        """The final model. The loss is its mean squared error on the site's test rows."""
        answer = self._reply(packet_from(parameters, config))
        reply = self._sites[_is_private(packet_from(parameters, config))].last_reply
        if not isinstance(reply, Evaluation) or not reply.federated.rows:
            return 0.0, 0, scalars_of(answer)
        counts = reply.federated
        return counts.loss / counts.rows, counts.rows, {**counts.metrics(), **scalars_of(answer)}

    def handle(self, message: Message, context: Context) -> Message:
        """Answer inside a Message-API ClientApp's `train` or `evaluate` function."""
        client = self.to_client()
        if message.metadata.message_type.startswith(MessageType.EVALUATE):
            evaluated = client.evaluate(records.recorddict_to_evaluateins(message.content, True))
            return Message(records.evaluateres_to_recorddict(evaluated), reply_to=message)
        fitted = client.fit(records.recorddict_to_fitins(message.content, True))
        return Message(records.fitres_to_recorddict(fitted, False), reply_to=message)


class DPForestClient(ForestClient):
    """A site that spends at most `epsilon` and `delta` on a run, and sends nothing else.

    For the merge policies it grows a private forest on its own rows, within the public `schema`.
    A policy with a budget also limits the sum over runs.
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        epsilon: float,
        schema: Schema | None = None,
        delta: float = DEFAULT_DELTA,
        engine: Engine = "drf-flower",
        name: str | int | None = None,
        policy: SitePolicy | None = None,
        out: str | os.PathLike[str] | None = None,
        n_jobs: int | None = -1,
    ) -> None:
        policy = policy or SitePolicy.guarded()
        policy = dataclasses.replace(policy, schema=schema or policy.schema)
        if policy.schema is None:
            raise ValueError("a private forest needs a public schema: pass schema=")
        check_schema(policy.schema)
        if engine not in get_args(Engine):
            raise ValueError(f"engine must be one of {get_args(Engine)}, not {engine!r}")
        if engine == "diffprivlib":
            require_diffprivlib()
        super().__init__(X, y, name=name, policy=policy, out=out, n_jobs=n_jobs)
        self._own_privacy = OwnPrivacy(Privacy.of(epsilon, delta), engine)
