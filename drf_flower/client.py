"""A site as a Flower client."""

import dataclasses
import os
from contextlib import suppress
from typing import Any, get_args

import msgspec
import numpy as np
from flwr.app import Context, Message, MessageType
from flwr.client import Client, NumPyClient
from flwr.common import NDArrays, Scalar

from drf_flower.federation.approval import Approval, Approvals
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.site import Site
from drf_flower.federation.spending import Engine, OwnPrivacy
from drf_flower.flower import internals
from drf_flower.flower.classic_client import ClassicClient
from drf_flower.flower.records import arrays_of, keep_state, kept_state, packet_from, scalars_of
from drf_flower.methods import METHODS, check_study
from drf_flower.packet import Packet, unpack
from drf_flower.privacy.budget import DEFAULT_DELTA, Privacy
from drf_flower.privacy.diffprivlib_forest import require_diffprivlib
from drf_flower.schema import Schema
from drf_flower.study import Study
from drf_flower.table.reading import Reading


class _Mode(msgspec.Struct):
    privacy: Privacy | None = None


def _is_private(request: Packet) -> bool:
    with suppress(ValueError):
        return unpack(request, _Mode).privacy is not None
    return True


class ForestClient(NumPyClient):
    """A site that answers a drf-flower strategy of either API.

    It keeps a run's state in the node's Context, so each message may get a new client.

    Args:
        X: The site's rows, as an array or a DataFrame.
        y: Their targets.
        name: The site's name. The default is the node config's `name` or `partition-id`, or else
            a pseudonym.
        policy: What may leave. The default is `SitePolicy.guarded()`.
        group: The column of X that names each row's person. It is no feature.
        study: The study to take part in, which lists the site's name. The site then answers that
            study alone, and X and y must fit it. Passing it approves it once; `approve` does so
            again.
        key: With `study`, the file of the site's private key.
        estimator: A scikit-learn forest to grow this site's trees with.
        out: A file in which to keep the final model.
        reading: How the rows were read, for `drf-flower predict` to repeat.
        n_jobs: Threads.
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        name: str | int | None = None,
        policy: SitePolicy | None = None,
        group: str | None = None,
        study: Study | None = None,
        key: str | os.PathLike[str] | None = None,
        estimator: Any = None,
        out: str | os.PathLike[str] | None = None,
        reading: Reading | None = None,
        n_jobs: int | None = -1,
    ) -> None:
        self._name, self._table, self._policy = name, (X, y), policy or SitePolicy.guarded()
        self._options: dict[str, Any] = {"estimator": estimator, "out": out, "n_jobs": n_jobs}
        self._options |= {"reading": reading, "group": study.group if study else group}
        self._approvals: Approvals | None = None
        if (study is None) != (key is None):
            raise ValueError("study and key go together")
        if study and key:
            from drf_flower.site_data import conform  # brings in pandas

            check_study(study)
            self._table = conform(X, y, study, "The table", discreet=True)
            self._approvals = Approvals(study, key, *self._table, self._policy)
            self._name, self._policy = self._approvals.name, self._approvals.policy
        self._own_privacy: OwnPrivacy | None = None
        self._sites: dict[bool, Site] = {}  # by whether the run is private
        self._handled_context: Context | None = None  # set while `handle` runs

    def approve(self) -> None:
        """Approve the study again: after the rows changed, or another site approved it anew."""
        if not self._approvals:
            raise ValueError("only a client with a study can approve it")
        self._approvals.approve()
        self._sites.clear()

    def _approval(self) -> Approval | None:
        if not (approvals := self._approvals):
            return None
        if approval := approvals.current() if approvals.count else approvals.approve():
            return approval
        raise ValueError("the rows have changed since the study was approved: call approve()")

    def make_site(self, name: str | int | None, private: bool = False) -> Site:
        """The site under `name`, or with None under a pseudonym, for a run `private` or not."""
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
            approval=self._approval(),
            own_privacy=self._own_privacy,
            **self._options,
        )

    def _respond(self, request: Packet) -> tuple[Site, Packet]:
        context = self._handled_context or internals.classic_context()
        private = _is_private(request)
        if private not in self._sites:
            config: Any = context.node_config if context else {}
            default = config.get("name", config.get("partition-id"))
            name = default if self._name is None else self._name
            self._sites[private] = self.make_site(name, private)
        site = self._sites[private]
        if context is None:
            return site, site.reply(request)
        # Each message may meet a new process, so the run's state lives in the context.
        site.load_state(kept_state(context))
        answer = site.reply(request)
        keep_state(context, site.save_state())
        return site, answer

    def to_client(self) -> Client:
        """What the `client_fn` of a classic ClientApp returns."""
        return ClassicClient(self)

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """Answer the training request in `parameters` and `config`.

        The reply counts as one example, so that no row count leaves unasked.
        """
        _, answer = self._respond(packet_from(parameters, config))
        return arrays_of(answer), 1, scalars_of(answer)

    def evaluate(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[float, int, dict[str, Scalar]]:
        """Take the final model from `parameters` and `config`.

        The loss is its mean squared error on the site's test rows.
        """
        site, answer = self._respond(packet_from(parameters, config))
        if not site.scores or not (reply := site.scores.sent) or not reply.federated.rows:
            return 0.0, 0, scalars_of(answer)
        counts = reply.federated
        return counts.loss / counts.rows, counts.rows, {**counts.metrics(), **scalars_of(answer)}

    def handle(self, message: Message, context: Context) -> Message:
        """The reply to `message`, in a Message-API `train` or `evaluate` with this `context`."""
        client, self._handled_context = self.to_client(), context
        try:
            if message.metadata.message_type.startswith(MessageType.EVALUATE):
                scores = client.evaluate(internals.recorddict_to_evaluateins(message.content, True))
                return Message(internals.evaluateres_to_recorddict(scores), reply_to=message)
            fitted = client.fit(internals.recorddict_to_fitins(message.content, True))
            return Message(internals.fitres_to_recorddict(fitted, False), reply_to=message)
        finally:
            self._handled_context = None


class DPForestClient(ForestClient):
    """A site that spends at most `epsilon` and `delta` over all runs, and sends nothing else.

    For the merge policies it grows a private forest on its own rows. The ledger in the policy's
    folder keeps count, until the operator calls `SitePolicy.renew_budget`.

    Args:
        X: The site's rows, as an array or a DataFrame.
        y: Their labels.
        epsilon: With `delta`, the guarantee of differential privacy over all runs together.
        schema: The public schema. The default is the policy's.
        delta: See `epsilon`.
        engine: What grows the private forest: "drf-flower" or "diffprivlib".
        name: The site's name, with the default of ForestClient.
        policy: What may leave. If it has a budget too, the stricter holds.
        group: The column of X that names each row's person. The guarantee then covers people.
        out: A file in which to keep the final model.
        n_jobs: Threads.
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
        group: str | None = None,
        out: str | os.PathLike[str] | None = None,
        n_jobs: int | None = -1,
    ) -> None:
        policy = policy or SitePolicy.guarded()
        if (schema := schema or policy.schema) is None:
            raise ValueError("a private forest needs a public schema: pass schema=")
        privacy = Privacy.of(epsilon, delta)
        if policy.budget:
            privacy = Privacy.strictest([privacy, Privacy.of(*policy.budget)])
        policy = dataclasses.replace(policy, schema=schema, budget=(privacy.epsilon, privacy.delta))
        if engine not in get_args(Engine):
            raise ValueError(f"engine must be one of {get_args(Engine)}, not {engine!r}")
        if engine == "diffprivlib":
            require_diffprivlib()
        super().__init__(X, y, name=name, policy=policy, group=group, out=out, n_jobs=n_jobs)
        self._own_privacy = OwnPrivacy(privacy, engine)
