"""The paired test: the same samples with an artifact and without it."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import ttest_1samp
from torch import Tensor
from torch.nn import functional

from pcx.artifacts.observer import Change, Observer
from pcx.data.batches import Inputs

_MEMORISED_FROM = 0.97  # training accuracy


class Effect(NamedTuple):
    """What an artifact does for one class, in samples of the other classes."""

    flips: float  # the rise in the share that is predicted as the class
    probability: float  # the rise in the class's mean probability
    shift: float  # the rise in its logit's lead over the others, in that lead's standard deviation
    p_value: float  # of no such rise


def effect_of(without: Tensor, with_it: Tensor, label: int) -> Effect:
    """Both are the logits of the same samples."""
    logits = torch.stack([without, with_it]).double()
    rates = (logits.argmax(2) == label).double().mean(1)
    probabilities = logits.softmax(2)[..., label].mean(1)
    others = logits[..., torch.arange(logits.shape[2]) != label]
    # Blurring all evidence raises the lead over the best rival, and confusing two rivals that over
    # their mean. An artifact that speaks for the class raises both.
    leads = (logits[..., label] - rival for rival in (others.mean(2), others.amax(2)))
    rises = min(((x[1] - x[0]).numpy() / (float(x[0].std()) or 1) for x in leads), key=np.mean)
    is_varied = rises.std() > 1e-6
    p_value = ttest_1samp(rises, 0, alternative="greater").pvalue if is_varied else None
    return Effect(
        float(rates.diff()),
        float(probabilities.diff()),
        float(rises.mean()),
        float(rises.mean() <= 1e-6 if p_value is None else p_value),
    )


def as_if_new(observer: Observer, accuracy: float) -> tuple[Change, ...]:
    """Changes that keep an image's content, for training samples that the model knows by heart.

    Their margins are wider than those of new samples, which would hide an artifact's effect.
    """

    def moved(inputs: Inputs, rng: np.random.Generator) -> Inputs:
        x = observer.values(inputs)
        height, width = x.shape[2:]
        most = min(height, width) // 14
        padded = functional.pad(x, [most] * 4, "reflect")
        corners = 2 * most * rng.integers(2, size=(len(x), 2))
        pairs = zip(padded, corners, strict=True)
        x = torch.stack([one[:, a : a + height, b : b + width] for one, (a, b) in pairs])
        is_photo = x.shape[1] == 3  # grey images are often of signs or organs, which have a side
        return observer.with_values(inputs, x.flip(3) if is_photo else x)

    is_needed = observer.is_image and not observer.are_tokens and accuracy >= _MEMORISED_FROM
    return (moved,) if is_needed else ()
