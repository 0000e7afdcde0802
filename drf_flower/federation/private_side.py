"""A site's private answers. Each, and each refusal, is noised or does not depend on its rows."""

from typing import Any

from drf_flower.federation.method import Method
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.protocol import Ask, Describe, Description, Refused
from drf_flower.federation.run import log
from drf_flower.federation.site_table import remarks
from drf_flower.federation.spending import OwnPrivacy, PrivateRows, Spending
from drf_flower.privacy.budget import NOTHING, Cost, Privacy
from drf_flower.privacy.releases import PublicRows
from drf_flower.privacy.sample import public_sample
from drf_flower.schema import Schema

ONLY_PRIVATE = "it answers only private requests"


class PrivateSide:
    """The rows `X` and `y` of the site `name`, under its `policy` and its `own` guarantee."""

    def __init__(self, name: str, X: Any, y: Any, policy: SitePolicy, own: OwnPrivacy | None):
        self.name, self.policy, self.own = name, policy, own
        self._X, self._y = X, y
        self._rows: PublicRows | None = None

    def handles(self, ask: Ask[Any]) -> bool:
        """Whether `ask` may get none but a private answer."""
        return bool(ask.privacy or self.own or self.policy.budget)

    def _guarantee(self, ask: Ask[Any]) -> Privacy | None:
        wanted = list(filter(None, (ask.privacy, self.own and self.own.privacy)))
        if not wanted:
            return None
        return Privacy(min(each.epsilon for each in wanted), min(each.delta for each in wanted))

    def _under(self, schema: Schema | None) -> PublicRows:
        if schema is None:
            raise Refused("a private run needs a public schema")
        if self._rows is None or self._rows.schema != schema:
            self._rows, warnings = public_sample(self._X, self._y, schema, self.policy.schema)
            for warning in warnings:
                remarks.warning("Site %s: %s", self.name, warning)
        return self._rows

    def describe(self, ask: Ask[Describe], methods: list[Method], spent: Cost) -> Description:
        """The public schema, if the site can pay for the `methods` of `ask` beyond `spent`."""
        if not self._guarantee(ask) or not all(method.private_answers for method in methods):
            raise Refused(ONLY_PRIVATE)
        schema = self._under(self.policy.schema or ask.schema).schema
        if schema.task_name != ask.request.task:
            raise Refused(ONLY_PRIVATE)
        spending = Spending(self.name, ask.run, spent, self.policy, self.own)
        names = spending.ledger.sites() if spending.ledger and self.policy.budget else []
        if names and self.name not in names:
            log.warning("Site %s starts a new budget, beside those of %s.", self.name, names)
        for cost in [each.private_cost(ask.privacy) for each in methods if ask.privacy]:
            if cost != NOTHING and not spending.affords(cost):
                raise spending.refusal(cost)
        return Description(
            schema.columns, schema.classes, schema.named, 0, reading=schema.reading, public=True
        )

    def rows_for(self, ask: Ask[Any], spent: Cost) -> PrivateRows:
        """What a method works from to answer `ask`, in a run that has `spent` this much."""
        spending = Spending(self.name, ask.run, spent, self.policy, self.own)
        engine = self.own.engine if self.own else "drf-flower"
        rows = self._under(ask.schema)
        return PrivateRows(self.name, rows, spending, self._guarantee(ask), engine, ask.seed)
