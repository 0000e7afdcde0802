"""Score each site's own forest under three partitions."""

from drf_flower.experiments.exp2 import independent_sites
from drf_flower.experiments.nodes import server_app

app = server_app(independent_sites)
