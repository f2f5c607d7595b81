"""`extract`: the concept vectors of a whole data set."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from zennit.core import Composite

from pcx.data.classes import Classes
from pcx.extraction.filling import Extraction
from pcx.model.concept_model import ConceptModel
from pcx.model.extractor import Target
from pcx.store.reader import RelevanceStore
from pcx.support.cluster import open_pool


def extract(
    model: Any,
    data: Any,
    layers: str | Sequence[str] | None = None,
    *,
    path: str | Path | None = None,
    composite: str | Composite | None = None,
    target: Target = "label",
    classes: Classes = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    concept_axis: int | Mapping[str, int] | None = None,
    concept: Any = None,
    output: int | str | None = None,
    keep_outputs: bool = False,
    overwrite: bool = False,
    backend: str = "local",
    address: str | None = None,
    progress: bool | None = None,
) -> RelevanceStore:
    """Compute the concept vectors of every sample, at all layers in one pass.

    Parameters
    ----------
    model : nn.Module, ConceptModel or fitted PCX
    data : tensor, tuple, Dataset, DataLoader or path
        Anything that `PCX.fit` takes.
    layers, composite, classes, device, precision, concept_axis, concept, output, progress
        As for `ConceptModel`. By default those of `model`.
    path : str or Path, optional
        The file to write; by default a temporary one. An interrupted call resumes from it, and a
        finished store is reused, provided that model, settings and data are the same.
    target : {"label", "prediction"}, default "label"
        The class to explain. Samples without a label explain their prediction.
    keep_outputs : bool, default False
        Whether to store all logits and the last features too, as scores such as "MSP" need.
    overwrite, backend, address
        As for `PCX`.

    Returns
    -------
    RelevanceStore

    Examples
    --------
    >>> from torch import nn
    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    >>> extract(model, torch.rand(10, 4)).vectors().shape
    (10, 8)
    """
    concept_model = ConceptModel.of(
        model,
        layers=layers,
        composite=composite,
        classes=classes,
        device=device,
        precision=precision,
        concept_axis=concept_axis,
        concept=concept,
        output=output,
        progress=progress,
    )
    source = concept_model.open_training(data, labelled=target == "label")
    extraction = Extraction(concept_model, source, target, keep_outputs)
    # Named classes that cannot be the outputs are an error; bare numbers may be chosen targets.
    folders = source.class_names or []
    strict = bool(folders) and len(folders) != len(extraction.extractor.classes)
    with open_pool(backend, address) as pool:
        return extraction.fill(path, overwrite=overwrite, strict=strict, pool=pool)
