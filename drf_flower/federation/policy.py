"""What a site lets leave it. The policy is local: no request can loosen it."""

import os
import re
import secrets
import threading
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from drf_flower.atomic import write_lastingly
from drf_flower.checks import check_count
from drf_flower.limits import GUARDED_FLOOR
from drf_flower.schema import Schema
from drf_flower.seeds import derive_seed

# What a guarded site answers without being told to. It refuses any other method by default.
GUARDED_METHODS = (
    "rf_s_dts_a",
    "rf_s_dts_wa",
    "rf_s_dts_a_all",
    "rf_s_dts_wa_all",
    "all",
    "private",
)
EVERY_METHOD = "*"
LEAST_MASKED_SITES = 3
_ALLOWANCE = "allowance.json"
_IN_MEMORY_LOCK = threading.Lock()  # not a policy's own, since Flower pickles policies


def is_pseudonym(name: str) -> bool:
    """Whether `name` has the form of those that SitePolicy.pseudonym makes."""
    return bool(re.fullmatch(r"site-[0-9a-f]{8}", name))


def default_folder() -> Path:
    """Where a site keeps its state unless told otherwise."""
    import platformdirs

    return Path(os.environ.get("DRF_FLOWER_STATE") or platformdirs.user_state_dir("drf-flower"))


