"""The direction in a layer along which an artifact moves the activations."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import torch
from sklearn.svm import LinearSVC
from torch import Tensor, nn

from pcx.data.batches import NO_LABEL, label_array, main_input
from pcx.data.classes import Classes, label_problem
from pcx.data.display import Display
from pcx.data.opening import open_source, single_input
from pcx.data.sources import Indexed
from pcx.errors import DataError, PCXError
from pcx.estimator import PCX
from pcx.extraction.extractor import Extractor, build_extractor
from pcx.model.crp import CRP
from pcx.relevance.layers import Layer
from pcx.relevance.private import own_torch_state
from pcx.relevance.shift import Pooling, pooled
from pcx.support.progress import progress_bar

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CACHE_BYTES = 2_000_000_000


@dataclass(frozen=True, repr=False, eq=False)
class Direction:
    """A concept activation vector, with the one pass over the data that it came from.

    Attributes
    ----------
    vector : of unit length, with a value for each concept of the layer
    clean_level, artifact_level : how far along it samples of the affected classes lie on average
    """

    vector: np.ndarray
    clean_level: float
    artifact_level: float
    pooling: Pooling
    model: nn.Module
    extractor: Extractor
    source: Indexed
    labels: np.ndarray
    given: np.ndarray  # a mask of the rows that were named as having the artifact
    features: np.ndarray
    activations: Tensor | None  # the layer's values, if they fit in memory

    def __repr__(self) -> str:
        return (
            f"Direction at {self.layer.name} from {self.given.sum():,} samples, mainly concepts "
            f"{np.argsort(-self.vector)[:3].tolist()}"
        )

    @property
    def layer(self) -> Layer:
        return self.extractor.layers[0]

    @property
    def clean(self) -> np.ndarray:
        """A mask of the rows without the artifact: neither named, nor overlooked in its classes."""
        high = self.features @ self.vector > (self.clean_level + self.artifact_level) / 2
        return ~(self.given | (high & np.isin(self.labels, self.labels[self.given])))

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """All samples by how much they carry: 0 is the clean level, and 1 that of the artifact."""
        amount = (self.features @ self.vector - self.clean_level) / (
            self.artifact_level - self.clean_level
        )
        table = pd.DataFrame(
            {
                "index": self.source.indices,
                "label": self.labels,
                "amount": amount,
                "given": self.given,
            }
        )
        if files := self.source.files:
            table["file"] = [files[index] for index in self.source.indices]
        return table.sort_values("amount", ascending=False, kind="stable", ignore_index=True)

    def effects(self, slopes: Tensor) -> Tensor:
        """From an output's gradient at the layer: what a whole artifact adds to it, by sample."""
        size = slopes[0, 0].numel() * (self.artifact_level - self.clean_level)
        return size * (pooled(slopes, "mean") @ torch.from_numpy(self.vector).to(slopes))

    def heatmap(self, x: Any) -> np.ndarray:
        """Where in one input the direction is found."""
        ndim = main_input(self.source.example()).ndim - 1
        inputs = single_input(open_source(x, self.model, self.source.file_transform, ndim))
        return self._crp.direction_heatmap(inputs, self.layer.name, self.vector)

    @cached_property
    def _crp(self) -> CRP:
        return CRP(self.model, device=self.extractor.engine.device, concept_axis=self.layer.axis)

    def plot(self, count: int = 6) -> "Figure":
        """The named samples that carry most of it, with heatmaps, and the other such samples."""
        from pcx.views.gallery import plot_gallery
        from pcx.views.style import overlay

        known, rows = self.source.normalisation, {}
        display = (
            Display.known(*known)
            if known
            else Display.estimated(main_input(self.source.example(32)))
        )
        for name, given in (("Named", True), ("Not named", False)):
            chosen = self.ranking[self.ranking["given"] == given]["index"][:count]
            inputs = [self.source.load([index]).inputs for index in chosen]
            rows[name] = [display(main_input(one)[0]) for one in inputs]
            if rows[name][0].ndim == 3:
                rows[f"{name}: where"] = list(map(overlay, rows[name], map(self.heatmap, inputs)))
        return plot_gallery(f"Samples that carry most of the direction at {self.layer.name}", rows)


