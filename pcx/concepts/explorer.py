"""The concepts of a fitted run: their samples, and their heatmaps."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from zennit.core import Composite

from pcx.binding import Binding
from pcx.concepts import ranking
from pcx.concepts.crops import crop_to_concept
from pcx.concepts.ranking import By
from pcx.data.batches import Batch, Inputs, main_input, map_tensors
from pcx.data.opening import single_input
from pcx.model.crp import CRP
from pcx.prototypes.fitting import Fit
from pcx.relevance.conditional import whole_numbers
from pcx.run.members import Members, members_of
from pcx.support.progress import progress_bar

_CACHED_CROPS = 2_000


class Explorer:
    """What `run.concepts` offers."""

    def __init__(
        self, binding: Binding, fit: Fit, composite: str | Composite | None, progress: bool
    ) -> None:
        self.binding, self.fit, self._composite = binding, fit, composite
        self.progress = progress
        self.store, self.layer = binding.store, fit.layer
        self._crops: dict[tuple[int, int, str], np.ndarray] = {}

    def __len__(self) -> int:
        return self.store.n_concepts(self.layer)

    def references(
        self, concept: int, by: By = "relevance", label: int | str | None = None, count: int = 8
    ) -> pd.DataFrame:
        """The training samples that use a concept most, overall or within one class."""
        best = self._rank([concept], by, label, count)
        rows, store = best.rows[:, 0], self.store
        names = [store.classes.names[target] for target in store.targets[rows]]
        table = {"index": store.indices[rows], "label": store.targets[rows], "class_name": names}
        files = {} if store.files is None else {"file": store.files[rows]}
        return pd.DataFrame({**table, by: best.values[:, 0], **files})

    def classes_using(self, concept: int, by: By = "relevance", top: int = 10) -> pd.DataFrame:
        """Inverse search: every class by the mean `value` of its `top` `samples` for a concept."""
        return ranking.classes_using(self.store, self.layer, self.ids([concept])[0], by, top)

    def crops(
        self,
        concepts: Sequence[int],
        by: By = "relevance",
        label: int | str | None = None,
        count: int = 8,
    ) -> dict[int, list[np.ndarray]]:
        """Each concept's reference samples, cropped to it. Without the model they are whole."""
        best = self._rank(concepts, by, label, count)
        rows = {
            int(c): best.rows[best.values[:, i] != 0, i].tolist() for i, c in enumerate(concepts)
        }
        if self.binding.model is None:
            return {concept: self.binding.pictures(own) for concept, own in rows.items()}
        if len(self._crops) > _CACHED_CROPS:
            self._crops.clear()
        wanted = ((row, concept) for concept, own in rows.items() for row in own)
        self._make_crops([pair for pair in wanted if (*pair, by) not in self._crops], by)
        return {c: [self._crops[row, c, by] for row in own] for c, own in rows.items()}

    def heatmaps(
        self, x: Any, concepts: Iterable[Any], label: int | str | None = None
    ) -> np.ndarray:
        inputs = self.one_input(x)
        target = self.predicted(inputs)[0] if label is None else self.store.classes.label(label)
        y = {"y": [self.store.classes.outputs[target]]}
        entries = [concepts] if isinstance(concepts, Mapping | int | np.integer) else concepts
        conditions = [y | (dict(e) if isinstance(e, Mapping) else {self.layer: e}) for e in entries]
        return self.crp.heatmaps(inputs, conditions)

    def members(self, label: int | str) -> Members:
        return members_of(self.store, self.fit, label)

    def one_input(self, x: Any) -> Inputs:
        return map_tensors(single_input(self.binding.open(x)), torch.clone)  # results may be lazy

    def predicted(self, inputs: Inputs, label: int | None = None) -> tuple[int, np.ndarray, float]:
        """One input's prediction, and its vector and total for that class or for `label`."""
        batch = Batch(inputs, None, np.zeros(1, int))
        labels, vectors, totals = self.binding.extractor(inputs).predicted(batch, label)
        return int(labels[0]), vectors[0], float(totals[0])

    @cached_property
    def crp(self) -> CRP:
        binding = self.binding
        return CRP(
            binding.checked_model(),
            self._composite,
            device=binding.device,
            concept={self.layer: binding.concept},
            concept_axis={self.layer: binding.concept_axis},
            output=self.store.fingerprint["output"],
        )

    def ids(self, concepts: Sequence[int]) -> list[int]:
        return whole_numbers(concepts, len(self), f"The concepts of {self.layer!r}")

    def _rank(
        self, concepts: Sequence[int], by: By, label: int | str | None, count: int
    ) -> ranking.Ranking:
        rows = None
        if label is not None:
            rows = np.flatnonzero(self.store.targets == self.store.classes.label(label))
        return ranking.rank(self.store, self.layer, self.ids(concepts), count, by, rows)

    def _make_crops(self, pairs: list[tuple[int, int]], by: By) -> None:
        """A concept's place is the heatmap of its strongest neuron, whatever the class."""
        if not pairs:
            return
        self.binding.checked_model()
        rows, concepts = np.array(pairs).T
        peaks = self.store.column(self.layer, f"{by}_peaks", rows)[np.arange(len(rows)), concepts]
        if self.store.description["random"] or self.binding.training.is_random:
            peaks[:] = -1  # they were found in another view of each sample
        batches = self.binding.training.batches_of(self.store.indices[rows], torch.device("cpu"))
        with progress_bar("Cropping samples", self.progress, total=len(pairs)) as bar:
            done = 0
            for batch in batches:
                own = slice(done, done := done + len(batch.indices))
                maps = self.crp.neuron_heatmaps(batch.inputs, self.layer, concepts[own], peaks[own])
                for pair, x, heatmap in zip(
                    pairs[own], main_input(batch.inputs), maps, strict=True
                ):
                    self._crops[*pair, by] = crop_to_concept(self.binding.display(x), heatmap)
                bar.update(len(maps))
