"""Finished trees on disk, from which a killed job resumes. docs/mpi.md describes the files."""

import contextlib
import re
from pathlib import Path
from typing import Any

import msgspec

from drf_flower.atomic import write_atomically
from drf_flower.forest.model import Forest
from drf_flower.forest.storage import load_forest, save_forest
from drf_flower.forest.trees import Trees
from drf_flower.scaling.ranks import Ranks

VERSION = 1
_MANIFEST = "job.json"
_TREE_FILE = re.compile(r"(.+)_(\d+)-(\d+)\.drf")


class _Manifest(msgspec.Struct):
    version: int
    job: dict[str, Any] = {}
    sites: int = 1


class StoredTrees(msgspec.Struct):
    """The stored trees of one forest."""

    folder: Path
    name: str
    seconds: float  # of growth between two files
    stretches: list[tuple[int, int]]

    def _path(self, start: int, stop: int) -> Path:
        return self.folder / f"{self.name}_{start}-{stop}.drf"

    def indices(self) -> set[int]:
        return {index for stretch in self.stretches for index in range(*stretch)}

    def put(self, start: int, forest: Forest) -> None:
        self.stretches.append((start, start + len(forest.trees)))
        save_forest(forest, self._path(*self.stretches[-1]))

    def learn_from(self, ranks: Ranks) -> None:
        """Add what the other ranks have put."""
        lists = ranks.gather(self.stretches, list[tuple[int, int]])
        self.stretches = sorted({stretch for own in lists for stretch in own})

    def take(self, wanted: range) -> Trees:
        parts = []
        for start, stop in self.stretches:
            if overlap := range(max(start, wanted.start) - start, min(stop, wanted.stop) - start):
                trees = load_forest(self._path(start, stop)).trees
                if len(trees) != stop - start:
                    raise ValueError(f"{self._path(start, stop)} holds other trees: delete it")
                parts.append(trees.take(overlap))
        if sum(map(len, parts)) != len(wanted):
            raise ValueError(f"the files in {self.folder} overlap: delete the folder")
        return Trees.join(parts)


class Checkpoint:
    """A job's folder of trees. `job` holds all that they depend on, apart from `sites`."""

    def __init__(
        self, ranks: Ranks, folder: Path, job: dict[str, Any], sites: int, seconds: float
    ) -> None:
        self._folder, self._seconds = folder, seconds
        found = None if ranks.rank else self._open(_Manifest(VERSION, job, sites))
        self.sites, names = ranks.from_first(found, tuple[int, list[str]])
        self._files = [match for match in map(_TREE_FILE.fullmatch, names) if match]
        self.n_trees = sum(int(file[3]) - int(file[2]) for file in self._files)

    def _names(self) -> list[str]:
        return [path.name for path in self._folder.glob("*") if _TREE_FILE.fullmatch(path.name)]

    def _open(self, wanted: _Manifest) -> tuple[int, list[str]]:
        path, encoded = self._folder / _MANIFEST, msgspec.json.encode(wanted)
        if not (names := self._names()):
            write_atomically(path, encoded)
            return wanted.sites, []
        advice = f"Pass another --out, or delete {self._folder} to start again."
        try:
            found = msgspec.json.decode(path.read_bytes(), type=_Manifest)
        except (OSError, ValueError) as error:
            raise ValueError(f"{path} cannot be read: {error}. {advice}") from None
        if found.version != VERSION:
            raise ValueError(f"{path} has format version {found.version}, not {VERSION}. {advice}")
        for key, value in msgspec.json.decode(encoded)["job"].items():
            if found.job.get(key) != value:
                raise ValueError(
                    f"the checkpoint is of another job: its {key} is {found.job.get(key)!r}, "
                    f"not {value!r}. {advice}"
                )
        return found.sites, names

    def shelf(self, name: str) -> StoredTrees:
        stretches = [(int(file[2]), int(file[3])) for file in self._files if file[1] == name]
        return StoredTrees(self._folder, name, self._seconds, stretches)

    def remove(self) -> None:
        drafts = [path.name for path in self._folder.glob(".*.partial")]  # of killed ranks
        for name in (*self._names(), *drafts, _MANIFEST):
            (self._folder / name).unlink()
        with contextlib.suppress(OSError):  # it holds files that are not ours
            self._folder.rmdir()
