import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as T

import pcx
from pcx.data.classes import label_problem, map_classes
from pcx.data.images import image_folder, read_image
from pcx.data.preprocessing import as_preprocessing, preprocessing_of
from pcx.errors import DataError


class Streamed(data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return iter(self.dataset)


def as_dicts(dataset):
    return [{"image": x, "label": y} for x, y in dataset]


FORMS = {
    "shuffled, drop_last": lambda d: data.DataLoader(d, 16, shuffle=True, drop_last=True),
    "one at a time": lambda d: data.DataLoader(d, 1),
    "workers": lambda d: data.DataLoader(d, 7, num_workers=1),
    "weighted": lambda d: data.DataLoader(d, 8, sampler=data.WeightedRandomSampler([1] * 50, 9)),
    "subset": lambda d: data.Subset(d, range(50)),
    "arrays": lambda d: tuple(t.numpy() for t in d.tensors),
    "one-hot": lambda d: (d.tensors[0], torch.eye(10)[d.tensors[1]]),
    "list of samples": list,
    "list of batches": lambda d: list(data.DataLoader(d, 9)),
    "generator": lambda d: iter(data.DataLoader(d, 9)),
    "iterable data set": Streamed,
    "dicts": lambda d: data.DataLoader(as_dicts(d), 9),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(form, model, train, run):
    store = pcx.extract(model, FORMS[form](data.TensorDataset(train[0][:50], train[1][:50])))
    np.testing.assert_array_equal(store.indices, range(50))
    np.testing.assert_array_equal(store.labels, train[1][:50])
    np.testing.assert_allclose(store.vectors(), run.store_.vectors()[:50], atol=1e-5)


def test_a_sampler_keeps_data_set_indices(model, train, run):
    sampler = data.SubsetRandomSampler([40, 3, 17])
    store = pcx.extract(model, data.DataLoader(data.TensorDataset(*train), 2, sampler=sampler))
    np.testing.assert_array_equal(store.indices, [3, 17, 40])
    np.testing.assert_allclose(store.vectors(), run.store_.vectors(rows=[3, 17, 40]), atol=1e-5)


def test_random_augmentation_can_be_reused(model, folder, tmp_path):
    transform = T.Compose([T.Grayscale(), T.RandomHorizontalFlip(), T.ToTensor()])
    images = datasets.ImageFolder(folder, transform)
    first, second = (pcx.extract(model, images, path=tmp_path / "s.h5") for _ in range(2))
    np.testing.assert_array_equal(first.vectors(), second.vectors())
    assert str(folder / first.files[7]) == images.samples[7][0]


def test_images_as_people_save_them(tmp_path):
    grey = np.add.outer(np.arange(0, 160, 10), np.arange(0, 96, 4)).astype(np.uint8)
    clean, exif = Image.fromarray(grey).convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    (cats := tmp_path / "chats é").mkdir()
    for mode in ("L", "RGBA", "LA"):
        clean.convert(mode).save(cats / f"{mode} copy.PNG")
    clean.convert("L").convert("P").save(cats / "palette.png")
    clean.convert("CMYK").save(cats / "cmyk.JPG", quality=100)
    clean.save(cats / "really png.jpg", "PNG")
    clean.rotate(90, expand=True).save(cats / "turned.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(cats / "deep.png")
    for junk in (".DS_Store", "chats é/._x.jpg", "__MACOSX/a.jpg", ".ipynb_checkpoints/a.png"):
        (tmp_path / junk).parent.mkdir(exist_ok=True)
        (tmp_path / junk).write_bytes(b"junk")
    images = image_folder(tmp_path, np.asarray)
    assert (images.classes, len(images)) == (["chats é"], 8)
    for pixels, _ in images:
        np.testing.assert_allclose(pixels.astype(int), np.asarray(clean), atol=2)


def test_an_unreadable_image_is_named_and_earlier_work_is_kept(model, folder, tmp_path):
    (broken := folder / "9_ankle boot" / "zzz.jpg").write_bytes(b"no image")
    with pytest.raises(DataError, match=r"zzz\.jpg"):
        read_image(broken)
    loader = data.DataLoader(image_folder(folder, model.preprocessing), 10)
    with pytest.raises(DataError, match=r"zzz\.jpg"):
        pcx.extract(model, loader, path=tmp_path / "s.h5")
    assert list((tmp_path / "s.h5.partial").iterdir())
    broken.unlink()
    assert len(pcx.extract(model, folder, path=tmp_path / "s.h5")) == 200


def test_an_image_beside_the_class_folders_is_named(model, folder):
    Image.new("L", (28, 28)).save(folder / "cover.png")
    with pytest.raises(DataError, match=r"cover\.png"):
        pcx.PCX(model).fit(folder)


@pytest.mark.parametrize("size", [(300, 200), (97, 411), (32, 32)])
def test_preprocessing_equals_the_libraries(size):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
    model = timm.create_model("resnet10t")
    own = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    torch.testing.assert_close(preprocessing_of(model)(image), own(image))
    usual = T.Compose([T.Resize(40), T.CenterCrop(32), T.ToTensor(), T.Normalize(0.4, 0.2)])
    assert as_preprocessing(T.Compose([T.ToTensor()]), image).size == size
    assert as_preprocessing(usual, image).size == (32, 32)
    assert as_preprocessing(T.Compose([T.ToTensor(), lambda x: x * 2]), image) is None


def test_wordnet_folders_map_by_themselves():
    classes = map_classes(None, ["n01440764", "n03888257"], 1000)
    assert (classes.outputs, classes.names) == ([0, 701], ["tench", "parachute"])
    assert map_classes({"dog": 5, "cat": 2}, ["cat", "dog"], 9).outputs == [2, 5]


@pytest.mark.parametrize("classes", [[0, 0], [1, 99], [0.5, 1], {"cat": 1}, []])
def test_bad_classes_are_refused(classes):
    with pytest.raises(DataError, match="classes="):
        map_classes(classes, ["cat", "dog"], 9)


def test_labels_that_mean_other_outputs_are_noticed():
    labels = np.repeat(np.arange(10), 20)
    assert label_problem(labels, labels) is None
    assert label_problem(labels, np.where(np.arange(200) % 3, labels[::-1] // 2, labels)) is None
    assert "classes=" in label_problem(labels, labels * 70)
    assert "Label 8" in label_problem(labels, np.array([0, 1, 2, 3, 4, 5, 6, 7, 9, 8])[labels])
