"""What `check` says would leave a site that has no study.

The names come from the very Description that the site would send, and the limits from its policy.
"""

from collections.abc import Iterator

from drf_flower.federation.protocol import Description
from drf_flower.federation.site import Site
from drf_flower.report.wording import cell, some
from drf_flower.tasks.task import Task


def _items(site: Site, told: Description) -> Iterator[str]:
    policy = site.policy
    yield f"its name, its row count rounded up to {told.rows:,}, and how it reads the file"
    yield f"the column names: {some([column.name for column in told.columns])}"
    for column in told.columns:
        if column.categories:
            yield f"the categories of {column.name}: {some(column.categories)}"
    if told.classes:
        yield f"the classes: {some(told.classes)}"
    if told.follow_up:
        blurred = f", as means of {told.leaf_floor} or more people" * policy.screens
        yield f"the times of follow-up{blurred}: {some([time for time, _ in told.follow_up])}"
    if not policy.screens:
        yield "any number of trees, whose leaves may be single rows, and exact scores"
        return
    yield (
        f"up to {policy.max_trees:,} distinct trees, with {told.leaf_floor} or more people behind "
        "each leaf and between cuts"
    )
    yield f"noised scores of those trees, and of up to {policy.max_evaluations} models"


def what_leaves(site: Site, task: type[Task]) -> str:
    """In words, for a run of `task`. Raises ValueError if `site` could not answer one."""
    table, told = site.table, site.table.describe(task)
    lines = [f"Site {site.name} has {len(table.table):,} rows. The coordinator can get:"]
    lines += [f"- {item}" for item in _items(site, told)]
    lines.append("Without a privacy budget, trees still reveal something about the rows.")
    if told.withheld:
        lines.append(
            f"No value of {some(told.withheld)} leaves: they look like identifiers or free text. "
            "--keep-column uses one."
        )
    if table.people is not None:
        lines.append(
            f"Rows with the same {site.group or table.found_group} count as one person, "
            f"which makes {table.people.max() + 1:,} people. --group names the column."
        )
    return "\n".join(map(cell, lines))
