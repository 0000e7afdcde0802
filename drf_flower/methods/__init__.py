"""The registry of methods. docs/architecture.md shows how to add one."""

import os

from drf_flower.federation.method import Method, methods_of
from drf_flower.methods import joint, merge, private, refit
from drf_flower.study import Study
from drf_flower.toml_file import advise

METHODS: dict[str, Method] = {
    method.name: method
    for method in (
        *merge.METHODS,
        refit.METHOD,
        joint.METHOD,
        private.METHOD,
    )
}


def check_study(study: Study) -> None:
    """Raise ValueError unless the methods that `study` names exist, and can run it as it is set."""
    named = [METHODS[name] for name in study.methods if name in METHODS]
    taken = [name for method in named for name in method.settings_type.__struct_fields__]
    for name in study.method_settings if named else ():
        if name not in taken:
            raise ValueError(f"unknown key {name!r} in [method.settings]: {advise(name, taken)}")
    methods_of(study, METHODS)


def load_study(path: str | os.PathLike[str]) -> Study:
    """`Study.load` of the file at `path`, with its method checked too."""
    study = Study.load(path)
    try:
        check_study(study)
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)} is not a valid study: {error}") from None
    return study
