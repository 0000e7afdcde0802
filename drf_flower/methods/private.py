"""`private`: all sites answer the same noisy queries, and trees are boosted on their sum.

privacy.boosting chooses the queries, and privacy.releases bounds what each can reveal. Each site
adds the full noise, unless the study trusts `honest_sites` of them: each then adds a share, and the
coordinator sees only the secure sum.
"""

import math

import msgspec
import numpy as np

from drf_flower.checks import require, within
from drf_flower.compiled import Array
from drf_flower.federation.method import Method
from drf_flower.federation.protocol import Message, Refused, Summed
from drf_flower.federation.run import Conversation, Run
from drf_flower.federation.spending import PrivateRows
from drf_flower.forest.model import Federation, Forest
from drf_flower.packet import Floats
from drf_flower.privacy import boosting, noise
from drf_flower.privacy.budget import SPENDABLE, Cost
from drf_flower.privacy.releases import Query, release, release_share
from drf_flower.seeds import derive_seed
from drf_flower.study import Study


class Release(Message, frozen=True):
    """Asks a site to answer `query`, with its full noise."""

    query: Query


class ReleaseShare(Summed, frozen=True):
    """Asks for a site's part of a secure sum that answers `query`, with its share of the noise."""

    query: Query


class Noisy(Message, frozen=True):
    """The `values` of a query's table, row by row."""

    values: Floats


# The site's half


def _pay_for(site: PrivateRows, query: Query) -> None:
    try:
        query.check(site.rows.schema)
    except ValueError as error:
        raise Refused(f"the request is malformed: {error}") from None
    site.spending.charge(Cost(query.rho))


def _release(site: PrivateRows, request: Release) -> Noisy:
    _pay_for(site, request.query)
    return Noisy(release(site.rows, request.query).ravel())


def _release_share(site: PrivateRows, request: ReleaseShare) -> list[Array]:
    _pay_for(site, request.query)
    return [release_share(site.rows, request.query, site.honest_sites).ravel().view(np.uint64)]


# The coordinator's half


def _pooled(run: Run, query: Query) -> Conversation[Array]:
    shape, honest_sites = query.shape(run.schema), run.study.honest_sites
    if honest_sites > 1:
        layout = [(np.dtype(np.uint64), math.prod(shape))]
        (total,) = yield from run.total(ReleaseShare(query), layout)
        factor = noise.share_factor(query.sensitivity, query.rho, honest_sites)
        return np.asarray(total.view(np.int64).reshape(shape) / factor)

    def check(reply: Noisy) -> None:
        fits = len(reply.values) == math.prod(shape) and within(reply.values, -(2.0**63), 2.0**63)
        require(fits, "its sums have the wrong size, or are out of range")

    replies = yield from run.ask(Release(query), Noisy, check)
    return np.asarray(sum(reply.values for reply in replies.values())).reshape(shape)


def _train(run: Run) -> Conversation[dict[str, Forest]]:
    study, privacy = run.study, run.study.privacy
    assert privacy
    study.check_honest_sites(len(run.nodes))
    rng = np.random.default_rng(derive_seed("private", study.seed))
    rho = SPENDABLE * privacy.rho
    n_noises = len(run.nodes) / study.honest_sites
    queries = boosting.boost(run.schema, n_noises, rho, rng, study.n_estimators)
    query = next(queries)
    try:
        while True:
            query = queries.send((yield from _pooled(run, query)))
    except StopIteration as end:
        forest: Forest = end.value
    record = Federation(
        "private", epsilon=privacy.epsilon, delta=privacy.delta, honest_sites=study.honest_sites
    )
    return {"private": msgspec.structs.replace(forest, federation=record)}


def _check(study: Study) -> None:
    for name in msgspec.to_builtins(study.tree):
        raise ValueError(f"a private forest shapes its own trees, so it does not take {name}")


METHOD = Method(
    name="private",
    summary="shared trees filled with noisy sums, under differential privacy",
    discloses="The coordinator gets only noisy sums, under differential privacy.",
    train=_train,
    rounds=lambda study: boosting.ROUNDS,
    private_answers={Release: _release, ReleaseShare: _release_share},
    private_cost=lambda privacy: Cost(SPENDABLE * privacy.rho),
    check=_check,
    # Whatever trees a query holds, the site bounds what it reveals, and charges the study for it.
    is_in_study=lambda study, step, request: step < boosting.ROUNDS,
)
