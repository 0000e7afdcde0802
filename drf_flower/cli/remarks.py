"""Collects what sites log about their own rows, which would otherwise fill the terminal."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def site_remarks() -> Iterator[list[str]]:
    """A list that fills, while the block runs, with each remark once. None is logged."""
    remarks: list[str] = []

    def divert(record: logging.LogRecord) -> bool:
        if record.getMessage() not in remarks:
            remarks.append(record.getMessage())
        return False

    log = logging.getLogger("drf_flower.rows")
    log.addFilter(divert)
    try:
        yield remarks
    finally:
        log.removeFilter(divert)
