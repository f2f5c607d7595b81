"""The paper's metrics for prototypes, by layer and by concept score."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.integrate import trapezoid
from torch import Tensor
from zennit.core import Composite

from pcx.data.batches import Batch
from pcx.data.classes import Classes, require_matching_labels
from pcx.data.sources import Indexed, Source
from pcx.errors import DataError, ModelError
from pcx.evaluation import prototype_metrics as metrics
from pcx.model.concept_model import ConceptModel
from pcx.model.extractor import Extractor
from pcx.prototypes.matching import by_class
from pcx.prototypes.mixture import PrototypeMixture
from pcx.relevance.engine import one_hot
from pcx.relevance.layers import Layer
from pcx.relevance.network import Trace
from pcx.relevance.private import own_torch_state
from pcx.relevance.replay import Replay

CONCEPT_SCORES = (
    "epsilon",
    "input_x_gradient",
    "epsilon_plus_flat",
    "guided_backprop",
    "max_activation",
    "mean_activation",
)
_REMOVAL_STEPS = 30
_DRAWS = 7
_KNOWN_CLASSES = 8
_FOREIGN_CLASSES = 5


class _Explained(NamedTuple):
    """Samples with their concept vectors in one layer."""

    indices: np.ndarray
    labels: np.ndarray
    predictions: np.ndarray
    vectors: np.ndarray  # these explain the label
    pooled_vectors: np.ndarray  # these are for the metrics that pool classes


def prototype_quality(
    model: Any,
    train: Any,
    test: Any,
    layers: str | Sequence[str] | None = None,
    *,
    composites: Sequence[str | Composite] = CONCEPT_SCORES,
    n_prototypes: int = 1,
    classes: Classes = None,
    train_samples: int = 2_000,
    test_samples: int = 300,
    label_leak: bool = False,
    device: str | torch.device | None = None,
    random_state: int = 0,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Compare layers and concept scores by the quality of the prototypes that they give.

    Parameters
    ----------
    model : nn.Module, ConceptModel or fitted PCX
        A classifier whose concepts are channels.
    train, test : tuple, Dataset, DataLoader or path
        Labelled data that can be read by index.
    layers : str or list of str, optional
        By default those of `model`, or else the last feature map.
    composites : list of str or zennit Composite, optional
        The concept scores to compare. By default the paper's six.
    n_prototypes : int, default 1
        For each class.
    classes : list or dict, optional
        As for `ConceptModel`. By default those of `model`.
    train_samples, test_samples : int, default 2000 and 300
        How many samples are drawn from each set.
    label_leak : bool, default False
        Compute coverage and outlier detection as published, from vectors that explain each
        sample's label. By default they explain the mean of all classes' logits.
    device : str or torch.device, optional
        By default that of `model`.
    random_state : int, default 0
        The seed for all draws and for the mixtures.
    progress : bool, optional
        Whether long work shows a progress bar. By default as for `model`.

    Returns
    -------
    DataFrame
        A row for each `composite` and `layer`, with `faithfulness`, `stability`, `sparseness`,
        `coverage` and `outlier_detection`. Higher is better.
    """
    if isinstance(composites, str) or not composites:
        raise ModelError(f"composites must list at least one, as in {list(CONCEPT_SCORES[:2])}.")
    model = ConceptModel.of(
        model,
        layers=layers or None,
        composite=composites[0],
        classes=classes,
        device=device,
        progress=progress,
    )
    model.require_classification("prototype_quality")
    rng = np.random.default_rng(random_state)
    train = _sampled(model.open_training(train), train_samples, rng)
    model = model.adapted(train)
    model.require_classification("prototype_quality")
    test = _sampled(model.open(test, labelled=True), test_samples, rng)
    _require_same_classes(train, test)
    rows = []
    for composite in composites:
        # With a cache of its own, each composite's copy of the model is freed after its turn.
        scored = ConceptModel.of(model, composite=composite).with_module(model.module)
        rows += _rows(scored, train, test, n_prototypes, label_leak, random_state)
    return pd.DataFrame(rows)


def _sampled(source: Source, count: int, rng: np.random.Generator) -> Indexed:
    if not isinstance(source, Indexed) or count < 1:
        raise DataError(
            "This needs at least one sample of data that can be indexed, such as a Dataset."
        )
    return source.sampled(count, rng)


def _require_same_classes(train: Source, test: Source) -> None:
    if train.class_names and test.class_names and train.class_names != test.class_names:
        differing = sorted(set(train.class_names) ^ set(test.class_names))[:5]
        raise DataError(f"train and test must have the same classes, but differ in {differing}.")


