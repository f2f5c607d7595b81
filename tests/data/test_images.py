"""Scientific images keep their range, bands and pages, or are refused by name."""

import struct
import warnings
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps
from torch import nn

import pcx
from pcx.cli.main import app
from pcx.data.images import image_folder, read_image, transformed
from pcx.errors import DataError

GREY = pcx.Preprocessing((12, 16), mean=(0,), std=(1,))
COLOUR = pcx.Preprocessing((12, 16), mean=(0, 0, 0), std=(1, 1, 1))
NEEDS_A_12_BIT_WRITER = pytest.mark.skipif(
    imagecodecs.__version__ < "2026", reason="earlier releases only read 12 bits"
)


def scene(*bands):
    return np.random.default_rng(0).random((12, 16, *bands))


def write(path, values, **options):
    if path.suffix == ".tif":
        photometric = "rgb" if values.ndim == 3 else "minisblack"
        tifffile.imwrite(path, values, **{"photometric": photometric} | options)
    elif path.suffix == ".pgm":
        path.write_bytes(b"P5 16 12 %d\n" % options["largest"] + values.astype(">u2").tobytes())
    elif path.suffix == ".ppm":
        path.write_bytes(b"P6 16 12 65535\n" + values.astype(">u2").tobytes())
    else:
        encode = imagecodecs.png_encode if path.suffix == ".png" else imagecodecs.jpeg2k_encode
        path.write_bytes(encode(values))
    return path


def read(path, preprocessing, **changes):
    return transformed(path, replace(preprocessing, **changes)).permute(1, 2, 0).squeeze().numpy()


@pytest.mark.parametrize(
    ("name", "bands", "dtype", "black", "white", "options"),
    [
        ("a.png", (), "u2", 0, 4095, {}),
        ("a.png", (), "u2", 0, 255, {}),
        ("a.png", (3,), "u2", 0, 4095, {}),
        ("a.jp2", (3,), "u2", 0, 4095, {}),
        ("a.ppm", (3,), "u2", 0, 4095, {}),
        ("a.pgm", (), "u2", 0, 1023, {"largest": 65535}),
        ("a.tif", (), "u2", 0, 16383, {"byteorder": ">"}),
        ("a.tif", (3,), "u2", 0, 4095, {"compression": "lzw"}),
        ("a.tif", (), "i2", -1000, 1000, {}),
        ("a.tif", (), "i4", -1000, 1000, {}),
        ("a.tif", (), "u4", 0, 2**32 - 1, {}),
        ("a.tif", (), "f4", 0, 4000, {}),
        ("a.tif", (3,), "f8", -1, 1, {}),
    ],
)
def test_an_unknown_scale_is_asked_for_and_then_kept(
    tmp_path, name, bands, dtype, black, white, options
):
    values = (black + scene(*bands) * (white - black)).astype(dtype)
    path, plain = write(tmp_path / name, values, **options), COLOUR if bands else GREY
    for transform in (plain, np.asarray):
        with pytest.raises(DataError, match=rf"{name}.*value_range"):
            transformed(path, transform)
    expected = (values.astype(float) - black) / (white - black)
    np.testing.assert_allclose(read(path, plain, value_range=(black, white)), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "bands", "dtype", "white", "options"),
    [
        ("a.png", (), "u2", 65535, {}),
        ("a.png", (3,), "u2", 65535, {}),
        ("a.tif", (3,), "u2", 65535, {}),
        ("a.tif", (), "f4", 1, {}),
        ("a.tif", (3,), "f4", 1, {}),
        ("a.tif", (3,), "u1", 255, {}),
        ("a.jp2", (3,), "u1", 255, {}),
        ("a.pgm", (), "u2", 4095, {"largest": 4095}),
        pytest.param("a.tif", (), "u2", 4095, {"bitspersample": 12}, marks=NEEDS_A_12_BIT_WRITER),
    ],
)
def test_a_known_scale_needs_no_name(tmp_path, name, bands, dtype, white, options):
    values = (scene(*bands) * 0.9 * white).astype(dtype)
    path = write(tmp_path / name, values, **options)
    np.testing.assert_allclose(read(path, COLOUR if bands else GREY), values / white, atol=1e-6)


def test_an_opened_image_keeps_the_bits_that_pillow_would_drop(tmp_path):
    with Image.open(write(tmp_path / "a.png", (scene(3) * 65535).astype("u2"))) as unread:
        np.testing.assert_allclose(read(unread, COLOUR), scene(3), atol=2e-5)
        np.testing.assert_allclose(COLOUR(unread).permute(1, 2, 0), scene(3), atol=2e-5)


def test_resizing_keeps_more_than_8_bits():
    values = (2000 + scene() * 8).astype("u2")  # half a grey level of 255
    small = read(Image.fromarray(values), GREY, size=(6, 8), value_range=(0, 4095))
    x = torch.tensor(values / 4095)[None, None]
    expected = nn.functional.interpolate(x, (6, 8), mode="bilinear", antialias=True)
    np.testing.assert_allclose(small, expected[0, 0], atol=1e-6)


