"""The `init` and `site` commands. They import Flower and NumPy only once they run."""

import logging
import os
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from typer import Argument, Option

from drf_flower.cli.options import reads_files
from drf_flower.table.reading import Reading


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


@reads_files()
def site(
    file: Annotated[Path, Argument(metavar="FILE", help="This site's rows.")],
    superlink: Annotated[str, Option(metavar="HOST:PORT", help="The coordinator's address.")],
    reading: Reading,
    ca: Annotated[Path | None, Option(help="The coordinator's ca.crt.")] = None,
    name: Annotated[str, Option(help="This site's name in reports; else a pseudonym.")] = "",
    key: Annotated[Path | None, Option(help="This site's key, made on first use.")] = None,
    out: Annotated[Path | None, Option(help="Keep each run's final model in this file.")] = None,
    task: Annotated[str, Option(help="What to check the target for.")] = "classification",
    allow: Annotated[
        list[str] | None,
        Option(
            metavar="refit|joint",
            help="Also answer this method. From its sums the coordinator can rebuild the pooled "
            "rows to bin precision.",
        ),
    ] = None,
    plain_sums: Annotated[
        bool, Option("--plain-sums", help="Send those sums even if they show this site's own rows.")
    ] = False,
    leaf_floor: Annotated[
        int | None, Option(help="The fewest rows behind a leaf, a name or a count.  [default: 5]")
    ] = None,
    keep_column: Annotated[
        list[str] | None, Option(metavar="COL", help="Use a column that looks like an identifier.")
    ] = None,
    epsilon: Annotated[
        float | None, Option(help="Answer only private runs, up to this total ε.")
    ] = None,
    delta: Annotated[float, Option(help="The total δ of that budget.")] = 1e-6,
    schema: Annotated[Path | None, Option(help="The public schema, for a budget.")] = None,
) -> None:
    """Take part in a coordinator's runs, running none of its code."""
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")  # read when Flower is imported
    from drf_flower.deployment.certificates import write_node_keys
    from drf_flower.deployment.disclosure import disclosure
    from drf_flower.deployment.site_app import SiteSettings, client_app
    from drf_flower.flower.supernode import check_address, run_supernode

    check_address(superlink)
    settings = SiteSettings(
        data=str(file),
        name=name,
        out=str(out) if out else None,
        allow=tuple(allow or ()),
        plain_sums=plain_sums,
        leaf_floor=leaf_floor,
        keep_column=tuple(keep_column or ()),
        epsilon=epsilon,
        delta=delta,
        schema=str(schema) if schema else None,
    )
    # Read once: whatever happens to the file, every round sees the same rows.
    client, notes = settings.open(reading)
    own = client.make_site(settings.site_name)
    print(*notes, disclosure(own, task), sep="\n")
    print(f"Each reply is logged in {own.policy.file('replies.jsonl')}", flush=True)
    key = key or own.policy.file(f"{quote(own.name, safe='')}.key")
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