def _rows(
    model: ConceptModel,
    train: Indexed,
    test: Indexed,
    n_prototypes: int,
    label_leak: bool,
    seed: int,
) -> list[dict[str, Any]]:
    """The metrics of each layer under the model's composite."""
    extractor = model.extractor(train.example())
    for layer in extractor.layers:
        if not layer.has_channels:
            raise ModelError(
                f"Faithfulness removes channels, but {layer.name!r} has other concepts. Pass a "
                "model without basis= or concept=."
            )
    trained = _explain(model, extractor, train, pool_by_label=label_leak)
    require_matching_labels(trained[0].labels, trained[0].predictions)
    tested = _explain(model, extractor, test, pool_by_label=True)
    rows = []
    for layer, known, new in zip(extractor.layers, trained, tested, strict=True):
        correct = np.flatnonzero(known.labels == known.predictions)
        mixtures, stabilities = {}, []
        for label, members in by_class(known.labels[correct]):
            vectors = known.vectors[correct[members]]
            mixtures[label] = metrics.fit_mixture(vectors, n_prototypes, seed)
            stabilities.append(metrics.stability(vectors, n_prototypes, seed))
        prototypes = np.vstack([mixture.means_ for mixture in mixtures.values()])
        coverage, outlier_detection = _pooled_metrics(known.pooled_vectors, known.labels, seed)
        rows.append(
            {
                "composite": extractor.engine.composite,
                "layer": layer.name,
                "faithfulness": _faithfulness(model, extractor, layer, test, new, mixtures),
                "stability": pd.Series(stabilities).mean(),
                "sparseness": metrics.sparseness(prototypes),
                "coverage": coverage,
                "outlier_detection": outlier_detection,
            }
        )
    return rows


def _explain(
    model: ConceptModel, extractor: Extractor, source: Indexed, pool_by_label: bool
) -> list[_Explained]:
    """One pass for all layers. Pooled vectors explain the label, or else the mean logit."""
    engine, layers = extractor.engine, extractor.layers
    outputs = torch.tensor(extractor.classes.outputs, device=engine.device)

    def vectors_for(trace: Trace, weights: Tensor) -> list[np.ndarray]:
        return [scores.vectors.cpu().numpy() for scores in engine.concepts(trace, layers, weights)]

    def explain(batch: Batch) -> list[_Explained]:
        labels = extractor.labels(batch, required=True)
        with own_torch_state(engine.device):
            trace = engine.forward(batch.inputs, layers)
            vectors = pooled = vectors_for(trace, one_hot(trace, outputs[torch.tensor(labels)]))
            if not pool_by_label:
                mean_logit = torch.zeros_like(trace.logits)
                mean_logit[:, extractor.classes.outputs] = 1 / len(outputs)
                pooled = vectors_for(trace, mean_logit)
        predictions = trace.logits.detach()[:, outputs].argmax(1).cpu().numpy()
        pairs = zip(vectors, pooled, strict=True)
        return [_Explained(batch.indices, labels, predictions, *pair) for pair in pairs]

    title = f"Extracting {engine.composite}"
    by_batch = [part for _, part in model.run(source, explain, title, engine.device)]
    return [_joined(parts) for parts in zip(*by_batch, strict=True)]


def _joined(parts: Sequence[_Explained]) -> _Explained:
    return _Explained(*map(np.concatenate, zip(*parts, strict=True)))


def _faithfulness(
    model: ConceptModel,
    extractor: Extractor,
    layer: Layer,
    source: Indexed,
    explained: _Explained,
    mixtures: dict[int, PrototypeMixture],
) -> float:
    """The mean fall of the logit as the prototype's concepts are removed, largest first."""
    engine, labels = extractor.engine, explained.labels
    usable = (labels == explained.predictions) & np.isin(labels, list(mixtures))
    if not usable.any():
        return np.nan
    counts = np.unique(np.linspace(0, layer.concepts, _REMOVAL_STEPS).round().astype(int))

    def mean_falls(batch: Batch) -> np.ndarray:
        rows = explained.indices.searchsorted(batch.indices)
        ranks = [_concept_ranks(mixtures[labels[row]], explained.vectors[row]) for row in rows]
        order = torch.tensor(np.array(ranks), device=engine.device)
        replay = Replay(engine, batch.inputs, layer)
        of_label = np.arange(len(rows)), extractor.classes.output_array[labels[rows]]
        curves = np.array([replay.logits(order >= n).cpu().numpy()[of_label] for n in counts])
        return trapezoid(curves[0] - curves, counts / layer.concepts, axis=0)

    chosen = source.restricted(explained.indices[usable])
    title = f"Removing concepts of {layer.name}"
    falls = [part for _, part in model.run(chosen, mean_falls, title, engine.device)]
    return float(pd.Series(np.concatenate(falls)).groupby(labels[usable]).mean().mean())


def _concept_ranks(mixture: PrototypeMixture, vector: np.ndarray) -> np.ndarray:
    """Each concept's rank in the prototype that is nearest to `vector`; 0 is the largest."""
    nearest = mixture.measure(vector[None])[1].argmax()
    return np.argsort(np.argsort(-mixture.means_[nearest], kind="stable"))


def _pooled_metrics(vectors: np.ndarray, labels: np.ndarray, seed: int) -> tuple[float, float]:
    """Coverage and outlier detection, averaged over random draws of classes."""
    present = np.flatnonzero(np.bincount(labels) > 1)
    if len(present) < 2:
        return np.nan, np.nan
    rng = np.random.default_rng(seed)
    count = min(_KNOWN_CLASSES, max(2, len(present) - 1))
    results = []
    for _ in range(_DRAWS):
        drawn = rng.permutation(present).tolist()
        known, foreign = drawn[:count], drawn[count : count + _FOREIGN_CLASSES]
        results.append(metrics.coverage_and_outliers(vectors, labels, known, foreign, seed))
    coverage, outlier_detection = np.mean(results, 0)
    return coverage, outlier_detection
