"""Interventional SHAP values straight from their definition."""

import itertools
import math

import numpy as np


def brute_force_shap(function, rows, background):
    """Rows × columns (× outputs): each column's weighted gain over every coalition."""
    n_columns, worth = rows.shape[1], {}
    for coalition in itertools.product([False, True], repeat=n_columns):
        mixed = np.where(coalition, rows[:, None], background[None])
        outputs = function(mixed.reshape(-1, n_columns))
        worth[coalition] = outputs.reshape(*mixed.shape[:2], *outputs.shape[1:]).mean(axis=1)
    values = [0] * n_columns
    for coalition, column in itertools.product(worth, range(n_columns)):
        if not coalition[column]:
            joined = (*coalition[:column], True, *coalition[column + 1 :])
            weight = 1 / (n_columns * math.comb(n_columns - 1, sum(coalition)))
            values[column] += weight * (worth[joined] - worth[coalition])
    return np.stack(values, axis=1)
