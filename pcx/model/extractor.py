"""One batch in, its rows out."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from pcx.data.batches import Batch
from pcx.data.classes import ClassMap
from pcx.data.labels import CONTRADICTED, NO_LABEL, label_tensor
from pcx.data.table import Columns, depth_column, layer_group
from pcx.errors import DataError
from pcx.model.certainty import certainty_of_logits, certainty_of_scores
from pcx.model.depths import Depths, input_statistics, takes_tokens
from pcx.model.invalid import require_finite
from pcx.model.sketch import sketch
from pcx.model.targets import backward_passes, checked_targets
from pcx.model.tasks import Classification, Targets, Task
from pcx.relevance.engine import Engine
from pcx.relevance.layers import Layer
from pcx.relevance.network import Trace
from pcx.relevance.private import own_torch_state

Target = Literal["label", "prediction"]


@dataclass(frozen=True)
class Extractor:
    """Turns batches into the columns of a table. `ConceptModel` makes one for each pass."""

    engine: Engine
    layers: list[Layer]
    classes: ClassMap
    task: Task
    depths: Depths
    keep_outputs: bool = False  # all logits and the last features
    keep_peaks: bool = False  # each concept's strongest position, for crops
    label_problems: list[str] = field(default_factory=list)  # why some labels were left out

    def columns(self, batch: Batch, target: Target) -> Columns:
        """The rows of a batch. With `target` "label", a misclassified row is explained twice."""
        with own_torch_state(self.engine.device):
            taps = self.depths.taps(batch.inputs)
            trace = self.engine.forward(batch.inputs, self.layers, taps=taps)
            require_finite(batch.indices, trace.logits.detach().sum(1))
            logits, found = self._targets(trace, self._task_labels(batch, target))
            labels, explained, score = _explained_classes(found)
            values = self._relevance(trace, logits, found.sample, score, self.keep_peaks)
            wrong = explained != found.label
            if wrong.any():  # calibration must see these rows as `predict` would
                predicted = self._relevance(trace, logits, found.sample[wrong], found.score[wrong])
            else:
                predicted = {name: column[:0] for name, column in values.items()}
            for name, column in predicted.items():
                group, _, kind = name.rpartition("/")
                if kind != "relevance_peaks":
                    values[f"{group}/predicted_{kind}"] = column
            by_sample = self._activations(trace)
            if self.keep_outputs:
                by_sample |= self._outputs(trace, by_sample)
            by_sample |= self._summaries(batch, trace)
            values |= self._certainty(logits.detach(), found)
        values |= {name: column[found.sample] for name, column in by_sample.items()}
        values["samples/prediction"] = found.label
        values["samples/target"] = explained
        values["samples/logit"] = score
        values["samples/label"] = labels
        columns = {name: _as_array(column) for name, column in values.items()}
        columns["samples/index"] = batch.indices[found.sample.cpu().numpy()]
        if target == "prediction" and isinstance(self.task, Classification):
            columns["samples/label"] = self._labels_if_usable(batch)
        for layer in self.layers:
            totals = columns[f"{layer_group(layer.name)}/totals"]
            require_finite(columns["samples/index"], torch.from_numpy(totals))
        return columns

    def output_weights(self, trace: Trace, label: int | None) -> Tensor:
        """The weight of each logit in each sample's first score for a class, or for any."""
        labels = None
        if label is not None and isinstance(self.task, Classification):
            labels = torch.full((len(trace.logits),), label, device=self.engine.device)
        logits, found = self._targets(trace, labels)
        found = found.truth or found
        row_of_class(found.label.tolist(), label, self.classes)  # refuses a class that is absent
        rows = np.flatnonzero([label in (None, each) for each in found.label.tolist()])
        _, first = np.unique(found.sample.cpu().numpy()[rows], return_index=True)
        return torch.autograd.grad(found.score[rows[first].tolist()].sum(), logits)[0]

    def labels(self, batch: Batch, required: bool = False) -> np.ndarray:
        """Each sample's class number, or `NO_LABEL` unless labels are `required`."""
        labels = self.classes.numbers(batch)
        self.classes.require_known(labels, batch.indices)
        if required and (labels == NO_LABEL).any():
            raise DataError("This needs labels. Pass (inputs, labels), or a folder for each class.")
        return labels

    def _labels_if_usable(self, batch: Batch) -> np.ndarray:
        try:
            return self.classes.numbers(batch)
        except DataError as problem:
            self.label_problems.append(str(problem))
            return self.classes.numbers(batch._replace(labels=None))

    def _task_labels(self, batch: Batch, target: Target) -> Tensor | None:
        if target == "prediction" or batch.labels is None:
            return None
        if not isinstance(self.task, Classification):
            return label_tensor(batch, self.engine.device)
        return torch.tensor(self.labels(batch), device=self.engine.device)

    def _targets(self, trace: Trace, labels: Tensor | None) -> tuple[Tensor, Targets]:
        """The targets, in a small graph of their own that starts at the returned logits."""
        logits = trace.logits.detach().float().requires_grad_()
        outputs = logits[:, self.classes.output_array]
        return logits, checked_targets(self.task, outputs, labels, len(self.classes))

    def _relevance(
        self, trace: Trace, logits: Tensor, samples: Tensor, scores: Tensor, peaks: bool = False
    ) -> dict[str, Tensor]:
        columns: dict[str, Tensor] = {}
        for rows, weights in backward_passes(logits, samples, scores):
            by_layer = self.engine.concepts(trace, self.layers, weights)
            for layer, concepts in zip(self.layers, by_layer, strict=True):
                found = {
                    "vectors": concepts.vectors,
                    "totals": concepts.totals,
                    "norms": concepts.norms,
                }
                if peaks:
                    found["relevance_peaks"] = _peaks(concepts.maps)
                for kind, values in found.items():
                    name = f"{layer_group(layer.name)}/{kind}"
                    if name not in columns:
                        columns[name] = values.new_empty((len(samples), *values.shape[1:]))
                    columns[name][rows] = values[samples[rows]]
        return columns

    def _activations(self, trace: Trace) -> dict[str, Tensor]:
        columns = {}
        for layer in self.layers:
            group, maps = layer_group(layer.name), layer.codes(trace.recorded[layer.site].detach())
            columns[f"{group}/activations"] = maps.mean(2, dtype=torch.float32)
            if self.keep_peaks:
                columns[f"{group}/activation_peaks"] = _peaks(maps)
        return columns

    def _summaries(self, batch: Batch, trace: Trace) -> dict[str, Tensor]:
        depths = self.depths.read(batch.inputs, trace)
        are_tokens = takes_tokens(self.engine)
        statistics = input_statistics(batch.inputs, are_tokens).to(self.engine.device)
        columns = {depth_column(name): values for name, values in depths.items()}
        return columns | {
            "samples/statistics": statistics,
            "samples/sketch": sketch(self.engine, batch.inputs),
        }

    def _certainty(self, logits: Tensor, found: Targets) -> dict[str, Tensor]:
        of_classes = logits[:, self.classes.output_array]
        if isinstance(self.task, Classification):
            measures = certainty_of_logits(of_classes)
        else:
            measures = certainty_of_scores(found.score.detach())
        best, output = logits.max(1)
        measures["outside_output"] = torch.where(best > of_classes.amax(1), output, -1)[
            found.sample
        ]
        return {f"samples/{name}": values for name, values in measures.items()}

    def _outputs(self, trace: Trace, activations: dict[str, Tensor]) -> dict[str, Tensor]:
        features = activations[f"{layer_group(self.layers[-1].name)}/activations"]
        if trace.last_dense is not None and len(trace.last_dense[0]) == len(features):
            features = trace.last_dense[0]
        logits = trace.logits[:, self.classes.output_array]
        return {"outputs/logits": logits, "outputs/features": features}

    def head(self) -> Columns:
        """The last dense layer, cut to the data's classes, if outputs are kept."""
        if not self.keep_outputs or self.engine.last_dense is None:
            return {}
        weight, bias = self.engine.last_dense
        if bias is None:
            bias = torch.zeros(len(weight))
        if len(weight) == 1:
            weight, bias = torch.cat([-weight, weight]), torch.cat([-bias, bias])
        if len(weight) != self.engine.n_outputs:
            return {}
        outputs = self.classes.outputs
        return {"head/weight": _as_array(weight)[outputs], "head/bias": _as_array(bias)[outputs]}


