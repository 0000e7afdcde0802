"""The folder that `drf-flower init` writes."""

import os
import shlex
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from jinja2 import Template

from drf_flower.certificates import write_certificates
from drf_flower.deployment.proxy import write_proxy_config

_APP = '''"""The installed drf-flower does the work. Pinned sites never run this file."""

from drf_flower.deployment.server_app import app as server
from drf_flower.deployment.site_app import app as client

__all__ = ["client", "server"]
'''


def _render(name: str, **values: object) -> str:
    text = Path(__file__).with_name(f"{name}.jinja").read_text(encoding="utf-8")
    return str(Template(text, keep_trailing_newline=True).render(values))


def write_project(folder: Path, host: str, port: int, superlink_port: int, sites: int) -> str:
    """Write every file or none, and return the commands to run next."""
    local = host in ("localhost", "127.0.0.1")
    listen = "127.0.0.1" if local else "::" if ":" in host else "0.0.0.0"
    authority = msgspec.json.encode(str(folder.resolve() / "ca.crt")).decode()  # TOML's quoting too
    texts = {
        "pyproject.toml": _render("pyproject.toml", sites=sites),
        "forest_app.py": _APP,
        ".flwr/config.toml": '[superlink]\ndefault = "coordinator"\n\n[superlink.coordinator]\n'
        f'address = "127.0.0.1:{superlink_port}"\nroot-certificates = {authority}\n',
    }
    with TemporaryDirectory() as scratch:
        draft = Path(scratch)
        certificates = write_certificates(draft, host)
        write_proxy_config(
            draft, certificates, listen_host=listen, port=port, superlink_port=superlink_port
        )
        (draft / ".flwr").mkdir()
        for name, text in texts.items():
            (draft / name).write_text(text, encoding="utf-8")
        files = sorted(file.relative_to(draft) for file in draft.rglob("*") if file.is_file())
        if taken := [folder / file for file in files if os.path.lexists(folder / file)]:
            raise ValueError(f"{taken[0]} exists, and init never overwrites: choose another folder")
        (folder / ".flwr").mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.move(draft / file, folder / file)
    return _render(
        "next_steps.txt",
        folder=shlex.quote(str(folder)),
        address=f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
        superlink_port=superlink_port,
        local=local,
    ).rstrip()
