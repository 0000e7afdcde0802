"""The kernel cache, and kernels as plain Python."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from small_forests import checksums

SOURCES = {
    "toy_constants": "STEP = 1",
    "toy_record": "from typing import NamedTuple\nclass Pair(NamedTuple): a: int; b: int",
    "toy_inner": "from toy_constants import STEP\n@inlined\ndef inner(x): return x + STEP",
    "toy_outer": "import toy_inner\n@inlined\ndef outer(x): return 10 * toy_inner.inner(x)",
    "toy_unrelated": "@inlined\ndef unused(x): return 1",
    "toy_kernel": """
from toy_outer import outer
from toy_record import Pair
from toy_unrelated import unused
@kernel
def run(pair: Pair): return defined_later(pair.a)
@inlined
def defined_later(x): return outer(x)
""",
}


@pytest.mark.parametrize(
    ("module", "old", "new", "result"),
    [
        ("toy_outer", "10", "20", 60),
        ("toy_inner", "+", "-", 10),
        ("toy_constants", "1", "5", 70),
        ("toy_record", "a: int; b: int", "b: int; a: int", 30),
        ("toy_unrelated", "1", "2", 30),
    ],
)
def test_a_kernel_is_compiled_again_when_what_it_uses_changes(
    module, old, new, result, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, source):
        header = "from drf_flower.compiled import inlined, kernel\n"
        (tmp_path / f"{name}.py").write_text(header + source)

    def import_and_run(meanwhile=lambda: None):
        importlib.invalidate_caches()
        toy = importlib.import_module("toy_kernel")
        meanwhile()
        try:
            return toy.run(toy.Pair(a=2, b=9)), bool(toy.run.stats.cache_hits)
        finally:
            for name in SOURCES:
                del sys.modules[name]

    for name, source in SOURCES.items():
        write(name, source)
    # The change comes between import and first call, as an upgrade might.
    assert import_and_run(lambda: write(module, SOURCES[module].replace(old, new))) == (30, False)
    assert import_and_run() == (result, module == "toy_unrelated")


@pytest.mark.slow
def test_without_the_jit_the_forests_are_the_same():
    script = [sys.executable, Path(__file__).with_name("small_forests.py")]
    printed = subprocess.check_output(
        script, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, text=True
    )
    assert printed.splitlines() == list(checksums())


@pytest.mark.slow
def test_of_ten_sites_that_start_together_one_compiles(tmp_path):
    fit = "import numpy; from drf_flower import RandomForestClassifier as Forest; X = numpy.eye(4)"
    fit += "; print(Forest(bootstrap=False).fit(X, range(4)).predict(X))"
    cache = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    options = {"env": os.environ | cache, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    sites = [subprocess.Popen([sys.executable, "-c", fit], **options) for _ in range(10)]
    outputs = [site.communicate()[0].decode() for site in sites]
    assert all("[0 1 2 3]" in output for output in outputs)
    assert "compiling its kernels" in "".join(outputs)
    assert len(re.findall("data saved to .*grow_batch", "".join(outputs))) == 1
