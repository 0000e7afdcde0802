"""The experiments, each a definition that the Flower apps in nodes.py and node.py run."""
