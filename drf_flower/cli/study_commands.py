"""The commands that prepare a study: `key`, `study` and `fingerprint`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from drf_flower.cli.option_checks import require_target
from drf_flower.command_line import with_options
from drf_flower.options import READING

_TRAINING = (
    *("task", "methods", "random_state", "n_estimators", "n_total_trees", "criterion"),
    *("max_depth", "min_samples_leaf", "voting", "epsilon", "delta", "honest_sites"),
)
_RULES = ("event", "horizon", "group", "declared_classes", "positive", "leaf_floor", "keep_columns")


def key(name: Annotated[str, Argument(metavar="NAME", help="The site's name.")]) -> None:
    """Make a site's key: NAME.key, which stays here, and NAME.key.pub."""
    from drf_flower.keys import write_node_keys

    public_key = write_node_keys(private_key := Path(f"{name}.key"))
    print(f"Wrote {private_key}. Keep it secret: whoever holds it can act as this site.")
    print(f"Wrote {public_key}. Send it to whoever drafts the study.")


@with_options(
    [*READING, *_RULES, *_TRAINING],
    helps={
        "methods": "One of docs/methods.md: by default joint, or private with --epsilon.",
        "random_state": "The same seed gives the same result; by default 0.",
    },
)
def study(
    sample: Annotated[Path, Argument(metavar="SAMPLE", help="A table with the sites' columns.")],
    out: Annotated[Path, Option(metavar="FILE", help="The study file to write.")],
    given: dict[str, Any],
    site: Annotated[
        list[str] | None,
        Option(metavar="NAME=FILE.pub", help="A site and its public key; repeat it for each."),
    ] = None,
    address: Annotated[str, Option(metavar="HOST:PORT", help="Where sites will dial.")] = "",
    accept_few_or_uneven_sites: Annotated[
        bool,
        Option(
            "--accept-few-or-uneven-sites",
            help="Allow two sites, or one with most rows, which then learn of each other's rows.",
        ),
    ] = False,
) -> None:
    """Draft the study that sites agree to, from a sample table.

    Without --site and --address it serves on one machine, in `simulate` and `federate`.
    """
    from drf_flower.certificates import tls_key_path
    from drf_flower.cli.drafting import write_study

    require_target(given)
    drafted, notes = write_study(
        sample, given, site or [], address, accept_few_or_uneven_sites, out
    )
    for note in notes:
        print(note, file=sys.stderr, flush=True)
    if address:
        print(f"Wrote {tls_key_path(out)}, the coordinator's secret. It stays beside the study.")
    print(f"Wrote {out}. Read and edit it, then send it to every site.")
    print(
        f"After an edit, this prints the new value: drf-flower fingerprint {shlex.quote(str(out))}"
    )
    print(f"Fingerprint: {drafted.fingerprint}")


def fingerprint(file: Annotated[Path, Argument(metavar="STUDY", help="A study file.")]) -> None:
    """Check a study file, and print the fingerprint that sites compare."""
    from drf_flower.methods import load_study

    print(f"Fingerprint: {load_study(file).fingerprint}")
