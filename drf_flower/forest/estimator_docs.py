"""The docstrings of the two estimators, which share most of their text."""

_TEMPLATE = """{summary}

It takes arrays, sparse matrices and DataFrames as they come, with text, dates and missing values,
and matches a DataFrame's columns by name. Features are binned before the trees grow. A fitted
forest is a sequence of its trees.

Parameters
----------
n_estimators : int, default=100
    The number of trees.
criterion : {criterion}
max_depth : int or None, default=None
    The most splits on the way from a root to a leaf. None sets no limit.
min_samples_split : int or float, default=2
    The fewest distinct rows in a node that may be split. A float is a share of all rows.
min_samples_leaf : int or float, default=1
    The fewest distinct rows in a leaf. A float is a share of all rows.
min_weight_fraction_leaf : float, default=0.0
    The least share, up to 0.5, of a tree's total weight in a leaf.
max_features : {{"sqrt", "log2"}}, int, float or None, default={max_features}
    How many features each split chooses from. A float is a share of them, and None is all.
    If all that were drawn are constant in the node, more are drawn until one varies.
max_leaf_nodes : int or None, default=None
    The most leaves of a tree, which then makes its best splits first. None sets no limit.
min_impurity_decrease : float, default=0.0
    The least that a split must reduce its node's impurity, times the node's share of all weight.
monotonic_cst : array-like of shape (n_features,) or None, default=None
    For each column: 1 if the prediction must never fall as it rises, -1 if never rise, or 0.
    A classifier needs two classes, and then this binds the probability of the second.
bootstrap : bool, default=True
    Whether each tree grows on rows drawn with replacement, or on all rows.
oob_score : bool or callable, default=False
    Whether to score each row by the trees that did not grow on it; needs `bootstrap`. A function
    of the targets and the predictions replaces the metric of `score`.
max_samples : int, float or None, default=None
    The draws for each tree; needs `bootstrap`. None is one for each row. A float is a multiple
    of the number of rows, whatever their weights add up to, and may be above 1.
max_bins : int or None, default=None
    The most bins of a feature, from 2 to 65,025. None gives numbers 255 bins, or more where there
    are over 127 classes, and each category its own. Each 254 bins take a byte a row, and time.
{parameters}n_jobs : int or None, default=None
    Threads for fitting and predicting. None is one, and -1 is all cores. They change no result.
random_state : int, RandomState or None, default=None
    Seeds the bootstrap and the choice of features. A model file does not keep it.
verbose : int, default=0
    Above 0, `fit` shows a progress bar on standard error.
warm_start : bool, default=False
    Whether `fit` keeps the trees that there are, and adds more up to `n_estimators`.

Attributes
----------
{attributes}n_features_in_ : int
    The number of columns that the forest reads.
feature_names_in_ : ndarray of shape (n_features_in_,)
    Their names. Only a forest that was trained on named columns has it.
n_outputs_ : int
    Always 1.
estimator : DecisionTreeClassifier or DecisionTreeRegressor
    An unfitted tree with the forest's settings.
estimators_ : tuple of DecisionTreeClassifier or DecisionTreeRegressor
    A view of each tree, which predicts and has a `tree_`.
estimators_samples_ : list of ndarray
    The rows that each tree grew on. A model file does not keep them.
oob_score_ : float
    With `oob_score`, the score out of bag.
feature_importances_ : ndarray of shape (n_features_in_,)
    Each feature's share of the decrease in impurity, averaged over trees.
grouping_columns_ : frozenset of str
    The columns of categories by which the rows of `fit` were grouped, as pooled sites' rows are.
    Prediction takes a batch of one new value in them for a new group, and not for a mistake.
forest_ : Forest
    The trees and their schema, as a model file holds them.
federation_ : Federation
    How the forest was trained across sites. Only a federated forest has it.
"""

CLASSIFIER = _TEMPLATE.format(
    summary="A random forest that predicts a class, with scikit-learn's parameters.",
    criterion="""{"gini", "entropy", "log_loss"}, default="gini"
    The impurity that splits reduce. The last two are the same.""",
    max_features='"sqrt"',
    parameters="""\
class_weight : {"balanced", "balanced_subsample"}, dict or None, default=None
    A weight for each label, which multiplies `sample_weight`. "balanced" makes all classes weigh
    the same, and "balanced_subsample" does so within each tree's bootstrap.
voting : {"soft", "sv", "wv"}, default="soft"
    "soft" averages the leaves' class shares, and "sv" gives each tree one vote. "wv" weights a
    tree's votes by its recall on a fifth of the rows, which `fit` then holds out of training.
""",
    attributes="""\
classes_ : ndarray of shape (n_classes_,)
    The labels, in the order of `predict_proba`'s columns.
n_classes_ : int
    Their number.
oob_decision_function_ : ndarray of shape (n_samples, n_classes_)
    With `oob_score`, each training row's probabilities out of bag, or NaN if it never was.
""",
)

REGRESSOR = _TEMPLATE.format(
    summary="A random forest that predicts a number, with scikit-learn's parameters.",
    criterion="""{"squared_error", "friedman_mse", "poisson"}, default="squared_error"
    The impurity that splits reduce. The first two are the same. "poisson" is for counts.""",
    max_features="1.0",
    parameters="",
    attributes="""\
oob_prediction_ : ndarray of shape (n_samples,)
    With `oob_score`, each training row's prediction out of bag, or NaN if it never was.
""",
)
