"""Noise, budgets and private forests. docs/differential-privacy.md has the argument.

The guarantee rests on `sample` (rows under a public schema), `releases` (the sums that leave a
site, and their sensitivity), `walk`, `noise` and `budget`. `sketch`, `guided`, `boosting` and
`local_forest` decide what to ask for and what to make of the answers, and `diffprivlib_forest`
wraps another library's trees.

The constants and exponents of those four deciding files are empirical: no derivation stands behind
their exact values. They move accuracy and never the guarantee. Judge a change to one with
`python -m benchmarks.private_accuracy`, and on data that it does not use.
"""
