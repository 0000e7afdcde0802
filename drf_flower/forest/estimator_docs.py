"""The docstrings of the two estimators, which share most of their text."""

_TEMPLATE = """{summary}

It takes arrays and DataFrames as they come, with text, dates and missing values, and matches a
DataFrame's columns by name. Features are binned before the trees grow.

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
max_features : {{"sqrt", "log2"}}, int, float or None, default={max_features}
    How many features each split chooses from. A float is a share of them, and None is all.
    If all that were drawn are constant in the node, more are drawn until one varies.
bootstrap : bool, default=True
    Whether each tree grows on rows drawn with replacement, or on all rows.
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

Attributes
----------
{attributes}n_features_in_ : int
    The number of columns that the forest reads.
feature_names_in_ : ndarray of shape (n_features_in_,)
    Their names. Only a forest that was trained on named columns has it.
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
""",
)

REGRESSOR = _TEMPLATE.format(
    summary="A random forest that predicts a number, with scikit-learn's parameters.",
    criterion="""{"squared_error"}, default="squared_error"
    The impurity that splits reduce.""",
    max_features="1.0",
    parameters="",
    attributes="",
)
