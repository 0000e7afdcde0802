"""A paragraph on how the model was made and scored, which an author can adapt for a paper."""

from collections.abc import Iterator
from importlib.metadata import version

from drf_flower.methods import METHODS
from drf_flower.report.results import MethodResult, Results
from drf_flower.report.wording import plural
from drf_flower.tasks.class_tally import ClassTally
from drf_flower.tasks.error_tally import ErrorTally
from drf_flower.tasks.survival_tally import SurvivalTally
from drf_flower.tasks.tally import Tally

_VALIDATIONS = {
    "out-of-bag": "All rows were used for training. Performance was estimated out of bag: each "
    "person was scored only by the trees whose sample lacked them.",
    "hold-out": "Performance was estimated on a fifth of each site's people, drawn at random and "
    "held out of training.",
    "external": "The model was applied unchanged, with no recalibration, to every labelled row.",
}
_INTERVALS: dict[type[Tally], str] = {
    ClassTally: "95% intervals use DeLong's variance for the AUC, the influence function for the "
    "average precision, Wilson's method for proportions, and Student's t on the log scale for the "
    "Brier score. The calibration slope and intercept (calibration in the large) come from "
    "logistic regression on the log odds, with Wald intervals.",
    ErrorTally: "95% intervals use Student's t on the log scale for the RMSE and the MAE, and the "
    "delta method for R².",
    SurvivalTally: "Discrimination is Harrell's C-index over all pairs of people, across sites "
    "too, with a 95% interval from its influence function. The Brier score is weighted by the "
    "inverse probability of censoring at each site.",
}


def _training(results: Results, method: MethodResult) -> Iterator[str]:
    software = f"drf-flower {version('drf-flower')}"
    kind = "random survival forest" if results.schema and results.schema.times else "random forest"
    forest = f"A {kind} of {plural(method.trees or method.summary().get('trees', 0), 'tree')}"
    if results.validation == "external":
        yield f"{forest} was validated with {software}."
    elif (record := method.training) and record.method in METHODS:
        yield (
            f"{forest} was trained across {plural(len(record.sites), 'site')} with {software}, by "
            f"its method {record.method}: {METHODS[record.method].summary}."
        )
        if record.epsilon is not None:
            terms = f"ε = {record.epsilon:g} and δ = {record.delta or 0:g}"
            yield f"Training was differentially private, at {terms}."
    else:
        yield f"{forest} was trained with {software}."
    if results.fingerprint:
        yield f"The columns and settings were fixed in a study file, {results.fingerprint}."
    if results.schema:
        yield f"The model has {plural(len(results.schema.columns), 'candidate predictor')}."
        yield "Missing values were not imputed: each split sends them to one side."
    if results.tree and isinstance(least := results.tree.min_samples_leaf, int):
        yield f"Each leaf holds at least {plural(least, 'row')}."


def _scoring(results: Results, method: MethodResult, counts: Tally) -> Iterator[str]:
    yield _VALIDATIONS[results.validation]
    if any(each.unseen for each in method.evaluations.values()):
        yield "For internal-external validation, further trees left out one site at a time."
    if counts.repeats:
        yield "Intervals count all rows of one person as no more than one observation."
    if counts.noise_variance:
        yield "Sites added random noise to the counts behind these figures."
        return
    yield _INTERVALS[type(counts)]
    if counts.step > 1:
        yield (
            f"Sites reported one row of each person, with counts rounded to {counts.step}, and "
            f"scores only as the mean and spread of groups of {counts.step} or more."
        )
    if results.importances():
        yield "Predictors are ranked by their mean absolute interventional SHAP value."


def methods_paragraph(results: Results) -> str:
    """For the model that `results` describe. It is empty unless sites scored one."""
    method = results.subject()[1]
    if not (method.evaluations and method.counts and method.counts.rows):
        return ""
    return " ".join([*_training(results, method), *_scoring(results, method, method.counts)])
