"""Which of a site's rows each tree grows on.

Each person joins each tree by a draw of their own, so counts are of distinct people, and those of
two trees cannot be subtracted. A guarded site draws from its secret. Open sites draw from the seed,
by a row's place among all sites' rows, so it does not matter where one site ends and the next
begins. A draw needs only its tree's number: a site can always tell again which trees a row was in.
"""

import math
from functools import cached_property

import numpy as np

from drf_flower.compiled import Array
from drf_flower.methods.joint.carrier import JointRows
from drf_flower.methods.joint.draws import Streams, derive_key
from drf_flower.methods.joint.messages import Plan

# Random cuts make trees differ by themselves, so a sample can be larger than a bootstrap's 0.632.
# A floor makes trees coarser, which more rows make up for. No guarded site gives more than that.
USUAL_SHARE, GUARDED_SHARE = 0.7, 0.8
_DRAWS = 2**32  # how many values a draw can have


def sample_share(plan: Plan) -> float:
    """The chance that a person joins a tree of `plan`."""
    size = plan.tree.max_samples
    if size is None:
        usual = GUARDED_SHARE if plan.leaf_floor > 1 else USUAL_SHARE
        return usual if plan.tree.bootstrap else 1.0
    # As many distinct rows as a bootstrap sample of this size would hold.
    return -math.expm1(-(size / max(plan.total_rows, 1) if isinstance(size, int) else size))


class People:
    """The people behind a site's training rows.

    Args:
        rows: The site's.
        plan: The run's.
        first_row: Where the rows start among all sites' rows, if the site was told.

    Attributes:
        training: A mask of the rows that may shape the model.
    """

    def __init__(self, rows: JointRows, plan: Plan, first_row: int | None) -> None:
        self.training = rows.training_rows & (rows.weights is None or rows.weights > 0)
        self._person, self._share = rows.people, sample_share(plan)
        self._one_row_each = rows.people is not None and (bool(rows.secret) or plan.leaf_floor > 1)
        if rows.secret:
            self._share, first_row = min(self._share, GUARDED_SHARE), None
        self._key = derive_key(rows.secret, "site", rows.seed, first_row is None and rows.name)
        self._first_row = first_row or 0

    def streams(self, purpose: str) -> Streams:
        """The site's own random bits for this `purpose`."""
        return Streams(derive_key(self._key, purpose))

    def _draws(self, streams: Streams, tree: int) -> Array:
        return streams.fill(np.empty(len(self.training), "<u4"), tree, skip=self._first_row)

    def _rows_by_person(self, mask: Array) -> tuple[Array, Array, Array]:
        """The rows in `mask`, person by person, and where each person's start and how many."""
        assert self._person is not None
        rows = np.flatnonzero(mask)
        rows = rows[np.argsort(self._person[rows], kind="stable")]
        _, starts, sizes = np.unique(self._person[rows], return_index=True, return_counts=True)
        return rows, starts, sizes

    @cached_property
    def surveyed(self) -> Array:
        """A mask of the rows that the survey counts: under a floor, one of each person."""
        if not self._one_row_each:
            return self.training
        rows, starts, sizes = self._rows_by_person(self.training)
        draws = self._draws(self.streams("survey"), 0)[rows[starts]]
        mask = np.zeros(len(self.training), bool)
        mask[rows[starts + draws * sizes // _DRAWS]] = True
        return mask

    @property
    def count(self) -> int:
        """How many people a floor counts here."""
        return int(np.count_nonzero(self.surveyed))

    def by_class(self, rows: JointRows) -> Array:
        """How many of them have each class in any of their `rows`."""
        width = max(len(rows.schema.classes), 1)
        channels = rows.schema.task.node_targets(rows.targets).channels[self.training]
        if self._one_row_each:
            assert self._person is not None
            channels = np.unique(self._person[self.training] * width + channels) % width
        return np.bincount(channels, minlength=width)

    def samples(self, trees: range, usable: Array) -> list[Array]:
        """The rows of each of these `trees`, out of the training rows in the mask `usable`."""
        usable, limit = usable & self.training, min(int(self._share * _DRAWS), _DRAWS) - 1
        joining, choosing = self.streams("joining"), self.streams("choosing")
        if self._person is None:
            draws = (self._draws(joining, tree) for tree in trees)
            return [np.flatnonzero(usable & (drawn <= limit)).astype(np.int32) for drawn in draws]
        (rows, starts, sizes), samples = self._rows_by_person(usable), []
        for tree in trees:
            joins = self._draws(joining, tree)[rows[starts]] <= limit
            if self._one_row_each:
                chosen = starts + self._draws(choosing, tree)[rows[starts]] * sizes // _DRAWS
                samples.append(np.sort(rows[chosen[joins]]))
            else:
                samples.append(np.sort(rows[np.repeat(joins, sizes)]))
        return samples
