"""Fuzz the validators with atheris, with bounds checks on in the kernels.

    python -m benchmarks.fuzz model|reply|request -max_total_time=600

An input is a list of edits to a valid packet, so that most inputs get past the outer parser.
"""

import logging
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

FOLDER = Path(tempfile.mkdtemp())
os.environ.update(NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(FOLDER))

# ruff: noqa: E402
import atheris
import numpy as np
import pandas as pd

from drf_flower import (
    SitePolicy,
    packet,
)
from drf_flower.federation import agreement, run
from drf_flower.federation.coordinator import Coordinator
from drf_flower.federation.site import read_ask
from drf_flower.forest import model, storage, trees
from drf_flower.local import make_sites
from drf_flower.methods import METHODS
from drf_flower.methods.merge import coordinator as merging
from drf_flower.packet import Packet, pack
from drf_flower.study import Study
from drf_flower.tasks import class_tally, tally

TYPES = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]
RNG = np.random.default_rng(0)
X = pd.DataFrame({"a": RNG.normal(size=60), "b": RNG.choice(["p", "q", None], 60)})
Y = RNG.integers(3, size=60)
PLANS = [
    Study.of(method, n_estimators=2, max_depth=2, random_state=0, evaluate=True, n_jobs=1, **more)
    for method in ("rf_s_dts_wa", "refit", "joint")
    for more in ({"voting": "wv"} if "rf" in method else {}, {"task": "regression"})
]


def edited(source, original):
    header, arrays = bytearray(original.header), [array.copy() for array in original.arrays]
    for _ in range(source.ConsumeIntInRange(1, 4)):
        kind, at = (
            source.ConsumeIntInRange(0, 4),
            source.ConsumeIntInRange(0, max(len(arrays) - 1, 0)),
        )
        if kind == 0 or not arrays:
            start = source.ConsumeIntInRange(0, len(header))
            stop = start + source.ConsumeIntInRange(0, 12)
            header[start:stop] = source.ConsumeBytes(source.ConsumeIntInRange(0, 12))
        elif kind == 1:
            arrays[at] = arrays[at].astype(source.PickValueInList(TYPES))
        elif kind == 2:
            arrays[at] = np.resize(arrays[at], source.ConsumeIntInRange(0, 2 * len(arrays[at]) + 1))
        elif len(cells := arrays[at].view(np.uint8)):
            cells[source.ConsumeIntInRange(0, len(cells) - 1)] = source.ConsumeUInt(1)
    return Packet(bytes(header), arrays)


def carry(plan, answer):
    sites = make_sites([(X[:30], Y[:30]), (X[30:], Y[30:])], SitePolicy.open(), 1)
    coordinator, step = Coordinator(plan, METHODS), 0
    while (request := coordinator.request) is not None:
        nodes = coordinator.nodes or range(2)
        coordinator.receive([(at, answer(step, at, sites[at], request)) for at in nodes])
        step += 1
    return coordinator.forests[plan.methods[0]]


def use(forest):
    outputs = forest.outputs(RNG.normal(size=(9, len(forest.schema.columns))))
    assert np.isfinite(outputs).all() and np.isfinite(forest.feature_importances()).all()


def fuzz_model(source):
    path, forest = FOLDER / "model.drf", source.PickValueInList(FORESTS)
    data = bytearray(storage.file_bytes(edited(source, pack(forest))))
    if source.ConsumeIntInRange(0, 3) == 3:
        data[source.ConsumeIntInRange(0, len(data) - 1)] = source.ConsumeUInt(1)
    path.write_bytes(data)
    try:
        forest = storage.load_forest(path)
    except ValueError:
        return
    use(forest)


def fuzz_reply(source):
    plan, target = source.PickValueInList(PLANS), source.ConsumeIntInRange(0, 8)

    def answer(step, node, site, request):
        reply = site.reply(request)
        return edited(source, reply) if (step, node) == (target, 1) else reply

    try:
        forest = carry(plan, answer)
    except ValueError:
        return
    forest.check()
    use(forest)


def fuzz_request(source):
    plan, target = source.PickValueInList(PLANS), source.ConsumeIntInRange(0, 8)

    def answer(step, node, site, request):
        if (step, node) != (target, 1):
            return site.reply(request)
        try:
            changed = edited(source, request)
            return site.reply(changed, read_ask(changed, METHODS))
        except (ValueError, TypeError):
            return "refused"

    with suppress(ValueError):
        carry(plan, answer)


logging.disable()
np.seterr(all="ignore")
FORESTS = [carry(plan, lambda step, node, site, request: site.reply(request)) for plan in PLANS]
use(FORESTS[0])
for module in (agreement, merging, run, tally, class_tally, model, packet, storage, trees):
    owners = [module, *(own for own in vars(module).values() if isinstance(own, type))]
    for function in (own for owner in owners for own in vars(owner).values()):
        if type(function) is type(use) and function.__module__ == module.__name__:
            atheris.instrument_func(function)
fuzz = {"model": fuzz_model, "reply": fuzz_reply, "request": fuzz_request}[sys.argv.pop(1)]
atheris.Setup(sys.argv, lambda data: fuzz(atheris.FuzzedDataProvider(data)))
atheris.Fuzz()
