"""A whole method in one file: `prior`, which predicts the pooled class shares for every row."""

import numpy as np

from drf_flower.federation.method import Method
from drf_flower.federation.protocol import Summed
from drf_flower.forest.model import Forest
from drf_flower.forest.sparse import SparseRows
from drf_flower.privacy.sketch import one_leaf


class CountClasses(Summed, frozen=True):
    """Asks for the rows of each class."""


def count_classes(rows, request):
    """The site's half."""
    counts = np.bincount(rows.targets[rows.training_rows], minlength=rows.schema.width)
    return [counts.astype(np.uint32)]


def train(run):
    """The coordinator's half."""
    (counts,) = yield from run.total(CountClasses(), [(np.dtype(np.uint32), run.schema.width)])
    trees = one_leaf().with_leaves(SparseRows.of(counts[None]).shares())
    return {"prior": Forest.averaging(run.schema, trees)}


METHOD = Method(
    name="prior",
    summary="the pooled class shares, whatever the features",
    discloses="The coordinator gets the pooled number of rows in each class.",
    train=train,
    rounds=lambda study: 1,
    answers={CountClasses: count_classes},
)
