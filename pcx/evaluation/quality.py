"""Which layer and which concept score give the best prototypes?"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.integrate import trapezoid
from torch import nn
from zennit.core import Composite

from pcx.data.batches import NO_LABEL, label_array
from pcx.data.classes import Classes, label_problem
from pcx.data.opening import open_source
from pcx.data.preprocessing import require_normalisation
from pcx.data.sources import Indexed
from pcx.errors import DataError
from pcx.evaluation import prototype_metrics as metrics
from pcx.extraction.extractor import Extractor, build_extractor
from pcx.prototypes.matching import by_class
from pcx.prototypes.mixture import PrototypeMixture
from pcx.relevance.private import own_torch_state
from pcx.relevance.replay import Replay
from pcx.support.progress import progress_bar

CONCEPT_SCORES = (
    "epsilon", "input_x_gradient", "epsilon_plus_flat", "guided_backprop", "max_activation",
    "mean_activation",
)  # fmt: skip
_STEPS, _DRAWS, _KNOWN, _FOREIGN = 30, 7, 8, 5


class _Pass(NamedTuple):
    indices: np.ndarray
    labels: np.ndarray
    predictions: np.ndarray
    own: list[np.ndarray]  # for each layer, vectors that explain the label
    shared: list[np.ndarray]  # and those that explain the mean of all classes' logits


def prototype_quality(
    model: nn.Module,
    train: Any,
    test: Any,
    layers: Sequence[str] | None = None,
    *,
    composites: Sequence[str | Composite] = CONCEPT_SCORES,
    n_prototypes: int = 1,
    classes: Classes = None,
    train_samples: int = 2_000,
    test_samples: int = 300,
    label_leak: bool = False,
    device: str | torch.device | None = None,
    random_state: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """A row for each composite and layer, with the paper's five metrics. Higher is better.

    `train` and `test` are labelled data that can be indexed; random samples of them are used.
    `label_leak=True` computes coverage and outlier detection as published, from vectors that
    explain each sample's own label.
    """
    rng = np.random.default_rng(random_state)
    fitted_on, tested_on = (
        _sample(open_source(d, model), n, rng)
        for d, n in ((train, train_samples), (test, test_samples))
    )
    require_normalisation(fitted_on.normalisation, tested_on.normalisation)
    if (first := fitted_on.class_names) and (second := tested_on.class_names) and first != second:
        differing = sorted(set(first) ^ set(second))[:5]
        raise DataError(f"train and test must have the same classes, but differ in {differing}.")
    names: Sequence[str | None] = [layers] if isinstance(layers, str) else layers or [None]
    rows = []
    for composite in composites:
        extractor = build_extractor(
            model, fitted_on, names, composite=composite, classes=classes, device=device
        )
        known = _run(extractor, fitted_on, not label_leak, progress)
        if problem := label_problem(known.labels, known.predictions):
            raise DataError(problem)
        new = _run(extractor, tested_on, False, progress)
        correct = np.flatnonzero(known.labels == known.predictions)
        for place, layer in enumerate(extractor.layers):
            vectors = {
                c: known.own[place][correct[own]] for c, own in by_class(known.labels[correct])
            }
            mixtures = {
                c: metrics.fit_mixture(v, n_prototypes, random_state) for c, v in vectors.items()
            }
            stabilities = [
                metrics.stability(v, n_prototypes, random_state) for v in vectors.values()
            ]
            rows.append(
                {
                    "composite": extractor.engine.composite,
                    "layer": layer.name,
                    "faithfulness": _faithfulness(
                        extractor, place, tested_on, new, mixtures, progress
                    ),
                    "stability": pd.Series(stabilities).mean(),
                    "sparseness": metrics.sparseness(
                        np.vstack([m.means_ for m in mixtures.values()])
                    ),
                    **_pooled(known.shared[place], known.labels, random_state),
                }
            )
    return pd.DataFrame(rows)


def _sample(source: Any, count: int, rng: np.random.Generator) -> Indexed:
    if not isinstance(source, Indexed) or count < 1:
        raise DataError(
            "This needs at least one sample of data that can be indexed, such as a Dataset."
        )
    return source.sampled(count, rng)


def _run(extractor: Extractor, source: Indexed, with_shared: bool, progress: bool) -> _Pass:
    engine, layers, parts = extractor.engine, extractor.layers, []
    outputs = torch.tensor(extractor.classes.outputs, device=engine.device)
    for batch in progress_bar(
        f"Extracting {engine.composite}", progress, source.batches(engine.device)
    ):
        labels = label_array(batch)
        extractor.classes.require_known(labels, batch.indices)
        if (labels == NO_LABEL).any():
            raise DataError("These metrics need labels. Give one folder for each class.")
        with own_torch_state(engine.device):
            trace = engine.forward(batch.inputs, layers)
            own = shared = engine.concepts(trace, layers, outputs[torch.tensor(labels)])
            if with_shared:
                shared = engine.concepts(trace, layers, outputs.expand(len(labels), -1))
        predictions = trace.logits.detach()[:, outputs].argmax(1).cpu().numpy()
        parts.append(
            [batch.indices, labels, predictions, *(c.vectors.cpu().numpy() for c in own + shared)]
        )
    indices, labels, predictions, *vectors = map(np.concatenate, zip(*parts, strict=True))
    return _Pass(indices, labels, predictions, vectors[: len(layers)], vectors[len(layers) :])


def _faithfulness(
    extractor: Extractor,
    place: int,
    source: Indexed,
    new: _Pass,
    mixtures: dict[int, PrototypeMixture],
    progress: bool,
) -> float:
    """The mean fall of the logit as the prototype's concepts are removed, largest first."""
    engine, layer = extractor.engine, extractor.layers[place]
    rows = np.flatnonzero((new.labels == new.predictions) & np.isin(new.labels, list(mixtures)))
    if not len(rows):
        return np.nan
    counts = np.unique(np.linspace(0, layer.concepts, _STEPS).round().astype(int))
    falls, batches = [], source.batches_of(new.indices[rows], engine.device)
    for batch in progress_bar(f"Removing concepts of {layer.name}", progress, batches):
        own, ranks = new.indices.searchsorted(batch.indices), []
        for label, vector in zip(new.labels[own], new.own[place][own], strict=True):
            mixture = mixtures[label]
            mean = mixture.means_[mixture.measure(vector[None])[1].argmax()]
            ranks.append(np.argsort(np.argsort(-mean, kind="stable")))
        order, replay = (
            torch.tensor(np.array(ranks), device=engine.device),
            Replay(engine, batch.inputs, layer),
        )
        outputs = extractor.classes.output_array[new.labels[own]]
        curves = np.array(
            [replay.logits(order >= n).cpu().numpy()[range(len(own)), outputs] for n in counts]
        )
        falls.append(trapezoid(curves[0] - curves, counts / layer.concepts, axis=0))
    return float(pd.Series(np.concatenate(falls)).groupby(new.labels[rows]).mean().mean())


def _pooled(vectors: np.ndarray, labels: np.ndarray, seed: int) -> dict[str, float]:
    """Coverage and outlier detection, averaged over random draws of classes."""
    rng, present, results = np.random.default_rng(seed), np.flatnonzero(np.bincount(labels) > 1), []
    count = min(_KNOWN, max(2, len(present) - 1))
    for _ in range(_DRAWS * (len(present) > 1)):
        drawn = rng.permutation(present).tolist()
        known, foreign = drawn[:count], drawn[count : count + _FOREIGN]
        results.append(metrics.coverage_and_outliers(vectors, labels, known, foreign, seed))
    means = np.mean(results, 0) if results else [np.nan] * 2
    return dict(zip(("coverage", "outlier_detection"), means, strict=True))
