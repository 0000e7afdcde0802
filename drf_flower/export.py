"""A forest as an ONNX graph. docs/commands.md gives its inputs and outputs.

The graph repeats `predict` in four stages: encode the columns, blank the missing markers, add up
the leaves in one TreeEnsembleRegressor, and turn those totals into probabilities or a mean.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import onnx
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper

from drf_flower.checks import refuse_past
from drf_flower.compiled import Array
from drf_flower.forest.model import Forest
from drf_flower.forest.sparse import starts_of, stretches
from drf_flower.privacy.budget import guarantee_in_words
from drf_flower.schema import Schema
from drf_flower.tasks.regression import Regression

# The newer TreeEnsemble operator gives a leaf one class only, so the older one is used.
_OPSETS = {"": 17, "ai.onnx.ml": 3}
_IR_VERSION = 8  # the file format that goes with those opsets
_MAX_BYTES = 2**31 - 1  # of a protocol buffer
_TOLERANCE = 1e-3  # of rounding, as a share of how much leaves typically differ
_NODE_BYTES, _VOTE_BYTES = 32, 14  # the least that a node and a leaf's entry take in the file


class _Graph:
    """An ONNX graph under construction. Its values are known by names, which it keeps distinct."""

    def __init__(self) -> None:
        self.proto = onnx.GraphProto(name="drf-flower")
        self._taken = {"", "prediction", "probabilities"}

    def _fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def input(self, name: str, kind: int, shape: Sequence[Any]) -> str:
        """Declare an input of this `kind` and `shape`. Returns `name`, changed if it was taken."""
        self.proto.input.append(helper.make_tensor_value_info(self._fresh(name), kind, shape))
        return str(self.proto.input[-1].name)

    def output(self, name: str, value: str, kind: int, shape: Sequence[Any]) -> None:
        """Declare `value` to be the output `name`, of this `kind` and `shape`."""
        self.proto.node.append(helper.make_node("Identity", [value], [name]))
        self.proto.output.append(helper.make_tensor_value_info(name, kind, shape))

    def add(self, operator: str, *inputs: Any, domain: str = "", **attributes: Any) -> str:
        """Add one `operator` of `domain`, with its `attributes`, and return its result's name.

        Each of `inputs` is a value's name, or else a constant.
        """
        names = [item if isinstance(item, str) else self._constant(item) for item in inputs]
        result = self._fresh(f"{operator}:{len(self.proto.node)}")
        self.proto.node.append(helper.make_node(operator, names, [result], domain=domain))
        for name, value in attributes.items():
            if isinstance(value, np.ndarray):  # the helper would check millions of items one by one
                self.proto.node[-1].attribute.add(name=name, type="INTS", ints=value.tolist())
            else:
                self.proto.node[-1].attribute.append(helper.make_attribute(name, value))
        return result

    def _constant(self, value: Any) -> str:
        name = self._fresh(f"constant:{len(self.proto.initializer)}")
        self.proto.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def to_onnx(forest: Forest) -> onnx.ModelProto:
    """`forest` as an ONNX model, with its column names, classes and any ε as metadata."""
    if forest.combiner == "curve":  # its risk, which is the first number in each leaf
        trees = replace(forest.trees, leaves=forest.trees.leaves.first_column())
        forest = Forest.averaging(Schema.of(forest.schema, Regression()), trees, forest.federation)
    graph, schema = _Graph(), forest.schema
    values = _without_markers(graph, _inputs(graph, schema), schema)
    offset = _offset(forest) if forest.combiner == "mean" else 0.0
    totals = graph.add("Cast", _totals(graph, values, forest, offset), to=TensorProto.DOUBLE)
    if forest.combiner == "mean":
        mean = graph.add("Div", graph.add("Squeeze", totals, [1]), float(len(forest.trees)))
        graph.output("prediction", graph.add("Add", mean, offset), TensorProto.DOUBLE, ["rows"])
    else:
        shares = _probabilities(graph, totals, forest)
        classes = np.array(schema.classes)
        labels = graph.add("Gather", classes, graph.add("ArgMax", shares, axis=1, keepdims=0))
        graph.output("prediction", labels, helper.np_dtype_to_tensor_dtype(classes.dtype), ["rows"])
        graph.output("probabilities", shares, TensorProto.DOUBLE, ["rows", schema.width])
    model = helper.make_model(
        graph.proto,
        opset_imports=[helper.make_opsetid(*opset) for opset in _OPSETS.items()],
        ir_version=_IR_VERSION,
        producer_name="drf-flower",
    )
    described: dict[str, Any] = {"columns": schema.names, "classes": schema.classes}
    if (record := forest.federation) and record.epsilon is not None:
        terms = record.epsilon, record.delta or 0.0, record.honest_sites
        described |= zip(("epsilon", "delta", "honest_sites"), terms, strict=True)
        described["guarantee"] = guarantee_in_words(*terms)
    helper.set_model_props(
        model, {k: msgspec.json.encode(v).decode() for k, v in described.items()}
    )
    return model


def _inputs(graph: _Graph, schema: Schema) -> str:
    """The encoded matrix: given whole if it is all numbers, and otherwise column by column."""
    if schema.all_numbers:
        return graph.input("X", TensorProto.DOUBLE, ["rows", len(schema.columns)])
    kinds = {"category": TensorProto.STRING}
    given = [
        graph.input(column.name, kinds.get(column.kind, TensorProto.DOUBLE), ["rows"])
        for column in schema.columns
    ]
    encoded = []
    for column, value in zip(schema.columns, given, strict=True):
        if column.kind == "category":
            # The operator needs at least one key.
            codes: Mapping[str, float] = column.spellings.common_spellings() or {"": np.nan}
            value = graph.add(
                "LabelEncoder",
                value,
                domain="ai.onnx.ml",
                keys_strings=list(codes),
                values_floats=list(map(float, codes.values())),
                default_float=np.nan,
            )
            value = graph.add("Cast", value, to=TensorProto.DOUBLE)
        encoded.append(graph.add("Unsqueeze", value, [1]))
    return graph.add("Concat", *encoded, axis=1)


def _without_markers(graph: _Graph, values: str, schema: Schema) -> str:
    """NaN for each missing marker. Pass i compares every column with its i-th marker, if any."""
    markers = [schema.markers.get(at, []) for at in range(len(schema.columns))]
    for at in range(max(map(len, markers))):
        row = [of_column[at] if at < len(of_column) else np.nan for of_column in markers]
        values = graph.add("Where", graph.add("Equal", values, row), np.nan, values)
    return values


def _offset(forest: Forest) -> float:
    """What to take out of a regression `forest`'s leaves, and add back to their mean.

    ONNX returns the trees' sum in single precision, which has no room for a large common part.
    """
    leaves = np.unique(forest.trees.leaves.dense(1))
    offset, middle = float(np.clip(0, leaves[0], leaves[-1])), np.median(leaves)
    spread = np.median(np.abs(leaves - middle))
    if np.finfo(np.float32).eps * abs(middle - offset) > _TOLERANCE * spread:
        raise ValueError(
            "ONNX returns trees' sums in single precision, which would lose the differences "
            f"between this model's predictions near {middle:g}: subtract that from the target"
        )
    return offset


def _votes(forest: Forest, offset: float) -> tuple[Array, Array, Array]:
    """What the leaves add to the totals: each entry's node, column and amount less `offset`."""
    leaf_votes = forest.leaf_votes(forest.vote_scale, len(forest.trees))
    leaves = np.flatnonzero(forest.trees.nodes <= 0)
    numbers = forest.vote_numbers()[leaves]
    sizes = np.diff(leaf_votes.starts)[numbers]
    entries = stretches(leaf_votes.starts[numbers], sizes)
    if not len(entries):  # every leaf is 0, and the operator needs an entry
        return leaves[:1], np.zeros(1, int), np.zeros(1)
    if forest.has_shares:  # they stay whole numbers, so that ties stay ties
        columns, amounts = leaf_votes.columns, leaf_votes.amounts.astype(np.float64)
    else:
        columns, amounts = forest.trees.leaves.columns, forest.trees.leaves.values - offset
    return np.repeat(leaves, sizes), columns[entries], amounts[entries]


