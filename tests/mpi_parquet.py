"""Ranks that read their own row groups must find what one reader finds in the whole file.

test_scaling_ranks.py runs this on three ranks. Its argument is an empty folder.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mpi4py import MPI

from drf_flower.scaling.ranks import Ranks
from drf_flower.scaling.sources import open_file
from drf_flower.scaling.worker import Worker
from drf_flower.table import parquet
from drf_flower.table.encoding import describe_columns, encode
from drf_flower.table.files import read_table
from drf_flower.table.reading import parse_reading
from drf_flower.tasks import find_task

comm, folder = MPI.COMM_WORLD, Path(sys.argv[1])
path, scratch = folder / "table.parquet", folder / "scratch"
parquet.BLOCK_CELLS = 1  # blocks of 256 rows, so that the first does not settle everything
N_ROWS, ROWS = 900, np.arange(900)


def thirds(*values):
    return np.repeat(np.array(values, object), N_ROWS // 3)


def changed(value, cells):
    """A column that holds `value`, but for the `cells` that are given by row."""
    return [cells.get(row, value) for row in range(N_ROWS)]


def read_on_ranks(columns, group_rows, task="classification", **options):
    """Compares the ranks with `read_table`, and returns how many blocks each rank wrote."""
    if comm.rank == 0:
        table = pd.DataFrame({"x": ROWS / 4, "y": ROWS % 3} | columns)
        table.to_parquet(path, row_group_size=group_rows)
    comm.Barrier()
    reading = parse_reading(target="y", **options)
    worker = Worker(Ranks(comm), 1)
    with open_file(worker, path, reading, find_task(task), scratch) as (source, notes):
        whole, schema, rows = read_table(path, reading), source.schema, np.arange(source.n_rows)
        assert (schema.columns, schema.reading) == (describe_columns(whole.X), whole.reading)
        assert schema.task == find_task(task).of(whole.y) and notes == whole.notes
        values = source.features(rows, range(len(schema.columns)))
        np.testing.assert_equal(values, encode(schema, whole.X))
        np.testing.assert_equal(source.targets(rows), schema.task.encode(whole.y))
        return [len(list(scratch.glob(f"{rank}-*.npy"))) for rank in range(comm.size)]


def expect_refusal(columns, message, **options):
    with pytest.raises(ValueError, match=message) as on_ranks:
        read_on_ranks(columns, 300, **options)
    with pytest.raises(ValueError) as alone:
        read_table(path, parse_reading(target="y", **options))
    assert str(on_ranks.value) == str(alone.value)
    comm.Barrier()


def check_any_number_of_row_groups():
    columns = {
        "town": thirds("Ulm", "Bonn", "Kiel"),
        "flag": ROWS % 2 == 0,
        "seen": thirds("25/03/2024", "01/02/2024", "03/04/2024"),  # only the first shows the order
        "price": thirds("1,5", "1,234", "2.000"),
        "late": thirds(None, None, "text"),
        "empty": thirds(None, None, None),
        "y": thirds("yes", "no", "maybe"),
    }
    for group_rows, blocks in ((900, [4, 0, 0]), (450, [2, 2, 0]), (300, [2, 2, 2]), (7, [2] * 3)):
        assert read_on_ranks(columns, group_rows) == blocks


def check_declared_categories_keep_their_order():
    levels = pd.Categorical(thirds("high", "NA", "low"), ["low", "NA", "unused", "high"], True)
    assert all(read_on_ranks({"level": levels, "zip": pd.Categorical(ROWS // 100)}, 300))


def check_labels_and_counts_span_the_ranks():
    assert all(read_on_ranks({"y": thirds(1.0, 2.0, 2.5)}, 300, "regression"))
    assert all(read_on_ranks({"y": thirds("1", "2", "0")}, 300, labels=["1,2=ill"]))
    dose = changed("5", {1: "some", 400: "much", 899: "none at all"})
    for at, y in enumerate((thirds(None, 1, 2), thirds(1, None, 2), thirds(1, 2, None))):
        assert read_on_ranks({"y": y, "dose": dose}, 300, numbers=["dose"])[at] == 0


def check_a_decimal_mark_that_shows_late_holds_for_the_rows_after_it():
    read_on_ranks({"price": changed("7", {400: "1,5", 800: "1.234"})}, 300)


def check_the_error_is_the_files_first():
    expect_refusal({"dose": changed("5", {450: "x", 800: "z"})}, "row 451: 'x' in column 'dose'")
    expect_refusal({"dose": changed("5", {400: "1,5", 800: "2.5"})}, "row 801: '2.5'")
    expect_refusal({"dose": changed("5", {800: "1,234"})}, "can be read two ways")
    expect_refusal({"y": thirds(None, None, None)}, "no rows with a label")
    expect_refusal({}, "no column 'absent'", drop=["absent"])


def check_a_folder_that_other_hosts_cannot_see_is_named():
    own = folder / f"on-host-of-{comm.rank}"
    opening = open_file(Worker(Ranks(comm), 1), path, parse_reading(), find_task("regression"), own)
    with pytest.raises(ValueError, match="all hosts share"), opening:
        pass


if __name__ == "__main__":
    for check in [check for name, check in list(vars().items()) if name.startswith("check_")]:
        check()
    if comm.rank == 0:
        print("All files were read alike.")
