"""The `init` and `site` commands. They import Flower and NumPy only once they run."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from typer import Argument, Option

from drf_flower.command_line import with_options
from drf_flower.options import READING, SITE


def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write the app.")],
    host: Annotated[str, Option(help="The name or IP address that sites dial.")] = "localhost",
    port: Annotated[int, Option(help="The port that sites dial.")] = 8443,
    superlink_port: Annotated[int, Option(help="The SuperLink's port, on loopback.")] = 8000,
    sites: Annotated[int, Option(min=1, help="How many sites a run waits for.")] = 2,
) -> None:
    """Write a coordinator's Flower app, certificates and proxy config."""
    from drf_flower.deployment.project import write_project

    print(write_project(folder, host, port, superlink_port, sites))


@with_options(
    [*READING, "task", *SITE],
    required=["target"],
    helps={
        "task": "What to check the target for.",
        "out": "Keep each run's final model in this file.",
        "epsilon": "Answer only private runs, up to this total ε.",
        "delta": "The total δ of that budget; by default 1e-6.",
        "schema": "The public schema, for a budget.",
    },
)
def site(
    file: Annotated[Path, Argument(metavar="FILE", help="This site's rows.")],
    superlink: Annotated[str, Option(metavar="HOST:PORT", help="The coordinator's address.")],
    given: dict[str, Any],
    ca: Annotated[Path | None, Option(help="The coordinator's ca.crt.")] = None,
    key: Annotated[Path | None, Option(help="This site's key, made on first use.")] = None,
) -> None:
    """Take part in a coordinator's runs, running none of its code."""
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")  # read when Flower is imported
    from drf_flower.deployment.disclosure import disclosure
    from drf_flower.deployment.site_app import client_app, open_client, site_name
    from drf_flower.flower.supernode import check_address, run_supernode
    from drf_flower.keys import write_node_keys
    from drf_flower.study import DEFAULT_TASK
    from drf_flower.tasks import find_task

    check_address(superlink)
    task = find_task(given.pop("task", DEFAULT_TASK))
    given["data"] = str(file)
    # Read once: whatever happens to the file, every round sees the same rows.
    client, notes = open_client(given)
    this_site = client.make_site(site_name(given))
    print(*notes, disclosure(this_site, task), sep="\n")
    print(f"Each reply is logged in {this_site.policy.file('replies.jsonl')}", flush=True)
    key = key or this_site.policy.file(f"{quote(this_site.name, safe='')}.key")
    if not key.exists():
        print(
            f"\nMade this site's key, {key}, which stays here.\n"
            f"Send {write_node_keys(key)} to the coordinator.\n"
            "Once it is registered, run this command again."
        )
        return
    logging.getLogger("drf_flower").addHandler(logging.StreamHandler())
    logging.getLogger("drf_flower").setLevel(logging.INFO)
    run_supernode(client_app(lambda _: client), superlink, private_key=key, root_certificates=ca)
