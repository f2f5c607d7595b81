"""The concepts of a fitted run: their samples, and their heatmaps."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from pcx.concepts import ranking
from pcx.concepts.crops import crop_to_concept
from pcx.concepts.factors.factors import Factors
from pcx.concepts.names.naming import Names
from pcx.concepts.ranking import By
from pcx.concepts.training import TrainingSamples
from pcx.data.annotated import in_own_pixels
from pcx.data.batches import Inputs, main_input, take
from pcx.data.display import Picture
from pcx.data.opening import open_source
from pcx.data.rows import Rows, joined_rows
from pcx.data.sources import Indexed
from pcx.errors import UnsupportedOperationError
from pcx.model.concept_model import ConceptModel
from pcx.model.focus import Focus
from pcx.model.invalid import require_finite
from pcx.model.stored import can_explain, rows_of
from pcx.model.tasks import Classification, task_of
from pcx.relevance.conditional import whole_numbers
from pcx.results import InputOrigin, Prediction
from pcx.run.fit import Fit
from pcx.run.members import Members, members_of
from pcx.run.verdict import judge
from pcx.store.reader import RelevanceStore
from pcx.support.progress import progress_bar

logger = logging.getLogger(__name__)
_CACHED_CROPS = 2_000


class Target(NamedTuple):
    """One input's row, and its concept vector for the class that was asked about."""

    row: Rows
    label: int
    vector: np.ndarray
    evidence: float

    @property
    def focus(self) -> Focus:
        """What finds the same target in another pass."""
        return Focus(self.label, box=None if self.row.box is None else self.row.box[0])


