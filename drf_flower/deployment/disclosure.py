"""What a site's operator is told before anything leaves."""

from drf_flower.federation.policy import GUARDED_METHODS, LEAST_MASKED_SITES
from drf_flower.federation.site import Site
from drf_flower.methods import METHODS
from drf_flower.privacy.budget import Ledger, Privacy
from drf_flower.report.wording import cell, some
from drf_flower.tasks.task import Task


def disclosure(site: Site, task: type[Task]) -> str:
    """Raises ValueError if the site could not answer a run of this task."""
    policy, own = site.policy, site.table.describe(task)
    lines = [f"Site {site.name} has {len(site.table.table):,} rows. The coordinator can get:"]
    if policy.budget:
        budget = Privacy.of(*policy.budget)
        spent = Ledger(policy.file("ledger.json"), site.name, budget).spent()
        lines += [
            f"- its name, and the results of private runs, up to {budget} in all",
            f"It has spent {spent.rho / budget.rho:.0%} of that budget, counted in zCDP.",
        ]
    else:
        lines += [
            "- its name, its row count and its options for reading the file",
            f"- the column names: {some([column.name for column in own.columns])}",
            *(
                f"- the categories of {column.name}: {some(column.categories)}"
                for column in own.columns
                if column.categories
            ),
            *([f"- the classes: {some(own.classes)}"] if own.classes else []),
            f"- trees, with {policy.leaf_floor} or more rows behind each leaf",
            "- counts of right and wrong predictions on held-out rows",
            "Without a privacy budget, trees still reveal something about the rows.",
        ]
        if own.withheld:
            lines += [
                f"No value of {some(own.withheld)} leaves: they look like identifiers or free "
                "text. --keep-column uses one."
            ]
    if policy.allow:
        lines += [
            f"Warning: you allow {name}. {method.discloses}"
            for name, method in METHODS.items()
            if policy.answers(name) and name not in GUARDED_METHODS
        ]
        lines += [
            "With --plain-sums, it can also tell which of those rows are this site's."
            if policy.plain_sums
            else f"Secure sums, over {LEAST_MASKED_SITES} sites or more, hide only which site "
            "holds each row.",
        ]
    return "\n".join(map(cell, lines))