def test_a_dark_image_is_read_like_the_bright_ones_beside_it(tmp_path):
    for name, white in (("a", 65535), ("b", 65535), ("c", 3000)):
        write(tmp_path / f"{name}.png", (scene() * white).astype("u2"))
    dark, _ = image_folder(tmp_path, GREY)[2]
    np.testing.assert_allclose(dark[0], scene() * 3000 / 65535, atol=2e-5)
    write(tmp_path / "b.png", (scene() * 4095).astype("u2"))
    with pytest.raises(DataError, match="value_range"):
        image_folder(tmp_path, GREY)[2]


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("layout", ["unspecified", "unassalpha", "planes", "pages"])
def test_bands_and_pages_are_asked_for(tmp_path, layout, dtype):
    white, path = np.iinfo(dtype).max, tmp_path / "a.tif"
    values = (scene(4) * white).astype(dtype)
    if layout == "pages":
        write(path, values.transpose(2, 0, 1), photometric="minisblack")
    elif layout == "planes":
        write(path, values.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate")
    else:
        write(path, values, extrasamples=[layout])
    with pytest.raises(DataError, match=r"a\.tif.*4 bands.*bands="):
        read(path, COLOUR)
    found = read(path, COLOUR, bands=(3, 0, 1, 2), mean=(0,) * 4, std=(1,) * 4)
    np.testing.assert_allclose(found, values[..., [3, 0, 1, 2]] / white, atol=1e-6)
    with pytest.raises(DataError, match="count from 0"):
        read(path, GREY, bands=(4,))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_transparency_is_still_white(tmp_path, name, dtype):
    white = np.iinfo(dtype).max
    values = (scene(4) * white).astype(dtype)
    values[:6, :, 3], values[6:, :, 3] = 0, white
    found = read(write(tmp_path / name, values), COLOUR)
    np.testing.assert_allclose(found[:6], 1, atol=1e-6)
    np.testing.assert_allclose(found[6:], values[6:, :, :3] / white, atol=1e-6)


def test_what_cannot_be_told_from_a_picture_gets_a_warning(tmp_path):
    values = (scene(4) * 255).astype("u1")
    with pytest.warns(UserWarning, match="bands="):
        read(write(tmp_path / "a.png", values), COLOUR)
    found = read(tmp_path / "a.png", COLOUR, bands=(0, 1, 2))
    np.testing.assert_allclose(found, values[..., :3] / 255, atol=1e-6)
    first, second = (Image.fromarray(values[..., band]) for band in (0, 1))
    first.save(tmp_path / "a.gif", save_all=True, append_images=[second])
    with pytest.warns(UserWarning, match=r"a\.gif has 2 frames"):
        read_image(tmp_path / "a.gif")


def test_a_preview_is_not_a_page(tmp_path):
    values = (scene(3) * 255).astype("u1")
    write(tmp_path / "a.tif", values)
    write(tmp_path / "a.tif", values[::2, ::2], append=True, subfiletype=1)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), values)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_deep_images_are_upright(tmp_path, name, orientation):
    values, exif = (scene() * 255).astype("u1"), Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(values).save(tmp_path / "plain.png", exif=exif)
    Image.fromarray(values.astype("u2") * 257).save(tmp_path / name, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "plain.png")).convert("RGB")
    np.testing.assert_array_equal(read_image(tmp_path / name), expected)


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("name", ["a.png", "a.webp"])
@pytest.mark.parametrize(
    "exif", [b"not exif at all", b"II*\0", b"II*\0" + struct.pack("<IH", 8, 9)]
)
def test_bad_exif_does_not_cost_the_image(tmp_path, name, exif):
    values = (scene(3) * 255).astype("u1")
    Image.fromarray(values).save(tmp_path / name, exif=exif, lossless=True)
    np.testing.assert_array_equal(read_image(tmp_path / name), values)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jp2", "a.ppm"])
@pytest.mark.parametrize("length", [5, 30, 400])
def test_a_cut_file_is_named(tmp_path, name, length):
    path = write(tmp_path / name, (scene(3) * 65535).astype("u2"))
    path.write_bytes(path.read_bytes()[:length])
    with warnings.catch_warnings(action="ignore"), pytest.raises(DataError, match=name):
        read_image(path)


