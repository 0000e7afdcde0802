"""Users' text in a CSV file that we write stays text in a spreadsheet."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_FORMULA, _NUMBER = r"^(\s*[-=+@]|[\t\r])", r"^[-+]?\d*[.,]?\d+([eE][-+]?\d+)?$"


def inert(texts: Any) -> Any:
    """A list or Arrow array of `texts`, with an apostrophe before any formula."""
    cells = pa.array(texts, pa.string()) if isinstance(texts, list) else texts
    runs = pc.and_not(*(pc.match_substring_regex(cells, form) for form in (_FORMULA, _NUMBER)))
    return pc.if_else(runs, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)
