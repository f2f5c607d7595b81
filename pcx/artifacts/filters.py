"""Transplants that change a whole input as marked samples are changed: casts, blur and noise.

They work on values of shape (samples, channels, *positions).
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

_BANDS = 12


@dataclass(frozen=True)
class Recolouring:
    """An affine map of the channels, which gives clean values the marked mean and covariance."""

    matrix: Tensor
    offset: Tensor
    what: str = "a shift in colour or contrast"

    @classmethod
    def between(cls, marked: Tensor, clean: Tensor) -> Self:
        target, source = (x.movedim(1, 0).flatten(1)[:, ::7].double() for x in (marked, clean))
        after, before = (torch.atleast_2d(x.cov()) for x in (target, source))
        root, inverse = _power(before, 0.5), _power(before, -0.5)
        matrix = inverse @ _power(root @ after @ root, 0.5) @ inverse  # it moves values least
        return cls(matrix.float(), (target.mean(1) - matrix @ source.mean(1)).float())

    def __call__(self, x: Tensor, rng: np.random.Generator) -> Tensor:
        return (x.movedim(1, -1) @ self.matrix.T.to(x) + self.offset.to(x)).movedim(-1, 1)


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, axes = torch.linalg.eigh(matrix)
    return axes * values.clamp_min(1e-6 * values.max() + 1e-24) ** exponent @ axes.T


@dataclass(frozen=True)
class Filter:
    """Damps the frequencies that marked samples lack, and adds noise in those that they have."""

    gains: Tensor  # (bands,)
    noise: Tensor  # (bands, channels, channels): the root of its covariance
    what: str

    @classmethod
    def between(cls, marked: Tensor, clean: Tensor) -> Self:
        after, before = _band_powers(marked), _band_powers(clean)
        ratios = (_total(after).log().mean(0) - _total(before).log().mean(0)).exp()
        finest = ratios[_BANDS // 2 :].log().mean()
        if finest < 0:
            gains = (ratios / ratios[0]).sqrt().clamp(max=1)
            return cls(gains, torch.zeros_like(after[0]), "blur")
        # The least power shows noise best: coarse bands are left to the content.
        excess = after.quantile(0.3, dim=0) - before.quantile(0.3, dim=0)
        noise = torch.stack([_power((x + x.T) / 2, 0.5) for x in excess]).nan_to_num()
        is_clear = ratios > 1.5
        return cls(torch.ones(_BANDS), noise * is_clear[:, None, None], "noise")

    @classmethod
    def white_noise(cls, marked: Tensor, clean: Tensor) -> Self | None:
        """Measured where inputs are smooth, since sharp edges would hide it in their spectrum."""
        channels = marked.shape[1]
        each = _grain(marked) - _grain(clean)
        if each <= _grain(clean) / 2:
            return None
        of_mean = _grain(marked.mean(1, keepdim=True)) - _grain(clean.mean(1, keepdim=True))
        shared = np.clip((channels * of_mean - each) / max(channels - 1, 1), 0, each)
        root = _power((each - shared) * torch.eye(channels) + shared, 0.5).float()
        return cls(torch.ones(_BANDS), root.expand(_BANDS, -1, -1), "noise")

    def __call__(self, x: Tensor, rng: np.random.Generator) -> Tensor:
        axes, size = list(range(2, x.ndim)), x.shape[2:]
        mirrored = x.cpu()
        for axis in axes:  # or opposite edges would bleed into each other
            mirrored = torch.cat([mirrored, mirrored.flip(axis)], axis)
        band = _bands(tuple(mirrored.shape[2:]))
        damped = torch.fft.irfftn(torch.fft.rfftn(mirrored, dim=axes) * self.gains[band], dim=axes)
        damped = damped[(..., *map(slice, size))]
        white = torch.fft.rfftn(
            torch.from_numpy(rng.standard_normal(x.shape, np.float32)), dim=axes
        )
        shaped = self.noise[_bands(tuple(size))].to(white.dtype) @ white.movedim(1, -1)[..., None]
        return (damped + torch.fft.irfftn(shaped[..., 0].movedim(-1, 1), size, axes)).to(x)


def _grain(x: Tensor) -> float:
    """The variance of white noise that would give the median of the finest differences."""
    for axis in range(2, x.ndim):
        x = x.diff(dim=axis) / math.sqrt(2)
    return float((x.abs().flatten(1).median(1).values.mean() / 0.6745).square().nan_to_num())


def _bands(size: tuple[int, ...]) -> Tensor:
    """The band of each frequency of a real Fourier transform."""
    axes = [*map(torch.fft.fftfreq, size[:-1]), torch.fft.rfftfreq(size[-1])]
    radius = torch.stack(torch.meshgrid(axes, indexing="ij")).norm(dim=0)
    return (2 * _BANDS * radius).long().clamp(max=_BANDS - 1)


def _band_powers(x: Tensor) -> Tensor:
    """The channels' covariance in each band, as (samples, bands, channels, channels)."""
    axes, window = list(range(2, x.ndim)), torch.ones(())
    for size in x.shape[2:]:
        window = window[..., None] * torch.hann_window(size + 2, periodic=False)[1:-1]
    centred = (x - x.mean(axes, keepdim=True)) * window / window.square().mean().sqrt()
    spectrum = torch.fft.rfftn(centred, dim=axes).flatten(2) / math.sqrt(window.numel())
    band = _bands(tuple(x.shape[2:])).flatten()
    parts = [spectrum[:, :, band == each] for each in range(_BANDS)]
    return torch.stack([(part @ part.mH).real / max(1, part.shape[2]) for part in parts], 1)


def _total(powers: Tensor) -> Tensor:
    return powers.diagonal(dim1=2, dim2=3).sum(2) + 1e-12
