"""`joint`: all trees grow together, from sums whose meaning the coordinator does not know.

The sites draw secret candidate cuts for each node, and sum how many rows fall on one side of each.
The coordinator picks the best of these unlabelled counts. At the end the sites check what it told
them, and build the model themselves. docs/protocol.md states the protocol.

    both halves        messages, outline
    the coordinator    coordinator, splitter
    all sites alike    common, census, survey, binning, targets, candidates, building, draws
    each site          site, sampling, counting
"""

from drf_flower.federation.method import Method
from drf_flower.methods.joint import coordinator, messages, site

METHOD = Method(
    name="joint",
    summary="trees grown together from all sites' sums",
    sends="Counts of your people on one side of secret cuts, masked so that only their total over "
    "all sites can be read, and counts that are encrypted for the other sites.",
    discloses="The coordinator gets totals over all sites, some of them of one person, for cuts "
    "that it neither chooses nor sees. With the model, that tells a little more than the model "
    "alone, from which someone who has a person's details can often tell that they took part.",
    discloses_to_sites="By subtracting its own counts, each site learns the other sites' combined "
    "counts in each leaf and in narrow ranges of each column. With two sites, or one that holds "
    "most rows, that reveals rows.",
    train=coordinator.train,
    rounds=coordinator.rounds,
    answers={
        messages.Start: site.answer_start,
        messages.Survey: site.answer_survey,
        messages.CountRoots: site.answer_roots,
        messages.CountNodes: site.answer_nodes,
        messages.SealLeaves: site.answer_leaves,
        messages.Build: site.answer_build,
    },
    progress_type=site.Progress,
    is_in_study=coordinator.is_in_study,
    needs_only_true_keys=True,
    built_by_sites=True,
    out_of_bag=site.sampled,
    takes_weights=True,
)
