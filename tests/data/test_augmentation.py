"""Training data is read without its random augmentation, or else repeatably."""

import random

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as T
from torchvision.transforms import v2

import pcx
from pcx import PCX, PCXError
from pcx.data.opening import open_source

X = torch.rand(24, 3, 8, 8, generator=torch.Generator().manual_seed(0))
NORMALISE = T.Normalize([0.5] * 3, [0.25] * 3)


class Transformed(data.Dataset):
    def __init__(self, transform, x=X):
        self.x, self.steps = x, {"train": transform}

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.steps["train"](self.x[index])


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.ReLU(), nn.Linear(8, 2))


def plain_inputs(dataset, fallback=None):
    plain = open_source(dataset).without_augmentation(fallback)
    return plain.load(plain.indices).inputs


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (T.RandomHorizontalFlip(), X),
        (T.Compose([T.RandomCrop(8, 2), NORMALISE, T.RandomErasing(0.01)]), NORMALISE(X)),
        (v2.Compose([v2.ColorJitter(0.3), v2.RandomAffine(10)]), X),
        (nn.Sequential(T.RandomCrop(4), T.RandomApply([T.Grayscale(3)])), X[..., 2:6, 2:6]),
        (v2.Compose([v2.RandomResizedCrop(4), NORMALISE]), NORMALISE(T.Resize(4)(X))),
        # These two are fixed, as in the usual recipe for EMNIST.
        (
            T.Compose([T.RandomRotation((90, 90)), T.RandomVerticalFlip(1), T.ColorJitter(0.2)]),
            X.transpose(2, 3),
        ),
    ],
)
def test_random_steps_are_left_out(transform, expected):
    before, state = repr(transform), torch.get_rng_state()
    dataset = data.ConcatDataset([data.Subset(Transformed(transform), range(24))] * 2)
    torch.testing.assert_close(plain_inputs(dataset), expected.repeat(2, 1, 1, 1))
    assert repr(transform) == before
    assert torch.equal(state, torch.get_rng_state())
    assert open_source(dataset).is_random


def test_a_pipeline_with_generators_of_its_own():
    rng = np.random.default_rng(0)

    class Mirror:
        p = 0.5

        def __call__(self, *, image):
            return {"image": image[:, ::-1] if rng.random() < self.p else image}

    class RandomCrop:
        p, height, width = 1.0, 4, 6

        def __call__(self, *, image):
            top = rng.integers(5)
            return {"image": image[top : top + 4, :6]}

    class Compose:
        p, transforms = 1.0, None

        def __call__(self, **named):
            for step in self.transforms:
                named = step(**named)
            return named

    class Arrays(Transformed):
        def __getitem__(self, index):
            image = self.steps["train"](image=self.x[index].permute(1, 2, 0).numpy())["image"]
            return image.transpose(2, 0, 1).copy()

    pipeline = Compose()
    pipeline.transforms = [Mirror(), RandomCrop()]
    torch.testing.assert_close(plain_inputs(Arrays(pipeline)), X[..., 2:6, 1:7])


def test_files_get_the_models_preprocessing_if_it_fits(tmp_path):
    (tmp_path / "a").mkdir()
    for i, x in enumerate(T.Resize(16)(X[:8, :, :2, :2])):
        T.ToPILImage()(x).save(tmp_path / "a" / f"{i}.png")
    images = [Image.open(file).convert("RGB") for file in sorted(tmp_path.glob("a/*"))]
    transform = timm.data.create_transform(
        8, is_training=True, re_prob=0.2, interpolation="bilinear"
    )
    dataset, fitting = datasets.ImageFolder(tmp_path, transform), pcx.Preprocessing(8, 10)
    stripped = pcx.Preprocessing(8, 8)
    for fallback, expected in (
        (fitting, fitting),
        (pcx.Preprocessing(12), stripped),
        (pcx.Preprocessing(8, 10, mean=(0.5,) * 3), stripped),
    ):
        found = plain_inputs(dataset, fallback)
        torch.testing.assert_close(found, torch.stack(list(map(expected, images))))
    assert open_source(dataset).without_augmentation(None).preprocessing == stripped


def test_a_training_loader_gives_the_run_of_the_plain_samples(tmp_path):
    model = network()
    loader = data.DataLoader(Transformed(T.RandomCrop(8, 2)), 5, shuffle=True)
    run = PCX(model).fit(loader)
    np.testing.assert_allclose(run.store_.vectors(), run.transform(X), atol=1e-6)
    run.save(tmp_path / "run.h5")
    loaded = PCX.load(tmp_path / "run.h5", model, loader)
    assert torch.equal(loaded.concepts.training.inputs([3]), X[3:4])


def noisy(x):
    return x + 0.1 * torch.rand_like(x) * random.random() * np.random.rand()  # noqa: NPY002


def test_other_augmentation_is_named_and_repeats(tmp_path):
    model, path = network(), tmp_path / "run.h5"
    with pytest.warns(UserWarning, match="randomly augmented.*Pass a Dataset"):
        run = PCX(model, store=path).fit(Transformed(noisy))
        in_workers = pcx.extract(model, data.DataLoader(Transformed(noisy), 5, num_workers=1))
    np.testing.assert_allclose(in_workers.vectors(), run.store_.vectors(), atol=1e-6)
    run.save(path)
    PCX.load(path, model, Transformed(noisy))
    other = torch.cat([X[:-1], X[:1]])
    with pytest.raises(PCXError, match="other data"):
        PCX.load(path, model, Transformed(noisy, other))
    with pytest.warns(UserWarning, match="augmented"), pytest.raises(PCXError, match="row 23"):
        PCX(model, store=path).fit(Transformed(noisy, other))


def test_a_step_that_also_scales_is_not_left_out():
    class RandomLight:
        def __call__(self, x):
            return 255 * x + torch.rand(1)

    assert open_source(Transformed(RandomLight())).without_augmentation(None) is None


def test_training_draws_anew():
    source, groups = open_source(Transformed(noisy)), [np.arange(4)] * 2
    first, second = source.load_groups(groups, torch.device("cpu"), torch.Generator())
    assert not torch.equal(first.inputs, second.inputs)


def test_a_data_set_that_closes_its_files_is_not_copied():
    closed = []

    class Closing(Transformed):
        def __del__(self):
            closed.append(True)

    dataset = Closing(T.RandomHorizontalFlip())
    assert open_source(dataset).without_augmentation(None) is None
    assert not closed
