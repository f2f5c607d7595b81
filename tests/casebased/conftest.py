import warnings

import pytest
import torch

from pcx import casebased, demo

SHORT = {"warm_up_epochs": 2, "joint_epochs": 2, "head_epochs": 2, "backbone_rate": 0.003}
KINDS = {
    "ProtoPNet": ({"prototypes_per_class": 3}, SHORT),
    "ProtoPShare": ({"prototypes_per_class": 3}, SHORT | {"merge_rounds": 2, "merge_share": 0.2}),
    "TesNet": ({"prototypes_per_class": 3}, SHORT),
    "ProtoPool": (
        {"prototypes": 40, "slots": 3},
        SHORT | {"sharpen_epochs": 3, "rate": 0.01, "head_rate": 0.03},
    ),
    "ProtoTree": ({"depth": 5}, {"warm_up_epochs": 8, "joint_epochs": 1, "rate": 0.01}),
    "PIPNet": ({}, {"pretraining_epochs": 1, "epochs": 3, "head_epochs": 1, "frozen_epochs": 2}),
}


@pytest.fixture(scope="session")
def few(train):
    return train[0][:400], train[1][:400]


@pytest.fixture(scope="session")
def untrained(model):
    def build(kind):
        torch.manual_seed(0)
        return getattr(casebased, kind)(model, 10, **KINDS[kind][0])

    return build


@pytest.fixture(scope="session")
def trained(untrained, few):
    """Shared, so tests must not change them."""
    made = {}

    def get(kind):
        if kind not in made:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                made[kind] = untrained(kind).fit(few, batch_size=20, passes=1, **KINDS[kind][1])
            made[kind].class_names = demo.CLASS_NAMES
        return made[kind]

    return get


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param
