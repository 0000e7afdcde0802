"""What both commands take from the study file."""

from collections.abc import Sequence
from pathlib import Path

from drf_flower.methods import load_study
from drf_flower.report.results import Results
from drf_flower.study import Consortium, Study


def load_networked_study(path: Path) -> tuple[Study, Consortium]:
    """The study at `path`, which must say who takes part and where they meet."""
    study = load_study(path)
    if not (study.consortium and study.consortium.address and study.consortium.certificate):
        raise ValueError(
            f"{path} lacks the sites, or the coordinator's address and certificate: draft it with "
            "`drf-flower study --site NAME=FILE.pub --address HOST:PORT`"
        )
    return study, study.consortium


def results_of(study: Study, title: str, warnings: Sequence[str] = ()) -> Results:
    """The start of a report on `study`, with this `title` and these `warnings`."""
    method = study.terms()["method"]
    settings: dict[str, object] = {"study": study.fingerprint, "target": study.reading.target}
    settings |= {"method": method.pop("name"), **method, "leaf_floor": study.leaf_floor}
    settings |= {"group": study.group} if study.group else {}
    return Results(title=title, warnings=warnings, settings=settings, fingerprint=study.fingerprint)
