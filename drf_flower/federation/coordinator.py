"""A whole run as one conversation, and the handle by which carriers drive it."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

from msgspec.structs import replace

from drf_flower.console import printable
from drf_flower.federation.method import Registry, methods_of, unused_settings
from drf_flower.federation.protocol import Delivered, Evaluation, Finish
from drf_flower.federation.release import unmarked
from drf_flower.federation.run import Conversation, Replies, Run, log
from drf_flower.forest.model import Federation, Forest
from drf_flower.packet import Packet
from drf_flower.study import Study
from drf_flower.tasks.tally import NOISED_NOTE


class Coordinator:
    """A carrier sends `request` to `nodes` and passes the replies to `receive`, until it is None.

    Args:
        study: What to train.
        registry: The methods that the study may name.
        strict: A site whose columns do not fit is an error, and is not just left out.
        deliver: Take the model to the sites at the end, even if they do not evaluate it.

    Attributes:
        forests: Each method's forest, once training ends.
        evaluations: Each site's scores for the first method's forest, if the study evaluates.
    """

    def __init__(
        self, study: Study, registry: Registry, *, strict: bool = False, deliver: bool = False
    ) -> None:
        self.methods = methods_of(study, registry)
        self.run = Run(study, strict)
        self.forests: dict[str, Forest] = {}
        self.evaluations: dict[str, Evaluation[Any]] = {}
        self._conversation = self._converse(deliver or bool(study.evaluate))
        self.request: Packet | None = next(self._conversation)

    @property
    def training_rounds(self) -> int:
        """The rounds until the model is ready. Very large sums take more, to bound their memory."""
        by_conversation = {method.train: method for method in self.methods}
        return 1 + sum(method.rounds(self.run.study) for method in by_conversation.values())

    @property
    def nodes(self) -> list[Hashable] | None:
        """The nodes to ask. It is None in the first round, which goes to every node."""
        return list(self.run.nodes.values()) if self.run.descriptions else None

    def receive(self, replies: Replies) -> None:
        """Take the `replies` to `request`, and move on to the next."""
        try:
            self.request = self._conversation.send(replies)
        except StopIteration:
            self.request = None

    def _converse(self, deliver: bool) -> Conversation[None]:
        run, study = self.run, self.run.study
        sums = study.honest_sites > 1 or any(method.sums for method in self.methods)
        yield from run.begin(need_keys=sums)
        for note in self._notes():
            run.note(note)
        forests: dict[str, Forest] = {}
        rounds_to_agree, bytes_to_agree = run.rounds, run.upload_bytes
        for method in self.methods:
            if method.name not in forests:
                # Each method's record counts what it would have cost alone.
                run.rounds, run.upload_bytes = rounds_to_agree, bytes_to_agree.copy()
                run.method = method.name
                trained = yield from method.train(run)
                forests |= {name: self._recorded(name, forest) for name, forest in trained.items()}
        run.method = None
        self.forests = {name: forests[name] for name in study.methods}
        if deliver:
            yield from self._deliver(forests[study.methods[0]])

    def _notes(self) -> Iterable[str]:
        study = self.run.study
        for name in unused_settings(study, self.methods):
            yield f"{name} has no effect on {' or '.join(study.methods)}."
        if study.privacy and study.evaluate:
            yield "Sites send no evaluation in a private run."
        if study.privacy and (times := len({method.train for method in self.methods})) > 1:
            yield f"Sites spend epsilon {times} times: once for each kind of forest."

    def _recorded(self, method: str, forest: Forest) -> Forest:
        run, trees = self.run, Counter(forest.trees.sites)
        described = [(site, run.descriptions[site]) for site in run.nodes]
        record = forest.federation or Federation(method)
        record = replace(
            record,
            sites=tuple(run.nodes),
            rounds=run.rounds,
            upload_bytes=tuple(run.upload_bytes[site] for site in run.nodes),
            trees_per_site=record.trees_per_site or tuple(trees[site] for site in run.nodes),
            site_classes={site: told.classes for site, told in described if not told.public},
            left_out=dict(run.left_out),
            notes=tuple(run.notes),
        )
        if run.guarded:
            forest, record = (
                replace(forest, trees=unmarked(forest.trees)),
                replace(record, site_classes={}),
            )
        return replace(forest, federation=record)

    def _deliver(self, forest: Forest) -> Conversation[None]:
        run, study = self.run, self.run.study
        evaluations, reasons = {}, {}

        def accept(site: str, reply: Evaluation[Any] | Delivered) -> None:
            if isinstance(reply, Evaluation):
                reply.check(run.schema)
                evaluations[site] = reply
            elif reply.reason:
                reasons[site] = reply.reason

        request = Finish(forest, (study.n_trees, study.tree) if study.evaluate else None)
        tally_type: Any = study.task.tally_type
        failed = yield from run.exchange(request, Evaluation[tally_type] | Delivered, accept)
        for site in run.nodes:
            if reason := failed.get(site) or reasons.get(site):
                run.note(f"Site {site} gave no evaluation: {printable(reason)}.")
        if any(each.federated.noise_variance for each in evaluations.values()):
            log.warning("%s", NOISED_NOTE)
        self.evaluations = {site: evaluations[site] for site in run.nodes if site in evaluations}
        assert forest.federation
        record = replace(forest.federation, notes=tuple(run.notes))
        self.forests[study.methods[0]] = replace(forest, federation=record)
