"""Measure what differential privacy costs in accuracy."""

from drf_flower.experiments.exp4 import privacy_sweep
from drf_flower.experiments.nodes import server_app

app = server_app(privacy_sweep)
