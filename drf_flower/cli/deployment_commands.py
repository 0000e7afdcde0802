"""The `site` and `coordinate` commands. They import Flower and NumPy only once they run."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from drf_flower.checks import require
from drf_flower.command_line import with_options
from drf_flower.options import FILE_OPTIONS, POLICY, take

_INTERRUPTED = 130  # the exit status that shells give to Ctrl-C


@contextmanager
def _long_running() -> Iterator[None]:
    """Set up a command that may run for days, in a service or behind any pipe."""
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # read when Flower is imported
    logging.getLogger("flwr").disabled = True  # it logs every call, in its own terms
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        print("\nStopped before the study's end. The same command resumes it.", file=sys.stderr)
        raise Exit(_INTERRUPTED) from None


@with_options(
    [*FILE_OPTIONS, "leaf_floor"],
    helps={"leaf_floor": "The lowest leaf_floor that this site accepts; by default 5."},
)
def site(
    file: Annotated[Path, Argument(metavar="FILE", help="This site's rows.")],
    study: Annotated[Path, Option(metavar="FILE", help="The study that the sites agreed on.")],
    key: Annotated[Path, Option(metavar="FILE", help="This site's key, from `drf-flower key`.")],
    out: Annotated[Path, Option(metavar="DIR", help="For the model and this site's own report.")],
    given: dict[str, Any],
    mapping: Annotated[
        Path | None, Option(metavar="FILE", help="How this site's file differs from the study.")
    ] = None,
    approve: Annotated[
        str | None, Option(metavar="FINGERPRINT", help="Approve the study without being asked.")
    ] = None,
) -> None:
    """Check a file against a study, approve the study, and take part in it.

    The site dials the coordinator, opens no port, and runs none of the coordinator's code.
    """
    with _long_running():
        from drf_flower.deployment.participating import take_part
        from drf_flower.federation.policy import SitePolicy
        from drf_flower.table.reading import parse_reading

        policy = SitePolicy.guarded(**take(given, POLICY))
        take_part(
            *(file, study, key),
            mapping=mapping,
            reading=parse_reading(**given),
            policy=policy,
            fingerprint=approve,
            out=out.expanduser(),
        )


def coordinate(
    study: Annotated[
        Path, Argument(metavar="STUDY", help="The study, with its TLS key beside it.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="For the model and the report.")],
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Where to listen, if not on the port that sites dial."),
    ] = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="For the sites to connect, and for each answer.")
    ] = 3600,
) -> None:
    """Wait for a study's sites, train with them, and write the model and the report."""
    require(timeout > 0, f"--timeout takes seconds above 0, not {timeout:g}")
    with _long_running():
        from drf_flower.deployment import coordinating

        coordinating.coordinate(study, out, listen, timeout)
