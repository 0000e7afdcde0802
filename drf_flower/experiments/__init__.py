"""Comparing methods on rows that are all at hand. Only `node` and `nodes` import Flower."""
