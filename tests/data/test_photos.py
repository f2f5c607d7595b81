"""The faster ways to read photos give the pixels of the plain one, or nearly."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import pcx
from pcx.data.images import transformed
from pcx.data.opening import open_source
from pcx.errors import DataError, MismatchError


@pytest.fixture
def photos(tmp_path):
    for number, orientation in enumerate((1, 6, 1, 8)):
        blotches = np.random.default_rng(number).integers(256, size=(6, 8, 3), dtype=np.uint8)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        Image.fromarray(blotches).resize((800, 600)).save(tmp_path / f"{number}.jpg", exif=exif)
    return sorted(tmp_path.iterdir())


def test_threads_keep_the_order_and_name_a_broken_file(photos):
    preprocessing = pcx.Preprocessing(32)
    source = open_source(photos, transform=preprocessing)
    expected = torch.stack([transformed(photos[i], preprocessing) for i in (3, 0, 2)])
    assert torch.equal(source.load([3, 0, 2]).inputs, expected)
    photos[1].write_bytes(b"no image")
    with pytest.raises(DataError, match=r"1\.jpg"):
        source.load([0, 1, 2])


@pytest.mark.parametrize("size", [(32, 32), (24, 120)])
def test_reduced_decoding_changes_pixels_slightly_and_is_in_the_fingerprint(size, photos, tmp_path):
    exact = pcx.Preprocessing(size, mean=(0,) * 3, std=(1,) * 3)
    fast = replace(exact, fast_decoding=True)
    for file in photos:
        assert 0 < (transformed(file, fast) - transformed(file, exact)).abs().mean() < 0.01
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    net, path = torch.nn.Sequential(*layers, torch.nn.Linear(4, 2)), tmp_path / "store.h5"
    pcx.extract(pcx.ConceptModel(net, preprocessing=exact), photos, path=path)
    with pytest.raises(MismatchError, match="fast_decoding"):
        pcx.extract(pcx.ConceptModel(net, preprocessing=fast), photos, path=path)
