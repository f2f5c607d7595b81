"""Searching every class for artifacts, and testing each on the other classes."""

from dataclasses import replace

import numpy as np
import torch

from pcx.artifacts.effects import as_if_new, effect_of
from pcx.artifacts.imitation import DONORS, Contrast, Imitation
from pcx.artifacts.observer import OF_THE_INPUT, PALETTE, Observer, Views, at_size
from pcx.artifacts.pasting import Paste
from pcx.artifacts.patterns import SEEDS, Pattern, Whitening, responses
from pcx.artifacts.screening import (
    SMALLEST_CLASS,
    TOO_FEW,
    accepted,
    is_artifact,
    is_sharply_divided,
    is_worth_a_look,
    may_be_artifact,
)
from pcx.prototypes.matching import by_class
from pcx.run.artifacts import Artifact, Search
from pcx.store.reader import RelevanceStore
from pcx.support.progress import progress_bar

_PER_CLASS, _REFERENCE = 200, 600
_RECIPIENTS, _FEW = 100, 12
_IN_A_TABLE = 0.8  # the least fidelity, since rows of another kind are far apart too
_MOST_GAIN = 1.3  # a few dozen samples can show a far wider gap than the class has
_PLACES, _PLACE_SIDE = 24, 32  # the samples of an artifact whose masks are kept, and their size


