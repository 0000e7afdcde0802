"""Measurements of speed, memory, accuracy and privacy. docs/performance.md has the commands."""
