"""The outline of the growing trees: all that the coordinator knows of them.

It has each node's size and classes, and no cut. Both halves keep one, and move it on with the same
`descend`, so they agree on which nodes the next sum covers and on how its cells lie. For a site,
`descend` is also the check that a coordinator's decisions are possible at all.

Nodes are numbered as they come: the roots, and then the inside and outside child of each split.
Open nodes wait in a queue, in which those of one tree stay together. A round takes as many whole
trees off its front as fit, which as a rule is all of them.

A sum has one *plane* for each number that a row adds: 1, and then its weight or score. In each
plane a node has classes × slots cells, of the narrowest type that its size allows. Slot 0 holds the
whole node, and each other slot one candidate.
"""

import math
from functools import cached_property
from typing import NamedTuple, Self

import msgspec
import numpy as np

from drf_flower.checks import require, within
from drf_flower.compiled import Array, inlined, kernel, signed
from drf_flower.federation.fixed_point import ROUND_BYTES, Layout
from drf_flower.forest.sparse import starts_of
from drf_flower.methods.joint.messages import DRAW_AGAIN, INSIDE, LEAF, OUTSIDE, Decisions, Plan
from drf_flower.methods.joint.targets import MOST_SCORE, search_bounds
from drf_flower.packet import Ints
from drf_flower.schema import Schema

USUAL_LEVELS = 23  # with the seven other rounds of a run, that makes 30
MOST_LEVELS = 256
MOST_REDRAWS = 2
# After the usual levels, a tree goes on only if this share of its rows is still open. It then goes
# on down to the second share. Chains of one-hot columns need that, and ordinary tables do not.
DEEP_SHARE, _LAST_SHARE = 0.5, 0.02
MOST_SLOTS = 2**18
_MOST_CUTS = 64  # of one feature; a quarter of its bins
_SHORT_SUM_ROWS = 255  # scores lose low bits to fit 16-bit sums up to here, which leaves 8
_ROWS_AT_ONCE = 2**25  # rows × trees, which take 1 to 2 GB once every row has a leaf of its own
_CELL_TYPES = (np.uint8, np.uint16, np.uint32, np.uint64)


