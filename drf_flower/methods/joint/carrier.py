"""What the two halves of `joint` need from whatever carries them.

Among sites, Run and SiteRows provide it. Under MPI, scaling/joint.py does.
"""

from collections.abc import Iterable
from typing import Any, Protocol

from drf_flower.compiled import Array
from drf_flower.federation.commons import Commons
from drf_flower.federation.fixed_point import Layout
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.protocol import Sealed, Summed
from drf_flower.federation.run import Conversation
from drf_flower.forest.binning import Bins
from drf_flower.forest.model import Forest
from drf_flower.schema import Schema
from drf_flower.study import Study


class SummingRun(Protocol):
    """What the coordinator's half works with: a study, its schema, and sums over all sites."""

    study: Study
    schema: Schema

    def note(self, text: str) -> None:
        """Tell the user `text`."""

    def total(self, request: Summed, layout: Layout) -> Conversation[list[Array]]:
        """The sum of the vectors, of this `layout`, with which the sites answer `request`."""

    def seal(self, request: Sealed, most_bytes: int) -> Conversation[None]:
        """Give the sites the sum of their answers to `request`, of up to `most_bytes` each."""


class JointRows(Protocol):
    """What the site's half needs of its rows, as SiteRows describes it.

    It never asks for all their values at once.
    """

    name: str
    policy: SitePolicy
    secret: bytes
    schema: Schema
    targets: Array
    weights: Array | None
    people: Array | None
    seed: int
    may_dominate: bool
    n_jobs: int | None
    commons: Commons
    progress: Any
    built: Forest | None
    sealed_total: list[Array] | None

    @property
    def training_rows(self) -> Array:
        """A mask of the rows that may shape the model."""

    def blocks(self) -> Iterable[Array]:
        """The encoded features, some rows at a time and in order."""

    def binned(self, bins: Bins) -> Array:
        """The codes of all rows under `bins`. Asking again with the same bins is free."""
