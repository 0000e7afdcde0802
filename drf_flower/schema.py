"""What a model takes and predicts: columns, a task and its classes, but never counts."""

from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import msgspec

from drf_flower.checks import refuse_past
from drf_flower.limits import MAX_CLASSES
from drf_flower.table import encoding
from drf_flower.table.columns import Column, Features, Label, as_text, refuse_repeats
from drf_flower.table.labels import positions
from drf_flower.tasks import find_task
from drf_flower.tasks.task import Task


class Schema(Features, frozen=True):
    """The columns, task and classes of a model.

    Args:
        columns: The features, in the order of the encoded matrix.
        classes: The labels, for a task that has any.
        task_name: The key `task` in a file. Where a file has none, the task is classification if
            it lists classes, and otherwise regression.
        positive: The class that figures such as sensitivity are about, if it is named.
        times: For survival, the grid that curves are known on.
        horizon: For survival, the time that a report is about, if it is named.
        named: False for arrays, whose columns match by position.
        reading: The options with which the training files were read, if there were files.
    """

    columns: tuple[Column, ...]
    classes: tuple[Label, ...] = ()
    task_name: str = msgspec.field(default="", name="task")
    positive: Label | None = None
    times: tuple[float, ...] = ()
    horizon: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_past(MAX_CLASSES, len(self.classes), "classes")
        refuse_repeats(map(as_text, self.classes), "class")
        if not self.task_name:
            implied = "classification" if self.classes else "regression"
            msgspec.structs.force_setattr(self, "task_name", implied)
        if self.positive is not None:
            if (at := positions(self.classes, [self.positive])[0]) < 0:
                raise ValueError(f"the positive class {self.positive!r} is not among the classes")
            msgspec.structs.force_setattr(self, "positive", self.classes[at])
        self.task.check()

    @classmethod
    def of(cls, features: Features, task: Task) -> Self:
        """The schema of a model that does `task` from `features`."""
        return cls(
            features.columns,
            task.classes,
            task.name,
            task.positive,
            task.times,
            task.horizon,
            named=features.named,
            reading=features.reading,
        )

    @cached_property
    def task(self) -> Task:
        """The task, which knows the classes."""
        return find_task(self.task_name)(self.classes, self.positive, self.times, self.horizon)

    @cached_property
    def width(self) -> int:
        """How many numbers a leaf holds."""
        return self.task.width

    @classmethod
    def infer(cls, X: Any, y: Any, task: str = "classification") -> Self:
        """Read a schema off a table. Its bounds are values of single rows: use public rows.

        Args:
            X: An array or a DataFrame.
            y: The targets, from which the classes are read.
            task: The name of the task.
        """
        table = encoding.as_table(X)
        features = encoding.describe_features(table)
        values = encoding.encode(features, table)
        columns = tuple(map(encoding.with_bounds, features.columns, values.T))
        return cls.of(Features(columns=columns, named=features.named), find_task(task).of(y))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the schema to `path`, as JSON that people can edit."""
        Path(path).write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read the schema at `path`. A file that holds none is a ValueError."""
        try:
            return msgspec.json.decode(Path(path).read_text("utf-8-sig"), type=cls)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not a valid schema: {error}") from None
