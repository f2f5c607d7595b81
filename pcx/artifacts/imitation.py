"""Choosing the transplant that best turns clean samples into marked ones."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from torch import Tensor

from pcx.artifacts.filters import Filter, Recolouring
from pcx.artifacts.observer import OF_PLACES, OF_THE_INPUT, Change, Observer, Views
from pcx.artifacts.pasting import Paste, fixed_paste, moving_paste
from pcx.artifacts.patterns import Detector
from pcx.data.batches import Inputs

DONORS = 40  # the most samples with the artifact, and without, that are looked at
_TRIALS = 16
_MOST_CHANNELS = 16
_RECOGNISED, _SMALL, _NOISE = 0.5, 0.12, 0.6

Transplant = Paste | Recolouring | Filter


@dataclass(frozen=True)
class Imitation:
    """Gives inputs an artifact."""

    observer: Observer
    transplant: Transplant
    fidelity: float = 0.0  # to the real one, from 0 to 1
    unexplained: float = 0.0  # of the marked samples' difference, in units of its sampling noise

    def __call__(self, inputs: Inputs, rng: np.random.Generator) -> Inputs:
        values = self.transplant(self.observer.values(inputs), rng)
        return self.observer.with_values(inputs, values)

    @property
    def is_small(self) -> bool:
        """Whether it is a mark that leaves most of its recipient as it is."""
        return isinstance(self.transplant, Paste) and bool(self.transplant.masks.mean() < _SMALL)

    @property
    def leaves_only_noise(self) -> bool:
        """Whether marked samples differ from clean ones in nothing else that can be measured."""
        return self.unexplained < _NOISE

    def control(self) -> Change | None:
        """What the transplant does besides adding the artifact, if anything."""
        control = self.transplant.control() if isinstance(self.transplant, Paste) else None
        return None if control is None else replace(self, transplant=control)

    def split(self) -> tuple[Self, Self]:
        """One to learn from and one to test with, which share no donor."""
        if not isinstance(self.transplant, Paste):
            return self, self
        first, second = self.transplant.split()
        return replace(self, transplant=first), replace(self, transplant=second)


class Contrast:
    """Like samples with an artifact and without it, by their indices, and perhaps their views.

    Where few are clean, samples of `other_classes` help to show what the artifact is.
    """

    def __init__(
        self,
        observer: Observer,
        marked: np.ndarray,
        clean: np.ndarray,
        other_classes: np.ndarray,
        views: tuple[Views, Views] | None = None,
    ) -> None:
        self.observer, self.marked, self.clean = observer, marked[:DONORS], clean[:DONORS]
        with_it, without = views or (observer.views(self.marked), observer.views(self.clean))
        if len(self.clean) < DONORS // 2 and len(other_classes):
            more = observer.views(other_classes[: DONORS - len(self.clean)])
            without = {name: np.concatenate([x, more[name]]) for name, x in without.items()}
        self._cells = {name: view.shape[2:] for name, view in with_it.items()}
        self._detectors = {
            name: Detector.between(view[:DONORS], without[name][:DONORS])
            for name, view in with_it.items()
        }
        self._clearest = self._best_of(list(with_it))

    def _best_of(self, names: list[str]) -> str:
        return max(names, key=lambda name: self._detectors[name].separation)

    @property
    def separation(self) -> float:
        """How many standard deviations lie between the two, in the view that shows it best."""
        return self._detectors[self._clearest].separation

    @property
    def separation_in_the_input(self) -> float:
        """Likewise without the network's layers, which were trained to tell classes apart."""
        return max(x.separation for name, x in self._detectors.items() if name in OF_THE_INPUT)

    @property
    def separation_in_content(self) -> float:
        """Likewise without the views in which the same object differs by its place."""
        return max(x.separation for name, x in self._detectors.items() if name not in OF_PLACES)

    def imitation(self) -> Imitation | None:
        """The most faithful transplant; None if none makes clean samples look marked."""
        observer, trials, found = self.observer, self.clean[:_TRIALS], []
        for transplant in self._transplants():
            change = Imitation(observer, transplant)
            view = observer.views(trials, change)[self._clearest]
            recognition = self._detectors[self._clearest].recognition(view)
            if recognition >= _RECOGNISED:
                with_it, without = self._summaries
                changes = observer.outputs(trials, change).summaries - without[:_TRIALS]
                explained, unexplained = _explained(with_it, without, changes)
                fidelity = recognition * explained
                if isinstance(transplant, Paste):  # to copy the object itself explains nothing
                    fidelity *= 1 - transplant.content
                found.append(replace(change, fidelity=fidelity, unexplained=unexplained))
        return max(found, key=lambda each: each.fidelity, default=None)

    @cached_property
    def _summaries(self) -> tuple[Tensor, Tensor]:
        outputs = self.observer.outputs
        return outputs(self.marked).summaries, outputs(self.clean).summaries

    def _transplants(self) -> Iterator[Transplant]:
        observer = self.observer
        with_it, without = observer.load(self.marked), observer.load(self.clean)
        if fixed := fixed_paste(with_it, without, observer.is_table):
            yield fixed
        if observer.is_table:
            return
        name = self._best_of([name for name, cells in self._cells.items() if cells])
        maps = self._detectors[name].maps.reshape(-1, *self._cells[name])
        usual = float(np.quantile(maps[len(with_it) :], 0.99))
        if moving := moving_paste(with_it, without, maps[: len(with_it)], usual):
            yield moving
        if with_it.shape[1] <= _MOST_CHANNELS:
            yield Recolouring.between(with_it, without)
            yield Filter.between(with_it, without)
            if noise := Filter.white_noise(with_it, without):
                yield noise


def _explained(marked: Tensor, clean: Tensor, changes: Tensor) -> tuple[float, float]:
    """The share of the groups' difference, throughout the network, that a transplant makes too.

    An artifact is added to ordinary samples. A natural kind differs in everything else as well.
    The rest is given too, in units of sampling noise.
    """
    spread = marked.var(0) + clean.var(0)
    spread = spread + 0.3 * spread.mean() + 1e-12
    real, made = marked.mean(0) - clean.mean(0), changes.mean(0)
    sampling_noise = marked.var(0) / len(marked) + clean.var(0) / len(clean)
    real_size = ((real.square() - sampling_noise) / spread).sum()
    made_size = (made.square() / spread).sum()
    overlap = (real * made / spread).sum().relu()
    squared_cosine = overlap.square() / (real_size * made_size).clamp_min(1e-12)
    share = float(squared_cosine.nan_to_num().clamp(0, 1))
    return share, float((1 - share) * real_size / (sampling_noise / spread).sum())
