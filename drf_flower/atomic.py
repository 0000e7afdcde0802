"""Writing a file whole or not at all."""

import os
import secrets
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], data: bytes, mode: int = 0o666) -> None:
    """Write `data` to `path`. After a crash the file holds what it held before, or all of `data`.

    Missing folders are made. The file gets the permissions `mode`, less the umask.
    """
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_new(private: dict[Path, bytes], public: dict[Path, bytes]) -> None:
    """Write files, or none if one exists. Unlike the `public`, the `private` are their owner's."""
    files = private | public
    for path in files:
        if os.path.lexists(path):
            raise ValueError(f"{path} exists, and is never overwritten: choose another name")
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        mode = 0o600 if path in private else 0o644
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
