"""Compiles a study's kernels before its run, since all other sites would wait for that."""

import logging
from typing import Any

import numpy as np

from drf_flower.federation.policy import EVERY_METHOD, SitePolicy
from drf_flower.local import make_sites, run_locally
from drf_flower.study import Study

_N_ROWS = 200  # enough for every stage of a method to have work


def warm_up(study: Study) -> None:
    """Train by the method of `study` on made-up rows. It takes a moment once all is compiled."""
    if study.privacy:  # few kernels, and slow noise
        return
    X = np.random.default_rng(0).random((_N_ROWS, 2))
    policy = SitePolicy(allow=[EVERY_METHOD], secret=b"made-up rows", folder=None)
    y: Any = X[:, 0].round()
    if study.schema and study.schema.times:
        y = np.rec.fromarrays([y > 0, X[:, 1]], [("event", bool), ("time", float)])
    sites = make_sites([(X, y)] * 3, policy, n_jobs=1)
    small = Study.of(study.methods, task=study.task.name, n_estimators=8, evaluate=study.evaluate)
    logging.disable(logging.WARNING)  # notes on these rows would mislead the operator
    try:
        run_locally(sites, small)
    finally:
        logging.disable(logging.NOTSET)
