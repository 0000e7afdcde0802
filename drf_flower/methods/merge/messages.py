"""The request for a site's own trees, and its reply."""

from drf_flower.federation.protocol import Message, TreeCount
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees
from drf_flower.packet import Floats
from drf_flower.privacy.budget import Amount


class Grow(Message, frozen=True):
    """Asks a site for trees grown on its own rows.

    Args:
        n_trees: How many.
        settings: For each tree.
        hold_out: Keep the ranking rows out of the trees.
        score: Send the trees' scores on those rows.
        weigh: Send their vote weights.
        any_size: A private forest may choose a smaller number of trees.
    """

    n_trees: TreeCount
    settings: TreeSettings
    hold_out: bool = False
    score: bool = False
    weigh: bool = False
    any_size: bool = False


class SiteTrees(Message, frozen=True):
    """A site's reply to Grow.

    Args:
        trees: The trees.
        accuracy: By tree; empty unless scores were asked for.
        weighted_accuracy: The same, weighted by recall.
        grown_with: The settings that the site used, after its floor. Private trees have none.
        guarantee: The ε and δ of private trees.
    """

    trees: Trees
    accuracy: Floats
    weighted_accuracy: Floats
    grown_with: TreeSettings | None = None
    guarantee: tuple[Amount, Amount] | None = None
