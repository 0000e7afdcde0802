import numpy as np
import pytest
from tables import deal

from drf_flower import SitePolicy, federate
from drf_flower.strategies import JointForest

X = np.random.default_rng(0).normal(size=(400, 3))
y = np.where(np.arange(400) < 12, "fraud", "ok")
SITES = deal(X, y, 4)


def train(method="all", **settings):
    return federate(SITES, method, policy=SitePolicy.guarded(), n_estimators=3, **settings)


def test_a_model_of_one_class_is_refused():
    with pytest.raises(ValueError, match=r"only the class 'ok'.*classes="):
        train()


def test_declared_classes_are_in_the_schema():
    model = train(classes=np.array(["ok", "fraud"]))
    assert model.classes_.tolist() == ["fraud", "ok"]
    assert "never predicts 1 of the classes, such as 'fraud'" in model.federation_.notes[0]
    assert JointForest(classes=["ok", "fraud"]).study.classes == ("fraud", "ok")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"classes": ["fine", "fraud"]}, "Site 0: it holds the class 'ok', which classes= lacks"),
        ({"classes": "ok"}, "two or more labels"),
        ({"classes": [0, 1], "task": "regression"}, "for classification"),
    ],
)
def test_wrong_declarations_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        train(**settings)
