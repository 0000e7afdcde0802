"""An attacker who learns from similar runs, in which it knows the answers."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def folds(n_runs):
    """Three times: the runs to learn from, and the others, to attack."""
    runs = np.arange(n_runs)
    return [(runs[runs % 3 != fold], runs[runs % 3 == fold]) for fold in range(3)]


def learn(features, answers):
    """A function from features to log odds, fitted to these lists of `features` and `answers`."""
    linear = make_pipeline(StandardScaler(), LogisticRegression(C=0.3, solver="newton-cholesky"))
    boosted = HistGradientBoostingClassifier(
        learning_rate=0.2, max_iter=30, max_depth=4, max_bins=32, early_stopping=False
    )
    models = [each.fit(np.vstack(features), np.hstack(answers)) for each in (linear, boosted)]
    return lambda rows: np.mean([model.decision_function(rows) for model in models], axis=0)
