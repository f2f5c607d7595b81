"""One batch in, its rows out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from pcx.data.batches import Batch
from pcx.data.classes import ClassMap
from pcx.data.labels import CONTRADICTED, NO_LABEL, label_tensor
from pcx.data.rows import LAST_DEPTH
from pcx.data.table import Columns, depth_column, layer_group
from pcx.errors import DataError
from pcx.model.certainty import certainty_of_logits, certainty_of_scores
from pcx.model.depths import Depths, input_statistics, summary_of, takes_tokens
from pcx.model.focus import Focus
from pcx.model.invalid import require_finite
from pcx.model.regions import packed
from pcx.model.sketch import sketch
from pcx.model.targets import backward_passes, checked_targets, outputs_for
from pcx.model.tasks import Classification, Regression, Targets, Task
from pcx.relevance.engine import ConceptScores, Engine, normalise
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
    baselines: Mapping[str, np.ndarray] | None = None  # by layer, the relevance at a reference
    keep_outputs: bool = False  # all logits and the last features
    keep_peaks: bool = False  # each concept's strongest position, for crops
    # If given, predictions are compared with any labels, and this says why some were left out.
    label_problems: list[str] | None = None

    def columns(self, batch: Batch, target: Target) -> Columns:
        """The rows of a batch. With `target` "label", a misclassified row is explained twice."""
        with own_torch_state(self.engine.device):
            taps = self.depths.taps(batch.inputs)
            trace = self.engine.forward(batch.inputs, self.layers, taps=taps)
            require_finite(batch.indices, trace.logits.detach().sum(1))
            scores, found = self._judged_targets(trace, batch, target)
            labels, explained, score = _explained_classes(found, target)
            values = self._relevance(trace, scores, found.sample, score, self.keep_peaks)
            wrong = explained != found.label
            if wrong.any():  # calibration must see these rows as `predict` would
                predicted = self._relevance(trace, scores, found.sample[wrong], found.score[wrong])
            else:
                predicted = {name: column[:0] for name, column in values.items()}
            for name, column in predicted.items():
                group, _, kind = name.rpartition("/")
                if kind == "activations":
                    values[name][wrong] = column
                elif kind != "relevance_peaks":
                    values[f"{group}/predicted_{kind}"] = column
            by_sample = self._activations(trace) | self._summaries(batch, trace)
            values = {name: column[found.sample] for name, column in by_sample.items()} | values
            if self.engine.kind == "boxes" and found.box is not None:
                own = self.depths.read_boxes(trace, found.sample, found.box)
                values |= {depth_column(name): summaries for name, summaries in own.items()}
            if self.engine.kind != "flat":
                values[depth_column(LAST_DEPTH)] = summary_of(self._features(values))
            if self.keep_outputs:
                values |= self._outputs(trace, found, values)
            values |= self._certainty(trace.logits.detach().float(), found) | _details(found)
        values["samples/prediction"] = found.label
        values["samples/target"] = explained
        values["samples/logit"] = score
        values["samples/label"] = labels
        columns = {name: _as_array(column) for name, column in values.items()}
        columns["samples/index"] = batch.indices[found.sample.cpu().numpy()]
        if found.mask is not None:
            columns["samples/mask"] = packed(found.mask)
        if target == "prediction" and isinstance(self.task, Classification):
            columns["samples/label"] = self._labels_if_usable(batch)
        for layer in self.layers:
            totals = columns[f"{layer_group(layer.name)}/totals"]
            require_finite(columns["samples/index"], torch.from_numpy(totals))
        return columns

    def output_weights(self, trace: Trace, focus: Focus) -> Tensor:
        """The weight of each of the model's scores in one target of a batch of one."""
        ((_, weights),) = self.passes(trace, [0], [focus], strict=True)
        return weights

    def passes(
        self, trace: Trace, samples: Sequence[int], foci: Sequence[Focus], strict: bool = False
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each backward pass, the `foci` that it serves and the weight of each score.

        `samples` is ascending. A target that the model does not find gets no weight.
        """
        scores, found = self._targets(trace, None)
        labels, boxes = found.label.cpu().numpy(), _optional_array(found.box)
        found_samples, chosen = found.sample.cpu().numpy(), []
        for sample, focus in zip(samples, foci, strict=True):
            rows = np.flatnonzero(found_samples == sample)
            own = labels[rows], None if boxes is None else boxes[rows]
            if focus.label is not None and isinstance(self.task, Classification | Regression):
                chosen.append(self._class_score(scores[sample], focus.label))
                continue
            place = focus.require_among(*own, self.classes) if strict else focus.among(*own)
            chosen.append(0 * scores[sample].sum() if place is None else found.score[rows[place]])
        return backward_passes(scores, torch.tensor(samples), torch.stack(chosen))

    def _class_score(self, scores: Tensor, label: int) -> Tensor:
        """Of any class, whether or not it is predicted."""
        if isinstance(self.task, Regression):
            return self.task.sides[label] * scores[self.classes.outputs[label // self.task.ranges]]
        return scores[self.classes.outputs[label]]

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
            if self.label_problems is not None:
                self.label_problems.append(str(problem))
            return self.classes.numbers(batch._replace(labels=None))

    def _judged_targets(self, trace: Trace, batch: Batch, target: Target) -> tuple[Tensor, Targets]:
        device, has_labels = self.engine.device, batch.labels is not None
        if isinstance(self.task, Classification):
            is_asked = has_labels and target == "label"
            labels = torch.tensor(self.labels(batch), device=device) if is_asked else None
            return self._targets(trace, labels)
        if has_labels and target == "label":
            return self._targets(trace, label_tensor(batch, device))
        if has_labels and self.label_problems is not None:
            try:
                return self._targets(trace, label_tensor(batch, device))
            except DataError as problem:
                self.label_problems.append(str(problem))
        return self._targets(trace, None)

    def _targets(self, trace: Trace, labels: Tensor | None) -> tuple[Tensor, Targets]:
        """The targets, in a small graph of their own that starts at the returned scores."""
        scores = trace.scores.detach().float().requires_grad_()
        outputs = outputs_for(self.task, trace, scores, self.classes.output_array)
        return scores, checked_targets(self.task, outputs, labels, len(self.classes))

    def _relevance(
        self, trace: Trace, scores: Tensor, samples: Tensor, targets: Tensor, peaks: bool = False
    ) -> dict[str, Tensor]:
        columns: dict[str, Tensor] = {}
        for rows, weights in backward_passes(scores, samples, targets):
            by_layer = self.engine.concepts(trace, self.layers, weights)
            for layer, concepts in zip(self.layers, by_layer, strict=True):
                found = self._vectors(layer, concepts, weights)
                if peaks:
                    found["relevance_peaks"] = _peaks(concepts.maps)
                if concepts.attention is not None:  # a box has the features that it is read from
                    codes = layer.codes(trace.recorded[layer.site].detach()).float()
                    shares = normalise(concepts.attention.float())
                    found["activations"] = torch.einsum("scp,sp->sc", codes, shares)
                for kind, values in found.items():
                    name = f"{layer_group(layer.name)}/{kind}"
                    if name not in columns:
                        columns[name] = values.new_empty((len(samples), *values.shape[1:]))
                    columns[name][rows] = values[samples[rows]]
        return columns

    def _vectors(self, layer: Layer, concepts: ConceptScores, weights: Tensor) -> dict[str, Tensor]:
        if self.baselines is None or not self.engine.network.rules.is_lrp:
            return {"vectors": concepts.vectors, "totals": concepts.totals, "norms": concepts.norms}
        usual = weights[:, self.classes.output_array] @ weights.new_tensor(
            self.baselines[layer.name]
        )
        sums = concepts.vectors * concepts.norms[:, None] - usual
        return {"vectors": normalise(sums), "totals": sums.sum(1), "norms": sums.abs().sum(1)}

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
        if isinstance(self.task, Classification):
            of_classes = logits[:, self.classes.output_array]
            best, output = logits.max(1)
            outside = torch.where(best > of_classes.amax(1), output, -1)
            measures = certainty_of_logits(of_classes)
        else:
            outside = torch.full_like(found.label, -1)
            log_odds = found.score if found.log_odds is None else found.log_odds
            measures = certainty_of_scores(log_odds.detach())
        return {
            f"samples/{name}": x for name, x in (measures | {"outside_output": outside}).items()
        }

    def _features(self, values: dict[str, Tensor]) -> Tensor:
        return torch.cat([values[f"{layer_group(x.name)}/activations"] for x in self.layers], 1)

    def _outputs(
        self, trace: Trace, found: Targets, values: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        features = values[f"{layer_group(self.layers[-1].name)}/activations"]
        if self.engine.kind != "flat":  # the logits are those of the whole image, not of a row
            return {"outputs/features": self._features(values)}
        if trace.last_dense is not None and len(trace.last_dense[0]) == len(trace.logits):
            features = trace.last_dense[0][found.sample]
        logits = trace.logits[:, self.classes.output_array]
        return {"outputs/logits": logits[found.sample], "outputs/features": features}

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


def _explained_classes(found: Targets, target: Target) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's label, the class to explain (if asked, any label's), and its score."""
    if found.truth is not None:
        is_known = (found.truth.label > NO_LABEL) & (target == "label")
        explained = torch.where(is_known, found.truth.label, found.label)
        return found.truth.label, explained, torch.where(is_known, found.truth.score, found.score)
    if found.correct is not None:
        return torch.where(found.correct, found.label, CONTRADICTED), found.label, found.score
    return torch.full_like(found.label, NO_LABEL), found.label, found.score


def _details(found: Targets) -> dict[str, Tensor]:
    """What only some tasks say of their rows."""
    details = {"cues": found.cues, "value": found.value, "box": found.box}
    return {f"samples/{name}": values for name, values in details.items() if values is not None}


def _optional_array(values: Tensor | None) -> np.ndarray | None:
    return None if values is None else _as_array(values)


def _as_array(values: Tensor) -> np.ndarray:
    values = values.detach()
    return (values.float() if values.is_floating_point() else values).cpu().numpy()


def _peaks(maps: Tensor) -> Tensor:
    """Each concept's strongest position. Pooling finds it many times faster than argmax."""
    _, places = nn.functional.adaptive_max_pool2d(maps.unsqueeze(2), 1, return_indices=True)
    return places.flatten(1).int()
