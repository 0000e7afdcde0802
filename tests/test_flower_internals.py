"""What we use of Flower beyond its public API lies in one module, and is still where it was.

Nothing of drf_flower is imported at the top, so that these tests run when that import fails.
"""

import ast
import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "drf_flower"
INTERNALS = PACKAGE / "flower" / "internals.py"
# Flower's public API is the `__all__` of these packages.
PUBLIC = {"app", "client", "clientapp", "clientapp.mod", "common", "server", "server.strategy"}
PUBLIC |= {"serverapp", "serverapp.strategy"}


def flower_imports(file):
    """The full name of everything that the file imports from Flower, in functions too."""
    names = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [prefix + alias.name for alias in node.names]
    return [name for name in names if name.split(".")[0] == "flwr"]


def is_public(name):
    package, _, member = name.rpartition(".")
    return (
        package.removeprefix("flwr.") in PUBLIC
        and member in importlib.import_module(package).__all__
    )


def test_only_one_module_imports_what_flower_keeps_private():
    strays = [
        f"{file.relative_to(PACKAGE)} imports {name}"
        for file in PACKAGE.rglob("*.py")
        if file != INTERNALS
        for name in flower_imports(file)
        if not is_public(name)
    ]
    assert not strays, "import these in flower/internals.py, and from there"


@pytest.mark.parametrize("name", flower_imports(INTERNALS))
def test_flower_has_not_moved(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        pytest.fail(f"Flower has moved {name}, which flower/internals.py uses: {error}", False)


def test_flower_has_not_moved_the_context_of_a_classic_client():
    from flwr.app import Message, MessageType
    from flwr.client import NumPyClient
    from flwr.common import FitIns, Parameters
    from in_process_flower import grid_of

    from drf_flower.flower import internals

    seen = []

    class Watcher(NumPyClient):
        def fit(self, parameters, config):
            context = decoy  # noqa: F841 (a user's variable must not be taken for Flower's)
            seen.append(internals.classic_context())
            return [], 1, {}

    grid = grid_of(lambda at: Watcher(), 2)
    (node, expected), (_, decoy) = grid.contexts.items()
    content = internals.fitins_to_recorddict(FitIns(Parameters([], ""), {}), True)
    grid.send_and_receive([Message(content, node, MessageType.TRAIN)])
    assert seen == [expected], (
        "Flower no longer calls a client from handle_legacy_message_from_msgtype with a variable "
        "`context`, which classic_context in flower/internals.py reads"
    )
    assert internals.classic_context() is None


def test_a_client_loads_no_more_of_flower_than_a_client_app_does():
    script = (
        "import sys, flwr.clientapp; before = set(sys.modules); import drf_flower.client\n"
        "print([name for name in set(sys.modules) - before if name.startswith(('flwr', 'httpx'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
