"""Searching every class for artifacts, and testing each on the other classes."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from pcx.artifacts.effects import as_if_new, effect_of
from pcx.artifacts.groups import Groups
from pcx.artifacts.imitation import DONORS, Contrast, Imitation
from pcx.artifacts.margins import as_two_classes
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
from pcx.run.artifacts import Artifact, Search
from pcx.store.reader import RelevanceStore
from pcx.support.progress import progress_bar

_PER_CLASS, _REFERENCE = 200, 600
_RECIPIENTS, _FEW = 100, 12
_IN_A_TABLE = 0.8  # the least fidelity, since rows of another kind are far apart too
_MOST_GAIN = 1.3  # a few dozen samples can show a far wider gap than the class has
_PLACES, _PLACE_SIDE = 24, 32  # the samples of an artifact whose masks are kept, and their size
_FREE_VALUES = 1e8  # so many input values may be passed however few samples there are
_FEWEST_RECIPIENTS = 30
_PLAIN, _PARTLY = 10.0, 0.25  # a separation, and a fidelity


class ArtifactSearch:
    """Compares a sample of each class with one reference sample of all classes.

    A sample of another task may be in many classes, and a detector is slow. There the search takes
    the largest classes first, and starts no further one once it has cost a pass over the data.
    """

    def __init__(self, observer: Observer, store: RelevanceStore) -> None:
        self._observer, self._store = observer, store
        rng = np.random.default_rng(0)
        self._groups = Groups(store, observer.extractor.task)
        self._classes = {c: rng.permutation(x) for c, x in self._groups.members().items()}
        self._budget, self._recipients, self._is_cut_short = math.inf, _RECIPIENTS, False
        queues = list(self._classes.values())
        if observer.has_margins:
            size = math.prod(store.description["input_shape"])
            passes = max(len(store.sample_indices), _FREE_VALUES / size)
            self._budget = passes
            self._recipients = int(np.clip(passes / 10, _FEWEST_RECIPIENTS, _RECIPIENTS))
            in_a_class = np.concatenate([store.indices[:0], *queues])
            queues.append(rng.permutation(np.setdiff1d(store.sample_indices, in_a_class)))
        # Classes take turns, so that a small reference still has some of each.
        indices = np.concatenate(queues)
        turns = np.concatenate([np.arange(len(each)) for each in queues])
        self._reference = pd.unique(indices[np.lexsort((rng.random(len(turns)), turns))])[
            :_REFERENCE
        ]

    def run(self) -> Search:
        observer = self._observer
        self._views = observer.views(self._reference)
        searched = {name: view for name, view in self._views.items() if name != PALETTE}
        self._whitenings = {name: Whitening.of(x) for name, x in searched.items() if x.ndim > 2}
        self._salient = {name: w.salient(searched[name]) for name, w in self._whitenings.items()}
        labels = [c for c, indices in self._classes.items() if len(indices) >= SMALLEST_CLASS]
        labels = [c for c in labels if self._lacks(c).sum() >= SMALLEST_CLASS]
        if not labels:
            return Search([], 0, TOO_FEW)
        if observer.has_margins:
            labels.sort(key=lambda label: -len(self._classes[label]))
        found: list[Artifact] = []
        done = 0
        for label in progress_bar("Looking for artifacts", observer.model.progress, labels):
            if observer.passes >= self._budget:
                break
            found, done = found + self._in_class(label), done + (not self._is_cut_short)
        layers = "".join(f", layer {layer.name}" for layer in observer.layers)
        scope = (
            f"in up to {_PER_CLASS} samples each of {done} of {len(self._classes)} "
            f"{'sides of the reference' if self._store.task_name == 'regression' else 'classes'} "
            f"(the input{layers})"
        )
        return Search(_without_echoes(found), max(done, 1) * len(searched) * SEEDS, scope)

    def _lacks(self, label: int) -> np.ndarray:
        return self._groups.lack(label, self._reference)

    def _in_class(self, label: int) -> list[Artifact]:
        indices, views = self._sample_of(label)
        is_other, whitenings, pairs = self._lacks(label), dict(self._whitenings), {}
        for name, view in views.items():
            if name in self._salient:
                pairs[name] = whitenings[name].salient(view), self._salient[name][is_other]
            elif name != PALETTE:
                others = self._views[name][is_other]
                whitenings[name] = Whitening.of(others)
                pairs[name] = whitenings[name](view), whitenings[name](others)

        def with_the_rest(name: str, pattern: Pattern, what: str) -> Artifact:
            rest = self._classes[label][~np.isin(self._classes[label], indices)]
            further = self._members_among(rest, name, whitenings[name], pattern)
            return Artifact(label, np.r_[indices[pattern.members], further], what, pattern.p_class)

        doubtful: list[tuple[str, Pattern]] = []

        def test(name: str, pattern: Pattern) -> Artifact | None:
            if self._observer.passes > 2 * self._budget:
                self._is_cut_short = True
                return None
            imitation = self._imitation(label, indices, views, pattern)
            if imitation is not None:
                return self.tested(with_the_rest(name, pattern, ""), imitation)
            is_plain = not (self._observer.is_table or self._observer.has_margins)
            if name in OF_THE_INPUT and is_plain and is_worth_a_look(pattern):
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
        if self._observer.has_margins and not may_be_artifact(contrast.separation_in_content):
            return None  # the class's own object, which these samples have in the same place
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
        if self._observer.has_margins and _is_plain_mark(contrast, imitation, pattern):
            return imitation
        return imitation if is_artifact(separation, imitation.fidelity) else None

    def _sample_of(self, label: int) -> tuple[np.ndarray, Views]:
        """It starts with the class's part of the reference, whose views are known."""
        members = self._classes[label]
        known = np.flatnonzero(np.isin(self._reference, members))[:_PER_CLASS]
        indices = pd.unique(np.r_[self._reference[known], members])[:_PER_CLASS]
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
        if observer.has_margins:
            without, with_it = (as_two_classes(x, artifact.label) for x in (without, with_it))
            effect = effect_of(without, with_it, 1)
        else:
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
        return self._reference[self._lacks(label)][: self._recipients]


def _is_plain_mark(contrast: Contrast, imitation: Imitation, pattern: Pattern) -> bool:
    """A mark may stand in for a faint or absent object, which leaves its imitation unfaithful."""
    is_fixed = isinstance(imitation.transplant, Paste) and not imitation.transplant.moves
    is_clear = contrast.separation_in_content >= _PLAIN and is_sharply_divided(pattern)
    return imitation.is_small and is_fixed and is_clear and imitation.fidelity >= _PARTLY


def _without_echoes(found: list[Artifact]) -> list[Artifact]:
    """An artifact also shows in the classes that come with its own, and does less for them."""

    def is_echo(one: Artifact, other: Artifact) -> bool:
        is_weaker = (one.flips, one.shift) < (other.flips, other.shift)
        is_part = np.isin(one.samples, other.samples).mean() > 0.8
        return bool(one.label != other.label and is_weaker and is_part)

    return [one for one in found if not any(is_echo(one, other) for other in found)]


def _coarse(masks: torch.Tensor) -> np.ndarray:
    most = _PLACE_SIDE if masks.ndim > 3 else _PLACE_SIDE**2
    shape = tuple(min(size, most) for size in masks.shape[2:])
    return at_size(masks, shape)[:, 0].numpy().astype(np.float16)
