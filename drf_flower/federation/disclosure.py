"""The screen on which a site's operator approves a study.

Every figure on it is read from the Approvals and the Method that will enforce it, so the two
cannot drift apart.
"""

import datetime
import textwrap
from collections.abc import Iterable, Iterator

from drf_flower.console import printable
from drf_flower.federation.approval import Approvals
from drf_flower.federation.method import Method, Registry
from drf_flower.forest.hold_out import HELD_OUT_SHARE
from drf_flower.study import OUT_OF_BAG, Study
from drf_flower.table.columns import Column, as_text

_WIDTH = 96


def _paragraph(text: str, bullet: bool = False) -> str:
    """Wrapped, and without any character that a terminal would act on: a study is others' text."""
    plain = printable(text)
    first, rest = ("  - ", "    ") if bullet else ("", "")
    return textwrap.fill(
        plain, _WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )


def _section(heading: str, items: Iterable[str]) -> str:
    return "\n".join([heading, *(_paragraph(item, bullet=True) for item in items)])


def _day(days: float) -> str:
    ordinal = datetime.date(1970, 1, 1).toordinal() + int(days)
    return str(datetime.date.fromordinal(min(max(ordinal, 1), datetime.date.max.toordinal())))


def _describe_column(column: Column) -> str:
    optional = " (optional)" * column.optional
    if column.kind == "category":
        return f"{column.name}{optional}: one of {', '.join(column.categories)}"
    spell = _day if column.kind == "date" else "{:,.10g}".format
    span = " from {} to {}".format(*map(spell, column.bounds)) if column.bounds else ""
    kind = "code" if column.coded else column.kind
    return f"{column.name}{optional}: a {kind}{span} {column.unit}".rstrip()


def _columns(study: Study) -> Iterator[str]:
    assert study.schema
    classes = ", ".join(map(as_text, study.schema.classes))
    predicted = f"{study.reading.target or 'The target'}, which is predicted"
    yield f"{predicted}: one of {classes}" if classes else predicted
    if study.reading.time:
        yield f"{study.reading.time}, the time until that. No one person's time leaves."
    if study.group:
        yield f"{study.group}, only to keep each person's rows together. It never leaves."
    yield from map(_describe_column, study.schema.columns)


def _what_leaves(study: Study, method: Method) -> Iterator[str]:
    yield "Your site's name, and a key for secure sums."
    if study.privacy:
        yield f"Answers with random noise in them, and nothing exact. {study.guarantee}"
        return
    yield "Your number of rows, rounded up."
    yield method.sends
    if not study.evaluate:
        return
    floor = study.leaf_floor
    blurred = f"Counts are rounded to {floor}, and each figure rests on {floor} or more people."
    yield (
        "Once, a summary of your people, which the report shows under your site's name: their "
        f"outcomes, and each column's missing values and quartiles or counts. {blurred}"
    )
    tested = f"on {HELD_OUT_SHARE:.0%} of your people, who do not train"
    if study.evaluate == OUT_OF_BAG:
        tested = "on your people, each scored by the trees that did not sample them"
    if not method.built_by_sites:
        yield f"Once, counts of how well the model does {tested}. They have random noise in them."
        return
    yield (
        f"Once, how well the model does {tested}, how well a model of your rows alone does, and "
        "how much each column counts. These are rounded in the same way."
    )
    if study.evaluate == OUT_OF_BAG and study.leave_site_out:
        yield (
            "Counts for further trees that each leave one site out, and the scores of those that "
            "leave yours out. Those trees stay with the sites."
        )


def _who_learns(study: Study, method: Method) -> Iterator[str]:
    yield method.discloses
    yield method.discloses_to_sites
    if method.sums and study.few_or_uneven_sites:
        yield (
            "This study accepts fewer than three sites, or one that holds most rows. Another site "
            "can then work out much about your rows, even single ones."
        )
    if study.privacy:
        yield "Whoever gets the model learns no more than the noise allows."
        return
    yield (
        f"Whoever gets the model sees no identifier, and each leaf rests on {study.leaf_floor} or "
        "more people. But someone who already knows a person's values can often tell that the "
        "person took part, and whether they have a rare outcome. With a list of everyone's values, "
        "they can tell nearly all who took part, and roughly each outcome. There is no formal "
        "guarantee: if the model will be published, or you do not trust every site, ask for "
        "`private`."
    )


def _history(approvals: Approvals) -> Iterator[str]:
    if count := approvals.count:
        yield f"You have approved this study {'once' if count == 1 else f'{count} times'} before."
        if privacy := approvals.study.privacy:
            yield f"Approving again spends another {privacy}."
    for changed in approvals.changed_people()[-1:]:
        people = "1 person has" if changed == 1 else f"{changed:,} people have"
        yield f"{people} joined, left or changed since the last approval that was used."


def approval_screen(approvals: Approvals, registry: Registry) -> str:
    """What the site of `approvals` would agree to. `registry` has the study's method."""
    study, consortium = approvals.study, approvals.study.consortium
    assert consortium
    method, n_rows, n_people = registry[study.methods[0]], approvals.n_rows, approvals.n_people
    others = ", ".join(site for site in consortium.sites if site != approvals.name) or "no others"
    held = f"{n_rows:,} rows" + (f" of {n_people:,} people" if study.group else "")
    parts = [
        _paragraph(
            f"You are site {approvals.name}, with {held}. The study trains one model with "
            f"{others}, by the method {method.name}: {method.summary}. Its coordinator is at "
            f"{consortium.address or 'the address of your Flower node'}."
        ),
        _section("These columns are read, and no others:", _columns(study)),
        _section("What leaves this site:", _what_leaves(study, method)),
        _section("Who learns what:", _who_learns(study, method)),
        _paragraph(" ".join(_history(approvals))),
        _paragraph(
            "The site answers each step of this study once, and nothing else. Compare the "
            "fingerprint with the other sites by phone or mail: it changes with any setting."
        ),
        f"Fingerprint: {study.fingerprint}",
    ]
    return "\n\n".join(filter(None, parts))
