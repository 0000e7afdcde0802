"""The one description of a run, whichever interface it comes through."""

import base64
import hashlib
import json
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Final, Literal, Self, TypeVar

import msgspec
import numpy as np

from drf_flower import study_file
from drf_flower.checks import check_count, require
from drf_flower.forest.model import parse_voting
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.limits import GUARDED_FLOOR, MAX_TREES
from drf_flower.options import DIVISION, READING, SURVIVAL_COLUMNS, event_as_target, take
from drf_flower.privacy.budget import Privacy, guarantee_in_words
from drf_flower.privacy.sketch import check_schema
from drf_flower.schema import Schema
from drf_flower.table.columns import Label, as_text
from drf_flower.table.labels import positions
from drf_flower.table.reading import Reading, parse_reading
from drf_flower.tasks import find_task
from drf_flower.tasks.task import Combiner, Task
from drf_flower.threads import count_threads

DEFAULT_METHOD, DEFAULT_PRIVATE_METHOD = "joint", "private"
DEFAULT_TASK = "classification"
DEFAULT_TREES = 100

OUT_OF_BAG: Final = "out-of-bag"
Evaluating = bool | Literal["out-of-bag"]
_VALIDATIONS: dict[str, Evaluating] = {"none": False, "hold-out": True, OUT_OF_BAG: OUT_OF_BAG}

OwnSettings = TypeVar("OwnSettings", bound=msgspec.Struct)


class Division(msgspec.Struct, frozen=True, kw_only=True):
    """How one table's rows are made into sites.

    Args:
        site_column: A column that names each row's site. With it, the rest are unused.
        partition: How rows are dealt out: one of `evaluation.split.PARTITIONS`.
        sites: How many sites to deal to.
        feature: The column of by_feature and sized.
        alpha: The concentration of dirichlet.
        mu: The µ of skellam.
    """

    site_column: str = ""
    partition: str = "uniform"
    sites: int = 4
    feature: str = ""
    alpha: float = 0.5
    mu: float = 0.5


class Consortium(msgspec.Struct, frozen=True, kw_only=True):
    """Who takes part in a study across machines.

    Args:
        sites: Each site's name, with its public key as an OpenSSH line. A study for one machine
            has none.
        address: The coordinator's HOST:PORT.
        certificate: The coordinator's, in PEM form. Sites trust no other.
    """

    sites: dict[str, str]
    address: str = ""
    certificate: str = ""

    @classmethod
    def of(cls, written: study_file.StudyFile) -> Self | None:
        """Those whom the study file `written` lists, or None if it is for one machine."""
        from drf_flower.certificates import spell_certificate, split_address

        address, certificate = written.coordinator.address, written.coordinator.certificate
        if address:
            split_address(address)
        if (address or certificate) and not written.sites:
            raise ValueError("it has a coordinator, but no [sites]")
        if not written.sites:
            return None
        return cls(
            sites=written.site_keys(),
            address=address,
            certificate=certificate and spell_certificate(certificate),
        )


