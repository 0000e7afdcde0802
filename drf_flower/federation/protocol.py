"""What travels between a coordinator and its sites, whatever the method.

A request goes out in an Ask, and its reply comes back in an Answer. Both travel as packets, which
hold only JSON and plain arrays. A run starts with Describe and may end with Finish. The requests
between them belong to the methods.
"""

from typing import Annotated, Any, Generic, TypeVar

import msgspec
import numpy as np

from drf_flower.cohort import Cohort
from drf_flower.forest.model import Forest
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.limits import MAX_ROWS, MAX_TREES
from drf_flower.packet import Words, pack
from drf_flower.privacy.budget import Privacy
from drf_flower.schema import Schema
from drf_flower.study import Evaluating
from drf_flower.table.columns import Column, Label
from drf_flower.table.reading import Reading
from drf_flower.tasks.tally import Tally, require_part

PROTOCOL = 2

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_ROWS)]
TreeCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_TREES)]
Name = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00-\x1f\x7f-\x9f]{1,100}\Z")]
MAX_REASON = 1000  # characters


class Refused(ValueError):
    """A site's reason for not answering. It names no cell or path, so the server may see it."""


class Restart(Refused):
    """The site has lost its place in a study, and can go on if the run starts again."""


class Message(msgspec.Struct, frozen=True, eq=False, tag=True, forbid_unknown_fields=True):
    """A request or a reply. Its class's name tells it from others on the wire."""

    def same_as(self, other: "Message") -> bool:
        """Whether `other` is the same on the wire. Arrays keep messages from having ==."""
        mine, theirs = pack(self), pack(other)
        return mine.header == theirs.header and all(map(np.array_equal, mine.arrays, theirs.arrays))


Body = TypeVar("Body", bound=Message)
TaskTally = TypeVar("TaskTally", bound=Tally)


class Envelope(msgspec.Struct):
    """What any release can read of an Ask or an Answer, before it knows the body's type."""

    protocol: int
    site: Name | None = None
    method: Name | None = None


class SumKey(msgspec.Struct, frozen=True):
    """A site's public `key` for secure sums. In a study, its lasting key gives the `signature`."""

    key: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
    signature: Annotated[bytes, msgspec.Meta(max_length=256)] = b""


class Summed(Message, frozen=True):
    """A request whose replies count only as their total over sites. Sites mask them."""


class Sealed(Summed, frozen=True):
    """A sum whose total goes to the sites with the next request, and not to the coordinator."""


class Sums(Message, frozen=True):
    """The reply to a Summed request: unsigned `vectors`, which add up modulo their width.

    A subclass may add fields, which are not masked.
    """

    vectors: tuple[Words, ...]


class SealedPart(Message, frozen=True):
    """The reply to a Sealed request, unless sums are plain.

    Args:
        sealed: The site's masked vectors, encrypted.
        boxes: The key to them, encrypted for each other site.
    """

    sealed: Words
    boxes: dict[str, Annotated[bytes, msgspec.Meta(max_length=48)]]


class Ask(msgspec.Struct, Generic[Body], frozen=True, eq=False):
    """A request, with the terms of its run.

    Args:
        protocol: The version of this module that the coordinator speaks.
        run: The run's name.
        round: Counts the run's requests.
        request: What is asked.
        schema: The agreed one. Before there is any, the public one of a private run.
        method: The method that the request belongs to; None for Describe and Finish.
        seed: The study's.
        evaluating: The study's `evaluate`. With True, the site keeps its test rows out of training.
        peers: The sites' public keys by name, if sums are to be masked.
        privacy: The guarantee that each method of the run is to have.
        honest_sites: How many sites are trusted to add their share of the noise.
        sealed_parts: Every site's reply to the last request, if that was a sealed sum.
        plain_total: Their total instead, where sums are not masked.
    """

    protocol: int
    run: Name
    round: Count
    request: Body
    schema: Schema | None = None
    method: Name | None = None
    seed: int = 0
    evaluating: Evaluating = False
    peers: dict[str, SumKey] = {}
    privacy: Privacy | None = None
    honest_sites: Annotated[int, msgspec.Meta(ge=1)] = 1
    sealed_parts: dict[str, SealedPart] = {}
    plain_total: Sums | None = None


class Answer(msgspec.Struct, Generic[Body], frozen=True, eq=False):
    """The `reply` of the site named `site`, which speaks this `protocol` version."""

    protocol: int
    site: Name
    reply: Body


class Refusal(Message, frozen=True):
    """The reply of a site that will not or cannot answer, for this `reason`.

    With `restart`, it can go on if the run starts again.
    """

    reason: Annotated[str, msgspec.Meta(max_length=MAX_REASON)]
    restart: bool = False


class Describe(Message, frozen=True):
    """Asks a site what its table looks like, for a run of this `task` by these `methods`."""

    task: str
    methods: tuple[str, ...]


class Description(Message, frozen=True):
    """What a site says of its table, from which all sites' schema is agreed.

    Args:
        columns: With the categories that the site names.
        classes: Those that it names.
        named: False if its columns only have positions.
        rows: How many it has, rounded up by a guarded site; 0 in a private run.
        leaf_floor: The fewest rows that it wants behind a leaf.
        blank: Columns with no value here, whose kind other sites decide.
        withheld: Columns that it leaves out, as identifiers or free text.
        reading: How its file was read.
        sum_key: For secure sums.
        wants_masks: It sends sums only if they are masked.
        public: This is a public schema, and tells nothing of the rows.
        weighted: Its rows have sample weights.
        follow_up: For survival, its rows' times; from a guarded site, the means of groups of them.
    """

    columns: tuple[Column, ...]
    classes: tuple[Label, ...]
    named: bool
    rows: Count
    leaf_floor: Count = 1
    blank: tuple[str, ...] = ()
    withheld: tuple[str, ...] = ()
    reading: Reading | None = None
    sum_key: SumKey | None = None
    wants_masks: bool = False
    public: bool = False
    weighted: bool = False
    follow_up: tuple[tuple[float, Annotated[int, msgspec.Meta(ge=1, le=MAX_ROWS)]], ...] = ()


class Finish(Message, frozen=True):
    """Delivers the model.

    Args:
        forest: The model.
        alone: The number and settings of the trees that a site would have grown by itself. If
            given, the site evaluates the model against such a forest.
    """

    forest: Forest
    alone: tuple[TreeCount, TreeSettings] | None = None


class Delivered(Message, frozen=True):
    """The reply to Finish of a site that gives no evaluation, with its `reason` if one was due."""

    reason: Annotated[str, msgspec.Meta(max_length=MAX_REASON)] = ""


class Evaluation(Message, Generic[TaskTally], frozen=True):
    """How the model did on one site's test rows.

    Args:
        federated: The model's tally.
        own: That of the site's own forest, if it has one.
        unseen: That of trees which all other sites grew without it, on all its rows.
        cohort: What its people are like.
        importances: Each column's mean absolute SHAP value there.
    """

    federated: TaskTally
    own: TaskTally | None = None
    unseen: TaskTally | None = None
    cohort: Cohort | None = None
    importances: list[Annotated[float, msgspec.Meta(ge=0, le=1e200)]] = []

    def check(self, schema: Schema) -> None:
        """Raise ValueError unless a site could have found this for a model of `schema`."""
        empty: Any = schema.task.empty_tally()
        for tally in filter(None, (self.federated, self.own, self.unseen)):
            tally.check(empty)
        if self.cohort:
            self.cohort.check(schema)
        require_part(len(self.importances) in (0, len(schema.columns)), "importances")
