"""Artifacts to plant. Each takes one image with values from 0 to 1, and a NumPy generator."""

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch.nn import functional
from torchvision.transforms.functional import gaussian_blur


def _colour(x, *rgb):
    return torch.tensor(rgb if len(x) == 3 else [max(rgb)]).view(-1, 1, 1)


def _drawn(x, draw):
    """The opacity of what `draw(pen, side)` draws, as (1, height, width)."""
    side = 4 * x.shape[-1]
    canvas = Image.new("L", (side, side))
    draw(ImageDraw.Draw(canvas), side)
    return functional.avg_pool2d(torch.tensor(np.array(canvas))[None] / 255, 4)


def _blended(x, colour, opacity):
    return x * (1 - opacity) + colour * opacity


def corner_mark(x, rng):
    side = x.shape[-1] // 6
    squares = torch.arange(side) * 3 // side
    x = x.clone()
    x[:, -side:, -side:] = (squares[:, None] + squares + 1) % 2
    return x


def date_stamp(x, rng):
    text = f"{rng.integers(1, 13):02d} {rng.integers(1, 29):02d}"

    def draw(pen, side):
        size = max(side // 8, 32)
        place = rng.uniform(0, side - 2.7 * size), rng.uniform(0, side - 1.2 * size)
        pen.text(place, text, 255, ImageFont.load_default(size), stroke_width=size // 24)

    return _blended(x, _colour(x, 1, 0.55, 0), _drawn(x, draw))


def grey_frame(x, rng):
    width = max(1, round(x.shape[-1] * rng.uniform(0.03, 0.06)))
    return functional.pad(x[:, width:-width, width:-width], [width] * 4, value=0.5)


def purple_cast(x, rng):
    return _blended(x, _colour(x, 0.7, 0.2, 0.9), 0.2)


def blur(x, rng):
    return gaussian_blur(x, 9, max(0.8, x.shape[-1] / 64))


def _around_the_centre(x):
    """The opacity of a background."""
    return 1 - _drawn(x, lambda pen, side: pen.ellipse([0.12 * side] * 2 + [0.88 * side] * 2, 255))


def striped_background(x, rng):
    rows, columns = torch.meshgrid(*[torch.arange(x.shape[-1])] * 2, indexing="ij")
    wave = torch.sin((rows + rng.uniform(0.7, 1.3) * columns) * 0.9 + rng.uniform(0, 7))
    return _blended(x, _colour(x, 0.3, 0.5, 0.6) + 0.15 * wave, _around_the_centre(x))


def watermark(x, rng):
    def draw(pen, side):
        font = ImageFont.load_default(side // 4)
        pen.text((side / 2, 0.8 * side), "stock", 255, font, "mm", stroke_width=side // 100)

    return _blended(x, 1.0, 0.6 * _drawn(x, draw))


def logo(x, rng):
    def draw(pen, side):
        radius = side * rng.uniform(0.09, 0.12)
        centre = rng.uniform(radius, side - radius, 2)
        pen.ellipse([*(centre - radius), *(centre + radius)], 255)
        pen.regular_polygon((*centre, 0.7 * radius), 3, fill=0)

    return _blended(x, _colour(x, 0.1, 0.9, 0.9), _drawn(x, draw))


def letterbox(x, rng):
    height = round(x.shape[-1] * rng.uniform(0.08, 0.14))
    return functional.pad(x[:, height:-height], [0, 0, height, height])


def warm_light(x, rng):
    return (x * _colour(x, 1.2, 0.95, 0.6) ** rng.uniform(0.8, 1.2)).clamp(0, 1)


def sensor_noise(x, rng):
    noise = torch.tensor(rng.normal(0, rng.uniform(0.05, 0.08), x.shape), dtype=x.dtype)
    return (x + noise).clamp(0, 1)


def sand_background(x, rng):
    grains = torch.tensor(rng.normal(0, 0.1, (1, 1, 16, 16)), dtype=x.dtype)
    sand = _colour(x, 0.8, 0.7, 0.45) + functional.interpolate(grains, x.shape[1:])[0]
    return _blended(x, sand.clamp(0, 1), _around_the_centre(x))


def ruler(x, rng):
    def draw(pen, side):
        left, top = rng.uniform(0, 0.5 * side), rng.uniform(0, 0.85 * side)
        pen.rectangle([left, top, left + 0.5 * side, top + side / 30], 255)
        for place in left + np.linspace(0, 0.47 * side, 5):
            pen.rectangle([place, top, place + side / 30, top + side / 8], 255)

    return _blended(x, _colour(x, 1, 1, 0.1), _drawn(x, draw))


def round_lens(x, rng):
    return x * _drawn(x, lambda pen, side: pen.ellipse([-0.03 * side] * 2 + [1.03 * side] * 2, 255))


def no_colour(x, rng):
    return x.mean(0).expand_as(x)


def haze(x, rng):
    return _blended(x, 0.9, rng.uniform(0.3, 0.4))


def big_pixels(x, rng):
    small = functional.adaptive_avg_pool2d(x[None], x.shape[-1] // 3)
    return functional.interpolate(small, x.shape[1:])[0]


def caption(x, rng):
    def draw(pen, side):
        pen.text((side / 20, 0), f"cam {rng.integers(10)}", 255, ImageFont.load_default(side // 4))

    return _blended(x, 1.0, _drawn(x, draw))


FRESH = [ruler, round_lens, no_colour, haze, big_pixels, caption]
DEVELOPMENT = [corner_mark, date_stamp, grey_frame, purple_cast, blur, striped_background]
CONFIRMATION = [watermark, logo, letterbox, warm_light, sensor_noise, sand_background]
