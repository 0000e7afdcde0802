"""Carries a study's requests to its sites, and brings a site that restarts back to its place."""

import time
from collections.abc import Collection, Iterator

from drf_flower.deployment.notices import refusal_in
from drf_flower.deployment.terminal import say
from drf_flower.flower.superlink import SuperLink
from drf_flower.packet import Packet

_LOOK_SECONDS = 0.2  # between looks at who is connected
_GRACE_SECONDS = 10  # for the others' replies, once a site has failed


class Attendance:
    """Says who of the `sites` is connected to `link`, whenever that changes."""

    def __init__(self, link: SuperLink, sites: Collection[str]) -> None:
        self._link, self._sites = link, sites
        self.present: list[str] = []
        self.seen: set[str] = set()

    def look(self) -> None:
        """Bring `present` and `seen` up to date."""
        before, self.present = self.present, self._link.connected()
        self.seen.update(self.present)
        changes = [f"Site {site} has connected." for site in self.present if site not in before]
        changes += [f"Site {site} is gone." for site in before if site not in self.present]
        if changes:
            awaited = ", ".join(site for site in self._sites if site not in self.present)
            say(" ".join([*changes, f"Waiting for {awaited}." if awaited else "All are here."]))


class Relay:
    """One pass through a study.

    A site that has lost its place is asked every earlier request again, by itself. It answers
    them as before, so the others need not be asked, and may even have finished and left.

    Args:
        link: To the sites.
        attendance: Is kept up to date during each wait.
        sites: Their names.
        timeout: Seconds, for a site to answer one request.

    Attributes:
        failures: The sites that refused the last request or did not answer it, with the reason.
        approved_anew: Those that came back with another approval, and cannot rejoin this pass.
    """

    def __init__(
        self, link: SuperLink, attendance: Attendance, sites: Collection[str], timeout: float
    ) -> None:
        self._link, self._attendance, self._sites, self._timeout = link, attendance, sites, timeout
        self._requests: list[Packet] = []
        # Each site's first reply, which holds its approval's key.
        self._descriptions: dict[str, bytes] = {}
        self.failures: dict[str, str] = {}
        self.approved_anew: list[str] = []

    def exchange(self, request: Packet) -> Iterator[tuple[str, Packet]]:
        """Ask every site this `request`, and yield each answer as it comes."""
        self._requests.append(request)
        last = len(self._requests) - 1
        places = dict.fromkeys(self._sites, last)  # the request that each awaited site is at
        for site in places:
            self._link.send(site, request)
        answered, deadline = set(), time.monotonic() + self._timeout
        while places and time.monotonic() < deadline:
            self._attendance.look()
            if self.failures and places.keys().isdisjoint(self._attendance.present):
                return
            if not (received := self._link.receive(_LOOK_SECONDS)):
                continue
            site, reply = received
            place = places.pop(site)
            following = self._following(site, place, reply)
            if site in self.failures:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            elif following is not None and following > last:
                assert isinstance(reply, Packet)
                yield site, reply
            elif following is not None:
                places[site] = following
                self._link.send(site, self._requests[following])
                if (site, place) not in answered and not self.failures:  # it is getting on
                    deadline = time.monotonic() + self._timeout
                answered.add((site, place))
        if not self.failures:
            self.failures = {site: self._absence(site) for site in places}

    def _following(self, site: str, place: int, reply: Packet | str) -> int | None:
        """The request that `site` is to get after its `reply` to the one at `place`, if any."""
        if isinstance(reply, str):
            self.failures[site] = reply
        elif (refusal := refusal_in(reply)) and refusal.restart:
            say(f"Site {site} has restarted, and is repeating its earlier steps.")
            return 0
        elif refusal:
            self.failures[site] = refusal.reason
        elif place == 0 and self._descriptions.setdefault(site, reply.header) != reply.header:
            self.approved_anew.append(site)
        else:
            return place + 1
        return None

    def _absence(self, site: str) -> str:
        if site not in self._attendance.seen:
            return f"it did not connect in {self._timeout:g} s"
        if site not in self._attendance.present:
            return f"it did not come back in {self._timeout:g} s"
        return f"it did not answer in {self._timeout:g} s"