def _totals(graph: _Graph, values: str, forest: Forest, offset: float) -> str:
    """The sum of each row's leaves, each less `offset`. docs/model-format.md has the node codes."""
    trees = forest.trees
    roots, is_split = starts_of(trees.sizes)[:-1], trees.nodes > 0
    tree_of_node = np.repeat(np.arange(len(trees)), trees.sizes)
    places = np.arange(len(trees.nodes)) - roots[tree_of_node]
    splits_before = starts_of(is_split)[:-1]
    # In breadth-first order, a tree's split number k has the children 2k + 1 and 2k + 2.
    left = (2 * (splits_before - splits_before[roots][tree_of_node]) + 1) * is_split
    cuts = np.where(is_split, (trees.nodes - 1) >> 1, -1)  # a leaf takes the 0 that is appended
    voters, columns, amounts = _votes(forest, offset)
    refuse_past(_MAX_BYTES, _NODE_BYTES * len(places) + _VOTE_BYTES * len(voters), "bytes of ONNX")
    if np.abs(amounts).max() * len(trees) > float(np.finfo(np.float32).max):
        raise ValueError("ONNX returns trees' sums in single precision, which these would overflow")
    return graph.add(
        "TreeEnsembleRegressor",
        values,
        domain="ai.onnx.ml",
        n_targets=forest.schema.width,
        nodes_treeids=tree_of_node,
        nodes_nodeids=places,
        nodes_modes=[b"BRANCH_LEQ" if split else b"LEAF" for split in is_split.tolist()],
        nodes_featureids=np.append(trees.cut_features, 0)[cuts],
        nodes_values_as_tensor=numpy_helper.from_array(np.append(trees.cut_thresholds, 0.0)[cuts]),
        nodes_missing_value_tracks_true=((trees.nodes - 1) & 1) * is_split,
        nodes_truenodeids=left,
        nodes_falsenodeids=left + is_split,
        target_treeids=tree_of_node[voters],
        target_nodeids=places[voters],
        target_ids=columns,
        target_weights_as_tensor=numpy_helper.from_array(amounts),
    )


def _probabilities(graph: _Graph, totals: str, forest: Forest) -> str:
    """Class probabilities from the leaves' totals, by the same rules as Forest.combine."""
    if forest.combiner == "softmax":
        scores = graph.add("Div", totals, float(forest.temperature))
        return graph.add("Softmax", graph.add("Add", scores, np.array(forest.bias, float)), axis=1)
    if forest.combiner == "wv":
        unweighted = graph.add("Equal", graph.add("ReduceSum", totals, [1]), 0.0)
        totals = graph.add("Where", unweighted, 1.0, totals)
    return graph.add("Div", totals, graph.add("ReduceSum", totals, [1]))
