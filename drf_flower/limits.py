"""Sizes past which input is refused. docs/files.md lists them."""

MAX_COLUMNS = 50_000
MAX_CLASSES = 10_000
MAX_CATEGORIES = 1_000_000  # in one column
MAX_ROWS = 2**30  # at one site: a tree's row weights add up in 31 bits
MAX_WORKBOOK_BYTES = 2**29  # unpacked
MAX_SHEET_CELLS = 20_000_000  # from A1 to the last row and column that hold a value
MAX_STATISTICS_CELLS = 100_000_000  # in an SPSS, Stata or SAS file, which is read whole
MAX_TREES = 1_000_000
MAX_TREES_TIMES_CLASSES = 10**8
MAX_MESSAGE_BYTES = 2**32
MAX_TOML_BYTES = 2**24  # of a study or a mapping

GUARDED_FLOOR = 5  # the fewest people that a guarded site lets stand behind anything that leaves it
MAX_BINS = 65_025  # of one feature: 256 lanes, each of which takes a byte a row
