"""A guarded site's own trees. They follow from its rows, its secret and a few settings.

The rows and settings make a *recipe*, whose keyed hash seeds every draw. So the same request gives
the same trees, a larger forest repeats a smaller one's, and any other request gets samples that
have nothing to do with these: no two trees can be subtracted.
"""

import functools
import hashlib
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from drf_flower.compiled import Array
from drf_flower.federation.allowance import Allowance
from drf_flower.federation.noised_tree_scores import noised_tree_scores
from drf_flower.federation.people import count_people, one_row_each
from drf_flower.federation.protocol import Refused
from drf_flower.federation.renaming import Renaming
from drf_flower.federation.round_cuts import round_cuts
from drf_flower.forest.binning import EDGES_PER_LANE, Bins, bin_rows, empty_bins
from drf_flower.forest.conversion import convert_trees
from drf_flower.forest.growth import BinnedRows, feature_order, grow_trees
from drf_flower.forest.model import Forest
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees
from drf_flower.schema import Schema
from drf_flower.seeds import derive_seed
from drf_flower.table.columns import Features, as_text
from drf_flower.tasks.task import TreeScores
from drf_flower.threads import count_threads, in_order

TOO_FEW = "it has too few rows to grow a tree"
# An estimator's parameters that shape none of its trees, since the site sets or ignores them.
_NOT_IN_RECIPE = ("n_estimators", "n_jobs", "random_state", "verbose")


class _Targets(NamedTuple):
    """Targets as the site's trees see them."""

    values: Array
    usable: Array  # a mask of the rows that are of a class that trains
    classes: Array  # the agreed index of each class that trains, or of each number in a leaf


def _guarded_settings(settings: TreeSettings) -> TreeSettings:
    """`settings` without those by which a request could choose a tree's rows."""
    if isinstance(settings.class_weight, tuple):
        raise Refused('it takes no weight for each class, only class_weight="balanced"')
    # "balanced" would draw every row of a small class into every tree.
    weights = "balanced_subsample" if settings.balanced else None
    return replace(settings, bootstrap=True, max_samples=None, max_bins=None, class_weight=weights)


def _resolved(settings: TreeSettings, n_people: int, n_features: int) -> TreeSettings:
    """One spelling for all `settings` that mean the same on such a table."""
    rules = settings.rules(n_people, n_features)
    return replace(
        settings,
        max_depth=min(rules.max_depth, n_people),
        max_features=rules.max_features,
        min_samples_split=rules.min_split,
        min_samples_leaf=rules.min_leaf,
    )


def _round_leaves(trees: Trees, spread: float) -> Trees:
    """Exact means of overlapping samples could be solved for their rows."""
    decimals = 1 - math.floor(math.log10(spread or 1.0))  # a tenth of the spread, or finer
    return replace(trees, leaves=replace(trees.leaves, values=trees.leaves.values.round(decimals)))


