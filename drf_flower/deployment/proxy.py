"""An nginx configuration that shows sites only the part of a SuperLink that nodes use."""

import ipaddress
import re
from pathlib import Path

from jinja2 import Template

from drf_flower.certificates import Certificates


def write_proxy_config(
    folder: Path, certificates: Certificates, *, listen_host: str, port: int, superlink_port: int
) -> Path:
    """Write `nginx.conf`: TLS on `listen_host:port`, in front of a TLS SuperLink on loopback."""
    if port == superlink_port or not all(0 < each < 2**16 for each in (port, superlink_port)):
        raise ValueError(f"{port} and {superlink_port} must be different ports, from 1 to 65535")
    address = ipaddress.ip_address(listen_host)
    template = Path(__file__).with_name("nginx.conf.jinja").read_text(encoding="utf-8")
    text = Template(template, keep_trailing_newline=True).render(
        listen=f"[{address}]:{port}" if address.version == 6 else f"{address}:{port}",
        certificate=_nginx_path(certificates.server, folder),
        key=_nginx_path(certificates.server_key, folder),
        superlink=f"https://127.0.0.1:{superlink_port}",
    )
    folder.mkdir(parents=True, exist_ok=True)
    config = folder / "nginx.conf"
    config.write_text(text, encoding="utf-8")
    return config


def _nginx_path(file: Path, folder: Path) -> str:
    """Spell a path for nginx: relative where possible, so that the folder can be moved."""
    file, folder = file.resolve(), folder.resolve()
    text = (file.relative_to(folder) if file.is_relative_to(folder) else file).as_posix()
    if re.search(r'[$"\\\n]', text):
        raise ValueError(f"nginx would misread the path {text!r}: put the file in {folder}")
    return text
