"""What a forest can predict. All that differs by task is here; docs/architecture.md adds one."""

from drf_flower.tasks.classification import Classification
from drf_flower.tasks.regression import Regression
from drf_flower.tasks.survival import Survival
from drf_flower.tasks.task import Task

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification, Regression, Survival)}


def find_task(name: object) -> type[Task]:
    """The task called `name`. Any other name is a ValueError that lists the tasks."""
    if not isinstance(name, str) or name not in TASKS:
        raise ValueError(f"task is {' or '.join(map(repr, TASKS))}, not {name!r}")
    return TASKS[name]
