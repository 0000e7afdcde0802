"""A site's private answers. Each one, refusals too, is noised or does not depend on its rows."""

from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from drf_flower.federation.holding import log
from drf_flower.federation.messages import (
    Ask,
    Describe,
    Description,
    Grow,
    Noisy,
    Refused,
    Release,
    Reply,
    SiteTrees,
)
from drf_flower.federation.policy import SUMMING_METHODS, SitePolicy
from drf_flower.privacy.budget import SPENDABLE, Cost, Ledger, Privacy
from drf_flower.privacy.diffprivlib_forest import grow_with_diffprivlib
from drf_flower.privacy.local_forest import grow_private
from drf_flower.privacy.releases import PublicRows, release
from drf_flower.privacy.sample import public_sample
from drf_flower.schema import Schema
from drf_flower.seeds import derive_seed

Engine = Literal["drf-flower", "diffprivlib"]

# With next to no noise, sums over the server's own trees would undo a guarded site's floors.
GUARDED_RUN_LIMIT = Privacy(10.0)
_ONLY_PRIVATE = "it answers only private requests"


class OwnPrivacy(NamedTuple):
    """A site's own guarantee for each run, whether or not the coordinator asks for one."""

    privacy: Privacy
    engine: Engine = "drf-flower"


class Spending:
    """Charges one run of one site, against its limit for a run and against its ledger."""

    def __init__(
        self, site: str, run: str, spent: Cost, policy: SitePolicy, own: OwnPrivacy | None
    ) -> None:
        self.run, self.spent = run, spent
        guarded = policy.screens and not (policy.plain_sums or policy.budget)
        self.limit = own.privacy if own else GUARDED_RUN_LIMIT if guarded else None
        budget = Privacy.of(*policy.budget) if policy.budget else None
        self.ledger = Ledger(policy.file("ledger.json"), site, budget) if policy.folder else None

    def _fits_run(self, cost: Cost) -> bool:
        return self.limit is None or self.limit.covers(self.spent + cost)

    def affords(self, cost: Cost) -> bool:
        return self._fits_run(cost) and (self.ledger is None or self.ledger.affords(cost))

    def refusal(self, cost: Cost) -> Refused:
        if self._fits_run(cost):
            return Refused("the request would pass its privacy budget")
        return Refused(f"the request would pass its limit of {self.limit} for one run")

    def charge(self, cost: Cost) -> None:
        if not self._fits_run(cost) or (self.ledger and not self.ledger.charge(self.run, cost)):
            raise self.refusal(cost)
        self.spent += cost


class PrivateSite:
    def __init__(self, name: str, X: Any, y: Any, policy: SitePolicy, own: OwnPrivacy | None):
        self.name, self.policy, self.own = name, policy, own
        self._table = X, y
        self._sample: PublicRows | None = None

    def handles(self, ask: Ask) -> bool:
        return bool(ask.privacy or self.own or self.policy.budget)

    def spending(self, ask: Ask, spent: Cost) -> Spending:
        return Spending(self.name, ask.run, spent, self.policy, self.own)

    def answer(self, ask: Ask, spending: Spending) -> Reply:
        request = ask.request
        if isinstance(request, Release):
            sample = self._under(ask.schema)
            try:
                request.query.check(sample.schema)
            except ValueError as error:
                raise Refused(f"the request is malformed: {error}") from None
            spending.charge(Cost(request.query.rho))
            return Noisy(release(sample, request.query).ravel())
        wanted = [each for each in (ask.privacy, self.own and self.own.privacy) if each]
        if not wanted or not isinstance(request, Describe | Grow):
            raise Refused(_ONLY_PRIVATE)
        if isinstance(request, Describe):
            return self._describe(ask, request, spending)
        privacy = Privacy(min(p.epsilon for p in wanted), min(p.delta for p in wanted))
        return self._grow(ask, request, privacy, spending)

    def _under(self, schema: Schema | None) -> PublicRows:
        if schema is None:
            raise Refused("a private run needs a public schema")
        if self._sample is None or self._sample.schema != schema:
            self._sample, warnings = public_sample(*self._table, schema, self.policy.schema)
            for warning in warnings:
                log.warning("Site %s: %s", self.name, warning)
        return self._sample

    def _describe(self, ask: Ask, request: Describe, spending: Spending) -> Description:
        if set(request.methods) & set(SUMMING_METHODS) or request.task != "classification":
            raise Refused(_ONLY_PRIVATE)
        schema = self._under(self.policy.schema or ask.schema).schema
        names = spending.ledger.sites() if spending.ledger and self.policy.budget else []
        if names and self.name not in names:
            log.warning("Site %s starts a new budget, beside those of %s.", self.name, names)
        if "private" in request.methods and ask.privacy:
            whole_run = Cost(SPENDABLE * ask.privacy.rho)
            if not spending.affords(whole_run):
                raise spending.refusal(whole_run)
        return Description(
            schema.columns, schema.classes, schema.named, 0, reading=schema.reading, public=True
        )

    def _grow(self, ask: Ask, request: Grow, privacy: Privacy, spending: Spending) -> SiteTrees:
        sample, nothing = self._under(ask.schema), np.empty(0)
        size = None if request.any_size else request.n_trees, request.growth.max_depth
        if self.own and self.own.engine == "diffprivlib":
            trees, scores = grow_with_diffprivlib(sample, privacy.epsilon, *size, spending)
            delta = 0.0
        else:
            seed, delta = derive_seed("private site", ask.seed, self.name), privacy.delta
            trees, scores = grow_private(sample, privacy, *size, seed, spending)
        trees = replace(trees, sites=(self.name,) * len(trees))
        return SiteTrees(
            trees.with_vote_weights(scores.vote_weights) if request.weigh else trees,
            scores.accuracy if request.score else nothing,
            scores.weighted_accuracy if request.score else nothing,
            guarantee=(privacy.epsilon, delta),
        )
