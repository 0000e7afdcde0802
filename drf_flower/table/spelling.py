"""When two spellings are one value, in categories and in labels.

Truths are one value however they are written, and a number's plain spelling (`1`) stands for a
longer one (`1.0`). But spellings of a number are different codes if one column holds both, if
neither is plain (`250.0` and `250.00`), or if they differ in leading zeros. Letter case counts only
in a column that tells two values apart by it, as one of genotypes does with `Aa` and `aa`.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from functools import cached_property

TRUTHS = {"false": "0", "true": "1"}
FRACTION = re.compile(r"[-+]?((0|[1-9]\d*)\.\d*|\.\d+)([eE][-+]?\d\d?)?", re.ASCII)


def composed(text: str) -> str:
    """`text` without the differences that no reader sees: in accents' encoding, and in spaces."""
    if text.isascii():
        return text.strip()
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()


def _code(text: str) -> str:
    """What is left of a spelling that can tell two codes apart."""
    text = composed(text)
    return TRUTHS.get(text.lower(), text)


def plain_spelling(text: str) -> str:
    """The shortest spelling of `text`: `1` for `1.0` and `TRUE`, `0.5` for `.50`. `007` stays."""
    text = _code(text)
    if "." in text and FRACTION.fullmatch(text):
        return f"{Decimal(text).normalize() + 0:f}"
    return text


def _caseless(text: str) -> str:
    return composed(text).casefold()


def _case_counts(texts: Collection[str]) -> bool:
    return len(set(map(_caseless, texts))) < len(texts)


def merge_spellings(sources: Iterable[Iterable[str]]) -> dict[str, str]:
    """For each text in `sources`, such as the sites' columns, the spelling that stands for it."""
    held_by = [set(texts) for texts in sources]
    merged = {text: text for texts in held_by for text in texts}
    longer = {text: plain for text in merged if (plain := plain_spelling(text)) != text}
    in_question = {*longer, *longer.values()}
    by_value: dict[str, list[tuple[int, str]]] = {}
    for source, texts in enumerate(held_by):
        for text in texts & in_question:
            by_value.setdefault(longer.get(text, text), []).append((source, text))
    for plain, uses in by_value.items():
        held = {(source, _code(text)) for source, text in uses}
        side_by_side = len(held) > len({source for source, _ in held})
        are_codes = side_by_side or len({code for _, code in held} - {plain}) > 1
        shortest: dict[str, str] = {}
        for text in sorted({text for _, text in uses}, key=lambda text: (len(text), text)):
            merged[text] = shortest.setdefault(_code(text) if are_codes else plain, text)
    if len(held_by) == 1 or any(_case_counts({merged[t] for t in texts}) for texts in held_by):
        return merged
    first = {_caseless(text): text for text in sorted(merged.values(), reverse=True)}
    return {text: first[_caseless(spelling)] for text, spelling in merged.items()}


class Spellings:
    """Finds a value among the known `texts`, however it is spelled."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.exact = {text: at for at, text in enumerate(texts)}

    @cached_property
    def _by_value(self) -> dict[str, dict[str, int]]:
        by_value: dict[str, dict[str, int]] = {}
        for text, at in self.exact.items():
            by_value.setdefault(plain_spelling(text), {}).setdefault(_code(text), at)
        return by_value

    @cached_property
    def _padded(self) -> dict[str, list[int]]:
        padded: dict[str, list[int]] = {}
        for text, at in self.exact.items():
            if text.startswith("0") and text.isdecimal():
                padded.setdefault(text.lstrip("0") or "0", []).append(at)
        return padded

    @cached_property
    def _in_any_case(self) -> dict[str, int]:
        counts = _case_counts(self.exact)
        return {} if counts else {_caseless(text): at for text, at in self.exact.items()}

    def find(self, text: str, is_number: bool = False) -> int | None:
        """The index of the one text that `text` stands for, or None.

        With `is_number`, it was held as a number, and so may have lost leading zeros.
        """
        if (at := self.exact.get(text)) is not None:
            return at
        plain = plain_spelling(text)
        if codes := self._by_value.get(plain):
            code = _code(text)
            if len(codes) == 1 and (code == plain or plain in codes):
                return next(iter(codes.values()))
            return codes.get(code)
        padded = self._padded.get(plain, ()) if is_number else ()
        return padded[0] if len(padded) == 1 else self._in_any_case.get(_caseless(text))

    def common_spellings(self) -> dict[str, int]:
        """The known texts and the other spellings that programs write, each with its index."""
        cases = str.lower, str.title, str.upper
        others = [case(text) for text in (*TRUTHS, *self.exact) for case in cases]
        for plain in self._by_value:
            others += [plain, f"{plain}.0"]
        return {text: at for text in others if (at := self.find(text)) is not None} | self.exact
