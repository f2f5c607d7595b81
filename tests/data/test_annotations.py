import numpy as np
import pytest
from PIL import Image

from pcx import PCXError, Preprocessing
from pcx.data.annotations import open_annotations
from pcx.data.layouts import open_split

PLAIN = {"mean": (0.0,), "std": (1.0,)}
FRAMES = [Preprocessing(32, 40, **PLAIN), Preprocessing((24, 48), (24, 48), **PLAIN)]
SHAPE = np.zeros((100, 160), np.uint8)
SHAPE[30:70, 60:120] = 255


def save(values, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path)
    return path


def bright(file, frame):
    return frame(Image.open(file))[0].numpy() > 0.5


@pytest.mark.parametrize("frame", FRAMES)
def test_cub_boxes_points_and_segmentations_follow_the_image(tmp_path, frame):
    file = save(SHAPE, tmp_path / "images/001.Gull/a b.png")
    lists = {
        "images": "7 001.Gull/a b.png", "classes": "1 001.Gull", "image_class_labels": "7 1",
        "train_test_split": "7 0", "bounding_boxes": "7 60.0 30.0 60.0 40.0",
        "parts/parts": "1 left eye\n2 tail\n3 beak",
        "parts/part_locs": "7 1 90 50 1\n7 2 0 0 0\n7 3 2 50 1",
    }  # fmt: skip
    (tmp_path / "parts").mkdir()
    for name, text in lists.items():
        (tmp_path / f"{name}.txt").write_text(f"\ufeff{text}\n\n", newline="\r\n")
    assert open_split(tmp_path, "test", frame).samples == [(str(file), 0)]
    whole, parts = open_annotations(tmp_path).regions(file, frame)
    assert (whole != bright(file, frame)).mean() < 0.01
    assert set(parts) == ({"left eye"} if frame.resize == 40 else {"left eye", "beak"})
    centres = [np.argwhere(mask).mean(0) for mask in (whole, parts["left eye"])]
    np.testing.assert_allclose(*centres, atol=0.5)
    save(255 - SHAPE, tmp_path / "segmentations/001.Gull/a b.png")
    assert (
        open_annotations(tmp_path).regions(file, frame).object != bright(file, frame)
    ).mean() > 0.99


@pytest.mark.parametrize("frame", FRAMES)
def test_trimaps(tmp_path, frame):
    file = save(SHAPE, tmp_path / "test/cat/Bengal_1.png")
    trimap = np.where(SHAPE, 1, 2).astype(np.uint8)
    trimap[30:35, 60:120] = 3
    save(trimap, tmp_path / "trimaps/Bengal_1.png")
    save(trimap * 0 + 2, tmp_path / "trimaps/Bengal_10.png")
    assert (open_annotations(tmp_path).regions(file, frame).object == bright(file, frame)).all()


@pytest.mark.parametrize("layout", ["{part}/x_1.png", "gull/X_1_{part}.PNG", "{part}/gull/x_1.png"])
def test_folders_of_part_masks(tmp_path, layout):
    file, frame = save(SHAPE, tmp_path / "images/gull/x_1.png"), FRAMES[0]
    left = SHAPE * (np.arange(160) < 90).astype(np.uint8)
    for part, mask in {"left_wing": left, "tail": (SHAPE - left) // 255}.items():
        save(mask, tmp_path / "masks" / layout.format(part=part))
    whole, parts = open_annotations(tmp_path / "masks").regions(file, frame)
    assert set(parts) == {"left_wing", "tail"} and (whole != bright(file, frame)).mean() < 0.01
    with pytest.raises(PCXError, match="no mask for"):
        open_annotations(tmp_path / "masks").regions(file.with_stem("y"), frame)
    save(SHAPE.T, tmp_path / "masks/x_1.png")
    with pytest.raises(PCXError, match="has the size"):
        open_annotations(tmp_path / "masks").regions(file, frame)
