"""One schema from the sites' descriptions: columns match by name, all else by value."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from drf_flower.federation.protocol import Description
from drf_flower.federation.renaming import in_common_order, keeps_order
from drf_flower.schema import Schema
from drf_flower.table.categories import join_categories
from drf_flower.table.columns import Column, Features, Label
from drf_flower.table.encoding import match_names
from drf_flower.table.labels import join_classes, positions
from drf_flower.table.reading import Reading, common_styles, fold
from drf_flower.tasks.task import Task


def _names(description: Description) -> list[str]:
    return [column.name for column in description.columns]


def _reference(descriptions: Mapping[str, Description]) -> Description:
    """The first site with the most common set of columns, and the largest such set."""
    named = {site: told for site, told in descriptions.items() if told.named} or descriptions
    sets = {site: frozenset(map(fold, _names(told))) for site, told in named.items()}
    votes = Counter(sets.values())
    return named[max(sets, key=lambda site: (votes[sets[site]], len(sets[site])))]


def _aligned(names: list[str], named: bool, told: Description, optional: set[str]) -> list[Any]:
    """The site's column for each name; None where it has no values to offer."""
    if not (named and told.named):
        if len(told.columns) != len(names):
            raise ValueError(f"it has {len(told.columns)} columns, where {len(names)} are expected")
        places: list[Any] = list(range(len(names)))
    else:
        places = match_names(names, _names(told))
        lacking = [
            n for n, at in zip(names, places, strict=True) if at is None and n not in optional
        ]
        if lacking:
            raise ValueError(f"it lacks the column {' and '.join(map(repr, lacking))}")
    silent = {*told.blank, *told.withheld}
    return [
        None if at is None or told.columns[at].name in silent else told.columns[at] for at in places
    ]


def _common_reading(readings: list[Reading]) -> Reading | None:
    """The options that all sites share, with every site's missing markers and labels."""
    if not readings:
        return None
    first, *others = map(msgspec.structs.asdict, readings)
    common = {name: value for name, value in first.items() if all(o[name] == value for o in others)}
    common |= common_styles(readings)
    missing: dict[str, tuple[str, ...]] = {}
    for reading in readings:
        for column, markers in reading.missing.items():
            missing[column] = tuple(dict.fromkeys((*missing.get(column, ()), *markers)))
    labels = {label: name for reading in readings for label, name in reading.labels.items()}
    return msgspec.structs.replace(
        Reading(**common),
        target=first["target"],
        time=first["time"],
        missing=missing,
        labels=labels,
    )


def _in_guarded_order(column: Column, offered: list[Column | None]) -> Column:
    """`column`, with its categories in an order that suits what guarded sites `offered` for it.

    Such sites grow trees in an order of their own, and can only rename the cuts afterwards.
    """
    if column.kind != "category" or all(keeps_order(at, column) for at in offered if at):
        return column
    return in_common_order(column)


def agree(
    descriptions: Mapping[str, Description],
    task: type[Task],
    public: Schema | None,
    declared: Sequence[Label] = (),
) -> tuple[Schema, dict[str, str], list[str]]:
    """One schema for `task` from the sites' `descriptions`, unless there is a `public` one.

    It has the `declared` classes, or without any those that the sites name.
    Returns the schema, the sites that do not fit it with the reason, and notes for the user.
    """
    reference = _reference(descriptions)
    names = public.names if public else _names(reference)
    named = public.named if public else reference.named
    optional = {c.name for c in public.columns if c.optional} if public else set(reference.withheld)
    misfits, offers, notes = {}, {}, list[str]()
    for site, description in descriptions.items():
        try:
            offers[site] = _aligned(names, named, description, optional)
        except ValueError as error:
            misfits[site] = str(error)
        for label, at in zip(
            description.classes, positions(declared, description.classes), strict=True
        ):
            if declared and at < 0:
                misfits.setdefault(site, f"it holds the class {label!r}, which classes= lacks")
    kinds = []
    for at, name in enumerate(names):
        offered = {site: told[at].kind for site, told in offers.items() if told[at]}
        votes = Counter(offered.values()).most_common(1)
        kinds.append(public.columns[at].kind if public else votes[0][0] if votes else "number")
        for site, kind in offered.items():
            # A public schema may declare number codes to be categories.
            if kind != kinds[-1] and not (public and kinds[-1] == "category"):
                reason = f"its column {name!r} is a {kind}, where a {kinds[-1]} is expected"
                misfits.setdefault(site, reason)
    fitting = [told for site, told in descriptions.items() if site not in misfits]
    reading = _common_reading([told.reading for told in fitting if told.reading])
    guarded = [
        offers[site]
        for site in offers.keys() - misfits
        if descriptions[site].leaf_floor > 1 and not descriptions[site].public
    ]
    if public:
        ordered = tuple(
            _in_guarded_order(column, [told[at] for told in guarded])
            for at, column in enumerate(public.columns)
        )
        reading = public.reading or reading
        return msgspec.structs.replace(public, columns=ordered, reading=reading), misfits, notes
    columns = []
    withheld = Counter(fold(name) for told in fitting for name in told.withheld)
    present = Counter(fold(name) for told in fitting for name in _names(told))
    for at, name in enumerate(names):
        held = [told[at] for site, told in offers.items() if told[at] and site not in misfits]
        n_withheld, everywhere = withheld[fold(name)], present[fold(name)] >= len(fitting)
        # Sites too small to recognise an identifier must not outvote those that hold most rows.
        rows = sum(told.rows for told in fitting if fold(name) in map(fold, told.withheld))
        by_most = 2 * n_withheld >= len(fitting) or 2 * rows >= sum(told.rows for told in fitting)
        if named and n_withheld and (by_most or not everywhere):
            notes.append(f"Column {name!r} is left out: it looks like an identifier or free text.")
        elif kinds[at] == "category":
            joined = join_categories(name, held)
            columns.append(_in_guarded_order(joined, [told[at] for told in guarded]))
        else:
            columns.append(Column(name, kinds[at]))
    known = {*map(fold, names), *withheld}
    for site, told in descriptions.items():
        extra = [name for name in _names(told) if fold(name) not in known]
        if extra and named and told.named and site not in misfits:
            more = f" The same goes for {len(extra) - 1} more." if extra[1:] else ""
            notes.append(
                f"Column {extra[0]!r} of site {site} is not used: other sites lack it.{more}"
            )
    features = Features(columns=tuple(columns), named=named, reading=reading)
    classes = join_classes([declared] if declared else (told.classes for told in fitting))
    times = task.shared_times((told.follow_up for told in fitting), bool(guarded))
    return Schema.of(features, task(classes, times=times)), misfits, notes