class ArtifactSearch:
    """Compares a sample of each class with one reference sample of all classes."""

    def __init__(self, observer: Observer, store: RelevanceStore) -> None:
        self._observer, self._store = observer, store
        rng = np.random.default_rng(0)
        self._classes = {
            label: rng.permutation(store.indices[rows]) for label, rows in by_class(store.targets)
        }
        # Classes take turns, so that a small reference still has some of each.
        indices = np.concatenate(list(self._classes.values()))
        turns = np.concatenate([np.arange(len(each)) for each in self._classes.values()])
        labels = np.repeat(list(self._classes), [len(each) for each in self._classes.values()])
        first = np.lexsort((rng.random(len(turns)), turns))[:_REFERENCE]
        self._reference, self._labels = indices[first], labels[first]

    def run(self) -> Search:
        observer = self._observer
        self._views = observer.views(self._reference)
        searched = {name: view for name, view in self._views.items() if name != PALETTE}
        self._whitenings = {name: Whitening.of(x) for name, x in searched.items() if x.ndim > 2}
        self._salient = {name: w.salient(searched[name]) for name, w in self._whitenings.items()}
        labels = [c for c, indices in self._classes.items() if len(indices) >= SMALLEST_CLASS]
        labels = [c for c in labels if (self._labels != c).sum() >= SMALLEST_CLASS]
        bar = progress_bar("Looking for artifacts", observer.model.progress, labels)
        found = [artifact for label in bar for artifact in self._in_class(label)]
        if not labels:
            return Search([], 0, TOO_FEW)
        layers = "".join(f", layer {layer.name}" for layer in observer.layers)
        scope = (
            f"in up to {_PER_CLASS} samples each of {len(labels)} of {len(self._classes)} classes "
            f"(the input{layers})"
        )
        return Search(found, len(labels) * len(searched) * SEEDS, scope)

    def _in_class(self, label: int) -> list[Artifact]:
        indices, views = self._sample_of(label)
        is_other, whitenings, pairs = self._labels != label, dict(self._whitenings), {}
        for name, view in views.items():
            if name in self._salient:
                pairs[name] = whitenings[name].salient(view), self._salient[name][is_other]
            elif name != PALETTE:
                others = self._views[name][is_other]
                whitenings[name] = Whitening.of(others)
                pairs[name] = whitenings[name](view), whitenings[name](others)

        def with_the_rest(name: str, pattern: Pattern, what: str) -> Artifact:
            rest = self._classes[label][len(indices) :]
            further = self._members_among(rest, name, whitenings[name], pattern)
            return Artifact(label, np.r_[indices[pattern.members], further], what, pattern.p_class)

        doubtful: list[tuple[str, Pattern]] = []

        def test(name: str, pattern: Pattern) -> Artifact | None:
            imitation = self._imitation(label, indices, views, pattern)
            if imitation is not None:
                return self.tested(with_the_rest(name, pattern, ""), imitation)
            if name in OF_THE_INPUT and not self._observer.is_table and is_worth_a_look(pattern):
                doubtful.append((name, pattern))
            return None

        found = accepted(pairs, test)
        if doubtful and not found:
            name, pattern = doubtful[0]
            return [replace(with_the_rest(name, pattern, name), is_doubtful=True)]
        return found

    def _imitation(
        self, label: int, indices: np.ndarray, views: Views, pattern: Pattern
    ) -> Imitation | None:
        """A transplant, if the pattern is an artifact rather than a natural kind."""
        # Typical members make better donors than extreme ones, and these come in no order.
        marked, clean = np.flatnonzero(pattern.members), np.flatnonzero(~pattern.members)
        with_it, without = ({k: v[x[:DONORS]] for k, v in views.items()} for x in (marked, clean))
        groups = indices[marked], indices[clean], self.recipients(label)
        contrast = Contrast(self._observer, *groups, (with_it, without))
        separation = min(contrast.separation, _MOST_GAIN * pattern.separation)
        if not (may_be_artifact(separation) or is_sharply_divided(pattern)):
            return None
        imitation = contrast.imitation()
        if imitation is None or (self._observer.is_table and imitation.fidelity < _IN_A_TABLE):
            return None
        if not imitation.is_small:
            if len(marked) < _FEW and not is_sharply_divided(pattern):
                return None  # a few photos in the same light are no artifact
            separation = min(separation, contrast.separation_in_the_input)
        elif imitation.leaves_only_noise and is_sharply_divided(pattern):
            return imitation
        return imitation if is_artifact(separation, imitation.fidelity) else None

    def _sample_of(self, label: int) -> tuple[np.ndarray, Views]:
        """It starts with the class's part of the reference, whose views are known."""
        indices = self._classes[label][:_PER_CLASS]
        known = np.flatnonzero(self._labels == label)[:_PER_CLASS]
        views = {name: view[known] for name, view in self._views.items()}
        if len(known) < len(indices):
            more = self._observer.views(indices[len(known) :])
            views = {name: np.concatenate([view, more[name]]) for name, view in views.items()}
        return indices, views

    def _members_among(
        self, indices: np.ndarray, name: str, whiten: Whitening, pattern: Pattern
    ) -> np.ndarray:
        found = [indices[:0]]
        for start in range(0, len(indices), _PER_CLASS):
            some = indices[start : start + _PER_CLASS]
            white = whiten.salient(self._observer.views(some)[name])
            found.append(some[responses(white, pattern.direction).max(1) > pattern.threshold])
        return np.concatenate(found)

    def tested(self, artifact: Artifact, imitation: Imitation) -> Artifact:
        """Add what the artifact is, where it is, and what it does to samples of other classes."""
        observer, transplant = self._observer, imitation.transplant
        recipients = self.recipients(artifact.label)
        first = as_if_new(observer, float(self._store.is_correct.mean()))
        control = imitation.control()
        without = observer.outputs(recipients, *first, *([control] if control else [])).logits
        with_it = observer.outputs(recipients, *first, imitation).logits
        effect = effect_of(without, with_it, artifact.label)
        return replace(
            artifact,
            what=transplant.what,
            flips=effect.flips,
            shift=effect.shift,
            p_effect=effect.p_value,
            places=_coarse(transplant.masks[:_PLACES]) if isinstance(transplant, Paste) else None,
        )

    def recipients(self, label: int) -> np.ndarray:
        return self._reference[self._labels != label][:_RECIPIENTS]


def _coarse(masks: torch.Tensor) -> np.ndarray:
    most = _PLACE_SIDE if masks.ndim > 3 else _PLACE_SIDE**2
    shape = tuple(min(size, most) for size in masks.shape[2:])
    return at_size(masks, shape)[:, 0].numpy().astype(np.float16)
