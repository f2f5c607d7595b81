"""Training samples without an artifact, and a way to give it to them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcx.artifacts.context import context_paste
from pcx.artifacts.effects import as_if_new
from pcx.artifacts.imitation import DONORS, Contrast, Imitation
from pcx.artifacts.observer import Change, Observer
from pcx.artifacts.patterns import Detector, responses
from pcx.data.batches import Inputs, main_input, map_tensors
from pcx.data.sources import Indexed
from pcx.errors import CorrectionError, DataError
from pcx.model.concept_model import ConceptModel
from pcx.model.tasks import Regression
from pcx.revise.direction import as_mask, on_channels
from pcx.revise.outcomes import Outcomes, outcomes_of, require_correctable

_MOST_SAMPLES, _ONE_HELD_OUT_IN = 1500, 3
_FEWEST = 3
_ARTIFACTS = ("shortcut", "unused artifact", "distinct group", "context")  # kinds of finding
_GIVE_A_FUNCTION = "Give artifact=, a function that adds it to a batch of inputs."


class Pairs:
    """The material of a correction. Samples are named by their data set indices.

    Attributes
    ----------
    fitting, held_out : ndarray
        Samples without the artifact, to learn from and to check on.
    marked : ndarray
        Samples that are known to have it.
    to_learn, to_check : Change
        Each adds it. Where it is pasted, they share no donor.
    outcomes : Outcomes
        What the task's outputs and labels mean.
    """

    def __init__(
        self,
        model: ConceptModel,
        layer: str | None,
        data: Any,
        samples: Any,
        artifact: Callable[[Any], Any] | None,
        run: Any,
        seed: int,
    ) -> None:
        require_correctable(model)
        source = model.open_training(data)
        if not isinstance(source, Indexed):
            raise DataError("This needs data that can be read by index: a Dataset or its loader.")
        self.observer = Observer(on_channels(model, source), source)
        self.layer, self.rng = layer, np.random.default_rng(seed)
        self.marked = self._named(samples, artifact)
        others = self.rng.permutation(np.setdiff1d(source.indices, self.marked))
        clean = others[:_MOST_SAMPLES]
        self._labels: dict[int, int] = {}
        function = (
            None if artifact is None else _checked_function(artifact, source.load(clean[:1]).inputs)
        )
        self.outcomes = Outcomes()
        if self.observer.has_margins:
            self._affected = self._affected_class(samples, function, clean[:200])
            self.outcomes = outcomes_of(self.observer, self._affected)
        self.to_learn, self.to_check = (
            (function, function) if function else self._imitations(samples, run, clean, others)
        )
        if not isinstance(self.to_learn, Imitation):
            clean = self._without_it(clean)
        by_label = clean[np.argsort(self.labels(clean), kind="stable")]
        is_held_out = np.arange(len(clean)) % _ONE_HELD_OUT_IN == 0
        self.held_out, self.fitting = map(
            self.rng.permutation, (by_label[is_held_out], by_label[~is_held_out])
        )
        if len(self.held_out) < 3 * _FEWEST:
            raise CorrectionError("Too few samples lack the artifact to check a correction on.")
        some = self.fitting[:200]
        logits = self.observer.outputs(some).logits
        is_binary = self.observer.has_margins
        predicted = (logits[:, self._affected] > 0 if is_binary else logits.argmax(1)).numpy()
        self.renewal = as_if_new(self.observer, float(np.mean(predicted == self.labels(some))))

    def _named(self, samples: Any, artifact: Any) -> np.ndarray:
        source = self.observer.source
        if samples is None and artifact is not None:
            return source.indices[:0]
        kind = getattr(samples, "kind", None)
        if isinstance(kind, str) and kind not in _ARTIFACTS and artifact is None:
            raise DataError(
                f"A finding of the kind {kind!r} has no artifact to remove. Mend the data "
                "and train again; sample_table() lists the samples."
            )
        return self.rng.permutation(source.indices[as_mask(samples, source)])

    def _affected_class(self, samples: Any, function: Change | None, clean: np.ndarray) -> int:
        """Of several labels or ranges, the one that the artifact speaks for."""
        outputs, task = self.observer.outputs, self.observer.extractor.task
        usual = outputs(clean).logits
        if function is not None:
            rises = (outputs(clean, function).logits - usual).mean(0) / usual.std(0).clamp_min(
                1e-12
            )
        elif isinstance(label := getattr(samples, "label", None), int | np.integer):
            if label >= usual.shape[1]:
                raise DataError("That finding is of samples without a label. Choose another.")
            return int(label)
        else:
            marked = outputs(self.marked[:200]).logits
            rises = (marked > 0).float().mean(0) - (usual > 0).float().mean(0)
        label = int(rises.argmax())
        if isinstance(task, Regression):  # the outermost range names its side
            return label // task.ranges * task.ranges + (task.ranges - 1) * int(
                task.sides[label] > 0
            )
        return label

    def labels(self, indices: np.ndarray) -> np.ndarray:
        """The samples' labels, or without any their predictions."""
        unknown = np.array([x for x in indices.tolist() if x not in self._labels], int)
        if len(unknown):
            found = self.outcomes.labels(self.outcomes.truth(self.observer, unknown))
            self._labels |= dict(zip(unknown.tolist(), found.tolist(), strict=True))
        return np.array([self._labels[index] for index in indices.tolist()], int)

    def _imitations(
        self, samples: Any, run: Any, clean: np.ndarray, others: np.ndarray
    ) -> tuple[Change, Change]:
        observer = self.observer
        if observer.are_tokens:
            raise CorrectionError(f"pcx cannot imitate an artifact in text. {_GIVE_A_FUNCTION}")
        if run is not None and str(getattr(samples, "kind", None)) == "context":
            label, factor = int(samples.label), int(samples.factor)
            return context_paste(observer, run.store_, run.fit_, label, factor)[1].split()
        alike = self._of_the_same_classes(others)
        if min(len(self.marked), len(alike)) < _FEWEST:
            raise CorrectionError(
                f"To imitate an artifact, {_FEWEST} samples must have it and {_FEWEST} of their "
                f"class must lack it. {_GIVE_A_FUNCTION}"
            )
        imitation = Contrast(
            observer, self.marked, alike, clean[~np.isin(clean, alike)]
        ).imitation()
        if imitation is None:
            raise CorrectionError(
                "Neither pasting a part of these samples nor filtering makes others look like "
                f"them, so what they share cannot be tested. {_GIVE_A_FUNCTION}"
            )
        return imitation.split()

    def _of_the_same_classes(self, others: np.ndarray) -> np.ndarray:
        """Unmarked samples of the marked ones' classes. No more labels are read than it takes."""
        classes, found = self.labels(self.marked[:DONORS]), others[:0]
        for start in range(0, len(others), _MOST_SAMPLES):
            some = others[start : start + _MOST_SAMPLES]
            found = np.r_[found, some[np.isin(self.labels(some), classes)]]
            if len(found) >= DONORS:
                break
        return found

    def _without_it(self, indices: np.ndarray) -> np.ndarray:
        """Leave out samples that have the artifact already, and would teach its effect."""
        observer, some = self.observer, indices[:100]
        if observer.are_tokens or len(some) < 3 * _FEWEST:
            return indices
        marked, usual = observer.views(some, self.to_learn), observer.views(some)
        detectors = {name: Detector.between(view, usual[name]) for name, view in marked.items()}
        name = max(detectors, key=lambda name: detectors[name].separation)
        detector, parts = detectors[name], np.array_split(indices, -(-len(indices) // 200))
        white = (detector.whiten(observer.views(part)[name]) for part in parts)
        scores = np.concatenate([responses(x, detector.direction).max(1) for x in white])
        with_it = np.quantile(detector.maps.max(1)[detector.members], 0.2)
        has_it = scores > (np.median(scores) + with_it) / 2
        return indices[~has_it] if has_it.mean() < 0.5 else indices


def _checked_function(artifact: Callable[[Any], Any], example: Inputs) -> Change:
    if not callable(artifact):
        raise DataError(f"artifact= takes a function of a batch of inputs, not {artifact!r:.60}.")

    def change(inputs: Inputs, rng: np.random.Generator) -> Inputs:
        given = map_tensors(inputs, lambda x: x.to("cpu", copy=True))  # it may work in place
        result = artifact(given)
        result = torch.from_numpy(result) if isinstance(result, np.ndarray) else result
        is_alike = (
            isinstance(result, Tensor) if isinstance(inputs, Tensor) else hasattr(result, "keys")
        )
        shape = main_input(inputs).shape
        if (
            not is_alike
            or main_input(result).shape[:1] != shape[:1]
            or main_input(result).ndim != len(shape)
        ):
            raise DataError(
                f"artifact= must return the batch that it is given, here of shape {tuple(shape)}, "
                "with the artifact added to each sample."
            )
        return result

    change(example, np.random.default_rng(0))
    return change
