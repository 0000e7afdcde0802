"""A small clinic's table, and studies that the command line drafts from it."""

import numpy as np
import pandas as pd

from drf_flower import Study

SITES = (*(f"--site={name}={name}.key.pub" for name in "abc"), "--address", "localhost:8443")


def clinic(seed=0, n_rows=200):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "chol": rng.normal(240, 45, n_rows).round(),
            "sex": rng.integers(0, 2, n_rows),
            "ward": rng.choice(["east", "west", "north"], n_rows),
            "seen": np.datetime64("2024-01-01", "us") + rng.integers(0, 90, n_rows).astype("m8[D]"),
        }
    )
    return table.assign(ill=np.where(table.chol + 40 * table.sex > 260, "yes", "no"))


def draft(run, table, *options, target="ill"):
    table.to_csv("sample.csv", index=False)
    run("study", "sample.csv", "--target", target, *options, "--out", "study.toml")
    return Study.load("study.toml")


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_bytes(text.replace(old, new, -1 if old == "\n" else 1).encode())
    return path
