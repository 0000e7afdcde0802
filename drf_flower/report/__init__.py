"""Metrics, the results of a run, and the page that shows them."""
