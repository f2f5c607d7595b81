from functools import cache

import pytest

from pcx import PCX, demo

LABELS = {"multilabel": "present", "detection": "boxes", "segmentation": "masks"}


@pytest.fixture(scope="session")
def scenes():
    return demo.scenes("train", 200)


@pytest.fixture(scope="session")
def new_scenes():
    return demo.scenes("test", 200)


@pytest.fixture(scope="session")
def fitted(scenes):
    """The shared run of a task, on a network without biases. Tests must not change it."""

    @cache
    def fit(task):
        model = demo.train_on_scenes(task, scenes, steps=200, bias=False)
        return PCX(model, n_prototypes=1, progress=False).fit(
            scenes.images, getattr(scenes, LABELS[task])
        )

    return fit
