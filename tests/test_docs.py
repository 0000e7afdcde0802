"""The docs' Python examples run, their links resolve, and the package works once installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from flower_runtime import flower_env

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)

INSTALLED = """
import drf_flower
from drf_flower.client import ForestClient
from drf_flower.report.folder import write_report
from drf_flower.report.results import Results
from drf_flower.strategies import PerClientAccuracy
from in_process_flower import grid_of, run_classic
from sklearn.datasets import load_iris

assert "site-packages" in drf_flower.__file__
X, y = load_iris(return_X_y=True)
sites = [(X[::2], y[::2]), (X[1::2], y[1::2])]
assert drf_flower.federate(sites).score(X, y) > 0.9
strategy = run_classic(PerClientAccuracy(), grid_of(lambda at: ForestClient(*sites[at]), 2))
assert strategy.model.score(X, y) > 0.9
assert write_report(Results(title="Installed"), "run").exists()
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=flower_env(cwd), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_python_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(EXAMPLE.findall(page.read_text())))
    run(sys.executable, "example.py", cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_installed_outside_the_checkout(source, tmp_path):
    uv = os.environ.get("UV") or shutil.which("uv")
    if uv is None or not (ROOT / ".git").exists():
        pytest.skip("needs uv and a git checkout")
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([uv, "build", "--out-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.run([uv, "venv", "--python", sys.executable, tmp_path / "venv"], check=True)
    subprocess.run([uv, "pip", "install", "--python", python, package], check=True, cwd=tmp_path)
    shutil.copy(ROOT / "tests" / "in_process_flower.py", tmp_path)
    run(python, "-c", INSTALLED, cwd=tmp_path)
    run(python.with_name("drf-flower"), "--help", cwd=tmp_path)
