"""The record of which kernels a test compares with a naive version."""

WITH_ORACLE = set()


def oracle_for(module, names):
    WITH_ORACLE.update(f"{module}.{name}" for name in names.split())
    return lambda test: test
