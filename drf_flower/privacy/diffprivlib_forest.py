"""diffprivlib's private forest, put together from its trees.

Its RandomForestClassifier deals rows to trees by position, and draws each tree's splits and its
noise from one 31-bit seed, which the published splits give away. So we deal and draw for it.
"""

import secrets
from typing import Any

import numpy as np

from drf_flower.compiled import Array
from drf_flower.forest.conversion import convert_tree
from drf_flower.forest.trees import Trees
from drf_flower.privacy.budget import Cost
from drf_flower.privacy.local_forest import MAX_LOCAL_TREES, Account
from drf_flower.privacy.releases import PublicRows, check_limit, check_size, secret_parts
from drf_flower.privacy.sketch import bounds_of
from drf_flower.tasks.task import TreeScores

_DEFAULT_TREES, _DEFAULT_DEPTH = 10, 5  # diffprivlib's own


class _SystemDraws(np.random.RandomState):
    """The draws that diffprivlib's trees make, each straight from the operating system."""

    random: Any = secrets.SystemRandom().random
    uniform: Any = secrets.SystemRandom().uniform
    randint: Any = secrets.SystemRandom().randrange


def require_diffprivlib() -> Any:
    """The diffprivlib package, or an ImportError that names the extra to install."""
    try:
        import diffprivlib
    except ImportError as error:
        raise ImportError(
            'engine="diffprivlib" needs the extra `diffprivlib`, and scikit-learn below 1.9'
        ) from error
    return diffprivlib


def _convert(tree: Any, highs: Array, n_classes: int) -> Trees:
    """It was fitted on values clipped to their bounds, with the lower bound for missing ones."""
    features = np.maximum(tree.feature, 0)  # a leaf's is negative
    thresholds = np.where(tree.threshold < highs[features], tree.threshold, np.inf)
    return convert_tree(tree, thresholds, np.ones(len(features), bool), np.arange(n_classes))


def grow_with_diffprivlib(
    sample: PublicRows, epsilon: float, n_trees: int | None, depth: int | None, account: Account
) -> tuple[Trees, TreeScores]:
    """Trees whose leaves hold a noisy class and no count, so all scores and votes are equal.

    Args:
        sample: The site's rows.
        epsilon: The pure ε that the forest costs.
        n_trees: The number of trees, or None for diffprivlib's default.
        depth: Their depth, or None for diffprivlib's default.
        account: Is charged before any tree is grown.
    """
    library, schema = require_diffprivlib(), sample.schema
    n_trees, depth = n_trees or _DEFAULT_TREES, depth or _DEFAULT_DEPTH
    check_limit(MAX_LOCAL_TREES, n_trees, "trees")
    check_size(n_trees * 2 ** min(depth, 40) * schema.width)
    account.charge(Cost.pure(epsilon))
    lows, highs = np.array([bounds_of(column) for column in schema.columns], float).T
    values = np.where(np.isnan(sample.values), lows, sample.values).clip(lows, highs)
    parts, trees = secret_parts(len(values), n_trees), []
    for part in range(n_trees):
        tree = library.models.DecisionTreeClassifier(
            depth,
            epsilon=epsilon,
            bounds=(lows, highs),
            classes=np.arange(schema.width),
            random_state=_SystemDraws(),
            accountant=library.BudgetAccountant(),
        )
        # Its input check would refuse a part with no rows, and so reveal it.
        tree.fit(values[parts == part], sample.labels[parts == part], check_input=False)
        trees.append(_convert(tree.tree_, highs, schema.width))
    unscored = np.zeros(n_trees)
    return Trees.join(trees), TreeScores(unscored, unscored, np.ones((n_trees, schema.width)))