def test_skipped_files_are_counted_and_named(tmp_path):
    for name in ("a/1.dcm", "a/2.DCM", "b/3.heic", "b/Thumbs.db", "b/.hidden"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(DataError, match=r"no images.*2 \.dcm"):
        image_folder(tmp_path, GREY)
    Image.new("L", (4, 4)).save(tmp_path / "b/4.png")
    with pytest.warns(UserWarning, match=r"3 file.*2 \.dcm, 1 \.heic.*a/1\.dcm.*b/3\.heic"):
        assert len(image_folder(tmp_path, GREY)) == 1


@pytest.mark.parametrize(
    "setting",
    [
        {"value_range": (1, 1)},
        {"value_range": 4095},
        {"value_range": (0, np.inf)},
        {"value_range": "auto"},
        {"bands": (0, 1)},
        {"bands": (-1, 0, 1)},
        {"bands": ()},
        {"crop_mode": "left"},
    ],
)
def test_bad_settings_are_refused(setting):
    with pytest.raises(DataError, match=next(iter(setting))):
        pcx.Preprocessing(**setting)


def test_the_text_in_fingerprints_holds_only_new_settings_that_are_used():
    assert repr(GREY) == (
        "Preprocessing(size=(12, 16), resize=None, mean=(0,), std=(1,), interpolation='bilinear')"
    )
    assert "value_range=(0.0, 4095.0)" in repr(replace(GREY, value_range=[0, 4095]))


def test_a_run_keeps_its_bands_and_range(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(840, 2))
    values = np.random.default_rng(0).integers(0, 4096, (30, 12, 16, 4)).astype("u2")
    (tmp_path / "scans").mkdir()
    for i, image in enumerate(values):
        write(tmp_path / f"scans/{i:02}.tif", image, extrasamples=["unspecified"])
    settings = {"mean": (0,) * 4, "std": (1,) * 4, "bands": range(4), "value_range": (0, 4095)}
    fitted = pcx.PCX(model, preprocessing=replace(COLOUR, **settings), unlabelled=True)
    fitted.fit(tmp_path / "scans").save(tmp_path / "run.h5")
    run = pcx.PCX.load(tmp_path / "run.h5", model)
    expected = run.transform(torch.tensor(values / 4095).float().permute(0, 3, 1, 2))
    np.testing.assert_allclose(run.transform(tmp_path / "scans"), expected, atol=1e-4)


def test_the_command_line_keeps_the_range_in_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(
        "import torch\nfrom torch import nn\ndef build():\n    torch.manual_seed(0)\n"
        "    return nn.Sequential(nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(600, 2))"
    )
    (tmp_path / "scans").mkdir()
    values = np.random.default_rng(0).integers(0, 4096, (30, 12, 12)).astype("u2")
    for i, image in enumerate(values):
        write(tmp_path / f"scans/{i:02}.png", image)
    words = "fit --model net.py:build --size 12 --mean 0 --std 1 --data scans --unlabelled"
    app([*words.split(), "--value-range", "0,4095", "--out", "run.h5"], standalone_mode=False)
    run = pcx.PCX.load("run.h5", pcx.load_model("net.py:build"))
    expected = run.transform(torch.tensor(values / 4095).float()[:, None])
    np.testing.assert_allclose(run.transform("scans"), expected, atol=1e-4)

    write(tmp_path / "narrow.png", values[0].T.copy())
    write(tmp_path / "wide.png", values[0].T.copy() * 2)
    words = "predict run.h5 --model net.py:build"
    app([*words.split(), "narrow.png", "--out", "a.csv"], standalone_mode=False)
    wide = ["wide.png", "--value-range", "0,8190", "--out", "b.csv"]
    app([*words.split(), *wide], standalone_mode=False)
    same = (tmp_path / "b.csv").read_text().replace("wide.png", "narrow.png")
    assert same == (tmp_path / "a.csv").read_text()


@pytest.mark.parametrize("bands", [None, (0,)])
@pytest.mark.parametrize(
    ("dtype", "top", "value_range"),
    [
        ("u1", 255, None),
        ("u2", 65535, None),
        (">u2", 65535, None),
        ("u2", 4095, (0, 4095)),
        ("f4", 1, None),
    ],
)
def test_min_is_white_is_inverted_at_every_depth(dtype, top, value_range, bands, tmp_path):
    path = write(tmp_path / "a.tif", (scene() * top).astype(dtype), photometric="miniswhite")
    found = read(path, GREY, value_range=value_range, bands=bands)
    np.testing.assert_allclose(found, 1 - scene(), atol=0.005)


def test_only_the_pages_that_are_min_is_white_are_inverted(tmp_path):
    for photometric in ("minisblack", "miniswhite"):
        path = write(tmp_path / "a.tif", scene().astype("f4"), photometric=photometric, append=True)
    np.testing.assert_allclose(read(path, GREY, bands=(0,)), scene(), atol=1e-5)
    np.testing.assert_allclose(read(path, GREY, bands=(1,)), 1 - scene(), atol=1e-5)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_signs_and_inversion_reach_pillows_images(is_loaded, tmp_path):
    def read_opened(path, value_range):
        with Image.open(path) as image:
            if is_loaded:
                image.load()
            return read(image, GREY, value_range=value_range)

    signed = write(tmp_path / "a.tif", (scene() * 200 - 100).round().astype("i1"))
    white = write(tmp_path / "b.tif", (scene() * 65535).astype("u2"), photometric="miniswhite")
    np.testing.assert_allclose(read_opened(white, None), 1 - scene(), atol=1e-4)
    np.testing.assert_allclose(read_opened(signed, (-100, 100)), scene(), atol=0.003)
    np.testing.assert_allclose(read(signed, GREY, value_range=(-100, 100)), scene(), atol=0.003)
    with pytest.raises(DataError, match="value_range"):
        read(signed, GREY)
