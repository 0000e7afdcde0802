"""Compare global and local forests under class imbalance."""

from drf_flower.experiments.nodes import server_app
from drf_flower.experiments.skellam import imbalance_grid

app = server_app(imbalance_grid)
