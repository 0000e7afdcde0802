"""A statistical audit: how well can the server tell a site with one extra row from one without?"""

from contextlib import contextmanager
from unittest import mock

import numpy as np
from msgspec.structs import replace
from scipy.stats import beta
from wire import reply

from drf_flower import Schema, SitePolicy
from drf_flower.federation.site import RunState, Site
from drf_flower.federation.spending import OwnPrivacy
from drf_flower.forest.model import Forest
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees
from drf_flower.methods import METHODS
from drf_flower.methods.merge.messages import Grow
from drf_flower.methods.private import Release
from drf_flower.privacy import noise
from drf_flower.privacy.boosting import boost
from drf_flower.privacy.budget import Privacy
from drf_flower.privacy.releases import PublicRows, Query, exact_sums, release
from drf_flower.privacy.sketch import ladders, one_leaf
from drf_flower.table.columns import Column

CLAIM = Privacy(1.0, 1e-6)
SCHEMA = Schema((Column("x0", bounds=(0.0, 1.0)),), (0, 1), named=False)
WITH = PublicRows(SCHEMA, np.array([[0.0], [1.0]]), np.array([0, 1]))
WITHOUT = PublicRows(SCHEMA, WITH.values[:1], WITH.labels[:1])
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


def _site(sample, **options):
    return Site("a", sample.values, sample.labels, SitePolicy.open(), METHODS, **options)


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


def audit_queries(queries, trials):
    """The likelihood-ratio attack. Copies of the trees, each with its own ρ, are the trials."""
    scores = np.zeros((2, trials))
    for query in queries:
        exact, sensitivity = exact_sums(WITHOUT, query)
        weights = (exact_sums(WITH, query)[0] - exact).ravel() * query.rho / sensitivity**2
        copies = replace(query, trees=Trees.join([query.trees] * trials), rho=query.rho * trials)
        for own, sample in zip(scores, (WITHOUT, WITH), strict=True):
            own += (
                reply(_site(sample), Release(copies), SCHEMA).values.reshape(trials, -1) @ weights
            )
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
