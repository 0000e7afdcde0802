"""The forests that a federation is measured against: one site's, or one on pooled rows."""

import numpy as np
from msgspec.structs import replace

from drf_flower.evaluation.split import Pair, Split, pool
from drf_flower.federation.people import one_row_each
from drf_flower.forest.fitting import fit_forest
from drf_flower.forest.given_samples import grow_on_samples
from drf_flower.forest.model import Forest
from drf_flower.forest.training_rows import TrainingRows
from drf_flower.methods.joint.coordinator import start_of
from drf_flower.methods.joint.sampling import sample_share
from drf_flower.schema import Schema
from drf_flower.study import Study
from drf_flower.table.encoding import encode
from drf_flower.tasks.tally import Tally, combine


def fit_alone(rows: Pair, study: Study) -> Forest:
    """An ordinary forest on `rows` in one place, with the `study`'s settings."""
    X, y = rows
    task = study.task.of(y)
    task.check_targets(targets := task.encode(y))
    training = TrainingRows.of(X, task, targets, None, study.n_jobs)
    trees = range(study.n_trees)
    return fit_forest(
        training, study.tree, trees, study.seed, study.combiner, n_jobs=study.n_jobs
    ).forest


def site_forests(merged: Forest) -> dict[str, Forest]:
    """Each site's own trees, out of the `merged` forest of the method `all`."""
    sites = np.array(merged.trees.sites)
    return {
        site: replace(merged, trees=merged.trees.take(np.flatnonzero(sites == site)))
        for site in dict.fromkeys(merged.trees.sites)
    }


def pooled_out_of_bag(split: Split, schema: Schema, study: Study) -> Tally:
    """How an ordinary forest on all of the `split`'s rows does out of bag, sampled as joint is.

    It has the `study`'s settings and the columns of `schema`, and is tallied as the sites would.
    """
    X, y = pool(split.whole.values())
    values, targets, people = encode(schema, X), schema.task.encode(y), split.people(X)
    person = np.arange(len(targets)) if people is None else people
    share = sample_share(start_of(study, {"": len(y)}, study.leaf_floor, weighted=False).plan)
    rng = np.random.default_rng(study.seed)
    draws = (rng.random(person.max() + 1) < share for _ in range(study.n_trees))
    samples = np.array([drawn[person] for drawn in draws])
    settings = study.tree.with_floor(study.leaf_floor, len(targets))
    forest = grow_on_samples(schema, values, targets, samples, settings, study.seed, study.n_jobs)
    scored, outputs = forest.out_of_bag(values, samples, study.n_jobs)
    sites = np.repeat(range(len(split.whole)), [len(y) for _, y in split.whole.values()])
    at_sites = (one_row_each(people, scored & (sites == at), study.seed) for at in np.unique(sites))
    tally, floor = schema.task.tally, study.leaf_floor
    return combine(tally(outputs[rows[scored]], targets[rows], floor) for rows in at_sites)