@dataclass(eq=False, kw_only=True)
class GuardedGrower:
    """Grows the trees of one guarded site for one agreed schema.

    Args:
        site: The site's name.
        floor: The fewest people behind a leaf, a class, or a stretch between cuts.
        secret: The site's.
        features: Its own columns and categories.
        values: Its rows, encoded by those.
        people: Each row's person, numbered from 0; None if each row is a person.
        renaming: From `features` to `schema`.
        schema: The agreed one.
        targets: Encoded by `schema`.
        allowance: What the site may still give out.
        in_study: The operator approved these very trees, so they need no allowance.
        estimator: A scikit-learn forest to grow with.
        n_jobs: Threads.
    """

    site: str
    floor: int
    secret: bytes = field(repr=False)
    features: Features
    values: Array
    people: Array | None
    renaming: Renaming
    schema: Schema
    targets: Array
    allowance: Allowance
    in_study: bool
    estimator: Any
    n_jobs: int | None

    @property
    def row_seed(self) -> int:
        """Draws the row that stands for each person, the same in every run."""
        return derive_seed("person's row", secret=self.secret)

    def one_row_each(self, rows: Array) -> Array:
        """The mask `rows` with one row of each person."""
        return one_row_each(self.people, rows, self.row_seed)

    def common_classes(self, rows: Array) -> Array:
        """The agreed index of each class that the floor's number of people hold among `rows`."""
        codes = np.where(rows, self.targets, -1)
        return np.flatnonzero(count_people(codes, self.people, self.schema.width) >= self.floor)

    def digest(self, *parts: Array | bytes) -> str:
        """A hash of the rows' people and these `parts`, under the site's secret."""
        state = hashlib.blake2b(key=hashlib.sha256(self.secret).digest(), digest_size=16)
        for part in (*parts, b"" if self.people is None else self.people):
            state.update(part if isinstance(part, bytes) else np.ascontiguousarray(part).data)
        return state.hexdigest()

    @functools.cached_property
    def _columns(self) -> Schema:
        """The columns that trees may use. Its task is a stand-in."""
        if not self.renaming.columns:
            raise Refused("it can use none of the schema's columns")
        return Schema(self.renaming.columns, named=self.features.named)

    @functools.cached_property
    def _values(self) -> Array:
        return self.renaming.select(self.values)

    @functools.cached_property
    def _bins(self) -> Bins:
        """From all people, so that no hold-out moves a cut."""
        bins = empty_bins(self._columns)
        counted = self.one_row_each(np.ones(len(self.values), bool))
        for at, column in enumerate(self._values.T):
            lanes = bins.edges[bins.lane_start[at] : bins.lane_start[at + 1]]
            cuts = round_cuts(column[counted], self.floor, len(lanes) * EDGES_PER_LANE)
            lanes[np.divmod(np.arange(len(cuts)), EDGES_PER_LANE)] = cuts
        return bins

    @functools.cached_property
    def _codes(self) -> Array:
        return bin_rows(self._bins, self._values, self.n_jobs)

    def _guarded_targets(self, training: Array) -> _Targets:
        if self.schema.task.statistic == "counts":
            common = self.common_classes(training).tolist()
            common.sort(key=lambda at: as_text(self.schema.classes[at]))
            local = np.full(self.schema.width + 1, -1, np.int32)
            local[common] = np.arange(len(common))
            codes = local[self.targets]
            return _Targets(np.maximum(codes, 0), codes >= 0, np.array(common))
        # A request for regression could otherwise make an extreme target of a rare class.
        counted = self.one_row_each(training)
        if np.count_nonzero(counted) < 2 * self.floor:
            raise Refused(TOO_FEW)
        blurred = self.schema.task.blurred(self.targets, counted, self.floor)
        return _Targets(blurred, np.ones(len(blurred), bool), np.arange(self.schema.width))

    def grow(
        self,
        n_trees: int,
        settings: TreeSettings,
        training: Array,
        *,
        at_random: bool = False,
        ranking: Array | None = None,
        leaving: bool = True,
    ) -> tuple[Forest, TreeScores | None]:
        """The forest under the agreed schema, and its trees' noised scores if there is a `ranking`.

        Args:
            n_trees: The forest's size.
            settings: For each tree. A site with an estimator uses that one's instead.
            training: A mask of the rows to grow on.
            at_random: Split on coin flips, not on the targets.
            ranking: A mask of the rows to score the trees on.
            leaving: The trees will be sent, and so count against the allowance.
        """
        targets, task = self._guarded_targets(training), self.schema.task
        if at_random:
            rng = np.random.default_rng(derive_seed("coins", secret=self.secret))
            targets = _Targets(rng.integers(2, size=len(training)), targets.usable, np.arange(2))
        training = training & targets.usable
        n_people = int(np.count_nonzero(self.one_row_each(training)))
        if n_people < 2 * self.floor:
            raise Refused(TOO_FEW)
        if self.estimator is None:
            used = _guarded_settings(settings).with_floor(self.floor, n_people)
            settings = _resolved(used, n_people, len(self._columns.columns))
            terms = repr(settings) + "".join(map(" {}".format, task.times))
        else:
            used = TreeSettings.of_estimator(self.estimator).with_floor(self.floor, n_people)
            settings = used = replace(used, bootstrap=True)
            given = self.estimator.get_params().items()
            terms = repr((type(self.estimator), [p for p in given if p[0] not in _NOT_IN_RECIPE]))
        lanes = np.argsort(np.argsort(feature_order(self._columns))[self._bins.lane_features])
        recipe = self.digest(terms.encode(), self._codes[lanes], targets.values, training)
        if leaving and not self.in_study:
            self.allowance.take_trees(recipe, n_trees)
        labels = tuple(range(len(targets.classes)))[: len(task.classes)]
        local = Schema.of(self._columns, replace(task, classes=labels, positive=None))
        table = BinnedRows(local, self._bins, self._codes, targets.values, training)
        trees = self._grow_all(table, settings, n_trees, recipe)
        if task.statistic == "sums" and not task.n_cells:
            trees = _round_leaves(trees, float(targets.values[training].std()))
        scores = None
        if ranking is not None:
            held = self.one_row_each(ranking & targets.usable)
            seed = derive_seed(
                "tree scores", self.digest(recipe.encode(), held), secret=self.secret
            )
            scored = Forest.averaging(local, trees), self._values[held], targets.values[held]
            scores = noised_tree_scores(*scored, seed, self.n_jobs)
            weights = np.zeros((n_trees, self.schema.width))
            weights[:, targets.classes.astype(np.intp)] = scores.vote_weights
            scores = scores._replace(vote_weights=weights)
        trees = self.renaming.of_trees(trees, targets.classes, self.site)
        return Forest.averaging(self.schema, trees, grown_with=used.storable()), scores

    def _grow_all(
        self, table: BinnedRows, settings: TreeSettings, n_trees: int, recipe: str
    ) -> Trees:
        grow = self._grow_with_estimator if self.estimator is not None else self._grow_with_kernels
        seed = derive_seed("trees", recipe, secret=self.secret)
        if self.people is None:
            return grow(table, settings, range(n_trees), seed, self.n_jobs)

        def grow_one(index: int) -> Trees:
            assert table.weights is not None
            rows = one_row_each(
                self.people, table.weights, derive_seed("person's row", seed, index)
            )
            return grow(table._replace(weights=rows), settings, range(index, index + 1), seed, 1)

        calls = (functools.partial(grow_one, index) for index in range(n_trees))
        return Trees.join(list(in_order(calls, count_threads(self.n_jobs))))

    def _grow_with_kernels(
        self,
        table: BinnedRows,
        settings: TreeSettings,
        indices: range,
        seed: int,
        n_jobs: int | None,
    ) -> Trees:
        return grow_trees(
            table, settings, indices, seed, secret=self.secret, leaf_floor=self.floor, n_jobs=n_jobs
        )

    @functools.cached_property
    def _cuts(self) -> list[Array]:
        lanes = np.split(self._bins.edges, self._bins.lane_start[1:-1])
        return [edges[np.isfinite(edges)] for edges in lanes]

    @functools.cached_property
    def _ranks(self) -> Array:
        """How many cuts lie below each value. An estimator sees only these."""
        ranks = np.column_stack(list(map(np.searchsorted, self._cuts, self._values.T)))
        return np.where(np.isnan(self._values), np.nan, ranks).astype(np.float32)

    def _grow_with_estimator(
        self,
        table: BinnedRows,
        settings: TreeSettings,
        indices: range,
        seed: int,
        n_jobs: int | None,
    ) -> Trees:
        from sklearn.base import clone

        fitted = clone(self.estimator).set_params(
            n_estimators=len(indices),
            min_samples_leaf=settings.min_samples_leaf,
            bootstrap=True,
            random_state=derive_seed(seed, indices.start) % 2**32,
        )
        fitted.fit(self._ranks[table.weights], table.targets[table.weights])
        if min(tree.tree_.n_node_samples[0] for tree in fitted) < self.floor:
            raise Refused(TOO_FEW)
        trees = convert_trees(fitted, getattr(fitted, "classes_", None))
        thresholds = trees.cut_thresholds.copy()
        for feature, cuts in enumerate(self._cuts):
            on_it = trees.cut_features == feature
            below = np.minimum(thresholds[on_it], len(cuts)).astype(np.intp)
            thresholds[on_it] = np.append(cuts, np.inf)[below]
        parts = trees.cut_features, thresholds, trees.leaves, trees.importances
        return Trees.of(trees.sizes, trees.nodes, *parts)
