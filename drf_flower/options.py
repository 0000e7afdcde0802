"""The one table of options, for the command line, MPI, Flower's run configs and node configs.

An option's name is the keyword that Study.of, SitePolicy or a command takes. The table has no
defaults: an option that is not given is left out, so each default stands where it takes effect.
This module imports nothing heavy, since `--help` needs it.
"""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

Count = Annotated[int, msgspec.Meta(ge=1)]
Seed = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
DataMode = Literal["shared", "partitioned", "joint"]
Inference = Literal["voting", "model"]


class Option(NamedTuple):
    """One option. A config takes any of its spellings as a key; a command, with dashes in front."""

    spellings: str  # parted by spaces
    kind: Any  # of one value
    metavar: str
    help: str
    repeats: bool = False
    parted_by: str = ";"  # a pattern for what stands between its items in a config

    @property
    def keys(self) -> list[str]:
        """The spellings, the usual one first."""
        return self.spellings.split()


SURVIVAL_COLUMNS = "--time and --event go together, in place of --target"
_WORDS = r"[;,\s]+"

READING = {
    "target": Option("target", str, "COL", "The column to predict."),
    "time": Option("time", str, "COL", "For survival: the time to the event or to censoring."),
    "drop": Option("drop", str, "COL", "Leave a column out.", True),
    "missing": Option("missing", str, "[COL=]MARK", "Take a value as missing, as in chol=0.", True),
    "labels": Option("label", str, "A,B=CLASS", "Map labels to a class, as in 1,2=disease.", True),
    "categories": Option("category", str, "COL", "Read a column as categories.", True),
    "numbers": Option("number", str, "COL", "Read as numbers; bad cells are missing.", True),
    "separator": Option("separator", str, "CHAR", "One character, 'tab' or 'space'."),
    "decimal": Option("decimal", str, ".|,", "The decimal mark, if the cells do not show it."),
    "dates": Option("dates", str, "dmy|mdy", "Day or month first, if the cells do not show it."),
    "encoding": Option("encoding", str, "NAME", "For text that is not UTF-8, such as cp1252."),
    "header_line": Option("header-line", Count, "N", "The line that names the columns."),
    "sheet": Option("sheet", str, "NAME", "The sheet of a workbook, by name or number."),
}

# Those that say how a file was saved, and not what its cells mean.
FILE_OPTIONS = ("separator", "decimal", "dates", "encoding", "header_line", "sheet")

TRAINING = {
    "methods": Option("method methods", str, "NAME", "One of docs/methods.md.", True, _WORDS),
    "task": Option("task", str, "NAME", "classification (the default) or regression."),
    "declared_classes": Option("class", str, "LABEL", "Declare each class, if one is rare.", True),
    "random_state": Option("seed", Seed, "N", "The same seed gives the same result."),
    "n_estimators": Option(
        "trees n-estimators", Count, "N", "Trees that each site grows, or that all grow together."
    ),
    "n_total_trees": Option(
        "keep-trees n-total-trees", Count, "N", "Trees that a policy keeps in all."
    ),
    "n_trees_per_client": Option(
        "n-trees-per-client", Count, "N", "Trees that a policy keeps of each site."
    ),
    "criterion": Option("criterion", str, "NAME", "gini or entropy."),
    "max_depth": Option("max-depth", Count, "N", "Limit the trees' depth."),
    "min_samples_leaf": Option("min-samples-leaf", Count, "N", "The fewest rows in a leaf."),
    "max_bins": Option("max-bins", Count, "N", "The most bins of a column; for numbers, 255."),
    "voting": Option("voting", str, "NAME", "soft, sv or wv."),
    "evaluate": Option("evaluate", bool, "", "Sites hold test rows out, and score the model."),
    "min_sites": Option("min-sites", Count, "N", "The fewest sites that may train."),
    "epsilon": Option("epsilon", float, "X", "The ε of differential privacy."),
    "delta": Option("delta", float, "X", "Its δ."),
    "honest_sites": Option(
        "honest-sites", Count, "N", "Sites trusted to add their share of noise."
    ),
    "schema": Option("schema", str, "FILE", "A public schema, which private training needs."),
}

# What a study says of its rows.
SUBJECT = {
    "group": Option("group", str, "COL", "The column that names each row's person."),
    "event": Option("event", str, "COL", "For survival: whether the event was seen, as 1 or 0."),
    "positive": Option("positive", str, "CLASS", "The class that scores are about."),
    "horizon": Option("horizon", float, "TIME", "For survival: the time that scores are about."),
}

# How one table is dealt out to sites.
DIVISION = {
    "site_column": Option("site-column", str, "COL", "Make a site of each value of a column."),
    "partition": Option(
        "partition", str, "NAME", "uniform, by_feature, sized, skellam or dirichlet."
    ),
    "sites": Option("sites", Count, "N", "The number of sites."),
    "feature": Option("feature", str, "COL", "The column of by_feature and sized."),
    "alpha": Option("alpha", float, "X", "The α of dirichlet; by default 0.5."),
    "mu": Option("mu", float, "X", "The µ of skellam; by default 0.5."),
}

