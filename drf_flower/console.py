"""The text that a command prints."""

import io
import sys


def print_in_utf8() -> None:
    """Make all output UTF-8, as our files are. A pipe's default may lack "ε" or a column's name."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def printable(text: str) -> str:
    """`text` with a space for each character that a terminal or an SVG file would act on."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
