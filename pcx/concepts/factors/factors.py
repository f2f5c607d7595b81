"""The factors of a fitted run: fitted when first asked for, and then kept in it."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from torch import nn

from pcx.concepts.crops import crop_to_concept
from pcx.concepts.factors import wording
from pcx.concepts.factors.fitting import basis_of, fit_factors
from pcx.concepts.factors.layer import choose_reader
from pcx.concepts.factors.reading import Reader
from pcx.concepts.factors.wording import FactorName
from pcx.concepts.framing import Frame
from pcx.concepts.training import TrainingSamples
from pcx.data.batches import Inputs
from pcx.data.display import Picture
from pcx.data.tokens import Passage
from pcx.errors import DataError, UnsupportedOperationError
from pcx.model.concept_model import ConceptModel
from pcx.model.focus import Focus
from pcx.model.grid import input_positions, resized
from pcx.model.stored import can_explain
from pcx.prototypes.crossfit import FEW_SAMPLES
from pcx.run.factors import ClassFactors
from pcx.run.fit import Fit
from pcx.run.members import Members, members_of
from pcx.store.reader import RelevanceStore
from pcx.support.illustrated import ReadableTable
from pcx.support.progress import progress_bar

_TRIAL_CLASSES, _TRIAL_SAMPLES = 3, 4  # on which the layer is chosen
_WORDS_IN_A_NAME, _IN_A_SENTENCE = 3, 4
# Dark and bright parts both stand out from these. In a grey image, grey would look like content.
_GREY_VEIL, _BLUE_VEIL = 0.6, np.array([0.45, 0.65, 0.95])


class Typical(NamedTuple):
    """A typical sample of a prototype."""

    row: int
    picture: Picture
    heatmap: np.ndarray | None


class InputFactors(NamedTuple):
    """How one input uses a class's factors."""

    shares: np.ndarray  # (factors + 1,) with the remainder last
    maps: np.ndarray | None  # (factors, *positions of the input); None without a grid


