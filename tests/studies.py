"""A small study among sites in this process, carried by hand so that a test can lie to them."""

import dataclasses

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec.structs import replace
from tables import deal, patients
from wire import answer_in

from drf_flower import Schema, SitePolicy, Study
from drf_flower.client import ForestClient
from drf_flower.federation.coordinator import Coordinator
from drf_flower.keys import spell_public_key
from drf_flower.methods import METHODS
from drf_flower.study import Consortium


def new_key(path):
    key, forms = ec.generate_private_key(ec.SECP384R1()), serialization
    path.write_bytes(
        key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption())
    )
    return spell_public_key(key.public_key())


class Hospitals:
    """`tables` and `study` may be changed between runs. Each site has a folder of its own."""

    def __init__(self, folder, method="all", names="abc", rows=None, accept=False, **settings):
        X, y = rows or patients(600)
        self.folder, self.tables = folder, dict(zip(names, deal(X, y, len(names)), strict=True))
        keys = {name: new_key(folder / f"{name}.key") for name in names}
        features = X.drop(columns=[settings["group"]]) if "group" in settings else X
        settings = {
            "schema": Schema.infer(features, y, settings.get("task", "classification")),
            "consortium": Consortium(sites=keys),
            "few_or_uneven_sites": accept,
            "n_estimators": 4,
            "random_state": 0,
        } | settings
        self.study = Study.of(method, **settings)

    def client(self, name, **policy):
        policy = SitePolicy(folder=self.folder / name, **policy)
        key = self.folder / f"{name}.key"
        return ForestClient(*self.tables[name], study=self.study, key=key, policy=policy, n_jobs=1)

    def start(self, name):
        """The site, as a process that has just started."""
        return self.client(name).make_site(name)

    def start_all(self):
        return {name: self.start(name) for name in self.tables}

    def changed(self, **fields):
        return dataclasses.replace(self.study, **fields)

    def without(self, name):
        kept = {site: key for site, key in self.study.consortium.sites.items() if site != name}
        return self.changed(consortium=replace(self.study.consortium, sites=kept))

    def run(self, sites=None, between=lambda step, name, request: request):
        """A whole run. `between` may change what a site is sent. Returns all that was said too."""
        sites, coordinator = (
            sites or self.start_all(),
            Coordinator(self.study, METHODS, deliver=True),
        )
        self.requests, self.replies = [], []
        while (request := coordinator.request) is not None:
            self.requests.append(request)
            step = len(self.requests)
            sent = {name: between(step, name, request) for name in sites}
            self.replies.append({name: sites[name].reply(sent[name]) for name in sites})
            coordinator.receive(self.replies[-1].items())
        return coordinator


def reason(site, packet):
    """Why the site refuses the packet. It is an AttributeError if it answers."""
    return answer_in(site.reply(packet)).reply.reason
