"""A site's private answers. Each, and each refusal, is noised or does not depend on its rows."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from drf_flower.federation.approval import Approval
from drf_flower.federation.method import Method
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.protocol import Ask, Describe, Description, Refused, Summed
from drf_flower.federation.run import log
from drf_flower.federation.site_table import remarks
from drf_flower.federation.spending import OwnPrivacy, PrivateRows, Spending
from drf_flower.privacy.budget import NOTHING, Cost, Entry, Ledger, Privacy
from drf_flower.privacy.releases import PublicRows
from drf_flower.privacy.sample import PublicTable
from drf_flower.schema import Schema

ONLY_PRIVATE = "it answers only private requests"
# A release takes a whole number of these seconds: far more than one row adds to an honest request,
# and under two seconds in all to a run.
_TICK = 0.05


class PrivateSide:
    """Decides whether a private request is answered, from which rows, and at whose cost.

    Args:
        name: The site's.
        X: Its rows.
        y: Their labels.
        policy: The site's.
        group: The column of X that names each row's person.
        own_privacy: A guarantee that the site keeps unasked.
        approval: Of the study that it takes part in.
        in_process: All sites and the coordinator are in one process.
    """

    def __init__(
        self,
        name: str,
        X: Any,
        y: Any,
        policy: SitePolicy,
        *,
        group: str | None,
        own_privacy: OwnPrivacy | None,
        approval: Approval | None,
        in_process: bool,
    ) -> None:
        self.name, self.policy, self.own_privacy = name, policy, own_privacy
        self._X, self._y, self._group = X, y, group
        self._approval, self._in_process = approval, in_process
        self._table: PublicTable | None = None
        self._rows: PublicRows | None = None

    def handles(self, ask: Ask[Any]) -> bool:
        """Whether `ask` may get none but a private answer."""
        return bool(ask.privacy or self.own_privacy or self.policy.budget)

    def _guarantee(self, ask: Ask[Any]) -> Privacy | None:
        wanted = [*filter(None, (ask.privacy, self.own_privacy and self.own_privacy.privacy))]
        return Privacy.strictest(wanted) if wanted else None

    def _check_terms(self, ask: Ask[Any]) -> None:
        policy = self.policy
        rehearsal = self._in_process and policy.plain_sums
        # Sums with little noise, or many with much, would undo a guarded site's floors.
        if policy.screens and not (policy.budget or self._approval or rehearsal):
            raise Refused(
                "it answers private requests only in a study, or with a privacy budget and a "
                "public schema of its own"
            )
        # Anywhere else the coordinator could make up the other sites, and unmask a share.
        if ask.honest_sites > 1 and not (self._approval or self._in_process):
            raise Refused("it takes honest_sites above 1 only in a study that it has approved")

    def _under(self, asked: Schema | None) -> PublicRows:
        if asked is None:
            raise Refused("a private run needs a public schema")
        if self._rows is None or self._rows.schema != asked:
            schema = self.policy.schema or asked
            if self._table is None or self._table.schema != schema:
                self._table = PublicTable(self._X, self._y, schema, self._group, self._warn)
            self._rows = self._table.under(asked)
        return self._rows

    def _warn(self, warning: str) -> None:
        remarks.warning("Site %s: %s", self.name, warning)

    def _spending(self, ask: Ask[Any], spent: Cost) -> Spending:
        policy, approval = self.policy, self._approval
        budget = Privacy.of(*policy.budget) if policy.budget else None
        ledger = Ledger(policy.file("ledger.json"), self.name, budget) if policy.folder else None
        if not approval:
            return Spending(Entry(ask.run, ask.honest_sites), spent, None, ledger)
        name = f"{ask.run} {approval.sum_key.key[:8].hex()}"  # each approval has a fresh key
        entry = Entry(name, ask.honest_sites, in_study=True)
        return Spending(entry, spent, approval.study.privacy, ledger)

    def describe(self, ask: Ask[Describe], methods: list[Method], spent: Cost) -> Description:
        """The public schema, if the site can pay for the `methods` of `ask` beyond `spent`."""
        if not self._guarantee(ask) or not all(method.private_answers for method in methods):
            raise Refused(ONLY_PRIVATE)
        self._check_terms(ask)
        schema = self._under(self.policy.schema or ask.schema).schema
        if schema.task_name != ask.request.task:
            raise Refused(ONLY_PRIVATE)
        spending = self._spending(ask, spent)
        names = spending.ledger.sites() if spending.ledger and self.policy.budget else []
        if names and self.name not in names and not self._approval:
            log.warning("Site %s starts a new budget, beside those of %s.", self.name, names)
        for cost in [each.private_cost(ask.privacy) for each in methods if ask.privacy]:
            if cost != NOTHING and not spending.affords(cost):
                raise spending.refusal(cost)
        return Description(
            schema.columns,
            schema.classes,
            schema.named,
            0,
            self.policy.leaf_floor,
            reading=schema.reading,
            public=True,
        )

    def rows_for(self, ask: Ask[Any], spent: Cost) -> PrivateRows:
        """What a method works from to answer `ask`, in a run that has `spent` this much."""
        self._check_terms(ask)
        honest_sites = ask.honest_sites if isinstance(ask.request, Summed) else 1
        if honest_sites > max(1, len(ask.peers)):
            raise Refused(f"honest_sites is {honest_sites}, but fewer sites are in the secure sum")
        return PrivateRows(
            self.name,
            self._under(ask.schema),
            self._spending(ask, spent),
            self._guarantee(ask),
            self.own_privacy.engine if self.own_privacy else "drf-flower",
            ask.seed,
            honest_sites,
        )

    @contextmanager
    def in_whole_ticks(self) -> Iterator[None]:
        """Hold back a release until the next tick, where a coordinator could be timing it."""
        start = time.monotonic()
        yield
        if (self.policy.budget or self._approval) and not self._in_process:
            time.sleep((start - time.monotonic()) % _TICK)