POLICY = {
    "leaf_floor": Option("leaf-floor", Count, "N", "The fewest rows behind a leaf; by default 5."),
    "keep_columns": Option("keep-column", str, "COL", "Use a column that looks like an id.", True),
    "allow": Option("allow", str, "METHOD", "Also answer this method; see docs/privacy.md.", True),
    "plain_sums": Option("plain-sums", bool, "", "Send sums even if they show this site's rows."),
}

RUNNING = {
    "data": Option("data", str, "FILE", "The file of rows."),
    "out": Option("out", str, "PATH", "Where to write the results."),
    "name": Option("name", str, "NAME", "This site's name in reports; else a pseudonym."),
    "study": Option("study", str, "FILE", "The study that the sites agreed on."),
    "key": Option("key", str, "FILE", "This site's private key."),
    "mapping": Option("mapping", str, "FILE", "How this site's file differs from the study."),
}

# Only `python -m drf_flower.scaling` takes these. Its --data is a mode, and its file is --file.
SCALING = {
    "dataset": Option("dataset", str, "NAME", "One of the paper's sets: 100K, 1M, 10M or 1M-b."),
    "samples": Option("samples", Count, "N", "Rows to generate: 75% train and 25% test."),
    "features": Option("features", Count, "N", "Features to generate."),
    "classes": Option("classes", Count, "N", "Classes to generate; by default 10."),
    "file": Option("file", str, "FILE", "A .npy matrix, or a file as docs/files.md lists."),
    "data_mode": Option("data", DataMode, "", "The rows a tree learns from; by default shared."),
    "inference": Option("inference", Inference, "", "Send votes (the default), or the trees."),
    "threads": Option("threads", Count, "N", "On each rank; by default its share of the cores."),
    "steps": Option("steps", Count, "N", "Forest sizes, each twice the last; by default 5."),
    "scale": Option("scale", Literal["trees", "both"], "", "What doubles; by default rows too."),
    "mu_data": Option("mu-data", float, "X...", "By default inf (balanced) 10 5 2 1 0.5.", True),
    "mu_partition": Option("mu-partition", float, "X...", "By default inf 10 5 2 1 0.5.", True),
    "checkpoint_seconds": Option(
        "checkpoint-seconds", float, "SECONDS", "Of growth between two saves; by default 60."
    ),
    "no_model": Option("no-model", bool, "", "Write no model.drf, which rank 0 must hold."),
}

# Those of one site, beside its file and how to read it.
SITE = ("name", "out", *POLICY, "epsilon", "delta", "schema")

# What only some experiments take. So do `samples` and `features` above.
EXPERIMENT = {
    "tuned": Option("tuned", str, "DIR", "exp1's folder, whose best settings are used."),
    "epsilons": Option("epsilons", float, "X", "An ε to try.", True, _WORDS),
}

OPTIONS: dict[str, Option] = (
    READING | TRAINING | SUBJECT | DIVISION | POLICY | RUNNING | EXPERIMENT | SCALING
)


def checked(option: Option, value: Any, key: str = "") -> Any:
    """The `value` that was given for `option`, or a ValueError that names it by this `key`."""
    kind: Any = list[option.kind] if option.repeats else option.kind  # type: ignore[name-defined]
    try:
        # A config's list is cut out of one text, so its numbers arrive as text.
        return msgspec.convert(value, kind, strict=not option.repeats)
    except msgspec.ValidationError as error:
        cause = "it takes a whole number from 1" if kind is Count else error
        raise ValueError(f"{key or option.keys[0]} is not valid: {cause}") from None


def from_config(config: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """The options in one of Flower's configs, by name.

    Args:
        config: A run config or a node config, which holds only scalars. An empty text counts as
            not given, and so does 0 for a count.
        names: The options that it may hold. Any other key is an error.
    """
    name_of = {key: name for name in names for key in OPTIONS[name].keys}
    given = {}
    for key, value in config.items():
        if key not in name_of:
            raise ValueError(f"unknown key {key!r}: the keys are {', '.join(sorted(name_of))}")
        option = OPTIONS[name_of[key]]
        if value == "" or (option.kind is Count and value == 0):
            continue
        if option.repeats:
            value = [
                item.strip() for item in re.split(option.parted_by, str(value)) if item.strip()
            ]
        if value != []:
            given[name_of[key]] = checked(option, value, key)
    return given


def event_as_target(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options `given`, with any `event` named `target`, which it is to a file's reader."""
    if "event" in given and "target" in given:
        raise ValueError(SURVIVAL_COLUMNS)
    return {"target" if name == "event" else name: value for name, value in given.items()}


def take(given: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Remove the options with these `names` from those `given`, and return them."""
    return {name: given.pop(name) for name in names if name in given}
