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

from pcx.data.batches import Batch, main_input
from pcx.data.classes import Classes, require_matching_labels
from pcx.data.labels import NO_LABEL
from pcx.data.sources import Indexed
from pcx.errors import DataError, MismatchError, ModelError, PCXError
from pcx.model.concept_model import ConceptModel
from pcx.model.extractor import Extractor
from pcx.relevance.layers import Layer
from pcx.relevance.private import own_torch_state
from pcx.relevance.shift import Pooling, pooled
from pcx.revise.outcomes import require_correctable
from pcx.support.devices import host_array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CACHE_BYTES = 2_000_000_000
_WAYS = (
    "Give a finding, a list with the data set index of at least one sample that has the artifact, "
    "or artifact=, a function that adds it."
)


@dataclass(frozen=True, repr=False, eq=False)
class Direction:
    """A concept activation vector (CAV), with the pass over the data that it came from.

    `find_direction` makes it.

    Attributes
    ----------
    vector : ndarray of shape (channels,)
        Of unit length.
    clean_level, artifact_level : float
        How far along it the samples of the affected classes lie on average, without the artifact
        and with it.
    concept_model : ConceptModel
        The model with its settings, which `correct` and `compare` inherit.
    labels : ndarray of shape (samples,)
        For data without labels, the predictions.
    given : ndarray of bool, of shape (samples,)
        The samples that were named as having the artifact.
    features : ndarray of shape (samples, channels)
        The layer's pooled activations.
    """

    vector: np.ndarray
    clean_level: float
    artifact_level: float
    pooling: Pooling
    concept_model: ConceptModel
    digest: str  # of the weights that it was found with
    extractor: Extractor
    source: Indexed
    labels: np.ndarray
    given: np.ndarray
    features: np.ndarray
    activations: Tensor | None  # the layer's values, if they fit in memory

    def __repr__(self) -> str:
        return (
            f"Direction at {self.layer.name} from {self.given.sum():,} samples, mainly concepts "
            f"{np.argsort(-self.vector)[:3].tolist()}"
        )

    @property
    def model(self) -> nn.Module:
        """The uncorrected model."""
        return self.concept_model.module

    @property
    def layer(self) -> Layer:
        """The layer that the direction lies in."""
        return self.extractor.layers[0]

    @property
    def clean(self) -> np.ndarray:
        """A mask of the rows without the artifact: neither named, nor overlooked in its classes."""
        high = self.features @ self.vector > (self.clean_level + self.artifact_level) / 2
        return ~(self.given | (high & np.isin(self.labels, self.labels[self.given])))

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """All samples by how much they carry: 0 is the clean level, and 1 that of the artifact."""
        levels = self.features @ self.vector
        amount = (levels - self.clean_level) / (self.artifact_level - self.clean_level)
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

    def effects(self, gradients: Tensor) -> Tensor:
        """Estimate what a whole artifact adds to a model output.

        Parameters
        ----------
        gradients : Tensor of shape (samples, channels, *positions)
            The gradient of that output at the layer.

        Returns
        -------
        Tensor of shape (samples,)
        """
        size = gradients[0, 0].numel() * (self.artifact_level - self.clean_level)
        return size * (pooled(gradients, "mean") @ torch.from_numpy(self.vector).to(gradients))

    def heatmap(self, x: Any) -> np.ndarray:
        """Show where in one input the direction is found.

        Parameters
        ----------
        x : tensor, image or path
            One input.

        Returns
        -------
        ndarray of shape (*positions of the input)
        """
        model, name = self.concept_model, self.layer.name
        with model.propagation(model.one_input(x), [name]) as propagation:
            heatmaps = propagation.direction_heatmap(propagation.layers[name], self.vector)
        return heatmaps[0].cpu().numpy()

    def plot(self, count: int = 6) -> "Figure":
        """Show the samples that carry most of the direction, with their heatmaps.

        Parameters
        ----------
        count : int, default 6
            How many of the named samples to show, and how many of the others.

        Returns
        -------
        matplotlib Figure
        """
        from pcx.views.gallery import plot_gallery
        from pcx.views.style import overlay

        expectations = self.concept_model.expectations
        assert expectations is not None
        rows = {}
        for name, given in (("Named", True), ("Not named", False)):
            chosen = self.ranking[self.ranking["given"] == given]["index"][:count]
            inputs = [self.source.load([index]).inputs for index in chosen]
            rows[name] = [expectations.display(main_input(one)[0]) for one in inputs]
            if rows[name][0].ndim == 3:
                rows[f"{name}: where"] = list(
                    map(overlay, rows[name], map(self.heatmap, inputs), strict=True)
                )
        return plot_gallery(f"Samples that carry most of the direction at {self.layer.name}", rows)

    def require_weights(self, model: ConceptModel) -> None:
        """Refuse a model whose weights are not those that the direction was found with.

        Parameters
        ----------
        model : ConceptModel
        """
        if model.digest() != self.digest:
            raise MismatchError(
                "The direction was found with another model, or before this one changed. Find it "
                "again."
            )


