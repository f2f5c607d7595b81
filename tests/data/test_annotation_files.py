import json
import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps

from pcx import PCXError, Preprocessing
from pcx.data.annotated import with_annotations
from pcx.data.layouts import Split
from pcx.data.opening import open_source

OWN = Preprocessing(crop_mode="own", mean=(0.0,), std=(1.0,))
LINE = "1 0.4 0.5 0.4 0.6"
ROW = [0.2, 0.2, 0.6, 0.8, 1, 0]


def save(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content.astype(np.uint8)).save(path, **options)
    else:
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "set"
    for name in ("train/a.jpg", "train/b.JPG", "val/a.jpg"):
        save(root / "images" / name, np.zeros((10, 20)))
    save(root / "labels/train/a.txt", LINE)
    config = "path: /elsewhere\ntrain: ../images/train\nval: images\\val\nnames: [cat, dog]"
    save(root / "data.yaml", config)
    return root


def annotated(data, kind="boxes", annotations=None):
    return with_annotations(open_source(data, None, OWN), kind, annotations)


def boxes(source):
    labels = source.load(source.indices).labels.double().numpy().round(5)
    return [rows[rows[:, 4] >= 0].tolist() for rows in labels]


def coco(**changes):
    box = {"image_id": 7, "category_id": 1, "bbox": [4, 2, 8, 6]}
    return {
        "images": [
            {"id": 7, "file_name": "a.jpg", "width": 20, "height": 10},
            {"id": 2, "file_name": "b.JPG"},
        ],
        "categories": [{"id": 3, "name": "dog"}, {"id": 1, "name": "cat"}],
        "annotations": [box | changes],
    }


def test_every_way_to_a_yolo_set_gives_the_same(root):
    images = root / "images/train"
    given = [root / "labels", root / "labels/train", root / "data.yaml", root, None]
    sources = [annotated(images, "boxes", path) for path in given]
    for source in [*sources, annotated(root), annotated(root / "data.yaml")]:
        assert (boxes(source), source.class_names) == ([[ROW], []], ["cat", "dog"])
    assert source.relative_files() == ["images/train/a.jpg", "images/train/b.JPG"]
    assert source.file_transform is OWN
    assert boxes(pickle.loads(pickle.dumps(source)).restricted(np.array([0]))) == [[ROW]]
    test = annotated(Split(root, "test"))
    assert test.relative_files() == ["images/val/a.jpg"] and test.annotation_kind is None
    with pytest.raises(PCXError, match="none of the images"):
        annotated(root / "images/val", "boxes", root / "labels")


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff\r\n{LINE}\r\n\r\n",
        LINE.replace(" ", "\t") + "\t0.93",
        LINE.replace(".", ","),
        "1.0 0.2 0.2 0.6 0.3 0.5 0.8",
        "1 0.2 0.2 0.6 0.3 0.5 0.8 0.99",
    ],
)
def test_yolo_files_as_people_save_them(root, text):
    (root / "labels/train/a.txt").unlink()
    save(root / "labels/train/A.TXT", text)
    assert boxes(annotated(root)) == [[ROW], []]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 8 5 8 6", "Divide pixels"),
        ("2 .4 .5 .4 .6", "from 0 to 1"),
        ("dog .4 .5 .4 .6", "other than numbers"),
        ("1 .4 .5 .4", "too few"),
        ("1 .4 nan .4 .6", "shares"),
    ],
)
def test_faulty_lines_are_named(root, line, cause):
    save(root / "labels/train/a.txt", f"{LINE}\n\n{line}")
    with pytest.raises(PCXError, match=rf"a\.txt, line 3.*{cause}"):
        annotated(root)


def test_class_folders_mean_nothing(root):
    source = annotated(root / "images", "masks")
    assert source.class_names is source.some_labels(3) is source.load([0]).labels is None
    assert boxes(with_annotations(source, "boxes")) == [[ROW], [], []]


def test_checksums_change_with_an_annotation_only(root):
    save(root / "masks/train/a.png", np.ones((10, 20)))
    before = [annotated(root, kind).first_checksums(2) for kind in ("boxes", "masks")]
    save(root / "labels/train/a.txt", LINE.replace("0.6", "0.61"))
    save(root / "masks/train/a.png", np.eye(10, 20))
    for kind, earlier in zip(("boxes", "masks"), before, strict=True):
        source = annotated(root, kind)
        assert (source.checksums(source.load([0, 1])) == earlier).tolist() == [False, True]