def find_direction(
    model: nn.Module,
    layer: str | None,
    data: Any,
    samples: Any,
    *,
    cav: Literal["pattern", "svm"] = "pattern",
    pooling: Pooling = "mean",
    classes: Classes = None,
    device: str | torch.device | None = None,
    progress: bool = True,
) -> Direction:
    """What sets `samples` apart from the other samples of their classes in `data`.

    `samples` is a list of data set indices, a row of an audit's findings, or a `PCX` with
    prototypes that are marked "spurious". A "pattern" is the difference of the two means; "svm"
    takes a classifier's weights, which also cancel noise and so tilt away from the artifact.
    """
    if cav not in ("pattern", "svm") or pooling not in ("mean", "max"):
        raise PCXError("cav must be 'pattern' or 'svm', and pooling 'mean' or 'max'.")
    source = open_source(data, model)
    if not isinstance(source, Indexed):
        raise DataError("This needs data that can be read by index: a Dataset or its loader.")
    given = _as_mask(samples, source)
    extractor = build_extractor(model, source, [layer], classes=classes, device=device)
    labels, features, activations = _read(extractor, source, pooling, progress)
    clean = ~given & np.isin(labels, labels[given])
    if not np.isin(labels[given], labels[clean]).all():
        raise DataError(
            "All samples of a class are named, so the artifact cannot be told from the class. Add "
            "some without it, or name only those that have it."
        )
    if cav == "svm":
        vector = fit_svm(features[given], features[clean])[0]
    else:  # within each class, or the classes' own differences would count
        present, counts = np.unique(labels[given], return_counts=True)
        usual = [features[clean & (labels == label)].mean(0) for label in present]
        vector = features[given].mean(0) - np.average(usual, 0, counts)
    if not (length := np.linalg.norm(vector)) > 1e-9 * np.abs(features).max():
        raise DataError("The samples do not differ from the others at this layer. Choose another.")
    vector = (vector / length).astype(np.float32)
    low, high = (float((features[rows] @ vector).mean()) for rows in (clean, given))
    return Direction(
        vector, low, high, pooling, model, extractor, source, labels, given, features, activations
    )


def fit_svm(inside: np.ndarray, outside: np.ndarray) -> tuple[np.ndarray, float]:
    """Weights and bias of a linear function that is positive `inside`."""
    values = np.vstack([inside, outside])
    centre, scale = values.mean(0), values.std(0).mean() * math.sqrt(values.shape[1]) or 1.0
    svm = LinearSVC(C=10, class_weight="balanced", dual=False)
    svm.fit((values - centre) / scale, np.arange(len(values)) < len(inside))
    weights = svm.coef_[0] / scale
    return weights, float(svm.intercept_[0] - weights @ centre)


def _as_mask(samples: Any, source: Indexed) -> np.ndarray:
    if isinstance(samples, PCX):
        samples = samples.marked_samples("spurious")
    elif isinstance(samples, pd.DataFrame):
        raise DataError("Give one finding, as in audit.findings.iloc[0], and correct them in turn.")
    elif isinstance(samples, pd.Series | tuple) and hasattr(samples, "samples"):
        samples = samples.samples
    indices = np.asarray(list(samples) if isinstance(samples, set) else samples)
    if indices.dtype == bool and indices.shape == (len(source.dataset),):
        indices = np.flatnonzero(indices)
    if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
        raise DataError("samples must name at least one sample, by its data set index.")
    if (unknown := np.setdiff1d(indices, source.indices)).size:
        raise DataError(f"The data has no sample {unknown[0]}. Pass the data that was audited.")
    return np.isin(source.indices, indices)


def _read(
    extractor: Extractor, source: Indexed, pooling: Pooling, progress: bool
) -> tuple[np.ndarray, np.ndarray, Tensor | None]:
    engine, (layer,), done = extractor.engine, extractor.layers, 0
    activations, parts = None, []
    batches = progress_bar("Reading activations", progress, source.batches(engine.device))
    with own_torch_state(engine.device), torch.no_grad():
        for batch in batches:
            trace = engine.forward(batch.inputs, [layer])
            values = layer.concepts_first(trace.recorded[layer.site]).detach()
            if not done and 4 * values[0].numel() * len(source.indices) <= CACHE_BYTES:
                activations = torch.empty(len(source.indices), *values.shape[1:])
            if activations is not None and activations.shape[1:] == values.shape[1:]:
                activations[done : done + len(values)] = values
            else:
                activations = None
            done += len(values)
            extractor.classes.require_known(labels := label_array(batch), batch.indices)
            predicted = trace.logits[:, extractor.classes.outputs].argmax(1).cpu().numpy()
            parts.append((labels, predicted, pooled(values, pooling).cpu().numpy()))
    labels, predicted, features = map(np.concatenate, zip(*parts, strict=True))
    if problem := label_problem(labels, predicted):
        raise DataError(problem)
    if not np.isfinite(features).all():
        raise DataError("Some activations are NaN or infinite. Check the inputs and the weights.")
    return np.where(labels == NO_LABEL, predicted, labels), features, activations
