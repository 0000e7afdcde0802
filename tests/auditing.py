"""A statistical audit: how well can the server tell a site with one extra row from one without?"""

from contextlib import contextmanager
from unittest import mock

import numpy as np
from msgspec.structs import replace
from scipy.stats import beta
from wire import reply

from drf_flower import Schema, SitePolicy
from drf_flower.federation.protocol import Describe
from drf_flower.federation.site import RunState, Site
from drf_flower.federation.spending import OwnPrivacy
from drf_flower.forest.model import Forest
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees
from drf_flower.methods import METHODS
from drf_flower.methods.merge.messages import Grow
from drf_flower.methods.private import Release, ReleaseShare
from drf_flower.privacy import noise
from drf_flower.privacy.boosting import boost
from drf_flower.privacy.budget import Privacy
from drf_flower.privacy.releases import MAX_TREES, PublicRows, Query, exact_sums, release
from drf_flower.privacy.sketch import ladders, one_leaf
from drf_flower.table.columns import Column

CLAIM = Privacy(1.0, 1e-6)
SCHEMA = Schema((Column("x0", bounds=(0.0, 1.0)),), (0, 1), named=False)
WITH = PublicRows.of(SCHEMA, np.array([[0.0], [1.0]]), np.array([0, 1]))
WITHOUT = PublicRows.of(SCHEMA, WITH.values[:1], WITH.labels[:1])
RISK = 1e-5  # of each confidence bound


def lower_bound(without, with_row):
    """On ε, from scores that run higher with the row. A third of them picks the threshold."""

    def bounds(negatives, positives, thresholds):
        n = len(negatives)
        false, true = ((own[:, None] > thresholds).sum(axis=0) for own in (negatives, positives))
        most_false = np.nan_to_num(beta.ppf(1 - RISK, false + 1, n - false), nan=1)
        least_true = np.nan_to_num(beta.ppf(RISK, true, n - true + 1))
        return np.log(np.maximum((least_true - CLAIM.delta) / most_false, 1))

    cut = len(without) // 3
    thresholds = np.quantile(without[:cut], np.linspace(0.5, 1, 101))
    best = bounds(without[:cut], with_row[:cut], thresholds).argmax()
    return bounds(without[cut:], with_row[cut:], thresholds[[best]]).item()


@contextmanager
def noise_cut_to(share):
    gaussian, laplace = noise.gaussian, noise.laplace
    with mock.patch.multiple(
        noise,
        gaussian=lambda exact, sensitivity, rho: gaussian(exact, sensitivity * share, rho),
        laplace=lambda exact, epsilon: laplace(exact, epsilon / share),
    ):
        yield


def _site(sample, name="a", **options):
    return Site(name, sample.values, sample.labels, SitePolicy.open(), METHODS, **options)


def single_queries():
    """Each kind of query, asked with the whole budget."""
    stump = ladders([np.array([0.5])])
    return {
        "row count": [Query(one_leaf(), CLAIM.rho, by_class=False)],
        "class counts": [Query(stump, CLAIM.rho)],
        "residuals": [Query(stump, CLAIM.rho, model=one_leaf(), bias=(0.0, 0.0))],
    }


def whole_run():
    """The queries of a real run of `private`, with one tree a step."""
    queries = boost(SCHEMA, 1, CLAIM.rho, np.random.default_rng(0), size=25)
    asked = [next(queries)]
    try:
        while True:
            asked.append(queries.send(release(WITHOUT, asked[-1])))
    except StopIteration:
        return asked


def _one_site(sample, query):
    return reply(_site(sample), Release(query), SCHEMA).values


def shared_noise(honest_sites, known=0):
    """The secure sum of that many sites, less the noise of `known` of them. One site has rows."""
    empty = PublicRows.of(SCHEMA, WITH.values[:0], WITH.labels[:0])
    terms = {"schema": SCHEMA, "privacy": CLAIM, "honest_sites": honest_sites}

    def answer(sample, query):
        samples = [sample] + [empty] * (honest_sites - 1)
        sites = [_site(rows, str(at), in_process=True) for at, rows in enumerate(samples)]
        describe = Describe("classification", ("private",))
        peers = {site.name: reply(site, describe, **terms).sum_key for site in sites}
        shares, draw = [], noise.gaussian_share

        def watched(*given):
            shares.append(draw(*given))
            return shares[-1].copy()

        with mock.patch.object(noise, "gaussian_share", watched):
            sent = [reply(s, ReleaseShare(query), round=2, peers=peers, **terms) for s in sites]
        total = sum(part.vectors[0] for part in sent).view(np.int64)
        total = total - sum(share.ravel() for share in shares[honest_sites - known :])
        return total / noise.share_factor(query.sensitivity, query.rho, honest_sites)

    return answer


def audit_queries(queries, trials, answer=_one_site):
    """The likelihood-ratio attack. Copies of the trees, each with its own ρ, are the trials."""
    scores = np.zeros((2, trials))
    for query in queries:
        gap = (exact_sums(WITH, query) - exact_sums(WITHOUT, query)).ravel()
        weights, step = gap * query.rho / query.sensitivity**2, MAX_TREES // len(query.trees)
        for first in range(0, trials, step):
            n = min(step, trials - first)
            copies = replace(query, trees=Trees.join([query.trees] * n), rho=query.rho * n)
            for row, sample in zip(scores, (WITHOUT, WITH), strict=True):
                row[first : first + n] += answer(sample, copies).reshape(n, -1) @ weights
    return lower_bound(*scores)


def audit_local_forest(trials, engine="drf-flower", epsilon=CLAIM.epsilon):
    """The attack reads the forest's belief in the extra row's class."""

    def belief(site):
        site.state = RunState()
        trees = reply(site, Grow(1, TreeSettings(max_depth=1)), SCHEMA).trees
        return Forest(SCHEMA, trees).outputs(WITH.values[1:])[0, 1]

    own = OwnPrivacy(Privacy(epsilon), engine)
    sites = [_site(sample, own_privacy=own) for sample in (WITHOUT, WITH)]
    without, with_row = (np.array([belief(site) for _ in range(trials)]) for site in sites)
    return max(lower_bound(without, with_row), lower_bound(-with_row, -without))
