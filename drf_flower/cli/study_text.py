"""A study as the TOML that people edit, with comments that say what to edit."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from drf_flower.study import Study
from drf_flower.toml_file import spell, spell_key

_OPENING = """A drf-flower study: all that the sites agree to. Read it through, and edit what is
wrong. Every site will see it. Any change to a value gives a new fingerprint, which
`drf-flower fingerprint FILE` prints. Comments and layout do not count."""

_COLUMNS = """Only these columns are read. Delete the block of any that the model should not use,
such as what is known only after the outcome. For each of the rest, check:
|kind: "number", "date", "category", or "code" for whole numbers that stand for something.
|unit: fill it in, so that every site can see what is meant.
|range: what is plausible. A site whose values mostly lie outside it is stopped. A code's range is
exact.
|categories: add any that other sites have.
|missing: cells that mean "not known", as in missing = [0].
|optional: true lets a site take part without the column."""

_ABOUT = {
    "group": "The column that names each row's person, if people have several rows.",
    "missing": 'Cells that mean "not known" in every column.',
    "validation": '"out-of-bag", for joint: all rows train, and each is scored by the trees that '
    'did not sample it. "hold-out": sites keep a fifth of their people out of training, to test '
    'on. "none": all rows train, and no score or summary leaves a site.',
    "leave_site_out": "Out of bag, also test trees at a site that they never saw. With three sites "
    "or fewer there are none. They make training take about three times as long.",
    "time": "The column of times. The column above says whether the event was seen then.",
    "times": "The grid that curves are known on. It should end near the longest follow-up.",
    "horizon": "The time by which the report checks the predicted chance of the event.",
    "leaf_floor": "The fewest people behind any leaf or count that leaves a site.",
    "accept_few_or_uneven_sites": "With two sites, or one that holds most rows, a site can work "
    "out much about the others' rows. Set this to true only if every site accepts that.",
    "classes": "Every outcome that any site has. A site with other labels is stopped.",
    "positive": "The class that scores such as sensitivity are about.",
    "labels": "The class that each label in the sites' files stands for.",
    "name": '"joint" is for sites that trust each other. Only "private", with an epsilon, gives a '
    "guarantee.",
    "trees": "Out of bag, fewer than 300 make the model look a little worse than it is.",
    "epsilon": "The privacy guarantee: smaller is more private, and less accurate. It does not "
    "cover this file, so ranges and categories should be public knowledge.",
    "honest_sites": "How many sites are trusted to add their share of the noise.",
    "address": "Where sites dial. The port can be edited; the certificate is for this host alone.",
}
_EXAMPLES = {"group": "patient_id", "missing": [-9], "trees": 100}


def study_text(study: Study, remarks: Mapping[str, str], left_out: Sequence[str]) -> str:
    """The file of `study`.

    Args:
        study: It has a schema.
        remarks: By the name of a column or of the target, a comment to put beside it.
        left_out: A comment on each column that is not listed.
    """
    assert study.schema
    terms = study.terms()
    rules = {
        "group": study.group,
        "missing": terms.get("missing"),
        "validation": terms.get("validation", "none"),
        "leave_site_out": study.leave_site_out,
        "leaf_floor": study.leaf_floor,
        "accept_few_or_uneven_sites": terms.get("accept_few_or_uneven_sites", False),
    }
    target = {"column": "", "task": study.task.name} | terms["target"]
    method = {"name": "", "seed": study.seed, "trees": None} | terms["method"]
    if study.privacy:
        method["honest_sites"] = study.honest_sites
    lines = [*_comment(_OPENING), f"version = {terms['version']}", "", *_explained(rules)]
    lines += ["", "[target]", *_comment(remarks.get(target["column"], "")), *_explained(target)]
    lines += ["", "[method]", *_explained(method), "", *_comment(_COLUMNS)]
    for column in terms["columns"]:
        shown = {"name": "", "kind": ""} | ({"unit": ""} if column["kind"] == "number" else {})
        shown |= column | {"optional": column.get("optional", False)}
        lines += ["", "[[columns]]", *_comment(remarks.get(column["name"], "")), *_plain(shown)]
    if left_out:
        lines += ["", *(f"# {remark}" for remark in left_out)]
    if (consortium := study.consortium) and consortium.sites:
        lines += ["", "# Each site's name and public key. Every one must take part.", "[sites]"]
        lines += _plain(consortium.sites)
        if consortium.address:
            lines += ["", "[coordinator]", *_explained({"address": consortium.address})]
            lines.append(f'certificate = """\n{consortium.certificate}"""')
    return "\n".join(lines) + "\n"


def _comment(text: str) -> list[str]:
    """A bar in `text` starts an item of a list."""
    first, *items = text.split("|")
    lines = textwrap.wrap(first, 96)
    for item in items:
        lines += textwrap.wrap(item, 96, initial_indent="  ", subsequent_indent="    ")
    return [f"# {line}" for line in lines]


def _plain(entries: Mapping[str, Any]) -> list[str]:
    return [f"{spell_key(key)} = {spell(value)}" for key, value in entries.items()]


def _explained(entries: Mapping[str, Any]) -> Iterable[str]:
    for key, value in entries.items():
        yield from _comment(_ABOUT.get(key, ""))
        yield f"# {key} = {spell(_EXAMPLES[key])}" if value is None else f"{key} = {spell(value)}"