class Factors:
    """Fits, names and shows the factors of each class."""

    def __init__(
        self, model: ConceptModel, store: RelevanceStore, fit: Fit, training: TrainingSamples
    ) -> None:
        self.model, self.store, self.fit, self.training = model, store, fit, training
        self._latest: Members | None = None
        self._impossible: set[int] = set()

    def members(self, label: int | str) -> Members:
        """The latest are kept, since a page or a figure asks for them many times."""
        members = self._latest
        if members is None or members.label != self.store.classes.label(label):
            members = self._latest = members_of(self.store, self.fit, label)
        return members

    def are_at_hand(self, label: int) -> bool:
        """Whether a class has factors, once any that can be fitted have been."""
        if label not in self.fit.factors and label not in self._impossible:
            try:
                if self.training.are_at_hand and can_explain(self.model):
                    self.of(label)
            except (DataError, UnsupportedOperationError) as error:
                self._impossible.add(label)
                warnings.warn(f"Going on without factors. {error}", stacklevel=1)
        return label in self.fit.factors

    def of(self, label: int) -> ClassFactors:
        if label not in self.fit.factors:
            self._fit([label])
        return self.fit.factors[label]

    def _fit(self, labels: Iterable[int]) -> None:
        source, classes = self.training.source, map(self.members, labels)
        with self.model.unchanged():
            for label, factors in fit_factors(self._reader, source, self.store, classes):
                self.fit.factors[label] = factors
                if self.training.are_texts and factors.has_grid:
                    names = self._commonest_words(label)
                    self.fit.factors[label] = replace(factors, names=names, named_by="words")

    def listed(self) -> list[int]:
        """The classes whose factors are fitted unasked. A few boxes say little, and cost much."""
        labels = list(self.fit.prototypes.mixtures_)
        if not self.store.has("samples/box"):
            return labels
        sizes = np.bincount(self.store.targets[self.fit.usable(self.store)])
        fewest = min(FEW_SAMPLES, int(sizes.max()))
        return [label for label in labels if sizes[label] >= fewest or label in self.fit.factors]

    def fit_all(self) -> list[int]:
        """Fit the factors of every listed class, and give those labels."""
        labels = self.listed()
        if missing := [label for label in labels if label not in self.fit.factors]:
            self._fit(progress_bar("Finding factors", self.model.progress, missing))
        return labels

    def fit_what_can_be(self) -> None:
        """Like `fit_all`, for a page that can do without. `are_at_hand` then says what failed."""
        with suppress(DataError, UnsupportedOperationError):
            if self.training.are_at_hand and can_explain(self.model):
                self.fit_all()

    def fit_for_saving(self) -> None:
        """A file should not need the model for its factors. But no failure may cost the run."""
        if isinstance(self.model.model, nn.Module) and self.training.were_given:
            try:
                self.fit_all()
            except Exception as error:
                warnings.warn(f"The run is saved without some factors. {error}", stacklevel=3)

    @cached_property
    def _reader(self) -> Reader:
        """All classes share a layer, whichever is asked for first."""
        labels, trials = list(self.fit.prototypes.mixtures_), []
        for label in labels[:: math.ceil(len(labels) / _TRIAL_CLASSES)]:
            _, inputs = next(self.training.batches(self.members(label).rows, _TRIAL_SAMPLES))
            trials.append((inputs, label))
        return choose_reader(self.model, trials)

    def names(self, label: int) -> list[FactorName]:
        """What each factor is called. A user's name wins."""
        factors, names = self.of(label), []
        for k in range(len(factors)):
            name = FactorName(k, is_context=factors.is_context[k] if factors.is_context else None)
            if given := self.fit.notes.factor_names.get((label, k)):
                name = replace(name, name=given, named_by="user")
            elif factors.names and factors.names[k]:
                name = replace(name, name=factors.names[k], named_by=factors.named_by)
            names.append(name)
        return names

    def require(self, label: int, factor: int) -> int:
        count = len(self.of(label))
        if factor not in range(count):
            name = self.store.classes.names[label]
            raise DataError(f"{name!r} has the factors 0 to {count - 1}, not {factor!r}.")
        return int(factor)

    def table(self, label: int | str) -> ReadableTable:
        """The table of `PCX.factors`."""
        members = self.members(label)
        factors, names = self.of(members.label), self.names(members.label)
        shares, context = factors.of_class(members), factors.context_shares
        table = ReadableTable(
            {
                "factor": range(len(factors)),
                "share": shares[:-1],
                "name": [each.name for each in names],
                "is_context": pd.array([each.is_context for each in names], "boolean"),
                "context_share": np.nan if context is None else context,
                "named_by": [each.named_by for each in names],
            }
        )
        if factors.concepts is not None:
            table["concept"] = factors.concepts
        for prototype, used in enumerate(factors.by_prototype(members)):
            table[f"prototype_{prototype}"] = used[:-1]
        table.attrs = {
            "label": members.label,
            "remainder": float(shares[-1]),
            "layer": factors.layer,
            "sentence": self.sentence(members),
        }
        return table

    def sentence(self, members: Members) -> str:
        """What a class rests on, in one line."""
        shares = self.of(members.label).of_class(members)
        parts = wording.main_factors(
            self.names(members.label), shares[:-1], _IN_A_SENTENCE
        ).values()
        remainder = f"{shares[-1]:.0%} of the relevance belongs to no factor"
        return f"{members.name}: {', '.join(parts)}; {remainder}."

    def context_share(self, label: int, factor: int) -> float | None:
        """How much of a factor's relevance lies outside its box or region, if that is measured."""
        shares = self.of(label).context_shares if self.store.has("samples/box") else None
        return None if shares is None or np.isnan(shares[factor]) else float(shares[factor])

    def context_note(self, label: int, factor: int) -> str:
        share = self.context_share(label, factor)
        return "" if share is None else f"context share {share:.0%}"

    def context_line(self, label: int) -> str:
        """The context shares of the factors that `sentence` names, if they are measured."""
        shares = self.of(label).of_class(self.members(label))[:-1]
        parts = [
            f"{name} {share:.0%}"
            for name in wording.main_factors(self.names(label), shares, _IN_A_SENTENCE)
            if (share := self.context_share(label, name.factor)) is not None
        ]
        return f"  Context share: {', '.join(parts)}." if parts else ""

    def what_sets_apart(self, members: Members, prototype: int) -> str:
        """The factors that a prototype uses more, and less, than the rest of its class."""
        if len(members.shares) == 1 or not self.are_at_hand(members.label):
            return ""
        factors = self.of(members.label)
        inside, shares = members.prototype[factors.sample] == prototype, factors.shares[:, :-1]
        return wording.what_sets_apart(self.names(members.label), shares[inside], shares[~inside])

    def prototypes(self, label: int | str) -> pd.DataFrame:
        """The table of `PCX.prototypes`."""
        members = self.members(label)
        numbers = np.arange(len(members.shares))
        names, marks = self.fit.notes.of_samples(np.full(len(numbers), members.label), numbers)
        return ReadableTable(
            {
                "prototype": numbers,
                "share": members.shares,
                "description": [self.what_sets_apart(members, k) for k in numbers.tolist()],
                "name": names,
                "mark": marks,
            }
        )

    def rows(self, label: int) -> np.ndarray:
        """The stored rows of the sample that a class's factors were fitted on."""
        return self.members(label).rows[self.of(label).sample]

    def examples(self, label: int, factors: list[int], count: int) -> dict[int, list[Picture]]:
        """The samples that show each factor most clearly, cut down to it."""
        found, rows, members = self.of(label), self.rows(label), self.members(label)
        best = {k: found.best_examples(k, count, members) for k in factors}
        needed = np.unique([place for places in best.values() for place in places]).astype(int)
        frames = dict(zip(needed, self.training.frames(rows[needed]), strict=True))
        is_context = found.is_context or [False] * len(found)
        return {
            k: [cropped(frames[place], found.presence[place, k], is_context[k]) for place in places]
            for k, places in best.items()
        }

    def typical(self, members: Members, prototype: int, count: int) -> list[Typical]:
        """A prototype's most typical samples, with the map of the factors that set it apart.

        They are taken from the factors' sample, whose maps are kept.
        """
        rows, pictures = members.typical(prototype, len(members.rows)), self.training.close_ups
        if not (self.are_at_hand(members.label) and self.of(members.label).has_grid):
            return [
                Typical(*each, None) for each in zip(rows, pictures(rows[:count]), strict=False)
            ]
        factors, sampled = self.of(members.label), self.rows(members.label)
        rows = rows[np.isin(rows, sampled)][:count]
        excess = (factors.by_prototype(members)[prototype] - factors.of_class(members))[:-1]
        is_shown = (excess >= 0.5 * excess.max()) | (excess.max() < 0.01)
        maps = factors.relevance[sampled.searchsorted(rows)][:, is_shown].sum(1, float)
        return [
            Typical(row, frame.picture, _laid_over(frame, kept))
            for row, frame, kept in zip(rows, self.training.frames(rows), maps, strict=True)
        ]

    def on_input(self, inputs: Inputs, focus: Focus) -> InputFactors:
        """Share one target's relevance among the factors of its class."""
        assert focus.label is not None
        factors = self.of(focus.label)
        reader = Reader(self.model, factors.layer, factors.has_grid)
        with self.model.unchanged():
            reading, engine = reader(inputs, [0], [focus]), self.model.engine(inputs)
            use = reading.use(basis_of(factors, reader.find_layer(inputs)), factors.baseline)
        if reading.grid is None:
            return InputFactors(use.shares[0].numpy(), None)
        coarse = use.relevance[0].numpy()
        maps = resized(coarse, input_positions(engine, inputs))
        return InputFactors(use.shares[0].numpy(), maps * (coarse.size / maps.size))

    def maps(self, inputs: Inputs, focus: Focus) -> np.ndarray:
        """Each factor's map. Where the layer has no places, relevance is traced to the input."""
        assert focus.label is not None
        factors = self.of(focus.label)
        maps = self.on_input(inputs, focus).maps if factors.has_grid else None
        if maps is not None:
            return maps
        extractor = self.model.extractor(inputs)
        with self.model.propagation(inputs, [factors.layer]) as propagation:
            found = propagation.layers[factors.layer]
            layer = replace(found, basis=basis_of(factors, found), definition=None)
            weights = extractor.output_weights(propagation.trace, focus)
            masks = ({layer: propagation.mask(layer, k)} for k in range(len(factors)))
            return np.array([propagation.heatmap(weights, m)[0].cpu().numpy() for m in masks])

    def _commonest_words(self, label: int) -> list[str]:
        """A factor of text is called by the words on which it peaks."""
        factors = self.of(label)
        votes: list[dict[str, float]] = [defaultdict(float) for _ in range(len(factors))]
        passages = self.training.pictures(self.rows(label))
        for passage, presence in zip(passages, factors.presence.astype(float), strict=True):
            assert isinstance(passage, Passage)
            for vote, values in zip(votes, presence, strict=True):
                word, strength = passage.with_heatmap(passage.padded(values)).strongest_word()
                if strength > 0 and any(map(str.isalnum, word)):
                    vote[word.lower()] += strength**4
        return [", ".join(wording.leading(vote, _WORDS_IN_A_NAME)) for vote in votes]


def cropped(frame: Frame, presence: np.ndarray, is_context: bool) -> Picture:
    """Cut a picture down to where a factor shows most clearly."""
    if presence.ndim == 0:
        return frame.picture
    heatmap, sample = _laid_over(frame, presence.astype(np.float32) ** 4), frame.sample
    if frame.box is not None and not is_context:  # it may show more clearly on a neighbour
        heatmap = heatmap * frame.inside
    is_grey = isinstance(sample, np.ndarray) and (sample == sample[..., :1]).all()
    return crop_to_concept(frame.picture, heatmap, _BLUE_VEIL if is_grey else _GREY_VEIL)


def _laid_over(frame: Frame, kept: np.ndarray) -> np.ndarray:
    """A kept map as a heatmap of the frame's picture."""
    if frame.box is not None:
        return frame.cut(kept)
    picture = frame.picture
    if isinstance(picture, Passage):
        return picture.padded(kept)
    kept = kept.mean(0) if kept.ndim == 3 else kept  # a volume is shown by one slice
    return resized(kept[None], picture.shape[:2] if picture.ndim == 3 else picture.shape[1:])[0]
