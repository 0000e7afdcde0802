"""An nginx configuration that shows sites only the part of a SuperLink that nodes use."""

import ipaddress
import re
from pathlib import Path

from drf_flower.deployment.certificates import Certificates

# The Fleet API without register-node and unregister-node. Stock SuperNodes need get-run and get-fab.
NODE_CALLS = (
    "activate-node",
    "deactivate-node",
    "send-node-heartbeat",
    "pull-messages",
    "push-messages",
    "pull-object",
    "push-object",
    "confirm-message-received",
    "get-run",
    "get-fab",
)

_CONFIG = """\
# Start with: nginx -p THIS_FOLDER -c nginx.conf
daemon off;
pid nginx.pid;
error_log stderr;
events {{ worker_connections 1024; }}

http {{
    access_log off;
    server_tokens off;

    # Bodies are streamed, so nothing is written here.
    client_body_temp_path nginx-temp;
    proxy_temp_path nginx-temp;
    fastcgi_temp_path nginx-temp;
    uwsgi_temp_path nginx-temp;
    scgi_temp_path nginx-temp;
    proxy_http_version 1.1;
    proxy_request_buffering off;
    proxy_buffering off;

    # Flower cuts arrays into 5 MiB requests, so this does not limit the size of a reply.
    client_max_body_size 64m;
    proxy_read_timeout 1h;
    proxy_send_timeout 1h;

    proxy_ssl_protocols TLSv1.2 TLSv1.3;

    server {{
        listen {listen} ssl;
        ssl_protocols TLSv1.2 TLSv1.3;
        ssl_certificate {certificate};
        ssl_certificate_key {key};

        # The SuperLink's other paths let anyone submit runs and register nodes.
        location / {{ return 404; }}

        # Each line names the path it forwards, so the caller's spelling never reaches the SuperLink.
{locations}
    }}
}}
"""
_LOCATION = "        location = {path} {{ proxy_pass https://127.0.0.1:{port}{path}; }}"


def write_proxy_config(
    folder: Path, certificates: Certificates, *, listen_host: str, port: int, superlink_port: int
) -> Path:
    """Write `nginx.conf`: TLS on `listen_host:port`, in front of a TLS SuperLink on loopback."""
    if port == superlink_port or not all(0 < each < 2**16 for each in (port, superlink_port)):
        raise ValueError(
            "the proxy and the SuperLink need different ports from 1 to 65535, "
            f"not {port} and {superlink_port}"
        )
    address = ipaddress.ip_address(listen_host)
    text = _CONFIG.format(
        listen=f"[{address}]:{port}" if address.version == 6 else f"{address}:{port}",
        certificate=_quoted(certificates.server, folder),
        key=_quoted(certificates.server_key, folder),
        locations="\n".join(
            _LOCATION.format(path=f"/v1/fleet/{call}", port=superlink_port) for call in NODE_CALLS
        ),
    )
    folder.mkdir(parents=True, exist_ok=True)
    config = folder / "nginx.conf"
    config.write_text(text, encoding="utf-8")
    return config


def _quoted(file: Path, folder: Path) -> str:
    """Spell a path for nginx: relative where possible, so that the folder can be moved."""
    file, folder = file.resolve(), folder.resolve()
    text = (file.relative_to(folder) if file.is_relative_to(folder) else file).as_posix()
    if re.search(r'[$"\\\n]', text):
        raise ValueError(f"nginx would misread the path {text!r}: put the file in {folder}")
    return f'"{text}"'
