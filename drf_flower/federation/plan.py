"""What to train: the settings of `federate` and of the Flower strategies."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import numpy as np

from drf_flower.checks import check_count
from drf_flower.forest.model import parse_voting
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.limits import MAX_TREES
from drf_flower.privacy.budget import Privacy
from drf_flower.privacy.sketch import check_schema
from drf_flower.schema import Schema
from drf_flower.tasks import find_task
from drf_flower.tasks.task import Combiner
from drf_flower.threads import count_threads

PER_SITE_POLICIES = ("rf_s_dts_a", "rf_s_dts_wa")
GLOBAL_POLICIES = ("rf_s_dts_a_all", "rf_s_dts_wa_all")
POLICIES = (*PER_SITE_POLICIES, *GLOBAL_POLICIES)
MERGES = (*POLICIES, "all")
METHODS = (*MERGES, "refit", "joint", "private")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """docs/api.md explains each setting. Merges in one plan are judged on the same trees."""

    methods: tuple[str, ...]
    growth: TreeSettings
    seed: int
    task: str = "classification"
    n_estimators: int = 100
    any_size: bool = False  # n_estimators was not given, so private forests choose their own
    n_trees_per_client: int | None = None
    n_total_trees: int | None = None
    voting: str = "soft"
    validation: tuple[Any, Any] | None = None
    schema: Schema | None = None
    epsilon: float | None = None
    delta: float | None = None
    evaluate: bool = False
    secure_sums: bool = False  # sites that need them get them anyway
    min_sites: int = 1
    n_jobs: int | None = -1

    @classmethod
    def of(cls, methods: str | Sequence[str], random_state: Any = None, **settings: Any) -> Self:
        """From flat keyword arguments, those of the tree grower among them."""
        if settings.get("task", cls.task) not in ("classification", "regression"):
            raise ValueError(f"task is 'classification' or 'regression', not {settings['task']!r}")
        tree = {
            name: settings.pop(name) for name in TreeSettings.__struct_fields__ if name in settings
        }
        if isinstance(random_state, np.random.RandomState):
            random_state = random_state.randint(2**31)
        seed = secrets.randbits(62) if random_state is None else random_state
        check_count("random_state", seed, 0, 2**63 - 1)
        return cls(
            methods=(methods,) if isinstance(methods, str) else tuple(dict.fromkeys(methods)),
            growth=TreeSettings.of(find_task(settings.get("task", cls.task)), **tree),
            seed=int(seed),
            any_size="n_estimators" not in settings,
            **{k: v.item() if isinstance(v, np.generic) else v for k, v in settings.items()},
        )

    def __post_init__(self) -> None:
        count_threads(self.n_jobs)
        check_count("n_estimators", self.n_estimators, 1, MAX_TREES)
        for name in ("n_trees_per_client", "n_total_trees", "min_sites"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 1)
        if parse_voting(self.voting) != "soft" and self.task == "regression":
            raise ValueError("voting is not a setting for regression")
        if self.validation is not None and len(self.validation) != 2:
            raise ValueError("validation must be a pair (X, y)")
        if not isinstance(self.schema, Schema | None):
            raise ValueError("schema must be a Schema, such as Schema.load(path) returns")
        if self.schema and bool(self.schema.classes) == (self.task == "regression"):
            raise ValueError("a schema lists classes for classification, and none for regression")
        for method in self.methods or ("",):
            self._check_method(method)
        self._check_privacy()

    def _check_privacy(self) -> None:
        if self.privacy is None:
            if "private" in self.methods or self.delta is not None:
                raise ValueError("a private run needs epsilon")
            return
        for method in set(self.methods) - {*MERGES, "private"}:
            raise ValueError(f"{method} has no differential privacy, so it does not take epsilon")
        if self.task == "regression":
            raise ValueError("differential privacy is for classification only")
        honoured = () if "private" in self.methods else ("max_depth",)
        for name in msgspec.to_builtins(self.growth).keys() - honoured:
            raise ValueError(f"a private forest shapes its own trees, so it does not take {name}")
        if self.schema:
            check_schema(self.schema)

    def _check_method(self, method: str) -> None:
        if method not in METHODS:
            raise ValueError(f"the method must be one of {', '.join(METHODS)}, not {method!r}")
        if method in GLOBAL_POLICIES and self.validation is None:
            raise ValueError(
                f"{method} needs validation=(X, y): scores on different sites' rows do not compare"
            )
        if self.combiner in ("sv", "wv") and not set(self.methods) & set(MERGES):
            raise ValueError(f'{method} works with voting="soft" only')
        if method == "joint" and self.growth.class_weight is not None:
            raise ValueError("joint does not take class_weight")

    @property
    def privacy(self) -> Privacy | None:
        return None if self.epsilon is None else Privacy.of(self.epsilon, self.delta)

    @property
    def combiner(self) -> Combiner:
        return "mean" if self.task == "regression" else parse_voting(self.voting)
