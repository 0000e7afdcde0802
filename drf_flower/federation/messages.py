"""Every request and reply. They travel as packets, which hold only JSON and plain arrays."""

from typing import Annotated, ClassVar

import msgspec

from drf_flower.forest.model import Forest
from drf_flower.forest.tree_settings import TreeSettings
from drf_flower.forest.trees import Trees
from drf_flower.limits import MAX_ROWS, MAX_TREES
from drf_flower.packet import Floats, Ints, Words
from drf_flower.privacy.budget import Amount, Privacy
from drf_flower.privacy.releases import Query
from drf_flower.schema import Schema
from drf_flower.table.columns import Column, Label
from drf_flower.table.reading import Reading
from drf_flower.tasks.class_tally import ClassTally
from drf_flower.tasks.regression import ErrorTally

PROTOCOL = 1

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_ROWS)]
TreeCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_TREES)]
Name = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00-\x1f\x7f-\x9f]{1,100}\Z")]


class Refused(ValueError):
    """A site's reason for not answering. It names no cell or path, so the server may see it."""


class Message(msgspec.Struct, frozen=True, eq=False, tag=True, forbid_unknown_fields=True):
    pass


class Scale(msgspec.Struct, frozen=True):
    """Regression sums count steps from the centre, as integers."""

    centre: float = 0.0
    step: Annotated[float, msgspec.Meta(gt=0)] = 1.0


# Requests


class Describe(Message, frozen=True):
    task: str
    methods: tuple[str, ...]


class Grow(Message, frozen=True):
    n_trees: TreeCount
    growth: TreeSettings
    hold_out: bool = False  # keep the ranking rows out of the trees
    score: bool = False  # send the trees' scores on those rows
    weigh: bool = False  # send their vote weights
    split_anyway: bool = False  # a site of one class splits at random, for other sites to refit
    any_size: bool = False  # a private forest may choose its number of trees


class Summed(Message, frozen=True):
    """A request whose replies count only as their total over sites."""

    method: ClassVar[str]


class SumLeaves(Summed, frozen=True):
    method = "refit"
    trees: Trees
    total_rows: Count
    scale: Scale


class Calibrate(Summed, frozen=True):
    method = "refit"
    trees: Trees  # their leaves hold the pooled counts; for regression, a count and a sum
    prior: Floats
    scale: Scale


class CountValues(Summed, frozen=True):
    """Split cell i of a column, 2**shifts[i] keys from lows[i] on, into 2**bits[i] equal parts."""

    method = "joint"
    columns: Ints  # ascending; the number of features stands for the target
    lows: Words
    shifts: Ints
    bits: Ints
    total_rows: Count


class NewTrees(msgspec.Struct, frozen=True, eq=False):
    """Start these trees, each with one open node that holds its sample of rows."""

    first_tree: Count
    n_trees: TreeCount
    share: Annotated[float, msgspec.Meta(gt=0, le=1)]
    edge_counts: Ints  # by lane
    edges: Floats
    scale: Scale


class Advance(msgspec.Struct, frozen=True, eq=False):
    """For each open node, its split code or 0, and which sides stay open (1 left, 2 right)."""

    splits: Ints
    keep: Ints


class Candidates(msgspec.Struct, frozen=True, eq=False):
    """The histograms wanted for the open nodes from `first_node` on.

    A code falls in slot (code - origin) // stride; a missing one in the candidate's last slot.
    """

    first_node: Count
    widths: Ints  # by node: 0, 1 or 2 for counts of 8, 16 or 32 bits
    n_classes: Ints
    n_candidates: Ints
    classes: Ints
    lanes: Ints  # by candidate
    origins: Ints
    strides: Ints
    slots: Ints


class Histograms(Summed, frozen=True):
    method = "joint"
    candidates: Candidates
    plant: NewTrees | None = None
    advance: Advance | None = None


class Release(Message, frozen=True):
    query: Query


class Finish(Message, frozen=True):
    """The final model. With `own`, the site evaluates it against the forest that `own` grows."""

    forest: Forest
    own: Grow | None


Request = Describe | Grow | SumLeaves | Calibrate | CountValues | Histograms | Release | Finish


class Ask(msgspec.Struct, frozen=True, eq=False):
    protocol: int
    run: Name
    round: Count
    request: Request
    schema: Schema | None = None  # once it is agreed; in a private run, the public one at first
    seed: int = 0
    evaluating: bool = False  # the site keeps its test rows out of all training
    peers: dict[str, bytes] = {}  # public keys by site, if sums are to be masked
    privacy: Privacy | None = None  # the guarantee that each method of the run is to have


# Replies


class Description(Message, frozen=True):
    columns: tuple[Column, ...]
    classes: tuple[Label, ...]
    named: bool
    rows: Count
    leaf_floor: Count = 1
    blank: tuple[str, ...] = ()  # columns with no value here, whose kind other sites decide
    withheld: tuple[str, ...] = ()  # identifiers and free text
    reading: Reading | None = None
    public_key: bytes = b""
    wants_masks: bool = False
    public: bool = False  # this is a public schema, and tells nothing of the rows


class SiteTrees(Message, frozen=True):
    trees: Trees
    accuracy: Floats  # by tree, or empty
    weighted_accuracy: Floats
    guarantee: tuple[Amount, Amount] | None = None  # ε and δ


class Sums(Message, frozen=True):
    vectors: tuple[Words, ...]


class Noisy(Message, frozen=True):
    values: Floats


class Evaluation(Message, frozen=True):
    """On the site's test rows: the federated forest, and the one that it would have had alone."""

    federated: ClassTally | ErrorTally | None = None
    own: ClassTally | ErrorTally | None = None


class Refusal(Message, frozen=True):
    reason: Annotated[str, msgspec.Meta(max_length=1000)]


Reply = Description | SiteTrees | Sums | Noisy | Evaluation | Refusal


class Answer(msgspec.Struct, frozen=True, eq=False):
    protocol: int
    site: Name
    reply: Reply


class Greeting(msgspec.Struct):
    """What any release can read of an Ask or an Answer."""

    protocol: int
    site: Name | None = None
