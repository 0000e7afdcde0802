"""What a site may spend on differential privacy, and the view of its rows that it pays for."""

from typing import Literal, NamedTuple

from drf_flower.federation.protocol import Refused
from drf_flower.privacy.budget import Cost, Entry, Ledger, Privacy
from drf_flower.privacy.releases import PublicRows

Engine = Literal["drf-flower", "diffprivlib"]

# A release costs at least one part in this many of a budget's ρ. If they were free, a coordinator
# could time the same reply until one row's share of the work shows.
_MOST_RELEASES = 10_000


class OwnPrivacy(NamedTuple):
    """The guarantee that a site gives its own forest, whether or not the coordinator asks."""

    privacy: Privacy
    engine: Engine = "drf-flower"


class Spending:
    """Charges one run of one site, against the limit of its study and against its ledger.

    Args:
        entry: The run, as the ledger keeps it.
        spent: What the run has cost so far.
        limit: The study's guarantee, if the run is one of a study.
        ledger: The site's, if it has a folder.
    """

    def __init__(
        self, entry: Entry, spent: Cost, limit: Privacy | None, ledger: Ledger | None
    ) -> None:
        self.entry, self.spent, self.limit, self.ledger = entry, spent, limit, ledger

    def _fits_study(self, cost: Cost) -> bool:
        return self.limit is None or self.limit.covers(self.spent + cost)

    def _booked(self, cost: Cost) -> Cost:
        """What the ledger is told of `cost`."""
        if self.entry.in_study:
            # Its entry is set to the cost of the stored replies and of this one. A charge whose
            # reply was lost before it was stored, and so never left, is thus not kept.
            return self.spent + cost
        budget = self.ledger and self.ledger.budget
        return Cost(max(cost.rho, budget.rho / _MOST_RELEASES), cost.epsilon) if budget else cost

    def affords(self, cost: Cost) -> bool:
        """Whether there is room for `cost`."""
        ledger, booked = self.ledger, self._booked(cost)
        return self._fits_study(cost) and (ledger is None or ledger.affords(self.entry, booked))

    def refusal(self, cost: Cost) -> Refused:
        """Why there is no room for `cost`."""
        if self._fits_study(cost):
            return Refused("the request would pass its privacy budget")
        return Refused(f"the request would pass the study's limit of {self.limit}")

    def charge(self, cost: Cost) -> None:
        """Spend `cost`, or raise Refused."""
        ledger, booked = self.ledger, self._booked(cost)
        if not self._fits_study(cost) or (ledger and not ledger.charge(self.entry, booked)):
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
    honest_sites: int  # above 1 only if the reply will be masked among as many true sites
