"""A whole run as one conversation, and the handle by which carriers drive it."""

from collections import Counter
from collections.abc import Callable, Hashable

from msgspec.structs import replace

from drf_flower.federation import joint, private, refit
from drf_flower.federation.holding import log
from drf_flower.federation.merging import merge
from drf_flower.federation.messages import Evaluation, Finish, Grow
from drf_flower.federation.plan import MERGES, POLICIES, Plan
from drf_flower.federation.run import Conversation, Replies, Run
from drf_flower.forest.model import Federation, Forest
from drf_flower.packet import Packet

# Each method that is no merge: its conversation, and the rounds that it takes on ordinary data.
_METHODS: dict[str, tuple[Callable[[Run], Conversation[Forest]], Callable[[Plan], int]]] = {
    "refit": (refit.train, refit.rounds),
    "joint": (joint.train, joint.rounds),
    "private": (private.train, private.rounds),
}


def training_rounds(plan: Plan) -> int:
    """The rounds before the model is ready. Very large sums take more, to bound their memory."""
    others = sum(_METHODS[method][1](plan) for method in plan.methods if method in _METHODS)
    return 1 + bool(set(plan.methods) & set(MERGES)) + others


def _with_record(run: Run, method: str, forest: Forest) -> Forest:
    trees = Counter(forest.trees.sites)
    described = [(site, run.descriptions[site]) for site in run.nodes]
    record = replace(
        forest.federation or Federation(method),
        sites=tuple(run.nodes),
        rounds=run.rounds,
        upload_bytes=tuple(run.upload_bytes[site] for site in run.nodes),
        trees_per_site=tuple(trees[site] for site in run.nodes),
        site_classes={site: own.classes for site, own in described if not own.public},
        left_out=dict(run.left_out),
        notes=tuple(run.notes),
    )
    return replace(forest, federation=record)


class Coordinator:
    """A carrier sends `request` to `nodes` and passes the replies to `receive`, until it is None.

    `forests` is set once training ends. With `deliver`, or if the plan evaluates, one more request
    then takes the first method's model to the sites, and `evaluations` gets their answers.
    """

    def __init__(self, plan: Plan, strict: bool = False, deliver: bool = False) -> None:
        self.run = Run(plan, strict)
        self.forests: dict[str, Forest] = {}
        self.evaluations: dict[str, Evaluation] = {}
        self._talk = self._converse(deliver or plan.evaluate)
        self.request: Packet | None = next(self._talk)

    @property
    def nodes(self) -> list[Hashable] | None:
        """None in the first round, which goes to every node."""
        return list(self.run.nodes.values()) if self.run.descriptions else None

    def receive(self, replies: Replies) -> None:
        try:
            self.request = self._talk.send(replies)
        except StopIteration:
            self.request = None

    def _converse(self, finish: bool) -> Conversation[None]:
        run, plan = self.run, self.run.plan
        yield from run.begin()
        if (plan.n_trees_per_client or plan.n_total_trees) and not set(plan.methods) & set(
            POLICIES
        ):
            run.note("Only the four policies select trees, so all trees are kept.")
        if plan.privacy and plan.evaluate:
            run.note("Sites send no evaluation in a private run.")
        if "private" in plan.methods and len(plan.methods) > 1:
            run.note("Sites spend epsilon twice: on private, and on their own forests.")
        forests: dict[str, Forest] = {}
        agreeing = run.rounds, run.upload_bytes
        for method in plan.methods:
            if method not in forests:
                # Each method's record counts what it would have cost alone.
                run.rounds, run.upload_bytes = agreeing[0], agreeing[1].copy()
                if method in MERGES:
                    made = yield from merge(run, [name for name in plan.methods if name in MERGES])
                else:
                    made = {method: (yield from _METHODS[method][0](run))}
                forests |= {name: _with_record(run, name, forest) for name, forest in made.items()}
        self.forests = {method: forests[method] for method in plan.methods}
        if finish:
            own = Grow(plan.n_estimators, plan.growth) if plan.evaluate else None
            request = Finish(forests[plan.methods[0]], own)
            for site, why in (yield from run.exchange(request, Evaluation, self._keep)).items():
                log.warning("Site %s gave no evaluation: %r", site, why)
            kept = self.evaluations
            self.evaluations = {site: kept[site] for site in run.nodes if site in kept}

    def _keep(self, site: str, evaluation: Evaluation) -> None:
        for counts in (evaluation.federated, evaluation.own):
            if counts:
                counts.check(self.run.schema.width)
        if evaluation.federated:
            self.evaluations[site] = evaluation