class Explorer:
    """What `run.concepts` offers: the training samples behind each concept.

    With several layers, the concepts are numbered one layer after the other; see `table`.
    """

    def __init__(self, model: ConceptModel, store: RelevanceStore, fit: Fit, data: Any) -> None:
        self.model, self.store, self.fit = model, store, fit
        self.layers = fit.layers
        self.training = TrainingSamples(store, model, data)
        self.factors = Factors(model, store, fit, self.training)
        self.names = Names(self.factors)
        self._crops: dict[tuple[int, int, str], Picture] = {}
        self._latest_source: Indexed | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_crops": {}, "_latest_source": None}  # they show samples

    def __len__(self) -> int:
        return self.store.n_concepts(self.layers)

    @cached_property
    def has_heatmaps(self) -> bool:
        """Whether there is a model, and relevance can pass it down to the training samples."""
        return can_explain(self.model) and self.has_heatmaps_of(self.training.inputs([0]))

    def has_heatmaps_of(self, inputs: Inputs) -> bool:
        """Say whether relevance can pass the model down to these inputs."""
        try:
            with self.model.propagation(inputs, []):
                return True
        except UnsupportedOperationError as error:
            logger.info("Samples are shown without heatmaps. %s", error)
            return False

    def table(self) -> pd.DataFrame:
        """Say where each concept lies.

        Returns
        -------
        DataFrame
            A row for each concept: its `layer`, its `channel` (its number within that layer) and
            the `name` that you have given it.
        """
        layers, channels = self._locate(np.arange(len(self)))
        names = [self.fit.notes.concept_names.get(concept, "") for concept in range(len(self))]
        table = pd.DataFrame({"layer": layers, "channel": channels, "name": names})
        return table.rename_axis("concept")

    def references(
        self, concept: int, by: By = "relevance", label: int | str | None = None, count: int = 8
    ) -> pd.DataFrame:
        """Find the training samples that use a concept most.

        Parameters
        ----------
        concept : int
        by : {"relevance", "activation"}, default "relevance"
            Rank by the concept's share of the relevance, or by its mean activation.
        label : int or str, optional
            Look within this class only.
        count : int, default 8

        Returns
        -------
        DataFrame
            A row for each sample, best first: `index`, `label`, `class_name`, the value, and the
            `file` if there is one.
        """
        best = self._rank([concept], by, label, count)
        rows, store = best.rows[:, 0], self.store
        names = [store.classes.names[target] for target in store.targets[rows]]
        table = {"index": store.indices[rows], "label": store.targets[rows], "class_name": names}
        files = {} if store.files is None else {"file": store.files[rows]}
        return pd.DataFrame({**table, by: best.values[:, 0], **files})

    def classes_using(self, concept: int, by: By = "relevance", top: int = 10) -> pd.DataFrame:
        """Find the classes that use a concept: the inverse search.

        Parameters
        ----------
        concept, by
            As for `references`.
        top : int, default 10
            How many of a class's best samples count.

        Returns
        -------
        DataFrame
            A row for each class, best first: `label`, `class_name`, the mean `value` of its best
            samples, and those `samples`.
        """
        return ranking.classes_using(self.store, self.layers, self.ids([concept])[0], by, top)

    def crops(
        self,
        concepts: Sequence[int],
        by: By = "relevance",
        label: int | str | None = None,
        count: int = 8,
    ) -> dict[int, list[Picture]]:
        """Cut each concept's reference samples down to it. Without heatmaps they stay whole.

        Parameters
        ----------
        concepts : list of int
        by, label, count
            As for `references`.

        Returns
        -------
        dict
            For each concept, pictures of shape (height, width, 3) with values from 0 to 1.
        """
        best = self._rank(concepts, by, label, count)
        references = {
            int(concept): best.rows[best.values[:, column] != 0, column].tolist()
            for column, concept in enumerate(concepts)
        }
        if not self.has_heatmaps:
            return {concept: self.training.pictures(rows) for concept, rows in references.items()}
        if len(self._crops) > _CACHED_CROPS:
            self._crops.clear()
        wanted = ((row, concept) for concept, rows in references.items() for row in rows)
        self._make_crops([pair for pair in wanted if (*pair, by) not in self._crops], by)
        return {c: [self._crops[row, c, by] for row in rows] for c, rows in references.items()}

    def heatmaps(self, inputs: Inputs, concepts: Iterable[Any], focus: Focus) -> np.ndarray:
        """Compute the heatmaps of `PCX.heatmaps`."""
        entries = [concepts] if isinstance(concepts, Mapping | int | np.integer) else concepts
        # A list of concepts from several layers has the sum of each layer's heatmap.
        summands = [
            [entry] if isinstance(entry, Mapping) else self._split(entry) for entry in entries
        ]
        names = [name for each in summands for part in each for name in part if name != "y"]
        extractor = self.model.extractor(inputs)
        with self.model.propagation(inputs, names) as propagation:
            start = {"y": extractor.output_weights(propagation.trace, focus)}
            maps = [
                sum(propagation.conditional({**start, **part})[0].cpu().numpy() for part in each)
                for each in summands
            ]
            return np.array(maps) if maps else propagation.heatmap(0, {})[:0].cpu().numpy()

    def members(self, label: int | str) -> Members:
        """Give the training samples behind a class's prototypes."""
        return members_of(self.store, self.fit, label)

    def judge(self, data: Any, false_alarm_rate: float) -> Prediction:
        """Give the verdicts of `PCX.predict`."""
        rows, source = rows_of(self.model, data, keep_outputs=self.fit.score is not None)
        if isinstance(source, RelevanceStore):
            files = source.files
        else:
            files = np.array(source.files, object)[rows.index] if source.files else None
        result = judge(rows, files, self.fit, self.store.classes.names, false_alarm_rate)
        if result.input_box is not None and not isinstance(source, RelevanceStore):
            result = replace(result, box=in_own_pixels(source, rows.index, result.input_box))
        if result.target is not None:
            empty = np.setdiff1d(rows.table.sample_indices, rows.index)
            result = replace(result, without_target=empty)
        if not isinstance(source, Indexed):
            return result
        self._latest_source = source  # so that its rows can be explained, even of a slice
        return replace(result, origin=InputOrigin(source, data))

    def target(self, inputs: Inputs, focus: Focus) -> Target:
        """Explain one target of an input. A classifier can be asked about any class."""
        keep_outputs, label = self.fit.score is not None, focus.label
        if label is not None and isinstance(task_of(self.model.task), Classification):
            source = open_source((inputs, self.store.classes.in_data_labels(np.array([label]))))
            rows = joined_rows(list(self.model.rows(source, "label", keep_outputs=keep_outputs)))
        else:
            source = open_source(inputs)
            rows = joined_rows(list(self.model.rows(source, keep_outputs=keep_outputs)))
        require_finite(rows.index, torch.from_numpy(rows.evidence))
        place = focus.require_among(rows.label, rows.box, self.store.classes)
        vector, evidence = rows.table.vectors()[place], rows.table.totals()[place]
        return Target(rows[place], int(rows.label[place]), vector, float(evidence))

    def ids(self, concepts: Any) -> list[int]:
        """Give these concepts as a list, and refuse numbers that the run does not have."""
        return whole_numbers(concepts, len(self), f"The concepts of {' and '.join(self.layers)!r}")

    def _locate(self, concepts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each concept's layer, and its number within that."""
        starts = np.cumsum([0, *map(self.store.n_concepts, self.layers)])
        places = starts.searchsorted(concepts, side="right") - 1
        return np.array(self.layers, object)[places], concepts - starts[places]

    def _split(self, concepts: Any) -> list[Mapping[str, Any]]:
        layers, channels = self._locate(np.array(self.ids(concepts), int))
        present = list(dict.fromkeys(layers)) or self.layers[:1]
        return [{layer: channels[layers == layer]} for layer in present]

    def _rank(
        self, concepts: Sequence[int], by: By, label: int | str | None, count: int
    ) -> ranking.Ranking:
        rows = None
        if label is not None:
            rows = np.flatnonzero(self.store.targets == self.store.classes.label(label))
        return ranking.rank(self.store, self.layers, self.ids(concepts), count, by, rows)

    def _make_crops(self, pairs: list[tuple[int, int]], by: By) -> None:
        """A concept's place is the heatmap of its strongest neuron, whatever the class."""
        if not pairs:
            return
        rows, concepts = np.array(pairs).T
        layers, channels = self._locate(concepts)
        all_peaks = self.store.by_concept(self.layers, f"{by}_peaks", rows)
        peaks = all_peaks[np.arange(len(rows)), concepts]
        source = self.training.source
        if self.store.description["random"] or source.is_random:
            peaks[:] = -1  # they were found in another view of each sample
        device = self.model.heatmap_engine(source.example()).device
        size = source.batch_size(device)
        with progress_bar("Cropping samples", self.model.progress, total=len(pairs)) as bar:
            for layer in dict.fromkeys(layers):
                places = np.flatnonzero(layers == layer)
                for positions, inputs in self.training.batches(rows[places], size):
                    some = places[positions]
                    crops = self._cropped(inputs, layer, channels[some], peaks[some])
                    for place, crop in zip(some, crops, strict=True):
                        self._crops[int(rows[place]), int(concepts[place]), by] = crop
                    bar.update(len(some))

    def _cropped(
        self, inputs: Inputs, layer: str, channels: np.ndarray, peaks: np.ndarray
    ) -> list[Picture]:
        with self.model.propagation(inputs, [layer]) as propagation:
            maps = propagation.neuron_heatmaps(propagation.layers[layer], channels, peaks)
        samples = range(len(main_input(inputs)))
        pictures = (self.training.picture(take(inputs, [sample])) for sample in samples)
        return list(map(crop_to_concept, pictures, maps.cpu().numpy(), strict=True))
