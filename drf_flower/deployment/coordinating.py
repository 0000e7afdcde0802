"""`drf-flower coordinate`: one process serves a study's sites, trains, and writes the folder."""

import ipaddress
import os
import socket
import ssl
from collections import deque
from pathlib import Path

from drf_flower import runner
from drf_flower.certificates import split_address, tls_key_path
from drf_flower.checks import Faults
from drf_flower.deployment.networked_study import load_networked_study, results_of
from drf_flower.deployment.notices import RUN_IS_OVER
from drf_flower.deployment.relay import Attendance, Relay
from drf_flower.deployment.terminal import Progress, say
from drf_flower.federation.approval import APPROVE_AGAIN
from drf_flower.federation.coordinator import Coordinator
from drf_flower.federation.run import Interrupted
from drf_flower.flower.superlink import SuperLink
from drf_flower.keys import parse_public_key
from drf_flower.methods import METHODS
from drf_flower.study import Consortium, Study

_NOTICE_SECONDS = 5  # for the sites to hear that the run is over
_RESUME = "Once that is mended, run this command again: the study goes on from the sites' records."


def coordinate(study_path: Path, out: Path, listen: str | None, timeout: float) -> None:
    """Run the study at `study_path` to its end, or raise ValueError or OSError.

    Args:
        study_path: The coordinator's TLS key lies beside it.
        out: The folder for the model and the report.
        listen: The HOST:PORT to listen on, if it does not follow from the study's address.
        timeout: Seconds, for the sites to connect and for each of their answers.
    """
    study, consortium = load_networked_study(study_path)
    tls, undelivered = _tls_context(study_path, consortium), dict[str, str]()
    keys = {site: parse_public_key(key) for site, key in consortium.sites.items()}

    def carrier(study: Study) -> runner.Trained:
        with (
            _listener(consortium.address, listen) as listener,
            SuperLink(keys, listener, tls) as link,
        ):
            host, port = listener.getsockname()[:2]
            say(f"Study {study.fingerprint}. Listening on {host}, port {port}.")
            say(f"Waiting up to {timeout:g} s for {', '.join(keys)}.")
            coordinator, failures = _train(study, link, list(keys), timeout)
        undelivered.update(failures)
        warnings = [f"Site {site} may not have the model: {why}." for site, why in failures.items()]
        return runner.Trained(
            results=results_of(study, f"Predicting {study.reading.target} across sites", warnings),
            forests=coordinator.forests,
            evaluations=coordinator.evaluations,
        )

    print(f"\n{runner.run(study, carrier, out)}", flush=True)
    if undelivered:
        raise Faults(
            "The model is trained, but not every site has it.", *_lines(undelivered), _RESUME
        )


def _tls_context(study_path: Path, consortium: Consortium) -> ssl.SSLContext:
    path, tls = tls_key_path(study_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        tls.load_cert_chain(path)
    except OSError as error:
        raise ValueError(
            f"cannot read the coordinator's key {path}, which `drf-flower study` wrote beside the "
            f"study: {error}"
        ) from None
    if "".join(consortium.certificate.split()) not in "".join(path.read_text("ascii").split()):
        raise ValueError(f"{path} is the key of another study: sites would not trust it")
    return tls


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rpartition(".")[2] == "localhost"


def listening_address(address: str) -> tuple[str, int]:
    """Where to listen for sites that dial `address`: loopback for loopback, else everywhere."""
    host, port = split_address(address)
    if _is_loopback(host):
        return "127.0.0.1" if host[-1].isalpha() else host, port
    return "::" if ":" in host else "0.0.0.0", port


def _listener(address: str, listen: str | None) -> socket.socket:
    host, port = split_address(listen) if listen else listening_address(address)
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise OSError(f"cannot listen on {host}, port {port}: {cause}") from None


def _lines(failures: dict[str, str]) -> list[str]:
    return [f"Site {site}: {why}." for site, why in sorted(failures.items())]


def _train(
    study: Study, link: SuperLink, sites: list[str], timeout: float
) -> tuple[Coordinator, dict[str, str]]:
    """The finished run, and why any site failed its last step, which delivers the model."""
    attendance = Attendance(link, sites)
    while True:
        coordinator = Coordinator(study, METHODS, deliver=True)
        relay = Relay(link, attendance, sites, timeout)
        try:
            _converse(coordinator, relay)
        except Interrupted:
            if relay.approved_anew and not relay.failures:
                say(f"Site {', '.join(relay.approved_anew)} approved anew: the study starts again.")
                continue
            if not relay.failures:
                raise
        if coordinator.forests:
            anew = dict.fromkeys(relay.approved_anew, "it approved the study anew")
            return coordinator, relay.failures | anew
        advice = _RESUME
        if any(APPROVE_AGAIN in why for why in relay.failures.values()):
            deque(Relay(link, attendance, sites, _NOTICE_SECONDS).exchange(RUN_IS_OVER), 0)
            advice = "Every site must start again and approve anew. Then run this command again."
        raise Faults("The study needs every site.", *_lines(relay.failures), advice)


def _converse(coordinator: Coordinator, relay: Relay) -> None:
    progress, step, planned = Progress(), 0, coordinator.training_rounds
    while coordinator.request:
        step += 1
        if coordinator.forests:
            say("The model is trained, and is on its way to the sites.")
        elif step > 1:
            progress.tell(f"Training: step {step} of at most {max(step, planned)}.")
        coordinator.receive(relay.exchange(coordinator.request))
