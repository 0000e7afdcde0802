"""The four policies and `all`: sites grow their own trees, and the best of them are merged."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from drf_flower.checks import require, within
from drf_flower.compiled import Array
from drf_flower.federation.messages import Grow, SiteTrees
from drf_flower.federation.plan import PER_SITE_POLICIES, POLICIES
from drf_flower.federation.run import Conversation, Run
from drf_flower.forest.model import Federation, Forest
from drf_flower.forest.trees import Trees


def collect_trees(run: Run, request: Grow) -> Conversation[tuple[Trees, dict[str, SiteTrees]]]:
    """All sites' trees in site order, and the replies that held them."""
    schema = run.schema

    def check(reply: SiteTrees) -> None:
        n_trees = len(reply.trees)
        require(n_trees <= request.n_trees, "it holds more trees than were asked for")
        reply.trees.check(len(schema.columns), schema.width, shares=bool(schema.classes))
        for scores in (reply.accuracy, reply.weighted_accuracy):
            valid = len(scores) == n_trees * request.score and within(scores, -1e250, 1)
            require(valid, "its scores are missing or out of range")
        if asked := run.plan.privacy:
            epsilon, delta = reply.guarantee or (np.inf, 1)
            require(epsilon <= asked.epsilon and delta <= asked.delta, "its trees are not private")

    replies = yield from run.ask(request, SiteTrees, check)
    parts = [replace(own.trees, sites=(site,) * len(own.trees)) for site, own in replies.items()]
    return Trees.join(parts), replies


def _best(run: Run, method: str, scores: Array, n_wanted: int, whose: str) -> Array:
    if n_wanted > len(scores):
        run.note(f"{method} keeps all {len(scores)} trees {whose}: {n_wanted} were asked for.")
    return np.argsort(-scores, kind="stable")[:n_wanted]


def _select(run: Run, method: str, scores: Array, sizes: Sequence[int]) -> Array:
    """The trees that a policy keeps. Either count implies the other; the default is half."""
    per_site, total = run.plan.n_trees_per_client, run.plan.n_total_trees
    if method not in PER_SITE_POLICIES:
        n_wanted = total or (per_site * len(sizes) if per_site else max(1, len(scores) // 2))
        return _best(run, method, scores, n_wanted, "of the sites")
    per_site = per_site or (total and max(1, total // len(sizes)))
    starts = np.cumsum([0, *sizes])
    return np.concatenate(
        [
            start + _best(run, method, own, per_site or max(1, len(own) // 2), "of a site")
            for start, own in zip(starts, np.split(scores, starts[1:-1]), strict=False)
        ]
    )


def _guarantee(run: Run, replies: dict[str, SiteTrees]) -> tuple[float | None, float | None]:
    """The weakest among the sites. A site that only described its rows has shaped the model too."""
    given = [own.guarantee for own in replies.values() if own.guarantee]
    if len(given) == len(replies) and all(own.public for own in run.descriptions.values()):
        return max(epsilon for epsilon, _ in given), max(delta for _, delta in given)
    if given:
        run.note("Not every site is private, so the model as a whole has no privacy guarantee.")
    return None, None


def merge(run: Run, methods: Sequence[str]) -> Conversation[dict[str, Forest]]:
    plan, ranks = run.plan, bool(set(methods) & set(POLICIES))
    at_sites, weigh = ranks and run.validation is None, plan.combiner == "wv"
    request = Grow(plan.n_estimators, plan.growth, at_sites or weigh, at_sites, weigh)
    request = replace(request, any_size=plan.any_size)
    trees, replies = yield from collect_trees(run, request)
    everything = Forest(run.schema, trees, plan.combiner)
    if ranks and run.validation is not None:
        accuracy, weighted, _ = everything.score_trees(*run.validation, plan.n_jobs)
    else:
        accuracy = np.concatenate([own.accuracy for own in replies.values()])
        weighted = np.concatenate([own.weighted_accuracy for own in replies.values()])
    if at_sites and any(own.guarantee and not own.accuracy.any() for own in replies.values()):
        run.note("diffprivlib's trees have no scores: pass validation=(X, y) to rank them.")
    epsilon, delta = _guarantee(run, replies)
    forests = {
        method: replace(everything, federation=Federation(method, epsilon=epsilon, delta=delta))
        for method in methods
    }
    sizes = [len(own.trees) for own in replies.values()]
    for method in (method for method in methods if method in POLICIES):
        kept = _select(run, method, weighted if "_wa" in method else accuracy, sizes)
        forests[method] = replace(forests[method], trees=trees.take(kept))
    return forests
