"""Guarantees, what releases cost, and the ledger in which a site adds those costs up."""

import os
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec

from drf_flower.atomic import write_atomically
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


class _LedgerFile(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1]
    sites: dict[str, dict[str, Cost]]  # by site and run


class Ledger:
    """What one site has spent over all runs. docs/differential-privacy.md has the format.

    Args:
        path: The JSON file, which several sites and processes may share.
        site: The name under which this site's runs are kept.
        budget: The limit on their total. Without one, the ledger only keeps the record.
    """

    def __init__(self, path: Path, site: str, budget: Privacy | None) -> None:
        self.path, self.site, self.budget = path, site, budget

    def _read(self) -> _LedgerFile:
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=_LedgerFile)
        except FileNotFoundError:
            return _LedgerFile(1, {})
        except msgspec.DecodeError as error:
            raise ValueError(f"{self.path} is damaged, or from a newer release: {error}") from None

    def spent(self) -> Cost:
        """The total of this site's runs, as the file has it now."""
        return sum(self._read().sites.get(self.site, {}).values(), NOTHING)

    def sites(self) -> list[str]:
        """The names of all sites in the file."""
        return list(self._read().sites)

    def affords(self, cost: Cost) -> bool:
        """Whether the budget has room for `cost`. Only `charge` holds the lock."""
        return self.budget is None or self.budget.covers(self.spent() + cost)

    def charge(self, run: str, cost: Cost) -> bool:
        """Add `cost` to `run` and return True once that is on disk, or False if it has no room."""
        from filelock import FileLock

        with FileLock(self.path.with_suffix(".lock")):
            if not self.affords(cost):
                return False
            ledger = self._read()
            runs = ledger.sites.setdefault(self.site, {})
            runs[run] = runs.get(run, NOTHING) + cost
            write_atomically(self.path, msgspec.json.format(msgspec.json.encode(ledger)), 0o600)
            if os.name == "posix":  # the rename must outlast a power cut too
                folder = os.open(self.path.parent, os.O_RDONLY)
                os.fsync(folder)
                os.close(folder)
        return True
