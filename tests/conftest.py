import logging
import os
from pathlib import Path

import pytest
from entropy import seeded_entropy
from hypothesis import settings

# Flower reads these when it is imported.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

ROOT = Path(__file__).resolve().parents[1]


def pytest_addoption(parser):
    parser.addoption("--entropy", default="0", help="the seed of all secrets, keys and noise")


@pytest.fixture(autouse=True)
def repeatable(request):
    """A test gets the same secrets, keys and noise each time, unless it is `real_entropy`."""
    if request.node.get_closest_marker("real_entropy"):
        yield
    else:
        with seeded_entropy(request.config, request.node.name):
            yield


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    """So does a fixture that tests share, whichever of them comes first."""
    if fixturedef.scope == "function":
        return (yield)
    with seeded_entropy(request.config, fixturedef.argname):
        return (yield)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets, which is not part of the repository."""
    folder = Path(os.environ.get("DRF_FLOWER_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the real data sets are absent: set DRF_FLOWER_DATA to their folder")
    return folder


@pytest.fixture(autouse=True)
def scratch_site_state(tmp_path, monkeypatch):
    """Keeps guarded sites' secrets, ledgers and logs out of the user's home folder."""
    monkeypatch.setenv("DRF_FLOWER_STATE", str(tmp_path / "site-state"))


@pytest.fixture(autouse=True)
def scratch_logging(monkeypatch):
    """A command sets up logging for the life of its process, and here that life is one test.

    A handler that stayed would write to the test's captured stream after pytest has closed it.
    """
    log = logging.getLogger("drf_flower")
    level = log.level
    monkeypatch.setattr(log, "handlers", list(log.handlers))
    yield
    log.setLevel(level)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and returns its output and its error output."""
    from drf_flower.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        output = capsys.readouterr()
        assert ended.value.code == code, output.err
        return output

    return run
