"""Open and sealed sums, against a coordinator that holds no key and may lie."""

import numpy as np
import pytest
from msgspec.structs import replace
from tables import deal, patients
from wire import answer_in, ask_in

from drf_flower import Schema, SitePolicy, Study
from drf_flower.federation.coordinator import Coordinator
from drf_flower.federation.method import Method
from drf_flower.federation.protocol import Message, Refusal, Sealed, Summed
from drf_flower.federation.site import Site
from drf_flower.methods import METHODS
from drf_flower.packet import pack

X, y = patients(300)
TABLES = dict(zip("abc", deal(X, y, 3), strict=True))
LAYOUT = [(np.dtype(np.uint16), 1000), (np.dtype(np.uint64), 1)]
RECEIVED = {}


class OpenAges(Summed, frozen=True):
    note: int = 0


class SealedAges(Sealed, frozen=True):
    pass


class Read(Message, frozen=True):
    pass


def by_age(ages):
    return [np.bincount(np.nan_to_num(ages).astype(int), minlength=1000).astype(np.uint16)]


def ages(rows, request):
    return [*by_age(rows.values[:, 0]), np.array([len(rows.values)], np.uint64)]


def read(rows, request):
    RECEIVED[rows.name] = rows.sealed_total
    return Read()


def train(run):
    RECEIVED["first"] = yield from run.total(OpenAges(), LAYOUT)
    RECEIVED["second"] = yield from run.total(OpenAges(), LAYOUT)
    yield from run.seal(SealedAges(), 2008)
    yield from run.ask(Read(), Read, lambda reply: None)
    raise StopRun


class StopRun(Exception):
    pass


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    answers = {OpenAges: ages, SealedAges: ages, Read: read}
    method = Method(name="ages", summary="", discloses="", train=train, rounds=len, answers=answers)
    monkeypatch.setitem(METHODS, "ages", method)
    RECEIVED.clear()


def run(lie=lambda name, ask: ask, **policy):
    """The replies of each round, by site."""
    policy = SitePolicy(allow=["ages"], **policy)
    sites = [Site(name, *rows, policy, METHODS) for name, rows in TABLES.items()]
    coordinator, heard = Coordinator(Study.of("ages", schema=Schema.infer(X, y)), METHODS), []
    with pytest.raises((StopRun, ValueError)):
        while True:
            ask = ask_in(coordinator.request)
            answers = {site.name: site.reply(pack(lie(site.name, ask))) for site in sites}
            heard.append({name: answer_in(answer).reply for name, answer in answers.items()})
            coordinator.receive(answers.items())
    return heard


def is_pooled(total):
    return np.array_equal(total[0], by_age(X.iloc[:, 0])[0]) and total[1].tolist() == [len(X)]


@pytest.mark.parametrize("plain", [False, True])
def test_an_open_total_reaches_the_coordinator_and_a_sealed_one_the_sites(plain):
    run(plain_sums=plain)
    assert all(is_pooled(RECEIVED[reader]) for reader in ("first", "second", *TABLES))


def test_the_coordinator_sees_noise_that_never_repeats():
    _, first, second, sealed, _ = run()
    seen = [step[name].vectors[0] for step in (first, second) for name in TABLES]
    seen += [part.sealed[:2000].view(np.uint16) for part in sealed.values()]
    seen += [sum(seen[-3:]), seen[0] - seen[3]]
    assert all((vector < 100).mean() < 0.02 for vector in seen)


def test_one_lie_to_one_site_spoils_every_later_sum():
    def lie(name, ask):
        return replace(ask, request=OpenAges(1)) if (name, ask.round) == ("b", 2) else ask

    heard = run(lie)
    assert (RECEIVED["second"][0] < 100).mean() < 0.02
    assert all("told different things" in reply.reason for reply in heard[-1].values())


def test_a_key_listed_twice_is_refused():
    def lie(name, ask):
        twins = {"0": ask.peers["c"]} if ask.peers else {}
        return replace(ask, peers=ask.peers | twins)

    assert "lists a key twice" in run(lie)[-1]["b"].reason


def flipped(part):
    sealed = part.sealed.copy()
    sealed[0] ^= 1
    return replace(part, sealed=sealed)


@pytest.mark.parametrize(
    "change",
    [
        lambda parts: parts | {"b": flipped(parts["b"])},
        lambda parts: parts | {"b": parts["c"], "c": parts["b"]},
        lambda parts: {name: parts[name] for name in "ab"},
        lambda parts: {},
    ],
    ids=["changed", "swapped", "left out", "withheld"],
)
def test_a_sealed_sum_cannot_be_altered(change):
    def lie(name, ask):
        return replace(ask, sealed_parts=change(ask.sealed_parts)) if ask.sealed_parts else ask

    assert all(isinstance(reply, Refusal) for reply in run(lie)[-1].values())
    assert not RECEIVED.keys() & TABLES.keys()
