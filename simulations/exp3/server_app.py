"""Compare the four merge policies, refit and joint."""

from drf_flower.experiments.exp3 import compare_methods
from drf_flower.experiments.nodes import server_app

app = server_app(compare_methods)
