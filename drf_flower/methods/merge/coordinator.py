"""The coordinator's half of the merges: it collects the sites' trees, ranks them and keeps some."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from drf_flower.checks import check_count, require, within
from drf_flower.compiled import Array
from drf_flower.federation.run import Conversation, Run
from drf_flower.forest.model import Federation, Forest
from drf_flower.forest.trees import Trees
from drf_flower.methods.merge.messages import Grow, SiteTrees
from drf_flower.study import Study
from drf_flower.table.columns import as_text

_UNEVEN = 4  # the largest site's rows over the smallest's, from which equal votes cost accuracy
_LOWEST_SCORE = -1e250  # a regression tree's score is minus its squared error


class Ranking(NamedTuple):
    """How a policy chooses trees."""

    per_site: bool  # each site's best, or else the best of all sites
    weighted: bool  # by accuracy × mean recall, or else by accuracy


POLICIES = {
    "rf_s_dts_a": Ranking(per_site=True, weighted=False),
    "rf_s_dts_wa": Ranking(per_site=True, weighted=True),
    "rf_s_dts_a_all": Ranking(per_site=False, weighted=False),
    "rf_s_dts_wa_all": Ranking(per_site=False, weighted=True),
}


class KeptTrees(msgspec.Struct, frozen=True):
    """How many trees a policy keeps. Either count implies the other, and the default is half.

    Args:
        n_trees_per_client: Of each site.
        n_total_trees: Of all sites together.
    """

    n_trees_per_client: int | None = None
    n_total_trees: int | None = None

    def __post_init__(self) -> None:
        for name, count in msgspec.structs.asdict(self).items():
            if count is not None:
                check_count(name, count, 1)


def collect_trees(run: Run, request: Grow) -> Conversation[tuple[Forest, dict[str, SiteTrees]]]:
    """Ask the sites of `run` for trees. Returns them all in site order, and the replies."""

    def check(reply: SiteTrees) -> None:
        n_trees = len(reply.trees)
        require(n_trees <= request.n_trees, "it holds more trees than were asked for")
        Forest.averaging(run.schema, reply.trees).check()
        for scores in (reply.accuracy, reply.weighted_accuracy):
            valid = len(scores) == n_trees * request.score and within(scores, _LOWEST_SCORE, 1)
            require(valid, "its scores are missing or out of range")
        if asked := run.study.privacy:
            epsilon, delta = reply.guarantee or (np.inf, 1)
            require(epsilon <= asked.epsilon and delta <= asked.delta, "its trees are not private")

    replies = yield from run.ask(request, SiteTrees, check)
    tree = run.study.tree
    if run.guarded and (not tree.bootstrap or tree.max_samples or tree.max_bins):
        run.note("Guarded sites ignore bootstrap, max_samples and max_bins.")
    parts = [replace(sent.trees, sites=(site,) * len(sent.trees)) for site, sent in replies.items()]
    usual_settings = Counter(sent.grown_with for sent in replies.values()).most_common(1)[0][0]
    return Forest.averaging(run.schema, Trees.join(parts), grown_with=usual_settings), replies


def _best(run: Run, method: str, scores: Array, n_wanted: int, whose: str) -> Array:
    if n_wanted > len(scores):
        run.note(f"{method} keeps all {len(scores)} trees {whose}: {n_wanted} were asked for.")
    return np.argsort(-scores, kind="stable")[:n_wanted]


def _select(run: Run, method: str, scores: Array, sizes: Sequence[int]) -> Array:
    """The indices of the trees that a policy keeps. `sizes` has each site's number of trees."""
    per_site, total = msgspec.structs.astuple(run.study.settings_for(KeptTrees))
    if not POLICIES[method].per_site:
        n_wanted = total or (per_site * len(sizes) if per_site else max(1, len(scores) // 2))
        return _best(run, method, scores, n_wanted, "of the sites")
    per_site = per_site or (total and max(1, total // len(sizes)))
    starts = np.cumsum([0, *sizes])
    return np.concatenate(
        [
            start + _best(run, method, part, per_site or max(1, len(part) // 2), "of a site")
            for start, part in zip(starts, np.split(scores, starts[1:-1]), strict=False)
        ]
    )


def _guarantee(run: Run, replies: dict[str, SiteTrees]) -> tuple[float | None, float | None]:
    """The weakest among the sites. A site that only described its rows has shaped the model too."""
    given = [sent.guarantee for sent in replies.values() if sent.guarantee]
    if len(given) == len(replies) and all(told.public for told in run.descriptions.values()):
        return max(epsilon for epsilon, _ in given), max(delta for _, delta in given)
    if given:
        run.note("Not every site is private, so the model as a whole has no privacy guarantee.")
    return None, None


def _note_lost_classes(run: Run, method: str, trees: Trees) -> None:
    in_leaves = np.union1d(trees.leaves.columns, -1 - trees.nodes[trees.nodes < 0])
    if lost := [
        run.schema.classes[at] for at in np.setdiff1d(range(len(run.schema.classes)), in_leaves)
    ]:
        run.note(
            f"{method} never predicts {len(lost)} of the classes, such as {lost[0]!r}: no tree "
            "that it keeps was grown on them. refit and joint learn from all sites' rows together."
        )


def _note_unlike_sites(run: Run) -> None:
    told = [run.descriptions[site] for site in run.nodes if not run.descriptions[site].public]
    sizes, differences = [site.rows for site in told], []
    # In a merge, a class that half of the sites lack cannot win the vote.
    holders = Counter(as_text(label) for site in told for label in site.classes)
    if any(2 * n_sites <= len(told) for n_sites in holders.values()):
        differences.append("classes")
    if told and max(sizes) >= _UNEVEN * min(sizes):
        differences.append("size")
    if differences:
        run.note(
            f"The sites differ much in {' and '.join(differences)}, and a merge of their trees "
            "loses accuracy by that. joint learns from all sites' rows together."
        )


def _note_dropped_sites(run: Run, method: str, trees: Trees) -> None:
    if dropped := [site for site in run.nodes if site not in set(trees.sites)]:
        run.note(
            f"{method} keeps no tree of {len(dropped)} of the sites, such as {dropped[0]}, so "
            "their rows do not shape the model. joint learns from all sites' rows together."
        )


def request_for(study: Study) -> Grow:
    """What the merges of `study` ask of the sites."""
    sites_score = study.validation is None and any(name in POLICIES for name in study.methods)
    weigh = study.combiner == "wv"
    return Grow(
        study.n_trees,
        study.tree,
        hold_out=sites_score or weigh,
        score=sites_score,
        weigh=weigh,
        any_size=study.n_estimators is None,
    )


def train(run: Run) -> Conversation[dict[str, Forest]]:
    """The forest of every merge in the `run`'s study. All are judged on the same trees."""
    study, request = run.study, request_for(run.study)
    policies = [name for name in study.methods if name in POLICIES]
    merged, replies = yield from collect_trees(run, request)
    if run.schema.task.n_cells:
        in_leaves = np.bincount(merged.trees.leaves.columns, minlength=run.schema.width)
        run.schema.task.check_cells(in_leaves[1:], 1)
    merged = replace(merged, combiner=study.combiner)
    if policies and run.validation is not None:
        accuracy, weighted, _ = merged.score_trees(*run.validation, study.n_jobs)
    else:
        accuracy = np.concatenate([sent.accuracy for sent in replies.values()])
        weighted = np.concatenate([sent.weighted_accuracy for sent in replies.values()])
    if request.score and any(
        sent.guarantee and not sent.accuracy.any() for sent in replies.values()
    ):
        run.note("diffprivlib's trees have no scores: pass validation=(X, y) to rank them.")
    epsilon, delta = _guarantee(run, replies)
    sizes, kept = [len(sent.trees) for sent in replies.values()], {"all": merged.trees}
    for name in policies:
        scores = weighted if POLICIES[name].weighted else accuracy
        kept[name] = merged.trees.take(_select(run, name, scores, sizes))
    for name in study.methods:
        if name in kept and not study.privacy:
            _note_lost_classes(run, name, kept[name])
            _note_dropped_sites(run, name, kept[name])
    if "joint" not in study.methods:
        _note_unlike_sites(run)
    return {
        name: replace(
            merged, trees=trees, federation=Federation(name, epsilon=epsilon, delta=delta)
        )
        for name, trees in kept.items()
    }
