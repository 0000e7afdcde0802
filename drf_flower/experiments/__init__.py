"""Comparing methods on rows that are all at hand. `split` and `comparison` need no Flower."""
