"""The lists of people that are measured on. In each run, a random half of a list takes part."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.datasets import DATA, as_codes, real

N_SITES = 4


class Effort(NamedTuple):
    """How many runs, of how many trees, on lists of at most how many people."""

    n_runs: int = 6
    n_trees: int = 100
    n_rows: int = 1200


class Cohort:
    """People with features `X`, a target `y` that is 0 or 1 or a number, and each a site."""

    def __init__(self, X, y, task="classification", site_of=None):
        self.X, self.y, self.task = np.asarray(X, np.float64), np.asarray(y), task
        self.site_of = np.arange(len(y)) % N_SITES if site_of is None else site_of

    def members(self, run):
        """A mask of those who take part in this `run`. Each does so independently of all else."""
        return np.random.default_rng([1, run]).random(len(self.y)) < 0.5

    def tables(self, members):
        """Each site's table of these `members`."""
        masks = (members & (self.site_of == site) for site in np.unique(self.site_of))
        return [(self.X[mask], self.y[mask]) for mask in masks]


def hospitals():
    """The four heart hospitals' features, grades of disease from 0 to 4, and sites."""
    tables = [pd.read_csv(path, na_values="?") for path in sorted(DATA.glob("heart/*.csv"))]
    X = pd.concat(tables)
    return X, X.pop("num").to_numpy(), np.repeat(range(len(tables)), list(map(len, tables)))


@cache
def load(name, n_rows):
    """At most `n_rows` people of heart, adult or california_housing."""
    if name == "heart":
        X, grades, site_of = hospitals()
        y = grades > 0
    else:
        (X, y), site_of = real(name), None
    rows = np.random.default_rng(0).permutation(len(y))[:n_rows]
    X, y = as_codes(X.iloc[rows]), y[rows]
    if name == "california_housing":
        return Cohort(X, y.astype(np.float64), "regression")
    labels = np.unique(y, return_inverse=True)[1]
    return Cohort(X, labels, site_of=None if site_of is None else site_of[rows])
