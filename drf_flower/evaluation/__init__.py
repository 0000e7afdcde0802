"""Scoring forests on rows that are all at hand: hold-outs, baselines and their comparison."""
