"""What the two halves of `joint` need from whatever carries them.

Among sites, Run and SiteRows provide it. Under MPI, scaling/joint.py does.
"""

from collections.abc import Iterable
from typing import Any, Protocol

from drf_flower.compiled import Array
from drf_flower.federation.fixed_point import Layout
from drf_flower.federation.protocol import Summed
from drf_flower.federation.run import Conversation
from drf_flower.forest.binning import Bins
from drf_flower.schema import Schema
from drf_flower.study import Study


class SummingRun(Protocol):
    """What the coordinator's half works with: a study, its schema, and sums over all sites."""

    study: Study
    schema: Schema

    @property
    def total_rows(self) -> int:
        """The rows of all sites."""

    @property
    def leaf_floor(self) -> int:
        """The fewest rows that every site allows behind a leaf."""

    def total(self, request: Summed, layout: Layout) -> Conversation[list[Array]]:
        """The sum of the vectors, of this `layout`, with which the sites answer `request`."""


class JointRows(Protocol):
    """What the site's half needs of its rows. It never asks for all their values at once.

    Attributes:
        schema: The agreed one.
        targets: The encoded targets.
        first_row: Where these rows start among their site's, if several processes share it.
        progress: What the site's half keeps between requests.
    """

    schema: Schema
    targets: Array
    first_row: int
    progress: Any

    @property
    def training_rows(self) -> Array:
        """A mask of the rows that may shape the model."""

    def blocks(self) -> Iterable[Array]:
        """The encoded features, some rows at a time and in order."""

    def binned(self, bins: Bins) -> Array:
        """The codes of all rows under `bins`. Asking again with the same bins is free."""

    def secret_seed(self, purpose: str) -> int:
        """The site's seed for this `purpose` in this run."""
