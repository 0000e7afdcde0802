"""A site as a Flower client."""

import inspect
import os
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MessageType
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar
from flwr.compat.common import recorddict_compat as records

from drf_flower.federation.messages import Answer, Evaluation
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.site import RunState, Site
from drf_flower.forest.growth import derive_seed
from drf_flower.forest.packet import Packet, pack, unpack
from drf_flower.report.metrics import metrics
from drf_flower.table.reading import Reading

KEY = "drf-flower"  # of a packet's header in config and metrics, and of our state in the context


def packet_from(arrays: NDArrays, scalars: dict[str, Scalar]) -> Packet:
    header = scalars.get(KEY)
    return Packet(header.encode() if isinstance(header, str) else b"", arrays)


def scalars_of(packet: Packet) -> dict[str, Scalar]:
    return {KEY: packet.header.decode()}


def _calling_context() -> Context | None:
    """The context of the message being handled. Flower passes it to client_fn, not to clients."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("context"), Context):
        frame = frame.f_back
    return frame.f_locals["context"] if frame else None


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
        self._site: Site | None = None

    def make_site(self, name: str | int | None) -> Site:
        if name is None:  # the same from run to run, and meaningless without the secret
            labels = np.asarray(self._table[1]).tolist()
            name = f"site-{derive_seed(labels, secret=self._policy.load_secret()) % 16**8:08x}"
        return Site(name, *self._table, self._policy, **self._options)

    def _reply(self, request: Packet) -> Packet:
        context = _calling_context()
        if self._site is None:
            config: Any = context.node_config if context else {}
            default = config.get("name", config.get("partition-id"))
            self._site = self.make_site(default if self._name is None else self._name)
        if context is None:
            return self._site.reply(request)
        # Each message may meet a new process, so the run's state lives in the context.
        self._site.state = RunState()
        if KEY in context.state.array_records:
            header, *arrays = context.state.array_records[KEY].to_numpy_ndarrays()
            self._site.state = unpack(Packet(header.tobytes(), arrays), RunState)
        answer, state = self._site.reply(request), pack(self._site.state)
        kept = [np.frombuffer(state.header, np.uint8), *state.arrays]
        context.state[KEY] = ArrayRecord({str(at): Array(array) for at, array in enumerate(kept)})
        return answer

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """Every training request. It counts as one example, so that no row count leaves unasked."""
        answer = self._reply(packet_from(parameters, config))
        return list(answer.arrays), 1, scalars_of(answer)

    def evaluate(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[float, int, dict[str, Scalar]]:
        """The final model. The loss is its mean squared error on the site's test rows."""
        answer = self._reply(packet_from(parameters, config))
        reply = unpack(answer, Answer).reply
        if not isinstance(reply, Evaluation) or not reply.federated or not reply.federated.rows:
            return 0.0, 0, scalars_of(answer)
        counts = reply.federated
        return counts.loss / counts.rows, counts.rows, {**metrics(counts), **scalars_of(answer)}

    def handle(self, message: Message, context: Context) -> Message:
        """Answer inside a Message-API ClientApp's `train` or `evaluate` function."""
        client = self.to_client()
        if message.metadata.message_type.startswith(MessageType.EVALUATE):
            evaluated = client.evaluate(records.recorddict_to_evaluateins(message.content, True))
            return Message(records.evaluateres_to_recorddict(evaluated), reply_to=message)
        fitted = client.fit(records.recorddict_to_fitins(message.content, True))
        return Message(records.fitres_to_recorddict(fitted, False), reply_to=message)
