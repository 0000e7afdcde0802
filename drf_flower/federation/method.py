"""What a method must say and do. drf_flower.methods has the methods, and their registry."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from drf_flower.compiled import Array
from drf_flower.federation.protocol import Message, Summed
from drf_flower.federation.run import Conversation, Run
from drf_flower.federation.site_rows import Sampled, SiteRows
from drf_flower.federation.spending import PrivateRows
from drf_flower.forest.model import Forest
from drf_flower.privacy.budget import NOTHING, Cost, Privacy
from drf_flower.study import OUT_OF_BAG, Study


class NoSettings(msgspec.Struct, frozen=True):
    """The settings of a method that takes only those of every study."""


@dataclass(frozen=True, kw_only=True)
class Method:
    """One way to train a forest across sites.

    Args:
        name: What users and site policies call it.
        summary: What its forest is, for reports.
        discloses: What the coordinator learns from it, for site operators and reports.
        sends: What a site sends for it, in the words of the approval screen.
        discloses_to_sites: What the other sites learn from it, in the same words.
        train: The coordinator's half. It returns the forest under the method's name, and may
            return those of the study's other methods too, if they come from the same rounds.
        rounds: How many rounds `train` takes for a study, on data of ordinary size. Methods with
            the same `train` count once.
        answers: The site's half: for each type of request, the function that answers it from the
            exact rows. It must check every array in the request. For a Summed request it returns
            unsigned vectors, or Sums that hold them, which the site then masks.
        private_answers: The same under differential privacy, where it must charge for all that it
            releases. A method without any does not take `epsilon`.
        private_cost: The least that a site must be able to pay before a private run starts.
        settings_type: A Struct of the settings that only this method takes.
        progress_type: The type of `SiteRows.progress`, if a site keeps any between requests.
        check: Raises ValueError if the method cannot run a study.
        is_in_study: Whether a request is what a study asks at the method's step of this number,
            counted from 0. A site that approved the study answers no other.
        needs_only_true_keys: It is safe for a guarded site as long as nobody swaps keys, so
            `federate` runs it without `allow`.
        built_by_sites: Its sites build the model themselves. In a study they then take no other,
            and so score it without noise.
        out_of_bag: If its sites can tell which trees sampled a row, this says it for a site's rows.
        takes_weights: Whether its sites may have sample weights.
        votes: Whether its forests take `voting`.
    """

    name: str
    summary: str
    discloses: str
    sends: str = "Its answers to the method's requests."
    discloses_to_sites: str = "The other sites get the model."
    train: Callable[[Run], Conversation[Mapping[str, Forest]]]
    rounds: Callable[[Study], int]
    answers: Mapping[type, Callable[[SiteRows, Any], Message | list[Array]]] = field(
        default_factory=dict
    )
    private_answers: Mapping[type, Callable[[PrivateRows, Any], Message | list[Array]]] = field(
        default_factory=dict
    )
    private_cost: Callable[[Privacy], Cost] = lambda privacy: NOTHING
    settings_type: type[msgspec.Struct] = NoSettings
    progress_type: Any = None
    check: Callable[[Study], None] = lambda study: None
    is_in_study: Callable[[Study, int, Any], bool] = lambda study, step, request: False
    needs_only_true_keys: bool = False
    built_by_sites: bool = False
    out_of_bag: Callable[[SiteRows], Sampled] | None = None
    takes_weights: bool = False
    votes: bool = False

    @property
    def sums(self) -> bool:
        """Whether it asks for sums over the sites, which need keys."""
        return any(issubclass(request_type, Summed) for request_type in self.answers)

    @property
    def shares_noise(self) -> bool:
        """Whether its sites can each add a share of the noise, under secure sums."""
        return any(issubclass(request_type, Summed) for request_type in self.private_answers)


Registry = Mapping[str, Method]


def methods_of(study: Study, registry: Registry) -> list[Method]:
    """The methods of `study` out of `registry`. Raises an error unless each can run it."""
    for name in study.methods or ("",):
        if name not in registry:
            raise ValueError(f"the method must be one of {', '.join(registry)}, not {name!r}")
    if unknown := unused_settings(study, list(registry.values())):
        raise TypeError(f"unknown setting {unknown[0]!r}")
    methods = [registry[name] for name in study.methods]
    for method in methods:
        if study.privacy and not method.private_answers:
            raise ValueError(
                f"{method.name} has no differential privacy, so it does not take epsilon"
            )
        if study.honest_sites > 1 and not (study.privacy and method.shares_noise):
            raise ValueError("honest_sites goes only with the method private, and epsilon")
        if not study.privacy and not method.answers:
            raise ValueError("a private run needs epsilon")
        if study.combiner != study.task.combiners[0] and not any(each.votes for each in methods):
            raise ValueError(f'{method.name} works with voting="soft" only')
        if study.evaluate == OUT_OF_BAG and not (method.out_of_bag and study.tree.bootstrap):
            able = " or ".join(name for name, each in registry.items() if each.out_of_bag)
            raise ValueError(f"only {able}, with bootstrap, scores out of bag: use a hold-out")
        study.settings_for(method.settings_type)
        method.check(study)
    return methods


def unused_settings(study: Study, methods: Sequence[Method]) -> list[str]:
    """The names of the `study`'s method settings that none of the `methods` takes."""
    taken = {name for method in methods for name in method.settings_type.__struct_fields__}
    return sorted(study.method_settings.keys() - taken)
