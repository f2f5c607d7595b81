"""One batch in, its rows of a store out."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from pcx.data.batches import NO_LABEL, Batch, label_array, map_tensors
from pcx.data.classes import Classes, ClassMap, map_classes
from pcx.data.sources import Source
from pcx.errors import DataError
from pcx.relevance.engine import Engine
from pcx.relevance.layers import Layer
from pcx.relevance.private import own_torch_state, weights_digest
from pcx.store.reader import layer_group
from pcx.store.writer import Columns

Target = Literal["label", "prediction"]


class Extractor:
    """Turns batches into the columns of a store."""

    again: Callable[[], "Extractor"]  # builds its like in another process

    def __init__(
        self,
        engine: Engine,
        layers: Sequence[str | None],
        classes: ClassMap,
        weights: str,
        concept_axis: int | Mapping[str, int] | None = None,
        concept: Any = None,
        keep_outputs: bool = False,
    ) -> None:
        self.engine, self.classes, self.weights = engine, classes, weights
        self.keep_outputs = keep_outputs  # all logits and the last features, for other detectors
        found = engine.select(layers, concept_axis, concept)
        self.aliases = {name: x.name for name, x in zip(layers, found, strict=True) if name}
        self.layers: list[Layer] = list({layer.name: layer for layer in found}.values())
        self._outputs = torch.tensor(classes.outputs, device=engine.device)
        self._largest_batch = sys.maxsize

    def predicted(self, batch: Batch, label: int | None = None) -> tuple[np.ndarray, ...]:
        """Predicted labels, and the first layer's vectors and totals for them or for `label`."""
        return tuple(self._within_memory(partial(self._predicted, label=label), batch).values())

    def columns(self, batch: Batch, target: Target) -> Columns:
        return self._within_memory(partial(self._columns, target=target), batch)

    def _within_memory(self, work: Callable[[Batch], Columns], batch: Batch) -> Columns:
        """After the device has run out of memory, all batches are done in smaller pieces."""
        count = len(batch.indices)
        while True:
            size = min(count, self._largest_batch)
            try:
                if size == count:
                    return work(batch)
                parts = [work(batch.rows(slice(i, i + size))) for i in range(0, count, size)]
                return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            except torch.OutOfMemoryError as error:
                if size == 1:
                    raise DataError(
                        "The device has too little memory for one sample. Use smaller inputs, a "
                        "later layer, precision='bfloat16' or device='cpu'."
                    ) from error
                self._largest_batch = size // 2
            torch.cuda.empty_cache()

    def _predicted(self, batch: Batch, label: int | None) -> Columns:
        with own_torch_state(self.engine.device):
            trace = self.engine.forward(batch.inputs, self.layers)
            labels = trace.logits.detach()[:, self._outputs].argmax(1)
            targets = labels if label is None else torch.full_like(labels, label)
            vectors, totals, _ = self.engine.concepts(trace, self.layers, self._outputs[targets])[0]
        _require_finite(batch, totals + trace.logits.detach().sum(1))
        found = {"labels": labels, "vectors": vectors, "totals": totals}
        return {name: values.cpu().numpy() for name, values in found.items()}

    def _columns(self, batch: Batch, target: Target) -> Columns:
        if target == "label":
            labels = label_array(batch)
            self.classes.require_known(labels, batch.indices)
        else:
            labels = _labels_if_usable(batch)
        engine, columns = self.engine, {}
        with own_torch_state(engine.device):
            trace = engine.forward(batch.inputs, self.layers)
            logits = trace.logits.detach().float()[:, self._outputs]
            targets = predictions = logits.argmax(1)
            if target == "label":
                given = torch.tensor(labels, device=engine.device)
                targets = torch.where(given == NO_LABEL, predictions, given)
            explained = predicted = engine.concepts(trace, self.layers, self._outputs[targets])
            wrong = targets != predictions
            if wrong.any():  # calibration must see these as `predict` would
                predicted = engine.concepts(trace, self.layers, self._outputs[predictions])
            for layer, own, other in zip(self.layers, explained, predicted, strict=True):
                _require_finite(batch, own.totals + other.totals + logits.sum(1))
                activations = layer.flat(trace.recorded[layer.site].detach())
                values = {
                    "vectors": own.vectors,
                    "totals": own.totals,
                    "activations": activations.mean(2, dtype=torch.float32),
                    "relevance_peaks": _peaks(own.maps),
                    "activation_peaks": _peaks(activations),
                    "predicted_vectors": other.vectors[wrong],
                    "predicted_totals": other.totals[wrong],
                }
                columns.update({f"{layer_group(layer.name)}/{k}": v for k, v in values.items()})
        columns["samples/prediction"], columns["samples/target"] = predictions, targets
        columns["samples/logit"] = logits.gather(1, targets[:, None])[:, 0]
        if self.keep_outputs:
            features = values["activations"] if trace.last_dense is None else trace.last_dense[0]
            columns["outputs/logits"], columns["outputs/features"] = logits, features
        arrays = {k: (v.float() if v.is_floating_point() else v).cpu() for k, v in columns.items()}
        known = {"samples/index": batch.indices, "samples/label": labels}
        return known | {name: values.numpy() for name, values in arrays.items()}


def build_extractor(
    model: nn.Module,
    source: Source,
    layers: Sequence[str | None],
    *,
    classes: Classes = None,
    class_names: Sequence[str] | None = None,
    labelled: bool = True,
    concept_axis: int | Mapping[str, int] | None = None,
    concept: Any = None,
    keep_outputs: bool = False,
    **engine_options: Any,
) -> Extractor:
    engine = Engine(model, source.example(), **engine_options)
    class_map = map_classes(
        classes, source.class_names, engine.n_outputs, labelled=labelled, names=class_names,
        output_names=getattr(model, "class_names", None),
    )  # fmt: skip
    weights = weights_digest(model)
    settings = layers, class_map, weights, concept_axis, concept, keep_outputs
    extractor = Extractor(engine, *settings)
    example = map_tensors(source.example(), torch.clone)  # a view would carry all samples along
    options = engine_options | {"device": engine.device.type}
    extractor.again = partial(_rebuilt, model, example, options, settings)
    return extractor


def _rebuilt(model: nn.Module, example: Any, options: dict[str, Any], settings: Any) -> Extractor:
    return Extractor(Engine(model, example, **options), *settings)


def _peaks(maps: torch.Tensor) -> torch.Tensor:
    """Each concept's strongest position. Pooling finds it many times faster than argmax."""
    _, places = nn.functional.adaptive_max_pool2d(maps.unsqueeze(2), 1, return_indices=True)
    return places.flatten(1).int()


def _labels_if_usable(batch: Batch) -> np.ndarray:
    try:
        return label_array(batch)
    except DataError:
        return label_array(batch._replace(labels=None))


def _require_finite(batch: Batch, values: torch.Tensor) -> None:
    if not (finite := values.isfinite()).all():
        raise DataError(
            f"Sample {batch.indices[int(finite.int().argmin())]} gives NaN or infinite values. "
            "Check that input and the model's weights."
        )