def test_coco_files(root):
    content = coco(image_id="7", category_id="1", iscrowd=1)
    for image in content["images"]:
        image["file_name"] = "C:\\Data\\Train\\" + image["file_name"].upper()
    file = save(root / "annotations/instances.JSON", "\ufeff" + json.dumps(content))
    for source in (annotated(file), annotated(root / "images/train", "boxes", file)):
        assert boxes(source) == [[[*ROW[:5], 1]], []]
        assert source.class_names == ["", "cat", "", "dog"]
    (root / "labels/train/a.txt").unlink()
    save(root / "images/train/_annotations.coco.json", coco())
    with pytest.warns(UserWarning, match="Skipped"):
        assert boxes(annotated(root / "images/train")) == [[ROW], []]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (coco(image_id=9), "entry 1 of 'annotations'"),
        (coco(category_id=2), "category_id 2"),
        (coco(bbox=[0.2, 0.2, 0.4, 0.6]), "shares"),
        (coco() | {"images": coco()["images"][:1]}, "does not list 1 of the 2"),
        ([coco()], "lists no 'images'"),
        ("{", "line 1"),
    ],
)
def test_faulty_coco_files_are_named(root, content, cause):
    with pytest.raises(PCXError, match=cause):
        annotated(root / "images/train", "boxes", save(root / "c.json", content))


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_annotations_of_stored_pixels_are_turned_with_them(tmp_path, orientation):
    pixels, exif = np.zeros((10, 20)), Image.Exif()
    pixels[1:8, 4:12], exif[274] = 1, orientation
    image = save(tmp_path / "images/a.png", 255 * pixels, exif=exif)
    save(tmp_path / "masks/a.png", pixels)
    content = coco(bbox=[4, 1, 8, 7])
    content["images"] = [content["images"][0] | {"file_name": "a.png"}]
    upright = ImageOps.exif_transpose(Image.open(image))
    ((row,),) = boxes(annotated(image, "boxes", save(tmp_path / "c.json", content)))
    np.testing.assert_allclose(np.multiply(row[:4], upright.size * 2), upright.getbbox())
    assert (annotated(image, "masks").load([0]).labels[0].numpy() * 255 == upright).all()


@pytest.mark.parametrize(
    ("folder", "values", "expected"),
    [
        ("masks", [[0, 255], [2, 255]], [[0, -1], [2, -1]]),
        ("masks", [[0, 255], [0, 0]], [[0, 1], [0, 0]]),
        ("masks", [[4, 0]], [[4, 0], [-1, -1]]),
        ("Trimaps", [[1, 2], [3, 1]], [[0, 1], [2, 0]]),
    ],
)
def test_what_the_values_of_masks_mean(root, folder, values, expected):
    for name, pair in zip("ab", values, strict=False):
        save(root / folder / f"{name}.png", np.tile(pair, (10, 10)))
    source = annotated(root, "masks", root / folder)
    assert source.load([0, 1]).labels[:, 0, :2].tolist() == expected


def test_palette_masks_and_their_names(root):
    mask = Image.new("P", (40, 20), 3)
    mask.putpalette([200, 0, 9] * 256)
    mask.save(save(root / "masks/train/a.png", ""), bits=8)
    save(root / "mask_classes.csv", "\ufeffvalue;name\r\n3;dog\r\n1;cat\r\n255;void\r\n")
    source = annotated(root, "masks")
    assert (source.load([0]).labels == 3).all() and source.class_names == ["", "cat", "", "dog"]
    mask.resize((20, 20)).save(root / "masks/train/a.png")
    with pytest.raises(PCXError, match="cover its whole image"):
        source.load([0])
    mask.convert("RGB").save(root / "masks/train/a.png")
    with pytest.raises(PCXError, match=r"a\.png has colours.*palette PNG"):
        annotated(root, "masks")


def test_one_mask_serves_one_image(root):
    save(root / "flat/a.png", np.ones((10, 20)))
    with pytest.raises(PCXError, match="fits both"):
        annotated(root / "images", "masks", root / "flat")
