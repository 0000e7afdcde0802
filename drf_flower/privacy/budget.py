"""Guarantees, what releases cost, and the ledger in which a site adds those costs up."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec

from drf_flower.atomic import write_lastingly
from drf_flower.privacy.noise import rho_for

DEFAULT_DELTA = 1e-6
SPENDABLE = 1 - 1e-9  # of a budget, so that its parts never add up to more by rounding

Amount = Annotated[float, msgspec.Meta(ge=0)]


class Privacy(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """(`epsilon`, `delta`)-differential privacy for one row added or removed."""

    epsilon: float
    delta: float = DEFAULT_DELTA

    def __post_init__(self) -> None:
        if not 1e-3 <= self.epsilon <= 1e6:
            raise ValueError(f"epsilon must be from 0.001 to 1e6, not {self.epsilon!r}")
        if not 1e-100 <= self.delta <= 0.1:
            raise ValueError(f"delta must be from 1e-100 to 0.1, not {self.delta!r}")

    @classmethod
    def of(cls, epsilon: Any, delta: Any = None) -> Self:
        """From a user's `epsilon` and `delta`, which are checked. No delta means the default."""
        pair = epsilon, DEFAULT_DELTA if delta is None else delta
        if any(isinstance(value, bool) or not isinstance(value, Real) for value in pair):
            raise ValueError(f"epsilon and delta must be numbers, not {pair!r}")
        return cls(*map(float, pair))

    @classmethod
    def strictest(cls, guarantees: Sequence[Self]) -> Self:
        """The guarantee that keeps all of `guarantees`."""
        return cls(min(one.epsilon for one in guarantees), min(one.delta for one in guarantees))

    def __str__(self) -> str:
        return f"ε = {self.epsilon:g}, δ = {self.delta:g}"

    @property
    def rho(self) -> float:
        """The most zCDP that keeps this guarantee."""
        return rho_for(self.epsilon, self.delta)

    def covers(self, cost: "Cost") -> bool:
        """Whether releases of this total `cost` keep the guarantee, by pure ε or by zCDP."""
        return (cost.epsilon is not None and cost.epsilon <= self.epsilon) or cost.rho <= self.rho


class Cost(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The privacy loss of some releases. Costs add up.

    Args:
        rho: The loss as zCDP.
        epsilon: The loss as pure ε, or None once a release was Gaussian.
    """

    rho: Amount
    epsilon: Amount | None = None

    @classmethod
    def pure(cls, epsilon: float) -> Self:
        """The cost of one release that is `epsilon`-DP."""
        return cls(epsilon**2 / 2, epsilon)

    def __add__(self, other: "Cost") -> "Cost":
        if self.epsilon is None or other.epsilon is None:
            return Cost(self.rho + other.rho)
        return Cost(self.rho + other.rho, self.epsilon + other.epsilon)


NOTHING = Cost.pure(0)


def guarantee_in_words(
    epsilon: float, delta: float, honest_sites: int = 1, by_person: bool = False
) -> str:
    """What a run promises and what that rests on, for approval screens, reports and exports.

    Args:
        epsilon: With `delta`, the guarantee.
        delta: See `epsilon`.
        honest_sites: How many sites' noise it takes together.
        by_person: A `group` tells people apart, so that it covers all rows of a person.
    """
    unit = "person, with all their rows at a site," if by_person else "row"
    promise = (
        f"Whether any one {unit} is in the data or not is protected by differential privacy, "
        f"at ε = {epsilon:g}, δ = {delta:g}"
    )
    if honest_sites == 1:
        return f"{promise}, whatever the coordinator and the other sites do."
    return (
        f"{promise}, but only if at least {honest_sites} sites add their share of the noise and "
        "keep it secret."
    )


class Entry(NamedTuple):
    """Where the ledger keeps the cost of a run.

    Args:
        run: Its name.
        honest_sites: How many sites' noise the cost assumes.
        in_study: It is an approval of a study. A charge then states its whole cost so far, and
            counts for every name in the ledger, since the coordinator names the study's sites.
    """

    run: str
    honest_sites: int = 1
    in_study: bool = False


class _LedgerFile(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    version: Literal[1]
    sites: dict[str, dict[str, Cost]]  # by site and run
    studies: dict[str, Cost] = {}  # by approval
    honest_sites: dict[str, int] = {}  # by run or approval, where it is above 1


def _read(path: Path) -> _LedgerFile:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_LedgerFile)
    except FileNotFoundError:
        return _LedgerFile(1, {})
    except msgspec.DecodeError as error:
        raise ValueError(f"{path} is damaged, or from a newer release: {error}") from None


def _write(path: Path, ledger: _LedgerFile) -> None:
    write_lastingly(path, msgspec.json.format(msgspec.json.encode(ledger)))


@contextmanager
def _locked(path: Path) -> Iterator[_LedgerFile]:
    from filelock import FileLock

    with FileLock(path.with_suffix(".lock")):
        yield _read(path)


class Ledger:
    """What one site has spent over all runs. docs/differential-privacy.md has the format.

    Args:
        path: The JSON file, which several sites and processes may share.
        site: The name that its operator gave the site, under which runs without a study are kept.
        budget: The limit on their total. Without one, the ledger only keeps the record.
    """

    def __init__(self, path: Path, site: str, budget: Privacy | None) -> None:
        self.path, self.site, self.budget = path, site, budget

    def _total(self, ledger: _LedgerFile, every_name: bool = False) -> Cost:
        sites = ledger.sites.values() if every_name else [ledger.sites.get(self.site, {})]
        return sum((cost for runs in (*sites, ledger.studies) for cost in runs.values()), NOTHING)

    def _book(self, ledger: _LedgerFile, entry: Entry, cost: Cost) -> bool:
        """Enter `cost` in `ledger`, and say whether the budget covers the result."""
        if entry.in_study:
            ledger.studies[entry.run] = cost
        else:
            runs = ledger.sites.setdefault(self.site, {})
            runs[entry.run] = runs.get(entry.run, NOTHING) + cost
        if entry.honest_sites > ledger.honest_sites.get(entry.run, 1):
            ledger.honest_sites[entry.run] = entry.honest_sites
        return self.budget is None or self.budget.covers(self._total(ledger, entry.in_study))

    def sites(self) -> list[str]:
        """The names of all sites in the file."""
        return list(_read(self.path).sites)

    def affords(self, entry: Entry, cost: Cost) -> bool:
        """Whether the budget has room for `cost` at `entry`. Only `charge` holds the lock."""
        return self.budget is None or self._book(_read(self.path), entry, cost)

    def charge(self, entry: Entry, cost: Cost) -> bool:
        """Book `cost` at `entry` and return True once that is on disk, or False without room."""
        with _locked(self.path) as ledger:
            if fits := self._book(ledger, entry, cost):
                _write(self.path, ledger)
        return fits


def renew(path: Path, site: str | None) -> None:
    """Clear the ledger at `path`, or only the runs of one `site`. A dated copy keeps the record."""
    with _locked(path) as ledger:
        if site is not None and site not in ledger.sites:
            raise ValueError(f"{path} has no site {site!r}, only {list(ledger.sites)}")
        _write(path.with_stem(f"{path.stem}-until-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"), ledger)
        if site is None:
            ledger = _LedgerFile(1, {})
        else:
            del ledger.sites[site]
        _write(path, ledger)
