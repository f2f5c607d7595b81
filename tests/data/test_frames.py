"""Boxes and masks are compared with where a painted rectangle ends up."""

import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset
from torchvision import transforms, tv_tensors
from torchvision.datasets import ImageFolder

from pcx import PCXError, Preprocessing
from pcx.data.annotated import in_own_pixels, with_annotations
from pcx.data.cropping import CROP_MODES
from pcx.data.expectations import Expectations
from pcx.data.opening import open_source, with_labels

CPU = torch.device("cpu")
GREY = {"mean": (0.0,), "std": (1.0,)}
WHOLE = Preprocessing((40, 64), crop_mode="whole", **GREY)
BOX = [20, 10, 60, 40]


def painted(size=(100, 50), box=BOX):
    image = Image.new("L", size)
    image.paste(255, tuple(box))
    return image


def bright_box(x):
    rows, columns = np.nonzero(np.asarray(x) > 0.5)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


def target(box=BOX, label=3):
    return {"boxes": torch.tensor([box], dtype=torch.float), "labels": torch.tensor([label])}


def unzip(samples):
    return tuple(zip(*samples, strict=True))


@pytest.mark.parametrize("mode", CROP_MODES)
def test_annotations_follow_the_pixels(mode):
    rng = np.random.default_rng(0)
    for _ in range(25):
        size = tuple(rng.integers(60, 160, 2).tolist())
        low = rng.integers(0, 0.35 * np.array(size))
        box = [*low.tolist(), *rng.integers(0.65 * np.array(size), size).tolist()]
        sides = sorted(rng.integers(40, 90, 2).tolist())
        resizes = [None, sides[1] + 9, (70, 50)] if mode not in ("whole", "own") else [None]
        resize = resizes[rng.integers(len(resizes))]
        image = painted(size, box)
        source = open_source([image], None, Preprocessing(sides, resize, crop_mode=mode, **GREY))
        x, labels, _ = with_annotations(source, "boxes", [target(box)]).load([0])
        shape = np.tile(x.shape[:1:-1], 2)
        assert labels.shape == (1, 32, 6) and labels[0, :2, 4].tolist() == [3, -1]
        assert np.abs(labels[0, 0, :4].numpy() * shape - bright_box(x[0, 0])).max() <= 1
        mask = with_annotations(source, "masks", [np.asarray(image) // 255]).load([0]).labels
        assert mask.dtype == torch.int64 and mask.shape[1:] == x.shape[2:]
        assert np.abs(bright_box(mask[0]) - bright_box(x[0, 0])).max() <= 1
        back = in_own_pixels(source, [0], labels[0, :1, :4])[0]
        is_cut = np.isin(labels[0, 0, :4], (0, 1))
        np.testing.assert_allclose(back[~is_cut], np.array(box)[~is_cut], atol=1e-3)


def test_a_border_is_unlabelled_and_a_hidden_box_is_left_out():
    border = open_source([painted()], None, Preprocessing(20, crop_mode="border"))
    mask = with_annotations(border, "masks", np.ones((1, 50, 100), int)).load([0]).labels[0]
    assert mask[:, 0].tolist() == [-1] * 5 + [1] * 10 + [-1] * 5
    assert in_own_pixels(border, [0], [[0, 0, 1, 1]]).tolist() == [[0, 0, 100, 50]]
    cropped = open_source([painted()], None, Preprocessing(20))
    labels = with_annotations(cropped, "boxes", [target([0, 0, 20, 20])]).load([0]).labels
    assert (labels[..., 4] == -1).all()


def test_whole_images_have_the_sizes_of_hugging_face():
    reference = pytest.importorskip("transformers.image_transforms").get_size_with_aspect_ratio
    whole = Preprocessing((800, 1333), crop_mode="whole")
    sizes = [(1333, 750), (1334, 750), (800, 800), (1200, 800)]
    for width, height in sizes + np.random.default_rng(0).integers(20, 3000, (3000, 2)).tolist():
        assert whole.geometry((width, height)) == (
            reference((height, width), 800, 1333)[::-1],
            0,
            0,
        )


def test_other_sizes_are_expected_of_whole_images():
    wide, tall = (WHOLE(painted(size))[None] for size in ((100, 50), (70, 90)))
    expected = Expectations.of(open_source(wide))
    assert expected.could_come_from(WHOLE)
    assert not expected.could_come_from(Preprocessing((80, 128), crop_mode="whole", **GREY))
    with warnings.catch_warnings(action="error"):
        expected.require_met_by(open_source(tall), False, any_size=True)
    with pytest.warns(UserWarning, match="shape"):
        expected.require_met_by(open_source(tall), False)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_own_pixels_are_upright(tmp_path, suffix):
    exif = Image.Exif()
    exif[274] = 6
    file = tmp_path / f"a.{suffix}"
    painted().transpose(Image.Transpose.ROTATE_90).save(file, exif=exif)
    for data in (file, [Image.open(file)], [(Image.open(file), 0)]):
        source = open_source(data, None, WHOLE)
        shares = bright_box(source.example()[0, 0]) / [64, 32, 64, 32]
        np.testing.assert_allclose(in_own_pixels(source, [0], [shares]), [BOX], atol=1)


@pytest.mark.parametrize(
    ("steps", "is_known"),
    [
        ([], True),
        ([transforms.Resize((32, 48))], True),
        ([transforms.Resize(64)], True),
        ([transforms.Resize(64), transforms.CenterCrop(56)], True),
        ([transforms.Resize((64, 64)), transforms.Pad(1)], False),
        ([transforms.Resize((64, 64)), transforms.RandomHorizontalFlip()], False),
        ([transforms.Resize((200, 200)), lambda image: image.crop((2, 2, 198, 198))], False),
    ],
)
def test_other_transforms_are_followed_or_refused(tmp_path, steps, is_known):
    box = [35, 10, 60, 40]
    (tmp_path / "a").mkdir()
    painted(box=box).save(tmp_path / "a/a.png")
    transform = transforms.Compose([*steps, transforms.ToTensor()])
    source = open_source(ImageFolder(tmp_path, transform))
    x = source.example()[0, 0]
    shares = [bright_box(x) / np.tile(x.shape[::-1], 2)]
    if is_known:
        np.testing.assert_allclose(in_own_pixels(source, [0], shares), [box], atol=1.1)
        kept = with_annotations(source, "boxes").file_transform
        assert (
            kept(painted((60, 90)).convert("RGB")).shape
            == transform(painted((60, 90)).convert("RGB")).shape
        )
    else:
        with pytest.raises(PCXError, match=r"pcx\.Preprocessing"):
            in_own_pixels(source, [0], shares)


class Streamed(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


FORMS = {
    "list": list,
    "loader": lambda samples: DataLoader(samples, 2, collate_fn=unzip),
    "stream": Streamed,
    "streaming loader": lambda samples: DataLoader(Streamed(samples), 2, collate_fn=unzip),
    "zipped": unzip,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["boxes", "masks"])
@pytest.mark.parametrize("prepare", [lambda image: image, transforms.ToTensor()])
def test_samples_bring_their_annotations(form, kind, prepare):
    images = [painted(), painted(), painted((70, 90))]
    labels = [target() if kind == "boxes" else np.array(image) for image in images]
    data = FORMS[form]([(prepare(x), label) for x, label in zip(images, labels, strict=True)])
    source = with_annotations(open_source(data, None, WHOLE), kind)
    assert source.annotation_kind == kind and with_annotations(source, kind) is source
    assert source.some_labels(1).ndim == 3
    seen = []
    for batch in source.batches(CPU):
        assert len(source.checksums(batch)) == len(batch.indices)
        for x, label, index in zip(*batch, strict=True):
            shape = np.tile(x.shape[:0:-1], 2)
            shares = label[0, :4].numpy() if kind == "boxes" else bright_box(label) / shape
            np.testing.assert_allclose(in_own_pixels(source, [index], [shares]), [BOX], atol=1.5)
            seen.append(index)
    assert seen == [0, 1, 2]


def test_tensors_take_annotations_in_any_form():
    x, masks = torch.zeros(2, 1, 50, 100), torch.tensor([0, 255, 2, -100]).repeat(2, 50, 25)
    xywh = tv_tensors.BoundingBoxes([[20, 10, 40, 30]], format="XYWH", canvas_size=(50, 100))
    targets = [{"boxes": xywh, "labels": [3], "iscrowd": [1]}, {"image_id": 1}]
    for source in (
        with_annotations(open_source(x), "boxes", targets),
        open_source(list(zip(x, targets, strict=True))),
        with_annotations(open_source((x, targets)), "boxes"),
    ):
        expected = [[0.2, 0.2, 0.6, 0.8, 3, 1], [0, 0, 0, 0, -1, 0]]
        np.testing.assert_allclose(source.load([0, 1]).labels[:, 0], expected, atol=1e-6)
    stream = with_annotations(open_source(Streamed(zip(x, targets, strict=True))), "boxes")
    rows = torch.cat([batch.labels[:, 0] for batch in stream.batches(CPU)])
    np.testing.assert_allclose(rows, expected, atol=1e-6)
    for source in (open_source((x, masks)), with_labels(open_source(list(x)), masks)):
        labels = with_annotations(source, "masks").load([0, 1]).labels
        assert labels[0, 0, :4].tolist() == [0, -1, 2, -1]
    assert with_annotations(open_source((x, torch.ones(2))), "boxes").load([0]).labels is None


@pytest.mark.parametrize(
    ("kind", "annotation", "cause"),
    [
        ("boxes", target([0.1, 0.1, 0.5, 0.5]), "shares"),
        ("boxes", target([0, 0, 400, 300]), "another size"),
        ("boxes", target([20, 20, 10, 10]), "x1, y1, x2, y2"),
        ("boxes", {"boxes": [BOX]}, "labels"),
        ("masks", np.ones((100, 200)), "crop both alike"),
        ("masks", np.ones((1, 50, 100)) / 255, "no ToTensor"),
    ],
)
def test_annotations_that_do_not_fit_are_refused(kind, annotation, cause):
    with pytest.raises(PCXError, match=cause):
        with_annotations(open_source(torch.zeros(1, 1, 50, 100)), kind, [annotation])


def test_a_collate_function_that_changes_images_is_refused():
    def cropping(samples):
        return torch.stack([x[:, :9] for x, _ in samples]), [label for _, label in samples]

    source = open_source(DataLoader([(torch.zeros(1, 50, 100), target())], collate_fn=cropping))
    with pytest.raises(PCXError, match="collate_fn"):
        with_annotations(source, "boxes")
