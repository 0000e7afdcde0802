"""Search centrally for the best tree count, criterion and voting."""

from drf_flower.experiments.exp1 import search
from drf_flower.experiments.nodes import server_app

app = server_app(search)