@dataclass(frozen=True, kw_only=True)
class Study:
    """What to train, and how. `Study.of` builds one from settings as users give them.

    Args:
        methods: The names of the methods to train with. The first gives the model.
        task: What kind of target there is.
        seed: All randomness follows from it, apart from privacy noise and sites' secrets.
        n_estimators: Trees that each site grows, or the size of a forest that is grown together.
            None leaves it to the method.
        tree: The settings of each tree.
        voting: How a merged forest's trees vote.
        method_settings: Settings that only some methods take, which those methods check.
        schema: A public schema, used in place of what the sites describe.
        classes: All labels, declared so that those too rare for any site to name are known.
        positive: The class that scores such as sensitivity are about.
        horizon: For survival, the time that the report is about.
        target_range: The plausible values of a numeric target, or of a time.
        target_unit: What it is measured in.
        files: Where the rows are, if the run itself reads them.
        reading: How files are read.
        division: How their rows are made into sites. None makes a site of each file.
        privacy: The guarantee that each method is to have.
        honest_sites: How many sites are trusted to add their share of the noise.
        group: The column that names each row's person.
        leaf_floor: The fewest people behind a leaf or a count, at sites that agree to the study.
        consortium: Set if sites agree to the study beforehand, and then answer nothing else.
        few_or_uneven_sites: The sites accept sums among fewer than three of them, or in which one
            holds most rows, although they then learn much of each other's rows.
        validation: (X, y) at the coordinator.
        evaluate: With True, sites keep test rows out of training and score the model on them. With
            "out-of-bag", all rows train, and each is scored by the trees that did not sample it.
        leave_site_out: Out of bag, also grow trees without each site, and score them there.
        secure_sums: Mask sums even where no site's policy requires it.
        min_sites: The run fails if fewer remain.
        n_jobs: Threads at the coordinator.
    """

    methods: tuple[str, ...]
    task: type[Task]
    seed: int
    tree: TreeSettings
    n_estimators: int | None = None
    voting: str = "soft"
    method_settings: Mapping[str, Any] = field(default_factory=dict)
    schema: Schema | None = None
    classes: tuple[Label, ...] = ()
    positive: Label | None = None
    horizon: float | None = None
    target_range: tuple[float, float] | None = None
    target_unit: str = ""
    files: tuple[Path, ...] = ()
    reading: Reading = field(default_factory=Reading)
    division: Division | None = None
    privacy: Privacy | None = None
    honest_sites: int = 1
    group: str | None = None
    leaf_floor: int = GUARDED_FLOOR
    consortium: Consortium | None = None
    few_or_uneven_sites: bool = False
    validation: tuple[Any, Any] | None = None
    evaluate: Evaluating = False
    leave_site_out: bool = True
    secure_sums: bool = False
    min_sites: int = 1
    n_jobs: int | None = -1

    @classmethod
    def of(
        cls,
        methods: str | Sequence[str] | None = None,
        *,
        task: str = DEFAULT_TASK,
        random_state: Any = None,
        epsilon: float | None = None,
        delta: float | None = None,
        **settings: Any,
    ) -> Self:
        """A study from flat settings, under the names that `federate` and options.py give them.

        Args:
            methods: One name, or several to compare. By default joint, or with `epsilon` private.
            task: The task's name.
            random_state: A seed or a RandomState. None draws a seed.
            epsilon: With `delta`, the privacy guarantee.
            settings: Other fields of Study, and those of TreeSettings and of `parse_reading`.
                Any that are left are taken as `method_settings`.
        """
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in settings.items()}

        # These stand for the task's own defaults.
        unset_values = {"criterion": None, "max_features": "default", "min_samples_leaf": None}
        for name, unset in unset_values.items():
            if plain.get(name, unset) == unset:
                plain.pop(name, None)
        if isinstance(random_state, np.random.RandomState):
            random_state = random_state.randint(2**31)
        seed = secrets.randbits(62) if random_state is None else random_state
        check_count("random_state", seed, 0, 2**63 - 1)
        if epsilon is None and delta is not None:
            raise ValueError("a private run needs epsilon")
        methods = methods or (DEFAULT_METHOD if epsilon is None else DEFAULT_PRIVATE_METHOD)
        chosen: dict[str, Any] = {"reading": parse_reading(**take(plain, READING))}
        if (classes := plain.pop("classes", None)) is not None:
            chosen["classes"] = _declared(classes, find_task(task))
        chosen |= take(plain, {known.name for known in fields(cls)} - _DERIVED)
        return cls(
            methods=(methods,) if isinstance(methods, str) else tuple(dict.fromkeys(methods)),
            task=find_task(task),
            seed=int(seed),
            tree=TreeSettings.of(find_task(task), **take(plain, TreeSettings.__struct_fields__)),
            privacy=None if epsilon is None else Privacy.of(epsilon, delta),
            **chosen,
            method_settings=plain,
        )

    @classmethod
    def from_options(cls, given: Mapping[str, Any], files: Sequence[Path] = ()) -> Self:
        """A study from a command line or a run config.

        Args:
            given: Options of options.py, by name. `schema` is a path.
            files: The rows. One file is divided into sites even if no option says how.
        """
        settings = event_as_target(given)
        if (division := take(settings, DIVISION)) or len(files) == 1:
            settings["division"] = Division(**division)
        if "event" in given or "time" in given:
            require("event" in given and "time" in given, SURVIVAL_COLUMNS)
            task = settings.setdefault("task", "survival")
            require(task == "survival", f"--time and --event are for survival, not for {task}")
        elif settings.get("task") == "survival":
            raise ValueError("survival takes --time and --event in place of --target")
        if "declared_classes" in settings:  # MPI's option `classes` is a number
            settings["classes"] = settings.pop("declared_classes")
        if "schema" in settings:
            settings["schema"] = Schema.load(settings["schema"])
        return cls.of(**settings, files=tuple(files))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read the study file at `path`. One that is not valid is a ValueError that says why.

        The method's name and its own settings are checked by whatever takes the study.
        """
        try:
            written = study_file.read_study_file(path)
            target, schema = written.target, written.schema()
            study = cls.of(
                **written.training(),
                task=target.task,
                schema=schema,
                reading=schema.reading,
                target_range=target.range,
                target_unit=target.unit,
                group=written.group,
                leaf_floor=written.leaf_floor,
                evaluate=_VALIDATIONS[written.validation],
                leave_site_out=written.leave_site_out,
                consortium=Consortium.of(written),
                few_or_uneven_sites=written.accept_few_or_uneven_sites,
            )
            if study.privacy and study.evaluate:
                raise ValueError('with epsilon no exact score may leave: set validation = "none"')
            return replace(study, method_settings=written.method.settings)
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)} is not a valid study: {error}") from None

    def with_settings(self, given: Mapping[str, Any]) -> Self:
        """This study with the settings `given`, named as in `of`, in place of its own.

        They may change how it trains, but not what it says of the rows.
        """
        settings = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _DERIVED}
        settings |= {
            "task": self.task.name,
            "random_state": self.seed,
            "classes": self.classes or None,
        }
        settings |= msgspec.structs.asdict(self.privacy) if self.privacy else {}
        for name in given.keys() & {*READING, *_ABOUT_ROWS}:
            if repr(given[name]) != repr(settings.get(name)):
                raise ValueError(f"the study settles {name}: leave it out, or edit the study")
        return self.of(**{**self.tree.parameters(), **self.method_settings, **settings, **given})

    def __post_init__(self) -> None:
        count_threads(self.n_jobs)
        check_count("min_sites", self.min_sites, 1)
        check_count("leaf_floor", self.leaf_floor, 1)
        if self.n_estimators is not None:
            check_count("n_estimators", self.n_estimators, 1, MAX_TREES)
        if self.combiner not in self.task.combiners:
            raise ValueError(f"voting is not a setting for {self.task.name}")
        if self.consortium and (len(self.methods) > 1 or not self.schema):
            raise ValueError("a study with listed sites has one method, and lists its columns")
        if self.validation is not None and len(self.validation) != 2:
            raise ValueError("validation must be a pair (X, y)")
        if not isinstance(self.schema, Schema | None):
            raise ValueError("schema must be a Schema, such as Schema.load(path) returns")
        if self.schema and self.schema.task_name != self.task.name:
            raise ValueError(
                f"the schema is one for {self.schema.task_name}, but the task is {self.task.name}"
            )
        if self.evaluate not in _VALIDATIONS.values():
            raise ValueError(f'evaluate is True, False or "{OUT_OF_BAG}", not {self.evaluate!r}')
        if self.schema:
            object.__setattr__(self, "schema", schema := self.aimed(self.schema))
            object.__setattr__(self, "positive", schema.positive)
            object.__setattr__(self, "horizon", schema.horizon)
        if self.schema and len(self.schema.classes) == 1:
            raise ValueError("the schema lists one class, and a model needs two or more classes")
        if self.schema and self.classes:
            places = sorted(positions(self.schema.classes, self.classes))
            if places != list(range(len(self.schema.classes))):
                raise ValueError("classes= and the schema list different classes")
        if self.privacy and self.task.statistic != "counts":
            raise ValueError("differential privacy is for classification only")
        if self.privacy and self.schema:
            check_schema(self.schema)
        check_count("honest_sites", self.honest_sites, 1)
        if self.consortium and self.consortium.sites:
            self.check_honest_sites(len(self.consortium.sites))

    def aimed(self, schema: Schema) -> Schema:
        """`schema`, with the positive class and the horizon if the study names them."""
        named = {"positive": self.positive, "horizon": self.horizon}
        return msgspec.structs.replace(schema, **{k: v for k, v in named.items() if v is not None})

    def check_honest_sites(self, n_sites: int) -> None:
        """Raise ValueError if the study trusts more sites than the `n_sites` that take part."""
        if self.honest_sites > max(1, n_sites):
            raise ValueError(
                f"honest_sites must be from 1 to the number of sites, {n_sites}, "
                f"not {self.honest_sites}"
            )

    @property
    def guarantee(self) -> str | None:
        """Its differential privacy and what that assumes, as a plain sentence."""
        if not self.privacy:
            return None
        epsilon, delta = self.privacy.epsilon, self.privacy.delta
        return guarantee_in_words(epsilon, delta, self.honest_sites, by_person=bool(self.group))

    def terms(self) -> dict[str, Any]:
        """All that sites agree to, under the study file's keys. Defaults are left out."""
        reading, schema, lean = self.reading, self.schema, study_file.without_defaults
        consortium = self.consortium or Consortium(sites={})
        target = {
            "column": reading.target,
            "time": reading.time,
            "task": self.task.name,
            "times": study_file.range_terms(schema.times if schema else ()),
            "horizon": None if self.horizon is None else study_file.range_terms([self.horizon])[0],
            "classes": list(schema.classes if schema else self.classes),
            "positive": self.positive,
            "labels": reading.labels,
            "unit": self.target_unit,
            "range": study_file.range_terms(self.target_range),
            **study_file.cell_terms(reading.target or "", reading),
        }
        columns = [study_file.column_terms(c, reading) for c in schema.columns] if schema else []
        coordinator = {"address": consortium.address, "certificate": consortium.certificate}
        terms = {
            "version": 1,  # the oldest that has these keys
            "group": self.group,
            "missing": study_file.cell_terms("*", reading)["missing"],
            "validation": next(name for name, how in _VALIDATIONS.items() if how == self.evaluate),
            "leave_site_out": self.leave_site_out,
            "leaf_floor": self.leaf_floor,
            "accept_few_or_uneven_sites": self.few_or_uneven_sites,
            "target": lean(target, study_file.TargetEntry),
            "method": lean(self._method_terms(), study_file.MethodEntry),
            "columns": [lean(column, study_file.ColumnEntry) for column in columns],
            "sites": consortium.sites,
            "coordinator": lean(coordinator, study_file.CoordinatorEntry),
            # No file can say these, but a study that was made in Python can.
            "other_methods": list(self.methods[1:]),
            "by_position": True if schema and not schema.named else None,
            "model_reading": [schema.reading] if schema and schema.reading != reading else None,
        }
        return lean(terms, study_file.StudyFile)

    def _method_terms(self) -> dict[str, Any]:
        usual = TreeSettings.of(self.task).parameters()
        # By spelling, since 1 and 1.0 are different settings. None means all, as 1.0 does.
        tree = {
            name: 1.0 if value is None else value
            for name, value in self.tree.parameters().items()
            if repr(value) != repr(usual[name])
        }
        if isinstance(weights := tree.get("class_weight"), dict):
            tree["class_weight"] = {as_text(label): float(weights[label]) for label in weights}
        return {
            "name": self.methods[0],
            "seed": self.seed,
            "trees": self.n_estimators,
            **(msgspec.structs.asdict(self.privacy) if self.privacy else {}),
            "honest_sites": self.honest_sites,
            "voting": self.voting,
            **tree,
            "settings": dict(self.method_settings),
        }

    @cached_property
    def digest(self) -> bytes:
        """A hash of the `terms`. A study file gives the same one in every release."""
        text = json.dumps(msgspec.to_builtins(self.terms()), sort_keys=True)
        return hashlib.sha256(text.encode()).digest()

    @property
    def fingerprint(self) -> str:
        """The digest's first 120 bits, as people compare them: too many to forge a twin study."""
        letters = base64.b32encode(self.digest[:15]).decode()
        return "-".join(letters[at : at + 4] for at in range(0, len(letters), 4))

    def settings_for(self, settings_type: type[OwnSettings]) -> OwnSettings:
        """Those of `method_settings` that a method's `settings_type` has fields for."""
        names = self.method_settings.keys() & set(settings_type.__struct_fields__)
        return settings_type(**{name: self.method_settings[name] for name in names})

    @property
    def n_trees(self) -> int:
        """`n_estimators`, for a method that has no rule of its own for a forest's size."""
        return self.n_estimators or DEFAULT_TREES

    @property
    def combiner(self) -> Combiner:
        """How merged trees combine: by the task's plain mean, unless `voting` says otherwise."""
        voting = parse_voting(self.voting)
        return self.task.combiners[0] if voting == "soft" else voting


def _declared(classes: Any, task: type[Task]) -> tuple[Label, ...]:
    labels = () if isinstance(classes, str) else tuple(task.count_labels(list(classes)))
    if len(labels) < 2:
        raise ValueError("classes= (--class) takes two or more labels, and is for classification")
    return labels


_ABOUT_ROWS = {"task", "schema", "group", "classes", "declared_classes", "positive", "horizon"}
# The fields that `Study.of` works out, and that are therefore no settings.
_DERIVED = {"seed", "tree", "privacy", "method_settings"}