def find_direction(
    model: Any,
    layer: str | None,
    data: Any,
    samples: Any,
    *,
    cav: Literal["pattern", "svm"] = "pattern",
    pooling: Pooling = "mean",
    classes: Classes = None,
    device: str | torch.device | None = None,
    progress: bool | None = None,
) -> Direction:
    """Find what sets some samples apart from the other samples of their classes.

    Parameters
    ----------
    model : nn.Module, ConceptModel or fitted PCX
        A classifier or an embedding. The direction lies in the layer's channels, whatever the
        model's basis.
    layer : str or None
        None takes the layer of `model`, or else the last feature map.
    data : tensor, tuple, Dataset, DataLoader or path
        The training data, which must be readable by index.
    samples : list of int, row of an audit's findings, or fitted PCX
        The samples with the artifact. Those of a run belong to prototypes marked "spurious".
    cav : {"pattern", "svm"}, default "pattern"
        A "pattern" is the difference of the two means. "svm" takes a classifier's weights, which
        also cancel noise and so tilt away from the artifact.
    pooling : {"mean", "max"}, default "mean"
        How each channel is pooled over its positions.
    classes, device, progress : optional
        As for `ConceptModel`. By default those of `model`.

    Returns
    -------
    Direction
    """
    if cav not in ("pattern", "svm") or pooling not in ("mean", "max"):
        raise PCXError("cav must be 'pattern' or 'svm', and pooling 'mean' or 'max'.")
    model = ConceptModel.of(model, layers=layer, classes=classes, device=device, progress=progress)
    require_correctable(model, by_direction=True)
    source = model.open_training(data)
    if not isinstance(source, Indexed):
        raise DataError("This needs data that can be read by index: a Dataset or its loader.")
    given = as_mask(samples, source)
    model = on_channels(model, source)
    require_correctable(model, by_direction=True)
    extractor = model.extractor(source.example())
    labels, features, activations = _read(model, extractor, source, pooling)
    clean = ~given & np.isin(labels, labels[given])
    vector = _fit_cav(cav, features, labels, given, clean)
    return Direction(
        vector=vector,
        clean_level=float((features[clean] @ vector).mean()),
        artifact_level=float((features[given] @ vector).mean()),
        pooling=pooling,
        concept_model=model,
        digest=model.digest(),
        extractor=extractor,
        source=source,
        labels=labels,
        given=given,
        features=features,
        activations=activations,
    )


def on_channels(model: ConceptModel, source: Indexed) -> ConceptModel:
    """Set the model to read one layer's channels, just as a correction will meet them."""
    # LRP would fold a BatchNorm into the layer before it, and so change that layer's values.
    plain = ConceptModel.of(model, composite="input_x_gradient", precision="float32")
    plain.basis = plain.concept = None
    plain = plain.adapted(source)
    require_correctable(plain)
    layers = plain.extractor(source.example()).layers
    if len(layers) > 1:
        raise ModelError(f"A direction lies in one layer. Give one of {plain.layers} as layer.")
    plain.concept_axis = layers[0].axis  # a correction's hook may hide it
    return plain