def trees_at_once(plan: Plan, schema: Schema) -> int:
    """How many trees of `plan` may grow together, on a table with this `schema`."""
    rows = plan.total_rows * (1 + schema.task.n_cells // 32)  # a leaf sums each cell
    return max(1, _ROWS_AT_ONCE // max(rows, len(schema.columns), schema.width))


class Limits(NamedTuple):
    """A plan as whole numbers."""

    criterion: int
    min_leaf: int
    min_split: int
    min_classes: int  # in a node that is split
    max_depth: int
    n_features: int  # that a node's candidates are spread over
    cuts_per_root: float  # a feature's cuts, over the square root of a node's rows per class
    slots_per_row: int  # small nodes have few ways to be split, and there are very many of them
    most_redraws: int  # of a node in which no candidate is allowed

    @classmethod
    def of(cls, plan: Plan, schema: Schema) -> "Limits":
        """Those of `plan`, on a table with this `schema`."""
        n_columns, counts = len(schema.columns), schema.task.statistic == "counts"
        settings = plan.tree.with_floor(plan.leaf_floor, plan.total_rows)
        rules = settings.rules(plan.total_rows, n_columns)
        # A few random cuts find less in a feature than a full search, so more features make up.
        n_features = rules.max_features + max(min(rules.max_features, 2), rules.max_features // 2)
        # These were tuned on public tables, for the accuracy of pooling at the fewest bytes.
        cuts_per_root, slots_per_row, min_split = 0.35, 2, rules.min_split
        if not counts:
            cuts_per_root, slots_per_row = 1.0 if rules.min_leaf == 1 else 0.88, 1
            # In a large table a few numbers say no more apart than as their mean, and parting them
            # would take most of the nodes.
            min_split = max(min_split, min(plan.total_rows // 1500, 8) * settings.bootstrap)
        # A small table can afford a closer search.
        bulk = max(plan.total_rows, 1) * max(n_features / 100, 1)
        cuts_per_root *= min(max(math.sqrt(12_000 / bulk), 1), 2.5)
        most_redraws = MOST_REDRAWS
        if schema.task.n_cells:
            # Their scores are mostly noise, which more features or another draw would only fit.
            n_features, cuts_per_root, most_redraws = rules.max_features, 1.25 * cuts_per_root, 0
        elif rules.min_leaf > 1:  # fewer cuts are allowed, so more must be tried
            n_features, slots_per_row = 2 * rules.max_features, 2 * slots_per_row
        n_features = min(n_features, n_columns)
        return cls(
            criterion=rules.criterion,
            min_leaf=rules.min_leaf,
            min_split=min_split,
            min_classes=1 + counts,
            max_depth=rules.max_depth,
            n_features=n_features,
            cuts_per_root=cuts_per_root,
            slots_per_row=max(slots_per_row, n_features // 16),
            most_redraws=most_redraws,
        )


@inlined
def cuts_per_feature(limits: Limits, size: int, n_classes: int) -> int:
    """How many random cuts a feature gets under `limits`, in a node of `size` and `n_classes`."""
    return max(2, min(int(limits.cuts_per_root * math.sqrt(size / n_classes)), _MOST_CUTS))


@kernel
def _count_slots(
    limits: Limits, sizes: Array, class_start: Array, nodes: Array, redraws: Array, n_slots: Array
) -> None:
    for at in range(len(nodes)):
        size, n_classes = sizes[nodes[at]], class_start[nodes[at] + 1] - class_start[nodes[at]]
        wanted = limits.n_features * cuts_per_feature(limits, size, n_classes)
        wanted = min(wanted, limits.slots_per_row * size)
        n_slots[at] = 1 + min(wanted << redraws[at], MOST_SLOTS)  # each redraw doubles them


class Cells(NamedTuple):
    """Where some nodes' sums lie in the four vectors, one of each cell type."""

    nodes: Array
    slot_start: Array  # by node, and then the end
    types: Array  # nodes × planes: which vector
    firsts: Array  # nodes × planes: where in it
    shifts: Array  # nodes × planes: how many low bits each addend loses
    lengths: Array  # of the vectors
    most_cells: Array  # one number: the most that any node has in a plane

    @property
    def layout(self) -> Layout:
        """The type and length of each vector."""
        return list(zip(map(np.dtype, _CELL_TYPES), self.lengths.tolist(), strict=True))


@kernel
def _place_cells(sizes: Array, class_start: Array, bounds: Array, cells: Cells) -> None:
    for at in range(len(cells.nodes)):
        node = cells.nodes[at]
        n_slots = cells.slot_start[at + 1] - cells.slot_start[at]
        n_cells = n_slots * (class_start[node + 1] - class_start[node])
        cells.most_cells[0] = max(cells.most_cells[0], n_cells)
        for plane in range(len(bounds)):
            most, shift = signed(sizes[node]) * bounds[plane], 0
            if bounds[plane] == MOST_SCORE and sizes[node] <= _SHORT_SUM_ROWS:
                while most >= 2**16:
                    most, shift = most >> 1, shift + 1
            cells.shifts[at, plane] = shift
            kind = signed(most >= 2**8) + signed(most >= 2**16) + signed(most >= 2**32)
            cells.types[at, plane], cells.firsts[at, plane] = kind, cells.lengths[kind]
            cells.lengths[kind] += n_cells


@inlined
def _convert(vector: Array, first: int, out: Array) -> None:
    cells = vector[first : first + len(out)]
    for slot in range(len(out)):
        out[slot] = cells[slot]


@inlined
def load_cells(sums: tuple[Array, ...], kind: int, first: int, out: Array) -> None:
    """Fill the floats `out` from cell `first` on, in the vector of this `kind`."""
    if kind == 0:
        _convert(sums[0], first, out)
    elif kind == 1:
        _convert(sums[1], first, out)
    elif kind == 2:
        _convert(sums[2], first, out)
    else:
        _convert(sums[3], first, out)


class Queue(NamedTuple):
    """The open nodes."""

    nodes: Ints
    trees: Ints  # counted from the first that grows with them
    depths: Ints
    redraws: Ints


@kernel
def _descend(
    limits: Limits,
    n_trees: int,
    queue: Queue,
    decisions: tuple[Array, Array, Array],
    n_nodes: int,
    sizes: Array,
    class_start: Array,
    classes: Array,
    following: Queue,
) -> int:
    """Append the children to the `n_nodes` nodes, and list what is open in `following`.

    Returns how many are, or -1 if a child's size or classes are impossible.
    """
    picks, child_sizes, sides = decisions
    n_open, n_children, first_side = 0, 0, 0
    for at in range(len(picks)):
        node, tree, depth = queue.nodes[at], queue.trees[at], queue.depths[at]
        if picks[at] == DRAW_AGAIN:
            following.nodes[n_open], following.trees[n_open] = node, tree
            following.depths[n_open], following.redraws[n_open] = depth, queue.redraws[at] + 1
            n_open += 1
        if picks[at] <= LEAF:
            continue
        first, n_classes = class_start[node], class_start[node + 1] - class_start[node]
        unaccounted = signed(sizes[node])
        for side in range(INSIDE, OUTSIDE + 1):
            child, size = n_nodes + n_children, child_sizes[n_children]
            stop = signed(class_start[child])
            for entry in range(n_classes):
                held = sides[first_side + entry]
                if held == 0 and node >= n_trees:
                    return -1
                classes[stop] = classes[first + entry]
                stop += (held & side) != 0
            sizes[child], class_start[child + 1] = size, stop
            n_held = stop - class_start[child]
            if size < limits.min_leaf or not 1 <= n_held <= size:
                return -1
            following.nodes[n_open], following.trees[n_open] = child, tree
            following.depths[n_open], following.redraws[n_open] = depth + 1, 0
            may_split = size >= limits.min_split and n_held >= limits.min_classes
            n_open += may_split and depth + 1 < limits.max_depth
            n_children += 1
            unaccounted -= size
        # A root's size and classes are those of all rows, which only bound those of its sample.
        if unaccounted < 0 or (unaccounted > 0 and node >= n_trees):
            return -1
        first_side += n_classes
    return n_open


def _with_room(array: Array, room: int) -> Array:
    return np.concatenate([array, np.empty(room, array.dtype)])


class Outline(msgspec.Struct, frozen=True, eq=False, dict=True):
    """The trees that grow together.

    Args:
        plan: The run's.
        limits: The plan's.
        bounds: The most that a row adds to each plane.
        first_tree: The number of the first tree in the forest.
        levels: By tree, how many sums it has been in.
        sizes: By node, its rows.
        class_start: By node, where its classes start, and then the end.
        classes: Each node's, ascending. A task without classes has the one class 0.
        parents: By split, the node that it splits.
        queue: The open nodes.
        stopped_rows: The rows in nodes that were still open when their tree ran out of levels.
    """

    plan: Plan
    limits: Limits
    bounds: tuple[int, ...]
    first_tree: int
    levels: Ints
    sizes: Ints
    class_start: Ints
    classes: Ints
    parents: Ints
    queue: Queue
    stopped_rows: int = 0

    @classmethod
    def of_roots(cls, plan: Plan, schema: Schema, trees: range) -> Self:
        """The roots of these `trees` of `plan`, on a table with this `schema`."""
        n_trees, width = len(trees), max(len(schema.classes), 1)
        roots, zeros = np.arange(n_trees, dtype=np.int32), np.zeros(n_trees, np.int32)
        return cls(
            plan,
            Limits.of(plan, schema),
            search_bounds(schema.task, plan.weighted),
            trees.start,
            levels=zeros,
            sizes=np.full(n_trees, plan.total_rows, np.int32),
            class_start=np.arange(n_trees + 1, dtype=np.int32) * width,
            classes=np.tile(np.arange(width, dtype=np.int32), n_trees),
            parents=roots[:0],
            queue=Queue(roots, roots, zeros, zeros),
        )

    @property
    def n_trees(self) -> int:
        """How many trees grow together."""
        return len(self.levels)

    def class_weights(self, schema: Schema, roots: Array) -> Array:
        """The weight of `schema`'s classes in each tree, if they weigh `roots` without it."""
        settings = self.plan.tree
        weights = [
            settings.class_weights(schema.classes, root + (not root.any())) for root in roots
        ]
        require(
            within(np.ravel(weights), 0, 1e100), "class weights must be finite and not negative"
        )
        return np.reshape(weights, roots.shape)

    def cells_of(self, nodes: Array, n_slots: Array, bounds: tuple[int, ...]) -> Cells:
        """The cells of `nodes` with `n_slots` each, in planes that a row adds `bounds` to."""
        shape = len(nodes), len(bounds)
        places = np.empty(shape, np.uint8), np.empty(shape, np.int64), np.empty(shape, np.uint8)
        lengths, most_cells = np.zeros(len(_CELL_TYPES), np.int64), np.zeros(1, np.int64)
        cells = Cells(nodes, starts_of(n_slots), *places, lengths, most_cells)
        _place_cells(self.sizes, self.class_start, np.array(bounds, np.int64), cells)
        return cells

    @cached_property
    def asked(self) -> Cells:
        """The cells of the next open sum, whose nodes are the first in the queue."""
        nodes, trees = self.queue.nodes, self.queue.trees
        n_slots = np.empty(len(nodes), np.int64)
        _count_slots(self.limits, self.sizes, self.class_start, nodes, self.queue.redraws, n_slots)
        cells = self.cells_of(nodes, n_slots, self.bounds)
        n_bytes = int(cells.lengths @ (1 << np.arange(len(_CELL_TYPES))))
        if n_bytes <= ROUND_BYTES:
            return cells
        last = len(nodes) * ROUND_BYTES // n_bytes
        stop = last + int(np.count_nonzero(trees[last:] == trees[last]))
        return self.cells_of(nodes[:stop], n_slots[:stop], self.bounds)

    @cached_property
    def tree_start(self) -> Array:
        """Where each tree's nodes start among those that are asked for, and then the end."""
        trees = self.queue.trees[: len(self.asked.nodes)]
        return np.concatenate([[0], np.flatnonzero(trees[1:] != trees[:-1]) + 1, [len(trees)]])

    @cached_property
    def leaves(self) -> Array:
        """The nodes that are not split."""
        is_leaf = np.ones(len(self.sizes), bool)
        is_leaf[self.parents] = False
        return np.flatnonzero(is_leaf).astype(np.int32)

    def descend(self, decisions: Decisions) -> "Outline":
        """The outline after `decisions` on the nodes asked for, or a ValueError if impossible."""
        picks, asked, n_nodes = decisions.picks, self.asked, len(self.sizes)
        n_asked = len(asked.nodes)
        require(len(picks) == n_asked, "there is not one pick for each node")
        in_range = (picks >= DRAW_AGAIN) & (picks < np.diff(asked.slot_start))
        require(in_range.all(), "a pick is out of range")
        redraws = self.queue.redraws[:n_asked][picks == DRAW_AGAIN]
        require(within(redraws, 0, self.limits.most_redraws - 1), "a node is drawn again too often")
        parents = asked.nodes[picks > LEAF]
        n_sides = (self.class_start[parents + 1] - self.class_start[parents]).sum(dtype=np.int64)
        fits = (len(decisions.sizes), len(decisions.sides)) == (2 * len(parents), n_sides)
        require(fits and within(decisions.sides, 0, INSIDE + OUTSIDE), "the splits are malformed")

        sizes = _with_room(self.sizes, 2 * len(parents))
        class_start = _with_room(self.class_start, 2 * len(parents))
        classes = _with_room(self.classes, 2 * n_sides + 1)
        following = Queue(*np.empty((len(self.queue), 2 * n_asked), np.int32))
        made = picks, decisions.sizes, decisions.sides
        nodes = n_nodes, sizes, class_start, classes
        n_open = _descend(self.limits, self.n_trees, self.queue, made, *nodes, following)
        require(n_open >= 0, "a split is under the floor, or does not add up to its node")

        levels = self.levels.copy()
        levels[self.queue.trees[self.tree_start[:-1]]] += 1
        following, stopped_rows = self._within_levels(
            Queue(*(column[:n_open] for column in following)), levels, sizes
        )
        waiting = (column[n_asked:] for column in self.queue)
        return msgspec.structs.replace(
            self,
            levels=levels,
            sizes=sizes,
            class_start=class_start,
            classes=classes[: class_start[-1]],
            parents=np.concatenate([self.parents, parents]),
            queue=Queue(*map(np.concatenate, zip(waiting, following, strict=True))),
            stopped_rows=self.stopped_rows + stopped_rows,
        )

    def _within_levels(self, queue: Queue, levels: Array, sizes: Array) -> tuple[Queue, int]:
        """The `queue` without the trees that have had their `levels`, and the rows it loses."""
        max_depth = self.plan.tree.max_depth
        if max_depth or levels.max() < USUAL_LEVELS:
            goes_on = levels < (max_depth + MOST_REDRAWS if max_depth else USUAL_LEVELS)
        else:
            open_rows = np.bincount(queue.trees, sizes[queue.nodes], self.n_trees)
            # A tree that has been through this many levels has split its root.
            sampled = np.zeros(self.n_trees)
            splits = np.flatnonzero(self.parents < self.n_trees)
            sampled[self.parents[splits]] = sizes[self.n_trees :].reshape(-1, 2)[splits].sum(axis=1)
            least = np.where(levels == USUAL_LEVELS, DEEP_SHARE, _LAST_SHARE) * sampled
            goes_on = (levels < USUAL_LEVELS) | ((open_rows >= least) & (levels < MOST_LEVELS))
        if goes_on.all():
            return queue, 0
        kept = goes_on[queue.trees]
        stopped_rows = int(sizes[queue.nodes[~kept]].sum(dtype=np.int64))
        return Queue(*(column[kept] for column in queue)), stopped_rows
