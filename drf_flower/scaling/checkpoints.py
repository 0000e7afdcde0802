"""Finished trees on disk, from which a killed job resumes. docs/mpi.md describes the files."""

import contextlib
import re
from pathlib import Path

import msgspec

from drf_flower.atomic import write_atomically
from drf_flower.forest.model import Forest
from drf_flower.forest.storage import load_forest, save_forest
from drf_flower.forest.trees import Trees
from drf_flower.scaling.ranks import Ranks
from drf_flower.table.reading import Reading

VERSION = 1
_MANIFEST = "job.json"
_TREE_FILE = re.compile(r"(.+)_(\d+)-(\d+)\.drf")


class TreeLimits(msgspec.Struct):
    """The settings of a tree that a job can choose."""

    max_depth: int | None = None
    min_samples_leaf: int | float = 1
    max_bins: int | None = None


class JobIdentity(msgspec.Struct, kw_only=True):
    """All that a job's trees depend on: `job` in job.json.

    This is a stored format, so its keys stay whatever the settings come to be called. Identities
    are compared by value, and other keys in a file are ignored. A new field needs a default that
    describes the jobs from before it.
    """

    experiment: str
    trees: int
    seed: int
    task: str
    data: str
    growth: TreeLimits
    reading: Reading | None = None  # as model files store it
    samples: int | None = None
    features: int | None = None
    classes: int | None = None
    sites: int | None = None
    steps: int | None = None
    scale: str | None = None
    mu_data: tuple[str, ...] = ()
    mu_partition: tuple[str, ...] = ()
    data_checksum: str = msgspec.field(name="data checksum")


class _Versioned(msgspec.Struct):
    version: int


class _Manifest(_Versioned):
    job: JobIdentity
    sites: int


class StoredTrees(msgspec.Struct):
    """The stored trees of the forest called `name`, in one file for each stretch of indices."""

    folder: Path
    name: str
    seconds: float  # of growth between two files
    stretches: list[tuple[int, int]]

    def _path(self, start: int, stop: int) -> Path:
        return self.folder / f"{self.name}_{start}-{stop}.drf"

    def indices(self) -> set[int]:
        """Those of all stored trees."""
        return {index for stretch in self.stretches for index in range(*stretch)}

    def put(self, start: int, forest: Forest) -> None:
        """Save the trees of `forest`, the first of which has the index `start`."""
        self.stretches.append((start, start + len(forest.trees)))
        save_forest(forest, self._path(*self.stretches[-1]))

    def join_across(self, ranks: Ranks) -> None:
        """Add the stretches that the other `ranks` have put."""
        lists = ranks.gather(self.stretches, list[tuple[int, int]])
        self.stretches = sorted({stretch for sent in lists for stretch in sent})

    def take(self, wanted: range) -> Trees:
        """Load the trees with the `wanted` indices."""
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
    """A job's folder of trees. One that another job left is a ValueError, and stays as it is.

    Args:
        ranks: All must open it together.
        folder: Where it is.
        job: On rank 0 the job's identity, and elsewhere None.
        sites: The number of sites, unless an earlier job has settled it.
        seconds: Of growth between two files.
    """

    def __init__(
        self, ranks: Ranks, folder: Path, job: JobIdentity | None, sites: int, seconds: float
    ) -> None:
        self._folder, self._seconds = folder, seconds
        contents = self._open(_Manifest(VERSION, job, sites)) if job else None
        self.sites, names = ranks.broadcast(contents, tuple[int, list[str]])
        self._files = [match for match in map(_TREE_FILE.fullmatch, names) if match]
        self.n_trees = sum(int(file[3]) - int(file[2]) for file in self._files)

    def _names(self) -> list[str]:
        return [path.name for path in self._folder.glob("*") if _TREE_FILE.fullmatch(path.name)]

    def _open(self, wanted: _Manifest) -> tuple[int, list[str]]:
        path = self._folder / _MANIFEST
        if not (names := self._names()):
            write_atomically(path, msgspec.json.encode(wanted))
            return wanted.sites, []
        advice = f"Pass another --out, or delete {self._folder} to start again."
        try:
            encoded = path.read_bytes()
            if (version := msgspec.json.decode(encoded, type=_Versioned).version) != VERSION:
                raise ValueError(f"it has format version {version}, not {VERSION}")
            earlier = msgspec.json.decode(encoded, type=_Manifest)
        except (OSError, ValueError) as error:
            raise ValueError(f"{path} cannot be read: {error}. {advice}") from None
        for field in msgspec.structs.fields(JobIdentity):
            values = getattr(earlier.job, field.name), getattr(wanted.job, field.name)
            if values[0] != values[1]:
                before, now = msgspec.to_builtins(values)
                raise ValueError(
                    f"the checkpoint is of another job: its {field.encode_name} is {before!r}, "
                    f"not {now!r}. {advice}"
                )
        return earlier.sites, names

    def trees_of(self, name: str) -> StoredTrees:
        """The stored trees of the forest called `name`."""
        stretches = [(int(file[2]), int(file[3])) for file in self._files if file[1] == name]
        return StoredTrees(self._folder, name, self._seconds, stretches)

    def remove(self) -> None:
        """Delete the checkpoint's files, and its folder if that leaves it empty."""
        drafts = [path.name for path in self._folder.glob(".*.partial")]  # of killed ranks
        for name in (*self._names(), *drafts, _MANIFEST):
            (self._folder / name).unlink()
        with contextlib.suppress(OSError):  # it holds files that are not ours
            self._folder.rmdir()