def _fit_cav(
    cav: str, features: np.ndarray, labels: np.ndarray, given: np.ndarray, clean: np.ndarray
) -> np.ndarray:
    """The unit vector that points from the `clean` samples to the `given` ones."""
    if not np.isin(labels[given], labels[clean]).all():
        raise DataError(
            "All samples of a class are named, so the artifact cannot be told from the class. Add "
            "some without it, or name only those that have it."
        )
    if cav == "svm":
        vector = fit_svm(features[given], features[clean])[0]
    else:  # within each class, or the differences between classes would count
        present, counts = np.unique(labels[given], return_counts=True)
        usual = [features[clean & (labels == label)].mean(0) for label in present]
        vector = features[given].mean(0) - np.average(usual, 0, counts)
    length = np.linalg.norm(vector)
    if not length > 1e-9 * np.abs(features).max():
        raise DataError("The samples do not differ from the others at this layer. Choose another.")
    return (vector / length).astype(np.float32)


def fit_svm(inside: np.ndarray, outside: np.ndarray) -> tuple[np.ndarray, float]:
    """Weights and bias of a linear function that is positive `inside`."""
    values = np.vstack([inside, outside])
    centre = values.mean(0)
    scale = values.std(0).mean() * math.sqrt(values.shape[1]) or 1.0
    svm = LinearSVC(C=10, class_weight="balanced", dual=False)
    svm.fit((values - centre) / scale, np.arange(len(values)) < len(inside))
    weights = svm.coef_[0] / scale
    return weights, float(svm.intercept_[0] - weights @ centre)


def as_mask(samples: Any, source: Indexed) -> np.ndarray:
    """Say for each of the source's samples whether `samples` names it."""
    samples = getattr(samples, "selection", samples)
    if hasattr(samples, "marked_samples"):
        samples = samples.marked_samples("spurious")
        if not len(samples):
            raise DataError(f"Nothing is marked 'spurious'. {_WAYS}")
    elif isinstance(samples, pd.DataFrame) or hasattr(samples, "findings"):
        raise DataError("Give one finding, as in audit.findings.iloc[0], and correct them in turn.")
    elif isinstance(samples, pd.Series | tuple) and hasattr(samples, "samples"):
        samples = samples.samples
    if callable(samples):
        raise DataError("Pass a function by its keyword: artifact=function.")
    indices = host_array(list(samples) if isinstance(samples, set) else samples)
    if indices.dtype == bool and indices.shape == (len(source.dataset),):
        indices = np.flatnonzero(indices)
    if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
        raise DataError(f"That names no samples. {_WAYS}")
    unknown = np.setdiff1d(indices, source.indices)
    if unknown.size:
        raise DataError(f"The data has no sample {unknown[0]}. Pass the data that was audited.")
    return np.isin(source.indices, indices)


def _read(
    model: ConceptModel, extractor: Extractor, source: Indexed, pooling: Pooling
) -> tuple[np.ndarray, np.ndarray, Tensor | None]:
    """Each sample's label and pooled activations, and all activations if they fit in memory."""
    engine, (layer,) = extractor.engine, extractor.layers

    def read(batch: Batch) -> tuple[Tensor, np.ndarray]:
        with own_torch_state(engine.device), torch.no_grad():
            trace = engine.forward(batch.inputs, [layer])
        values = layer.concepts_first(trace.recorded[layer.site]).detach()
        return values, trace.logits[:, extractor.classes.outputs].argmax(1).cpu().numpy()

    activations, done, parts = None, 0, []
    for batch, (values, predicted) in model.run(source, read, "Reading activations", engine.device):
        if not done and 4 * values[0].numel() * len(source.indices) <= CACHE_BYTES:
            activations = torch.empty(len(source.indices), *values.shape[1:])
        if activations is not None and activations.shape[1:] == values.shape[1:]:
            activations[done : done + len(values)] = values
        else:
            activations = None
        done += len(values)
        parts.append((extractor.labels(batch), predicted, pooled(values, pooling).cpu().numpy()))
    labels, predicted, features = map(np.concatenate, zip(*parts, strict=True))
    if not np.isfinite(features).all():
        raise DataError("Some activations are NaN or infinite. Check the inputs and the weights.")
    require_matching_labels(labels, predicted)
    return np.where(labels == NO_LABEL, predicted, labels), features, activations
