"""A site's rows under the agreed schema: all that the site half of a method works from."""

import zlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from drf_flower.compiled import Array
from drf_flower.federation.commons import Commons
from drf_flower.federation.guarded_trees import TOO_FEW, GuardedGrower
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.protocol import Refused
from drf_flower.forest.binning import Bins, bin_rows, find_bins
from drf_flower.forest.conversion import convert_trees
from drf_flower.forest.growth import BinnedRows, grow_trees
from drf_flower.forest.hold_out import HELD_OUT_SHARE, stratified_places
from drf_flower.forest.model import Forest
from drf_flower.forest.rare import rare_rows
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.wide_codes import widen
from drf_flower.schema import Schema
from drf_flower.seeds import derive_seed
from drf_flower.study import Evaluating
from drf_flower.tasks.task import TreeScores


class Sampled(NamedTuple):
    """What a site needs to score a model out of bag."""

    samples: Array  # a mask of trees × rows
    without_site: Forest | None  # the trees that the other sites grew by themselves


@dataclass(eq=False, kw_only=True)
class SiteRows:
    """The encoded rows, and the terms under which a run may use them.

    Args:
        name: The site's.
        policy: The site's.
        secret: The site's; empty under the open policy.
        schema: The agreed one.
        values: The encoded features.
        targets: The encoded targets.
        y: The targets as they were given.
        weights: Their sample weights, if any.
        people: Each row's person, numbered from 0; None if each row is a person.
        guard: Grows the site's own trees, if its policy has a floor.
        seed: The study's.
        evaluating: The study's `evaluate`. With True, the test rows stay out of training.
        may_dominate: The site accepts sums in which it holds most of the rows.
        estimator: A scikit-learn forest to grow the site's own trees with.
        n_jobs: Threads.
        progress: What the method wants back with its next request, even in a new process.
        commons: For work that all sites do alike.
        built: Set by a method whose sites build the model themselves. The site then takes no other.
        sealed_total: The total over all sites, if the last request was a Sealed one.
    """

    name: str
    policy: SitePolicy
    secret: bytes
    schema: Schema
    values: Array
    targets: Array
    y: Any
    weights: Array | None = None
    people: Array | None = None
    guard: GuardedGrower | None = None
    seed: int
    evaluating: Evaluating
    may_dominate: bool = True
    estimator: Any = None
    n_jobs: int | None = 1
    progress: Any = None
    commons: Commons = field(default_factory=Commons)
    built: Forest | None = None
    sealed_total: list[Array] | None = None
    _last_binned: tuple[Bins, Array] | None = None

    def secret_seed(self, purpose: str) -> int:
        """A seed for this `purpose` in this run, which only the site can work out."""
        return derive_seed(purpose, self.seed, self.name, secret=self.secret)

    @cached_property
    def fingerprint(self) -> int:
        """Changes when the rows do."""
        return zlib.crc32(self.values.ravel("K").data, zlib.crc32(self.targets.data))

    @cached_property
    def _usable(self) -> Array:
        return self.schema.task.usable(self.targets)

    @cached_property
    def _places(self) -> Array:
        # Neither a schema nor, where there is a secret, a seed can move the hold-outs.
        parts = () if self.secret else (self.seed, self.name)
        seed = derive_seed("hold-out", *parts, secret=self.secret)
        return stratified_places(self.schema.task.strata(self.y), seed, self.people)

    @property
    def test_rows(self) -> Array:
        """A mask of the rows on which the final model is scored."""
        return np.asarray(self._usable & (self._places < HELD_OUT_SHARE))

    @property
    def ranking_rows(self) -> Array:
        """A mask of the training rows that a method may hold out to score or calibrate trees."""
        return np.asarray(self._usable & (self._places > 1 - HELD_OUT_SHARE))

    @property
    def training_rows(self) -> Array:
        """A mask of the rows that may shape the model."""
        return self._usable & ~self.test_rows if self.evaluating is True else self._usable

    def blocks(self) -> list[Array]:
        """The encoded features in blocks of rows. They are in memory, so there is one."""
        return [self.values]

    def binned(self, bins: Bins) -> Array:
        """The codes of all rows under `bins`. Asking again with the same bins is free."""
        if not self._last_binned or not np.array_equal(self._last_binned[0].edges, bins.edges):
            self._last_binned = bins, bin_rows(bins, self.values, self.n_jobs)
        return self._last_binned[1]

    def _check(self, settings: TreeSettings) -> None:
        settings.check(type(self.schema.task))
        if self.estimator is not None and self.schema.task.n_cells:
            raise Refused(f"its estimator cannot grow trees for {self.schema.task_name}")

    def grow(
        self,
        n_trees: int,
        settings: TreeSettings,
        training: Array,
        *,
        at_random: bool = False,
        leaving: bool = True,
    ) -> Forest:
        """The site's own forest.

        Args:
            n_trees: The forest's size.
            settings: For each tree. A site with an estimator uses that one's instead.
            training: A mask of the rows to grow on.
            at_random: Split on coin flips, not on the targets. Not for a site with an estimator.
            leaving: The trees will be sent, and so count against a guarded site's allowance.
        """
        self._check(settings)
        if self.guard:
            return self.guard.grow(
                n_trees, settings, training, at_random=at_random, leaving=leaving
            )[0]
        weights = training if self.weights is None else training * self.weights
        if np.count_nonzero(weights) < 2:
            raise Refused(TOO_FEW)
        if self.estimator is not None:
            return self._grow_with_estimator(n_trees, training)
        targets = np.where(training, self.targets, 0)
        if at_random:
            targets = np.random.default_rng(self.secret_seed("site")).integers(2, size=len(targets))
        rare = rare_rows(self.schema.task, targets, training)
        bins = find_bins(self.schema, self.values, rare=rare, max_bins=settings.max_bins)
        codes = self.binned(bins)
        wide = widen(bins, codes, self.schema.width)
        trees = grow_trees(
            BinnedRows(self.schema, bins, codes, targets, weights, wide=wide),
            settings,
            range(n_trees),
            self.seed,
            site=self.name,
            secret=self.secret,
            n_jobs=self.n_jobs,
        )
        return Forest.averaging(self.schema, trees, grown_with=settings.storable())

    def grow_and_score(
        self, n_trees: int, settings: TreeSettings, training: Array
    ) -> tuple[Forest, TreeScores | None]:
        """As `grow`, with each tree's scores on the ranking rows. A guarded site noises them."""
        held = self.ranking_rows
        if self.guard:
            self._check(settings)
            return self.guard.grow(n_trees, settings, training, ranking=held)
        forest = self.grow(n_trees, settings, training)
        return forest, forest.score_trees(self.values[held], self.targets[held], self.n_jobs)

    def _grow_with_estimator(self, n_trees: int, training: Array) -> Forest:
        from sklearn.base import clone

        fitted = clone(self.estimator).set_params(
            n_estimators=n_trees, random_state=self.secret_seed("site") % 2**32
        )
        fitted.fit(self.values[training], self.targets[training])
        trees = convert_trees(fitted, getattr(fitted, "classes_", None), self.name)
        settings = TreeSettings.of_estimator(self.estimator)
        return Forest.averaging(self.schema, trees, grown_with=settings.storable())
