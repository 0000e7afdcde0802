"""The columns that `predict --explain` adds: each row's strongest SHAP values, by name."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from drf_flower.compiled import Array
from drf_flower.forest.explain import Explainer
from drf_flower.forest.model import Forest
from drf_flower.table.columns import as_text

_BACKGROUND_ROWS = 100  # the usual size for SHAP values, and one batch of the kernel
_FEWEST_ROWS = 10  # fewer say more about each other than about the model
_DIGITS = 6  # significant ones, in a contribution
# What one of two classes has over the other, where that is not just twice its own value.
_LEADS = {"weighted vote": "lead in weighted votes", "centred log probability": "log odds"}


def _sample(blocks: Iterable[Array], n_columns: int) -> tuple[Array, int]:
    """A seeded sample of the rows, which does not depend on the blocks, and the number of rows."""
    rng, n_rows = np.random.default_rng(0), 0
    sample, tickets = np.empty((0, n_columns)), np.empty(0)
    for block in blocks:
        tickets = np.append(tickets, rng.random(len(block)))
        lowest = np.argsort(tickets)[:_BACKGROUND_ROWS]
        sample, tickets = np.vstack([sample, block])[lowest], tickets[lowest]
        n_rows += len(block)
    return sample, n_rows


class Reasons:
    """Finds the columns that did most for or against each row's prediction.

    Args:
        forest: The model.
        n_reasons: How many each row gets, at most.
        path: The file to predict.
        background: The file of rows to compare with, if it is another.
        read: Yields a file's rows as encoded blocks.

    Attributes:
        header: The names of the added columns.
        note: Tells the user what the contributions mean.
    """

    def __init__(
        self,
        forest: Forest,
        n_reasons: int,
        path: Path,
        background: Path | None,
        read: Callable[[Path], Iterable[Array]],
    ) -> None:
        schema = forest.schema
        sample, n_rows = _sample(read(background or path), len(schema.columns))
        alike = np.array_equal(sample[1:], sample[:-1], equal_nan=True)
        if background is None and (n_rows < _FEWEST_ROWS or alike):
            raise ValueError(
                f"--explain compares each row with others, and {path} has too few that differ: "
                f"pass --background FILE, with typical rows such as those of training"
            )
        self._explainer = Explainer(forest, sample)
        self._n_reasons = min(n_reasons, len(schema.columns))
        self.header = [
            f"reason_{rank}{suffix}"
            for rank in range(1, self._n_reasons + 1)
            for suffix in ("", "_value", "_contribution")
        ]
        scale, width = self._explainer.scale, self._explainer.width
        self._positive: int | None = getattr(schema.task, "positive_index", 0)
        if width > 1 and self._positive is not None:
            scale = _LEADS.get(scale, scale) if width == 2 else scale
            scale += f" of {as_text(schema.classes[self._positive])!r}"
        elif width > 1:
            scale += " of the predicted class"
        rows = f"a sample of {len(sample)} of the" if len(sample) < n_rows else "the"
        self.note = (
            f"Contributions are to the {scale}, against {rows} {n_rows:,} "
            f"row{'s' * (n_rows > 1)} of {background or path}."
        )

    def _contributions(self, values: Array, outputs: Array) -> Array:
        """Rows × columns."""
        shap_values = self._explainer.shap_values(values, n_jobs=-1)
        if (at := self._positive) is None:
            return np.asarray(shap_values[np.arange(len(values)), :, outputs.argmax(axis=1)])
        if self._explainer.width == 2 and self._explainer.scale in _LEADS:
            return np.asarray(shap_values[:, :, at] - shap_values[:, :, 1 - at])
        return shap_values[:, :, at]

    @property
    def block_rows(self) -> int:
        """How many rows to pass to `columns` at a time, to keep memory small."""
        return self._explainer.block_rows

    def columns(self, values: Array, outputs: Array, names: Any, cells: Sequence[Any]) -> list[Any]:
        """The columns of `header` for some rows. They are empty where no more columns count.

        Args:
            values: The encoded rows.
            outputs: The forest's outputs for them.
            names: The name to show for each of the model's columns, as an Arrow array.
            cells: For each of the model's columns, the rows' text, as a chunked Arrow array.
        """
        contributions, rows = self._contributions(values, outputs), np.arange(len(values))
        strongest = np.argsort(-np.abs(contributions), axis=1, kind="stable")[:, : self._n_reasons]
        texts = pa.chunked_array([part for column in cells for part in column.chunks], pa.string())
        # Gains and losses that cancel leave rounding errors, which are no reasons.
        negligible = 1e-12 * np.abs(contributions).max(axis=1)
        columns = []
        for chosen in strongest.T:
            amounts = contributions[rows, chosen]
            empty = np.abs(amounts) <= negligible
            rounded = pa.array(np.char.mod(f"%.{_DIGITS}g", amounts), mask=empty)
            columns += [
                names.take(pa.array(chosen, mask=empty)),
                texts.take(pa.array(chosen * len(values) + rows, mask=empty)),
                pc.cast(rounded, pa.float64()),
            ]
        return columns
