"""A whole task in one file: positive amounts, such as costs, predicted by their geometric mean."""

import numpy as np

from drf_flower.tasks.regression import Regression


class Amounts(Regression, frozen=True):
    name = "amounts"

    def encode(self, y):
        return np.log(super().encode(y))

    def predictions(self, outputs):
        return np.exp(outputs)
