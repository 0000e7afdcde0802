"""Writing a file, or a set of files, whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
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


def write_lastingly(path: Path, data: bytes) -> None:
    """As `write_atomically`, for a record that only its owner reads and that guards a site.

    Once this returns, not even a power cut brings back what `path` held before `data`.
    """
    write_atomically(path, data, 0o600)
    if os.name == "posix":  # Windows cannot open a folder
        folder = os.open(path.resolve().parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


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


@contextmanager
def replacing_files(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files then replace their namesakes in `folder`, all or none.

    Other files stay. No system renames several files in one step, so all old ones leave before any
    new one comes. A kill between those renames therefore mixes and loses nothing, and the next call
    completes them.
    """
    staging = folder / ".replacing"
    new, old = staging / "new", staging / "old"
    if old.exists():  # which it does only once `new` is complete
        _swap(folder, new, old)
    shutil.rmtree(staging, ignore_errors=True)
    new.mkdir(parents=True)
    try:
        yield new
        old.mkdir()
        _swap(folder, new, old)
    finally:
        if not old.exists():
            shutil.rmtree(staging, ignore_errors=True)


def _swap(folder: Path, new: Path, old: Path) -> None:
    """Move the files in `new` to `folder`. Those that they replace wait in `old` until all are in.

    After an error or Ctrl-C, it moves them all back.
    """
    names = sorted(path.name for path in new.glob("*"))
    moves = [(folder / name, old / name) for name in names[::-1] if (folder / name).is_file()]
    moves += [(new / name, folder / name) for name in names]
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(begun):
            if not source.exists():
                target.replace(source)
        if not any(old.iterdir()):
            old.rmdir()
        raise
    shutil.rmtree(old)
