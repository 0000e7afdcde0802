"""scikit-learn's own tests of its forests, run where they are installed, on our estimators.

Run as a script, this file swaps the estimators in, and prints the name of each case that built one
and passed. Those that fail need several targets, private names, scikit-learn's wording, joblib's
backends or the criterion absolute_error.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import sklearn.ensemble

import drf_flower

PASSING = 100


@pytest.mark.slow
def test_scikit_learns_forest_tests_pass_on_our_estimators(tmp_path):
    ran = subprocess.run([sys.executable, __file__], cwd=tmp_path, capture_output=True, text=True)
    passed = [line for line in ran.stdout.splitlines() if line.startswith("ours passed ")]
    assert len(passed) >= PASSING, ran.stdout + ran.stderr


class Swap:
    """A pytest plugin that puts our estimators in scikit-learn's place."""

    def __init__(self):
        self.used, self.passed = False, []
        for ours in (drf_flower.RandomForestClassifier, drf_flower.RandomForestRegressor):
            setattr(sklearn.ensemble, ours.__name__, ours)
            ours.fit = self.noting_use(ours.fit)

    def noting_use(self, fit):
        @functools.wraps(fit)
        def noted(*arguments, **keywords):
            self.used = True
            return fit(*arguments, **keywords)

        return noted

    def pytest_runtest_setup(self):
        self.used = False

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed and self.used:
            self.passed.append(report.head_line)


if __name__ == "__main__":
    swap, package = Swap(), Path(sklearn.__file__).parent
    others = "not (ExtraTrees or RandomTreesEmbedding or asymptotic or distribution)"
    options = ["-c", os.devnull, "--rootdir", str(package), "-p", "no:cacheprovider", "--tb=line"]
    pytest.main([str(package / "ensemble/tests/test_forest.py"), *options, "-k", others], [swap])
    print(*(f"ours passed {name}" for name in swap.passed), sep="\n")
