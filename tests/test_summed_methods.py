"""`refit`, and the secure sums under it and `joint`."""

import numpy as np
import pytest
from in_process_flower import grid_of, run_classic
from msgspec.structs import replace
from sklearn.metrics import log_loss
from tables import blobs, contents, deal, patients
from test_federate import carry, train
from wire import answer_in, ask_in

from drf_flower import RandomForestClassifier, SitePolicy, strategies
from drf_flower.client import ForestClient
from drf_flower.federation.protocol import Sealed, Sums
from drf_flower.methods import METHODS
from drf_flower.methods.joint import outline as joint
from drf_flower.methods.refit import coordinator as refit
from drf_flower.packet import pack
from drf_flower.partition import dirichlet
from drf_flower.strategies import message

X, y = patients(900)
ALLOWING = {"allow": ["refit", "joint"], "secret": b"for tests"}


def by_class(labels):
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


@pytest.mark.parametrize("method", ["refit", "joint"])
def test_bounding_a_round_changes_only_the_number_of_rounds(method, monkeypatch):
    settings = {"n_estimators": 4, "max_depth": 3, "random_state": 0}
    sites, policy = deal(X, y, 3), SitePolicy.guarded(**ALLOWING)
    whole = train(sites, method, policy=policy, evaluate=True, **settings)
    monkeypatch.setattr(joint, "ROUND_BYTES", 200)
    monkeypatch.setattr(refit, "ROUND_BYTES", 200)
    monkeypatch.setattr(joint, "_ROWS_AT_ONCE", 2000)
    classic, modern = (kind.ForestStrategy(method, **settings) for kind in (strategies, message))
    grids = [grid_of(lambda at: ForestClient(*sites[at], policy=policy), 3) for _ in range(2)]
    run_classic(classic, grids[0])
    modern.start(grids[1])
    for strategy in (classic, modern):
        assert strategy.model.federation_.rounds > strategy.rounds
        assert contents(strategy.model) == contents(whole)


def test_refit_wins_back_what_unlike_sites_lose_and_is_calibrated():
    values, labels = blobs(6000, 8, 15)
    seen, (new, truth) = (values[:4000], labels[:4000]), (values[4000:], labels[4000:])
    sites = deal(*seen, dirichlet(seen[1], 8, 0.1, random_state=0))
    merged, model = train(sites), train(sites, "refit")
    pooled = RandomForestClassifier(64, random_state=0).fit(*seen)
    assert model.score(new, truth) > (merged.score(new, truth) + pooled.score(new, truth)) / 2
    shares = model.predict_proba(new)
    assert shares.max(axis=1).mean() == pytest.approx(model.score(new, truth), abs=0.04)
    assert log_loss(truth, shares) < log_loss(truth, merged.predict_proba(new))
    assert train(sites, "refit", validation=(new, truth)).federation_.rounds == 3


def test_refit_learns_from_sites_of_one_class():
    assert train(deal(X, y, by_class(y)), "refit", n_estimators=20).score(*patients(seed=1)) > 0.9


@pytest.mark.parametrize("method", ["refit", "joint"])
def test_the_server_sees_only_noise_but_gets_the_plain_model(method):
    def run(**policy):
        inbox = []

        def record(site, request, reply):
            is_open = not isinstance(ask_in(request).request, Sealed)
            if is_open and isinstance(sums := answer_in(reply).reply, Sums) and sums.vectors:
                inbox.append(np.concatenate([vector.view(np.uint8) for vector in sums.vectors]))
            return reply

        return carry(record, SitePolicy.guarded(**ALLOWING, **policy), method), inbox

    (plain, counts), (masked, inbox) = run(plain_sums=True), run()
    assert contents(masked) == contents(plain)
    assert (np.concatenate(counts) == 0).mean() > 0.3
    assert (np.concatenate(inbox) == np.concatenate(counts)).mean() < 0.01
    masks = {(seen - own)[:16].tobytes() for seen, own in zip(inbox, counts, strict=True)}
    assert len(masks) == len(inbox)


def test_a_guarded_site_sums_only_on_its_own_terms():
    with pytest.raises(ValueError, match="has not allowed the method 'refit'"):
        train(deal(X, y, 3), "refit", policy=SitePolicy.guarded(allow=["joint"]))
    with pytest.raises(ValueError, match="secure sums over at least 3 sites"):
        train(deal(X, y, 2), "joint", policy=SitePolicy.guarded(**ALLOWING))
    with pytest.raises(ValueError, match="secure sums over at least 3 sites"):
        train(deal(X, y, 2), "refit", policy=SitePolicy.guarded(**ALLOWING))
    lenient = SitePolicy.guarded(**ALLOWING, plain_sums=True)
    assert train(deal(X, y, 2), "joint", policy=lenient).score(X, y) > 0.9


def test_a_site_neither_repeats_a_round_nor_changes_its_peers():
    def probe(site, request, reply):
        ask = ask_in(request)
        if ask.peers:
            assert b"answered this round" in site.reply(request).header
            others = {
                name: replace(key, key=key.key[::-1]) if name != site.name else key
                for name, key in ask.peers.items()
            }
            changed = pack(replace(ask, round=ask.round + 1, peers=others))
            assert b"set of sites changed" in site.reply(changed).header
        return reply

    assert not carry(probe, SitePolicy.guarded(**ALLOWING), "joint").federation.cut_short


def test_refit_fails_with_the_cause_if_a_site_drops_out():
    def tamper(site, request, reply):
        summing = type(getattr(ask_in(request), "request", None)).__name__ == "SumLeaves"
        return "it did not reply" if site.name == "1" and summing else reply

    with pytest.raises(ValueError, match="Site 1: it did not reply"):
        carry(tamper, SitePolicy.guarded(**ALLOWING), "refit")


def test_a_study_allows_refit_only_so_many_steps(monkeypatch):
    monkeypatch.setattr(refit, "ROUND_BYTES", 1)
    asked = []

    def record(site, request, reply):
        if site.name == "1" and ask_in(request):
            asked.append(ask_in(request).request)
        return reply

    carry(record, SitePolicy.guarded(**ALLOWING), "refit")
    sums = [request for request in asked if isinstance(request, refit.SumLeaves | refit.Calibrate)]
    allows = METHODS["refit"].is_in_study
    assert len(sums) > 3 and all(allows(None, *step) for step in enumerate(sums, 1))
    assert not any(allows(None, step, request) for step in (0, 10, 999) for request in sums)
