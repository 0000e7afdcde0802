"""What a guarded site says of a model that the coordinator chose, and of its own trees."""

import numpy as np
import pytest
from studies import Hospitals
from tables import blobs, curve, deal, tally
from wire import reply

from drf_flower import RandomForestClassifier, Schema, SitePolicy, federate
from drf_flower.client import ForestClient
from drf_flower.federation import scoring
from drf_flower.federation.protocol import Finish
from drf_flower.forest.model import Forest
from drf_flower.forest.sparse import SparseRows
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees
from drf_flower.methods.merge.messages import Grow
from drf_flower.privacy import noise
from drf_flower.report.page import render
from drf_flower.report.results import MethodResult, Results
from drf_flower.report.sections import sections_of
from drf_flower.tasks.tally import combine

SECRET = b"s" * 32
ALONE = 1, TreeSettings(max_depth=1)


@pytest.fixture
def spent(monkeypatch):
    """The ρ of each draw of noise on scores."""

    def gaussian(exact, sensitivity, rho):
        spent.append(rho)
        return noise.gaussian(exact, sensitivity, rho)

    spent = []
    monkeypatch.setattr(scoring, "gaussian", gaussian)
    return spent


def scored(rows, forest, **policy):
    site = ForestClient(*rows, policy=SitePolicy(secret=SECRET, **policy), n_jobs=1).make_site("a")
    return reply(site, Finish(forest, ALONE)), site


def singling_out(schema, value):
    """A model that says class 1 for this one value, and class 0 for all others."""
    nodes, cuts = np.array([1, -1, 3, -2, -1], np.int32), np.array([value - 0.5, value + 0.5])
    trees = Trees.of(np.array([5]), nodes, np.zeros(2, np.int32), cuts, SparseRows.empty(0))
    return Forest(schema, trees)


def test_models_that_single_out_a_held_out_row_learn_little_and_run_out():
    rows = np.arange(500.0)[:, None], np.random.default_rng(0).integers(2, size=500)
    schema = Schema.infer(*rows)
    _, site = scored(rows, singling_out(schema, -5), max_evaluations=61)
    held = np.flatnonzero(site._rows.test_rows)[:61]
    answers = [scored(rows, singling_out(schema, at), max_evaluations=61)[0] for at in held]
    correct = np.array([answer.federated["correct"] for answer in answers[:60]])
    assert np.mean((correct > np.median(correct)) == rows[1][held[:60]]) < 0.7
    assert "used its 61 evaluations" in answers[60].reason


def test_the_same_model_gets_the_same_noise_and_exact_scores_stay():
    rows = blobs(1500, 2)
    forest = RandomForestClassifier(3, random_state=0).fit(*blobs(1500, 2)).forest_
    first, site = scored(rows, forest, max_evaluations=1)
    assert first.same_as(scored(rows, forest, max_evaluations=1)[0])
    assert (
        site.scores.sent.federated.noise_variance > 0 == site.scores.exact.federated.noise_variance
    )
    assert site.scores.sent.federated.loss != site.scores.exact.federated.loss


@pytest.mark.parametrize("n_classes", [2, 3, 0])
def test_noised_scores_are_roughly_right_and_cost_what_is_stated(n_classes, spent):
    rows = blobs(2000, n_classes) if n_classes else curve(2000)
    task = "classification" if n_classes else "regression"
    forest = federate([rows], "all", task=task, n_estimators=5, max_depth=3, random_state=0).forest_
    site = ForestClient(*rows, policy=SitePolicy(secret=SECRET)).make_site("a")
    reply(site, Finish(forest, (1, forest.grown_with)))
    exact, sent = site.scores.exact.federated, site.scores.sent.federated
    sent.check(forest.schema.task.empty_tally())
    for name in ("accuracy", "auc") if n_classes else ("rmse",):
        assert sent.metrics()[name] == pytest.approx(exact.metrics()[name], rel=0.15)
    for found, true in (
        (sent.estimates()[sent.headline_metric], exact.metrics()[sent.headline_metric]),
        (sent.paired_gain(), exact.paired_gain().value),
    ):
        assert found.low < true < found.high
    assert 0 < sum(spent) <= scoring.EVALUATION_RHO * (1 + 1e-9)


def test_a_class_for_each_cell_gets_no_scores():
    rows = np.arange(500.0)[:, None], np.arange(500) % 2
    schema = Schema(Schema.infer(*rows).columns, tuple(range(5000)), named=False)
    assert "more classes" in scored(rows, singling_out(schema, 1))[0].reason


def test_the_model_arrives_and_says_why_it_has_no_scores():
    def run(**policy):
        policy = SitePolicy(**policy)
        return federate(
            deal(*blobs(), 2), "rf_s_dts_wa", policy=policy, evaluate=True, n_estimators=4
        )

    model = run(max_evaluations=0)
    assert (model.n_estimators, model.evaluations_) == (4, {})
    assert "Site 0 gave no evaluation: it has used its 0" in model.federation_.notes[0]
    model = run()
    scored = {"all": MethodResult(evaluations=model.evaluations_)}
    results = Results(title="", methods=scored)
    assert "add noise" in render(results, sections_of(results))
    assert combine(each.federated for each in model.evaluations_.values()).rows == 120


def test_a_study_that_is_run_again_gets_the_same_noised_scores(tmp_path):
    hospitals = Hospitals(tmp_path, "rf_s_dts_a", evaluate=True)
    first, again = (hospitals.run().evaluations["a"] for _ in range(2))
    assert first.federated.noise_variance > 0
    assert first.same_as(again)


def test_a_model_that_the_sites_built_gets_rounded_counts_at_no_cost():
    rows = blobs(1500, 2)
    forest = RandomForestClassifier(3, max_depth=2, random_state=0).fit(*rows).forest_
    _, site = scored(rows, forest, max_evaluations=0)
    exact, sent, _ = scoring.score_held_out(site._rows, Finish(forest, ALONE), built_here=True)
    assert (sent.federated.step, sent.federated.noise_variance) == (5, 0)
    assert sent.federated.correct == 5 * round(exact.federated.correct / 5)
    assert sent.federated.metrics()["brier"] == pytest.approx(
        exact.federated.metrics()["brier"], abs=0.001
    )


def test_tree_scores_have_noise_that_asking_again_does_not_average_out():
    values = np.repeat([0.0, 1.0], 500)[:, None]
    rows = values, values[:, 0].astype(int)

    def scores(n_trees, **terms):
        request = Grow(n_trees, TreeSettings(), hold_out=True, score=True, weigh=True)
        site = ForestClient(*rows).make_site("a")
        return reply(site, request, Schema.infer(*rows), **terms)

    first, again = scores(30), scores(40, seed=1, run="other")
    assert np.array_equal(first.accuracy, again.accuracy[:30])
    assert first.accuracy.std() > 0.02  # every tree is right on every row
    assert len(set(first.trees.vote_weights.values)) > 30


@pytest.mark.parametrize("classes", [True, False])
def test_rounded_tallies_carry_no_row_in_their_last_digits(classes):
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=300)
    share = np.clip(truth / 2 + rng.random(300) / 2, 0.01, 0.99)

    def rounded(nudge):
        outputs = share + nudge * (np.arange(300) == 0)
        outputs = np.column_stack([1 - outputs, outputs]) if classes else outputs
        return tally(outputs, truth, 5, rival=outputs[::-1])

    assert rounded(0) == rounded(1e-5)
