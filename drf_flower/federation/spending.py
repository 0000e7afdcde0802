"""What a site may spend on differential privacy, and the view of its rows that it pays for."""

from typing import Literal, NamedTuple

from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.protocol import Refused
from drf_flower.privacy.budget import Cost, Ledger, Privacy
from drf_flower.privacy.releases import PublicRows

Engine = Literal["drf-flower", "diffprivlib"]

# With next to no noise, sums over the server's own trees would undo a guarded site's floors.
GUARDED_RUN_LIMIT = Privacy(10.0)


class OwnPrivacy(NamedTuple):
    """A site's own guarantee for each run, whether or not the coordinator asks for one."""

    privacy: Privacy
    engine: Engine = "drf-flower"


class Spending:
    """Charges one run of one site, against its limit for a run and against its ledger.

    Args:
        site: The site's name.
        run: The run's name.
        spent: What the run has cost so far.
        policy: The site's.
        own: The site's own guarantee, if it has one.
    """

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
        """Whether there is room for `cost`."""
        return self._fits_run(cost) and (self.ledger is None or self.ledger.affords(cost))

    def refusal(self, cost: Cost) -> Refused:
        """Why there is no room for `cost`."""
        if self._fits_run(cost):
            return Refused("the request would pass its privacy budget")
        return Refused(f"the request would pass its limit of {self.limit} for one run")

    def charge(self, cost: Cost) -> None:
        """Spend `cost`, or raise Refused."""
        if not self._fits_run(cost) or (self.ledger and not self.ledger.charge(self.run, cost)):
            raise self.refusal(cost)
        self.spent += cost


class PrivateRows(NamedTuple):
    """What the site half of a private method works from."""

    name: str  # the site's
    rows: PublicRows
    spending: Spending  # must be charged before each release
    privacy: Privacy | None  # the stricter of the study's guarantee and the site's own
    engine: Engine
    seed: int  # the study's, which never enters noise
