"""What an estimator's `explain` returns."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from drf_flower.compiled import Array
from drf_flower.forest.explain import Explainer
from drf_flower.forest.model import Forest
from drf_flower.table.columns import as_text
from drf_flower.table.encoding import as_table, encode, in_schema_order
from drf_flower.table.unknown import refuse_unknown_columns


@dataclass(frozen=True, eq=False)
class Explanation:
    """SHAP values, under the names that shap.Explanation has. It stands in where shap is absent.

    Args:
        values: Rows × columns, and × classes for a classifier.
        base_values: The mean output over the background: by row, and by class for a classifier.
        data: The explained rows, in the model's order of columns.
        feature_names: The model's columns.
        output_names: The classes as text, or None.
        scale: What a row's values and its base value add up to.
    """

    values: Array
    base_values: Array
    data: Array
    feature_names: list[str]
    output_names: list[str] | None
    scale: str


def explain_table(
    forest: Forest, X: Any, background: Any, grouping: Collection[str], n_jobs: int | None
) -> Any:
    """An Explanation or, if shap is installed, its class of that name: its plots take no other.

    Args:
        forest: The model.
        X: The rows to explain, as a user gives them.
        background: The rows to compare them with, likewise.
        grouping: The columns by which the training rows were grouped.
        n_jobs: The most threads.
    """
    schema = forest.schema

    def read(rows: Any) -> tuple[Any, Array]:
        table = in_schema_order(schema, as_table(rows), "the model")
        encoded = encode(schema, table)
        refuse_unknown_columns(schema, table, encoded, grouping)
        return table, encoded

    table, encoded = read(X)
    try:
        _, encoded_background = read(background)
    except ValueError as error:
        raise ValueError(f"the background must be a table like X: {error}") from error
    explainer = Explainer(forest, encoded_background)
    outputs = 0 if explainer.width == 1 else slice(None)
    fields: dict[str, Any] = {
        "values": explainer.shap_values(encoded, n_jobs)[:, :, outputs],
        "base_values": np.tile(explainer.base_values, (len(table), 1))[:, outputs],
        "data": np.array(encoded) if schema.all_numbers else np.array(table, dtype=object),
        "feature_names": list(schema.names),
        "output_names": None if explainer.width == 1 else list(map(as_text, schema.classes)),
    }
    try:
        import shap
    except ImportError:
        return Explanation(**fields, scale=explainer.scale)
    explanation = shap.Explanation(**fields)
    explanation.scale = explainer.scale
    return explanation
