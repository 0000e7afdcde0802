"""What is known of each node of the released trees: from the model alone, or with the record."""

from functools import cache

import numpy as np
from scipy import sparse
from sklearn.isotonic import IsotonicRegression

from benchmarks.privacy.recording import guarded_sites, record
from drf_flower.forest.sparse import starts_of
from drf_flower.methods.joint.sampling import GUARDED_SHARE
from drf_flower.methods.joint.splitter import decide

_UNKNOWN = 1e9  # a variance


class ModelView:
    """The nodes of `forest`, whose leaves have at least `floor` rows.

    Attributes:
        values: A leaf's mean, or share of class 1.
        sizes: A guess at a leaf's rows. A share such as 2/7 gives that away.
        size_variances: How far off that guess may be.
    """

    def __init__(self, forest, floor=5):
        self.forest, codes = forest, forest.trees.nodes
        self.roots, splits = starts_of(forest.trees.sizes)[:-1], np.flatnonzero(codes > 0)
        trees = np.repeat(np.arange(len(self.roots)), forest.trees.sizes)
        self.lefts = np.full(len(codes), -1)
        self.lefts[splits] = 2 * np.arange(len(splits)) + trees[splits] + 1
        self.parents = np.arange(len(codes))
        self.parents[self.lefts[splits]] = self.parents[self.lefts[splits] + 1] = splits
        self.values = (codes == -2).astype(np.float64)
        self.values[codes == 0] = forest.trees.leaves.dense(forest.schema.width)[:, -1]
        self.depths = np.zeros(len(codes))
        level = self.roots
        while len(level := self.lefts[level][self.lefts[level] >= 0]):
            level = np.append(level, level + 1)
            self.depths[level] = self.depths[self.parents[level]] + 1
        # A leaf that could have been split as a rule was, so it has under twice the floor.
        self.sizes, self.size_variances = np.full((2, len(codes)), [[1.35 * floor], [2.0]])
        if forest.has_shares:
            self.size_variances[:] = _UNKNOWN
            for size in range(6 * floor, floor - 1, -1):
                counts = self.values * size
                fits = (codes == 0) & (abs(counts - counts.round()) < 1e-4)
                self.sizes[fits], self.size_variances[fits] = size, 1.0

    def leaves_of(self, X):
        """The leaf of each row of `X`, as trees × rows."""
        return np.hstack([leaves for _, leaves in self.forest.reached(np.ascontiguousarray(X))])

    def incidence(self, X):
        """A sparse matrix of nodes × rows of `X`, with 1 where a row ends in a leaf."""
        leaves = self.leaves_of(X)
        places = leaves.ravel(), np.tile(np.arange(len(X)), len(leaves))
        return sparse.csr_array((np.ones(leaves.size), places), (len(self.values), len(X)))

    def solve_membership(self, X, y, prior=0.5):
        """How much each row of `X` and `y` must have taken part, for all leaves to be as they are.

        A leaf gives two equations: its members' residuals add up to 0, and their number to its
        size. Both hold but for the trees' sampling. This is their least-squares solution, where
        each row takes part with the `prior` chance.
        """
        reach = self.incidence(X)
        residuals = reach.copy()
        residuals.data = y[reach.indices] - np.repeat(self.values, np.diff(reach.indptr))
        equations = GUARDED_SHARE * sparse.vstack([residuals, reach]).tocsr()
        variances = (equations * equations).sum(axis=1) * prior * (1 / GUARDED_SHARE - 1)
        variances += np.append(np.full(len(self.values), y.var() / 100), self.size_variances + 0.01)
        weighted = equations.T.multiply(1 / variances).tocsr()
        gaps = np.append(np.zeros(len(self.values)), self.sizes) - prior * equations.sum(axis=1)
        normal = (weighted @ equations).toarray() + np.eye(len(y)) / (prior * (1 - prior))
        return prior + np.linalg.solve(normal, weighted @ gaps)


class RecordView(ModelView):
    """The nodes of the forest in `record`, with what the coordinator saw of each.

    `X` is a list of people that shows which columns can have missing values.

    Attributes:
        sizes: Every node's rows, exactly.
        means: Every node's mean amount.
        lone_nodes: The nodes in which a candidate set one row apart.
        lone_amounts: That row's amount.
    """

    def __init__(self, record, X):
        super().__init__(record.forest)
        in_outline, is_leaf = self._line_up(record, np.isnan(X).any(axis=0)), self.lefts < 0
        self.sizes, self.size_variances = record.sizes[in_outline], np.zeros(len(in_outline))
        self.means = record.amounts[in_outline] / self.sizes
        self.lone_nodes = np.argsort(in_outline)[record.lone_nodes]
        self.lone_amounts = record.lone_amounts
        self._scores = IsotonicRegression(out_of_bounds="clip")
        self._scores.fit(self.values[is_leaf], self.means[is_leaf])

    def amounts_of(self, y):
        """What the targets `y` would add to a sum, but for noise. The leaves show the scale."""
        return self._scores.predict(y)

    def _line_up(self, record, may_miss):
        """The outline's node for each of the model's.

        Which child is the left one is secret, but the subtrees' shapes and leaves tell. So does
        the side that missing values take, which is the larger one unless the column `may_miss`.
        """
        outline, means = record.outline, record.amounts / record.sizes
        insides = np.full(len(means), -1)
        insides[outline.parents] = outline.n_trees + 2 * np.arange(len(outline.parents))
        # Scores rise with targets, so leaves of equal rank have about equal values.
        ranked = np.sort(means[insides < 0]), np.sort(self.values[self.lefts < 0])
        seen, values = np.interp(means, *ranked).tolist(), self.values.tolist()
        insides, lefts = insides.tolist(), self.lefts.tolist()
        cuts, missing_left = np.divmod(self.forest.trees.nodes.clip(1) - 1, 2)
        left_larger = np.where(may_miss[self.forest.trees.cut_features[cuts]], -1, missing_left)
        left_larger, sizes, shapes = left_larger.tolist(), record.sizes.tolist(), {}
        seen_shapes, model_shapes = _shapes(insides, shapes), _shapes(lefts, shapes)

        def match(node, other):
            if model_shapes[node] != seen_shapes[other]:
                return np.inf, []
            if lefts[node] < 0:
                return (values[node] - seen[other]) ** 2, [(node, other)]
            ways, inside = [(np.inf, [])], insides[other]
            for as_left, as_right in ((inside, inside + 1), (inside + 1, inside)):
                if left_larger[node] not in (-1, sizes[as_left] > sizes[as_right]):
                    continue
                left, right = match(lefts[node], as_left), match(lefts[node] + 1, as_right)
                ways.append((left[0] + right[0], [(node, other), *left[1], *right[1]]))
            return min(ways)

        pairs = [pair for tree, root in enumerate(self.roots) for pair in match(root, tree)[1]]
        return np.array(sorted(pairs))[:, 1]


def _shapes(first_children, shapes):
    """By node, a number in `shapes` that is the same for subtrees that mirroring makes alike."""
    numbers = [-1] * len(first_children)
    for node, child in reversed(list(enumerate(first_children))):
        if child >= 0:
            below = tuple(sorted(numbers[child : child + 2]))
            numbers[node] = shapes.setdefault(below, len(shapes))
    return numbers


@cache
def views_of(cohort, run, n_trees, choose=decide):
    """Both views of this `run` of `cohort`, with `n_trees` trees whose winners `choose` picks."""
    sites = guarded_sites(cohort.tables(cohort.members(run)), run)
    recorded = record(sites, cohort.task, n_trees, choose)
    return ModelView(recorded.forest), RecordView(recorded, cohort.X)
