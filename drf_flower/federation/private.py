"""`private`: all sites answer the same queries, each with its full noise."""

import math

import numpy as np
from msgspec.structs import replace

from drf_flower.checks import require, within
from drf_flower.compiled import Array
from drf_flower.federation.messages import Noisy, Release
from drf_flower.federation.plan import Plan
from drf_flower.federation.run import Conversation, Run
from drf_flower.forest.model import Federation, Forest
from drf_flower.privacy import boosting
from drf_flower.privacy.budget import SPENDABLE
from drf_flower.privacy.releases import Query
from drf_flower.seeds import derive_seed


def rounds(plan: Plan) -> int:
    return boosting.ROUNDS


def _pooled(run: Run, query: Query) -> Conversation[Array]:
    shape = query.shape(run.schema)

    def check(reply: Noisy) -> None:
        fits = len(reply.values) == math.prod(shape) and within(reply.values, -(2.0**63), 2.0**63)
        require(fits, "its sums have the wrong size, or are out of range")

    replies = yield from run.ask(Release(query), Noisy, check)
    return np.asarray(sum(reply.values for reply in replies.values())).reshape(shape)


def train(run: Run) -> Conversation[Forest]:
    plan, privacy = run.plan, run.plan.privacy
    assert privacy
    size = None if plan.any_size else plan.n_estimators
    rng = np.random.default_rng(derive_seed("private", plan.seed))
    queries = boosting.boost(run.schema, len(run.nodes), SPENDABLE * privacy.rho, rng, size)
    query = next(queries)
    try:
        while True:
            query = queries.send((yield from _pooled(run, query)))
    except StopIteration as end:
        forest: Forest = end.value
    record = Federation("private", epsilon=privacy.epsilon, delta=privacy.delta)
    return replace(forest, federation=record)