@dataclass(frozen=True, kw_only=True)
class SitePolicy:
    """What a site lets leave it. The defaults are the guarded policy, which docs/privacy.md states.

    Args:
        leaf_floor: The fewest people behind a leaf, a name or a count.
        max_trees: The distinct trees that it gives out over all runs, until renewed.
        max_evaluations: The models for which it sends noised scores, until renewed.
        allow: Methods that it answers beside the merges and `private`.
        plain_sums: Send sums even without secure sums over three sites.
        keep_columns: Columns that are never taken for identifiers.
        budget: ε and δ over all runs. The site then answers only private requests.
        schema: A public schema. Private requests reach no column outside it.
        secret: Enters the site's samples and hold-outs. None makes one and keeps it in `folder`.
        folder: For the secret, the log of replies and the ledger. None keeps nothing on disk.
    """

    leaf_floor: int = GUARDED_FLOOR
    max_trees: int = 5000
    max_evaluations: int = 30
    allow: Collection[str] = ()
    plain_sums: bool = False
    keep_columns: Collection[str] = ()
    budget: tuple[float, float] | None = None
    schema: Schema | None = None
    secret: bytes | None = field(default=None, repr=False)
    folder: str | os.PathLike[str] | None = field(default_factory=default_folder)

    def __post_init__(self) -> None:
        if not isinstance(self.leaf_floor, int) or self.leaf_floor < 1:
            raise ValueError(f"leaf_floor must be a whole number from 1, not {self.leaf_floor!r}")
        check_count("max_trees", self.max_trees, 1)
        check_count("max_evaluations", self.max_evaluations, 0)
        if isinstance(self.allow, str):
            raise ValueError(f"allow takes a list of methods, not {self.allow!r}")
        if isinstance(self.keep_columns, str):
            raise ValueError(f"keep_columns takes a list of columns, not {self.keep_columns!r}")
        if not isinstance(self.secret, bytes | None):
            raise ValueError("secret must be bytes, such as secrets.token_bytes(32) returns")
        if self.secret is None and self.folder is None:
            raise ValueError("a policy needs a secret, or a folder to keep one in")
        if not isinstance(self.schema, Schema | None):
            raise ValueError("schema must be a Schema, such as Schema.load(path) returns")
        if self.budget is not None:
            self._check_budget()

    def _check_budget(self) -> None:
        from drf_flower.privacy.budget import Privacy
        from drf_flower.privacy.sketch import check_schema

        if not isinstance(self.budget, tuple | list) or len(self.budget) != 2:
            raise ValueError(f"budget must be a pair (epsilon, delta), not {self.budget!r}")
        Privacy.of(*self.budget)
        if self.folder is None:
            raise ValueError("a budget needs a folder for its ledger")
        if self.schema is None:
            raise ValueError("a budget needs a public schema: pass schema=")
        check_schema(self.schema)

    @classmethod
    def guarded(cls, **changes: Any) -> Self:
        """For rows that must stay private, with `changes` to any field. ForestClient's default."""
        return cls(**changes)

    @classmethod
    def open(cls, **changes: Any) -> Self:
        """For experiments: no floor, every method and nothing on disk, but for `changes`."""
        rules: dict[str, Any] = {"leaf_floor": 1, "allow": (EVERY_METHOD,), "plain_sums": True}
        return cls(**{**rules, "secret": b"", "folder": None, **changes})

    @property
    def screens(self) -> bool:
        """Whether identifiers, thresholds and errors are screened, as with any floor above 1."""
        return self.leaf_floor > 1

    def answers(self, method: str) -> bool:
        """Whether the policy names this `method`."""
        return method in GUARDED_METHODS or method in self.allow or EVERY_METHOD in self.allow

    def check_methods(self, known: Collection[str]) -> None:
        """Raise ValueError if `allow` names a method that is not `known`."""
        for name in set(self.allow) - {*known, EVERY_METHOD}:
            raise ValueError(f"allow takes methods out of {', '.join(known)}, not {name!r}")

    def pseudonym(self, identity: object) -> str:
        """A site name that lasts as long as `identity` does, and means nothing to others."""
        return f"site-{derive_seed(identity, secret=self.load_secret()) % 16**8:08x}"

    def load_secret(self) -> bytes:
        """The site's secret. One is made in `folder` on first use."""
        if self.secret is not None:
            return self.secret
        from filelock import FileLock

        path = self.file("secret")
        with FileLock(self.file("secret.lock")):
            if not path.exists():
                write_lastingly(path, secrets.token_bytes(32))
            secret = path.read_bytes()
        if len(secret) < 16:
            raise ValueError(f"{path} is too short to be a secret")
        return secret

    def renew_budget(self, site: str | int | None = None) -> None:
        """Start the privacy budgets in `folder` afresh, or only that of the `site` so named.

        What was released stays released: for rows that were there before, the budgets add up.
        """
        from drf_flower.privacy.budget import renew

        if self.folder is None:
            raise ValueError("a policy without a folder has no budget to renew")
        renew(self.file("ledger.json"), None if site is None else str(site))

    @cached_property
    def _memory(self) -> dict[str, bytes]:
        """Stands in for the folder's files if there is no folder."""
        return {}

    def allowance_lock(self) -> AbstractContextManager[Any]:
        """To be held from reading the allowance until it is written."""
        from filelock import FileLock

        return _IN_MEMORY_LOCK if self.folder is None else FileLock(self.file("allowance.lock"))

    def read_allowance(self) -> bytes | None:
        """The record of the trees and evaluations that were given out, if there is one."""
        if self.folder is None:
            return self._memory.get(_ALLOWANCE)
        return path.read_bytes() if (path := self.file(_ALLOWANCE)).exists() else None

    def write_allowance(self, record: bytes) -> None:
        """Replace that `record`, whole or not at all."""
        if self.folder is None:
            self._memory[_ALLOWANCE] = record
        else:
            write_lastingly(self.file(_ALLOWANCE), record)

    def renew_allowance(self) -> None:
        """Let the sites of this folder give `max_trees` and `max_evaluations` once more.

        What they gave before stays known to its receivers.
        """
        with self.allowance_lock():
            self._memory.clear()
            if self.folder is not None:
                self.file(_ALLOWANCE).unlink(missing_ok=True)

    def file(self, name: str) -> Path:
        """The file called `name` in the site's folder, which only its owner can read."""
        assert self.folder is not None
        Path(self.folder).mkdir(mode=0o700, parents=True, exist_ok=True)
        return Path(self.folder, name)