def row_of_class(labels: list[int], label: int | None, classes: ClassMap) -> int:
    """Among the targets of one sample: that of a class, or by default the first."""
    if not labels:
        raise DataError("The task finds no target in this input, so there is nothing to explain.")
    if label is None:
        return 0
    if label not in labels:
        found = ", ".join(repr(classes.names[each]) for each in labels)
        raise DataError(
            f"The task finds no target of the class {classes.names[label]!r} in this input. "
            f"Ask for one of {found}."
        )
    return labels.index(label)


def _explained_classes(found: Targets) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's label, the class to explain (the label if there is one), and its score."""
    if found.truth is not None:
        is_known = found.truth.label != NO_LABEL
        explained = torch.where(is_known, found.truth.label, found.label)
        return found.truth.label, explained, torch.where(is_known, found.truth.score, found.score)
    if found.correct is not None:
        return torch.where(found.correct, found.label, CONTRADICTED), found.label, found.score
    return torch.full_like(found.label, NO_LABEL), found.label, found.score


def _as_array(values: Tensor) -> np.ndarray:
    values = values.detach()
    return (values.float() if values.is_floating_point() else values).cpu().numpy()


def _peaks(maps: Tensor) -> Tensor:
    """Each concept's strongest position. Pooling finds it many times faster than argmax."""
    _, places = nn.functional.adaptive_max_pool2d(maps.unsqueeze(2), 1, return_indices=True)
    return places.flatten(1).int()
