"""Differential privacy: noise, budgets and private forests. docs/privacy.md has the argument."""
