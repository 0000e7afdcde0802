"""People, who may have several rows: counting and describing them, and telling who has changed."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from drf_flower.cohort import Cohort
from drf_flower.compiled import Array
from drf_flower.schema import Schema
from drf_flower.table.columns import as_text
from drf_flower.table.reading import fold


def _by_text(codes: Array, texts: Sequence[object]) -> Array:
    """Codes as numbers that do not change when another study lists other categories."""
    numbers = np.array([*(zlib.crc32(as_text(text).encode()) for text in texts), np.nan])
    return np.asarray(numbers[np.where(codes >= 0, codes, -1).astype(np.intp)])


def digests_of_people(
    schema: Schema,
    values: Array,
    targets: Array,
    people: Array | None,
    columns: Sequence[str],
    secret: bytes,
) -> Array:
    """One keyed 64-bit hash for each person, of the cells in all their rows.

    Args:
        schema: That of the encoded `values` and `targets`.
        values: The rows.
        targets: Their targets.
        people: Each row's person, numbered from 0. With None, each row is a person.
        columns: The folded names of the columns that count.
        secret: The key, without which a hash tells nothing.
    """
    place = {fold(name): at for at, name in enumerate(schema.names)}
    cells = [_by_text(targets, schema.classes) if schema.classes else targets]
    for at in map(place.__getitem__, columns):
        categories = schema.columns[at].categories
        cells.append(_by_text(values[:, at], categories) if categories else values[:, at])
    rows = np.column_stack(cells).astype(np.float64, order="C")
    rows[np.isnan(rows)] = np.nan  # NaN has many bit patterns
    key = hashlib.sha256(secret).digest()
    hashes = b"".join(hashlib.blake2b(row.data, key=key, digest_size=8).digest() for row in rows)
    by_row = np.frombuffer(hashes, "<u8")
    if people is None:
        return by_row
    by_person = np.zeros(people.max(initial=-1) + 1, np.uint64)
    np.add.at(by_person, people, by_row)
    return by_person


def count_changed(before: Array, after: Array) -> int:
    """The fewest people who joined, left or changed between digests `before` and `after`."""
    old, new = Counter(before.tolist()), Counter(after.tolist())
    return max((old - new).total(), (new - old).total())


def number_people(identifiers: Array) -> Array:
    """Each row's person, numbered from 0. A row whose identifier is NaN is a person by itself."""
    return np.unique(identifiers, return_inverse=True, equal_nan=False)[1]


def count_people(codes: Array, people: Array | None, n_codes: int) -> Array:
    """How many `people` hold each of `n_codes` codes. A row's code may be negative or NaN."""
    known = codes >= 0
    held = codes[known].astype(np.int64)
    if people is not None:
        held = np.unique(people[known].astype(np.int64) * n_codes + held) % max(n_codes, 1)
    return np.bincount(held, minlength=n_codes)


def one_row_each(people: Array | None, rows: Array, seed: int) -> Array:
    """The mask `rows`, less all but one row of each of the `people`, drawn by `seed`."""
    if people is None:
        return rows
    shuffled = np.random.default_rng(seed).permutation(np.flatnonzero(rows))
    chosen = np.zeros(len(rows), bool)
    chosen[shuffled[np.unique(people[shuffled], return_index=True)[1]]] = True
    return chosen


def cohort_of(
    schema: Schema,
    values: Array,
    targets: Array,
    people: Array | None,
    floor: int = 1,
    seed: int = 0,
) -> Cohort | None:
    """A summary of one row of each person, or None if they are fewer than `floor`.

    Args:
        schema: That of the encoded `values` and `targets`.
        values: The rows.
        targets: Their targets. A row without a usable one is left out.
        people: Each row's person, numbered from 0. With None, each row is a person.
        floor: The fewest people behind a figure.
        seed: Draws each person's row.
    """
    rows = one_row_each(people, schema.task.usable(targets), seed)
    if np.count_nonzero(rows) < floor:
        return None
    return Cohort.of(schema, values[rows], targets[rows], floor)
