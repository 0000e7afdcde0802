"""Whether a site resumes its approval of a study, gets a new one, or may not take part."""

import re
import sys

from drf_flower.deployment.terminal import say
from drf_flower.federation.approval import Approval, Approvals
from drf_flower.federation.disclosure import approval_screen
from drf_flower.methods import METHODS
from drf_flower.study import Study


def check_fingerprint(study: Study, typed: str) -> None:
    """Raise ValueError unless `typed` is the fingerprint of `study`, case and dashes aside."""
    given, expected = (re.sub(r"\W", "", text).upper() for text in (typed, study.fingerprint))
    if given != expected:
        raise ValueError(
            f"--approve gives {typed!r}, which is not this study's fingerprint. Your file may "
            "differ from the one that was agreed: ask for that one"
        )


def obtain_approval(approvals: Approvals, approved: bool) -> Approval:
    """Show what the site of `approvals` would agree to, and return the approval to answer under.

    `approved` says that the operator gave the study's fingerprint. Otherwise a terminal is asked.
    Raises ValueError if there is no approval, and none is given.
    """
    current, asking = approvals.current(), sys.stdin is not None and sys.stdin.isatty()
    print(approval_screen(approvals, METHODS), end="\n\n", flush=True)
    # With ε, a new approval of the same rows would spend the budget again for nothing new.
    if current and (not current.ended or approvals.study.privacy or not (approved or asking)):
        course = "has ended, so the site only repeats its answers" if current.ended else "goes on"
        say(f"This study was approved before, on these rows. Its run {course}.")
        return current
    approvals.check_change()
    if not approved and not asking:
        cause = (
            "the rows have changed since the study was" if approvals.count else "the study is not"
        )
        raise ValueError(
            f"{cause} approved, and nothing was sent. To approve it, run this command on a "
            "terminal, or add --approve with the fingerprint"
        )
    if not approved:
        answer = _ask(can_repeat=current is not None)
        if current and answer == "repeat":
            return current
        if answer not in ("y", "yes"):
            raise ValueError("the study is not approved, and nothing was sent")
    approval = approvals.approve()
    say("The study is approved.")
    return approval


def _ask(can_repeat: bool) -> str:
    question = "Do you approve this study? Type yes or no: "
    if can_repeat:
        question = (
            "The last run of this study has ended. Type yes to approve a new run, repeat to give "
            "the last run's answers again, or no: "
        )
    try:
        return input(question).strip().lower()
    except EOFError:
        return ""
