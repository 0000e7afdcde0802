"""`drf-flower site`: checks a file against a study, gets approval, and answers the coordinator."""

import importlib
import sys
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from drf_flower import runner
from drf_flower.deployment.consent import check_fingerprint, obtain_approval
from drf_flower.deployment.networked_study import load_networked_study, results_of
from drf_flower.deployment.notices import RUN_IS_OVER, refusal_in
from drf_flower.deployment.terminal import Progress, say
from drf_flower.deployment.warm_up import warm_up
from drf_flower.federation.approval import APPROVE_AGAIN, Approval, Approvals
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.run import log
from drf_flower.federation.site import Site
from drf_flower.flower.supernode import SuperNode
from drf_flower.forest.storage import load_forest
from drf_flower.keys import read_key
from drf_flower.methods import METHODS
from drf_flower.packet import Packet
from drf_flower.report.wording import size
from drf_flower.site_data import read_for_study
from drf_flower.table.reading import Reading


def take_part(
    file: Path,
    study_path: Path,
    key: Path,
    *,
    mapping: Path | None,
    reading: Reading,
    policy: SitePolicy,
    fingerprint: str | None,
    out: Path,
) -> None:
    """Answer the study's steps, and then repeat them on request, until KeyboardInterrupt.

    The KeyboardInterrupt goes on to the caller only if the study is not finished by then.

    Args:
        file: The site's rows. They are read once, so an edit never reaches a run under way.
        study_path: The study.
        key: The site's private key.
        mapping: How the file differs from the study.
        reading: How it was saved.
        policy: The site's own rules.
        fingerprint: The study's, by which the operator approves it without being asked.
        out: The folder for the model and the site's own report.
    """
    study, consortium = load_networked_study(study_path)
    if fingerprint is not None:
        check_fingerprint(study, fingerprint)
    X, y, notes = read_for_study(file, study, mapping, reading)
    for note in notes:
        print(note, file=sys.stderr, flush=True)
    approvals = Approvals(study, key, X, y, policy)
    out.mkdir(parents=True, exist_ok=True)
    with _only_process(approvals):
        approval = obtain_approval(approvals, approved=fingerprint is not None)
        site = Site(
            *(approvals.name, X, y, approvals.policy, METHODS),
            group=study.group,
            approval=approval,
            out=out / "model.drf",
        )
        say(f"Every reply is logged in {approvals.policy.file('replies.jsonl')}")
        participant = _Participant(site, approval, out)
        say("Getting ready. The first time after installing, this can take a minute.")
        importlib.import_module("drf_flower.report.page")  # slow, so not while the others wait
        warm_up(study)
        address, certificate = consortium.address, consortium.certificate
        try:
            with SuperNode(address, certificate, read_key(key), participant.tell) as node:
                node.serve(participant.answer, participant.after_reply)
        except KeyboardInterrupt:
            if not participant.finished:
                raise


def _only_process(approvals: Approvals) -> AbstractContextManager[object]:
    """A lock on this site's part in the study, which ends with the process however that ends."""
    assert approvals.study.consortium
    place = sorted(approvals.study.consortium.sites).index(approvals.name)
    lock = FileLock(approvals.policy.file(f"running-{approvals.study.fingerprint}-{place}.lock"))
    try:
        return lock.acquire(timeout=0)
    except Timeout:
        raise ValueError(f"site {approvals.name} already runs this study on this machine") from None


class _Participant:
    """Has `site` answer under `approval`, tells its operator, and writes its report in `out`."""

    def __init__(self, site: Site, approval: Approval, out: Path) -> None:
        self._site, self._approval, self._out = site, approval, out
        self._progress, self._sent_bytes, self._parting_words = Progress(), 0, ""
        self._has_model = self._coordinator_may_leave = False

    @property
    def finished(self) -> bool:
        """Whether it has the model, from this process or from an earlier one."""
        return self._has_model or (self._approval.ended and (self._out / "model.drf").exists())

    def tell(self, text: str) -> None:
        """Say `text` about the connection, unless the coordinator has rightly left."""
        if not self._coordinator_may_leave:
            say(text)

    def answer(self, request: Packet) -> Packet:
        """The reply to `request`."""
        if request.header == RUN_IS_OVER.header:
            self._approval.end()
            say(f"The run is over, since a site approved anew. {self._how_to_approve()}")
            return RUN_IS_OVER
        reply = self._site.reply(request)
        if refusal := refusal_in(reply):
            self._explain(refusal.reason, refusal.restart)
            return reply
        state = self._site.state
        self._sent_bytes = reply.nbytes + (self._sent_bytes if state.round > 1 else 0)
        if state.round == 1:
            say("The coordinator has begun the study.")
        elif not state.finished:
            self._progress.tell(
                f"Training: answered step {state.round}, {size(self._sent_bytes)} sent so far."
            )
        else:
            if not self._has_model:
                self._report()
            self._has_model = True
            self._parting_words = (
                f"The study is finished, with {size(self._sent_bytes)} sent. You can stop this "
                "site with Ctrl-C. Until then it repeats its answers if it is asked again."
            )
        return reply

    def after_reply(self) -> None:
        """Say that the study is finished, but only once the coordinator has the last reply."""
        if self._parting_words:
            say(self._parting_words)
        self._coordinator_may_leave = bool(self._parting_words)
        self._parting_words = ""

    def _how_to_approve(self) -> str:
        if self._approval.study.privacy:
            return "Its ε is spent: another run needs a new study, such as one with another seed."
        return "To take part in a new run, stop this site, start it again and approve the study."

    def _explain(self, reason: str, restart: bool) -> None:
        if restart:
            say("The study is under way. This site first repeats its earlier steps.")
            return
        advice = "Tell the coordinator, and compare your study's fingerprint with theirs."
        if APPROVE_AGAIN in reason:
            advice = self._how_to_approve()
        say(f"This site refused a request, and sent only this reason: {reason}. {advice}")

    def _report(self) -> None:
        site, study = self._site, self._approval.study
        exact = site.scores and site.scores.exact
        warning = (
            "These scores are exact, and for this site alone. They may describe single people."
        )
        try:
            trained = runner.Trained(
                results=results_of(
                    study, f"The study's forest at {site.name}", [warning] if exact else []
                ),
                forests={study.methods[0]: load_forest(self._out / "model.drf")},
                evaluations={site.name: exact} if exact else {},
            )
            print(f"\n{runner.run(study, lambda _: trained, self._out)}\n", flush=True)
        except Exception:  # the others' study does not depend on this site's report
            log.exception("The model is saved, but the report could not be written.")
