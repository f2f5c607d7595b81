"""How much a model relies on the artifact, before and after a correction."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pcx.data.batches import Batch
from pcx.data.sources import Indexed
from pcx.errors import DataError
from pcx.model.concept_model import ConceptModel
from pcx.relevance.private import own_torch_state
from pcx.relevance.upper import UpperNetwork, Watch
from pcx.revise.direction import Direction
from pcx.support.devices import host_array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEATMAPS = 100
_NO_EFFECT = 0.01  # logits for a whole artifact


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """How much each model relies on an artifact. `compare` makes it.

    Attributes
    ----------
    table : DataFrame
        A row for each model. All columns but `logit_effect` are in percent.

        - `effect`: how many more of the other classes' samples are predicted as the affected
          class with the artifact than without it. This is the test of reliance.
        - `effect_removed`: the share of the original model's effect that is gone.
        - `clean_accuracy`, `artifact_accuracy`: on the two test sets.
        - `tcav`: of the samples with the artifact, those in which a step along the direction
          raises the affected class's lead. No effect counts half, so 50 means none. It is
          blind to what the artifact does in any other direction.
        - `logit_effect`: by how much a whole artifact's step raises that lead, on average.
        - `artifact_relevance`: the share of that class's positive relevance inside the mask.
    """

    table: pd.DataFrame

    def __repr__(self) -> str:
        return self.table.round(1).to_string()

    def _repr_html_(self) -> str:
        return self.table.round(1).to_html()

    def plot(self) -> "Figure":
        """Draw each column of the table as a bar chart.

        Returns
        -------
        matplotlib Figure
        """
        from pcx.views.scores import plot_bars

        return plot_bars(self.table.rename(columns=lambda name: name.replace("_", " ")))


@torch.inference_mode(False)
def compare(
    direction: Direction,
    corrected: Any,
    clean: Any,
    marked: Any,
    mask: Any = None,
    progress: bool | None = None,
) -> Comparison:
    """Measure how much the original model and corrected ones rely on the artifact.

    Parameters
    ----------
    direction : Direction
        It brings the original model, and the settings for all models.
    corrected : nn.Module or dict of them
        The corrected model, or several by name.
    clean, marked : tuple, Dataset, DataLoader or path
        Labelled test data: without the artifact, and with it in every sample.
    mask : array of a heatmap's shape, optional
        Where the artifact is. With an axis of samples in front, for each sample of `marked`.
    progress : bool, optional
        Whether long work shows a progress bar. By default as for `direction`.

    Returns
    -------
    Comparison
    """
    original = ConceptModel.of(direction.concept_model, progress=progress)
    direction.require_weights(original)
    clean, marked = _open(original, clean), _open(original, marked)
    by_name = corrected if isinstance(corrected, Mapping) else {"corrected": corrected}
    rows = {}
    for name, given in {"original": original, **by_name}.items():
        model = original.with_module(ConceptModel.of(given).module)
        upper = model.above(clean.example(2))
        upper.before_hooks = True  # a correction at this layer belongs to what is measured
        with_it, effects = _effects(direction, model, upper, marked)
        without = _predictions(direction, model, upper, clean)
        signs = np.where(np.abs(effects) > _NO_EFFECT, np.sign(effects), 0)
        rows[name] = {
            "effect": 100 * (_pulled(direction, with_it) - _pulled(direction, without)),
            "clean_accuracy": 100 * np.equal(*without.T).mean(),
            "artifact_accuracy": 100 * np.equal(*with_it.T).mean(),
            "tcav": 50 + 50 * signs.mean(),
            "logit_effect": effects.mean(),
        }
        if mask is not None:
            rows[name]["artifact_relevance"] = 100 * _share_in_mask(direction, model, marked, mask)
    table = pd.DataFrame(rows).T.rename_axis("model")
    before = table["effect"].iloc[0]
    table.insert(
        1, "effect_removed", 100 * (1 - table["effect"] / before) if before > 0 else np.nan
    )
    return Comparison(table)


def _open(model: ConceptModel, data: Any) -> Indexed:
    source = model.open(data, labelled=True)
    if not isinstance(source, Indexed):
        raise DataError("The test data is read for each model, so pass a Dataset, not a stream.")
    return source


def _affected_label(direction: Direction) -> int:
    """The class that most samples with the artifact belong to."""
    return int(np.bincount(direction.labels[direction.given]).argmax())


def _affected_output(direction: Direction) -> int:
    return direction.extractor.classes.outputs[_affected_label(direction)]


def _outcomes(direction: Direction, batch: Batch, logits: Tensor) -> np.ndarray:
    """Each sample's label and prediction, as (samples, 2)."""
    extractor = direction.extractor
    predictions = logits[:, extractor.classes.outputs].argmax(1).cpu().numpy()
    return np.column_stack([extractor.labels(batch, required=True), predictions])


def _pulled(direction: Direction, outcomes: np.ndarray) -> float:
    """The share of other classes' samples that are predicted as the affected class."""
    labels, predictions = (outcomes == _affected_label(direction)).T
    return float(predictions[~labels].mean()) if not labels.all() else np.nan


def _predictions(
    direction: Direction, model: ConceptModel, upper: UpperNetwork, source: Indexed
) -> np.ndarray:
    device = direction.extractor.engine.device

    def classify(batch: Batch) -> np.ndarray:
        with own_torch_state(device), torch.no_grad():
            return _outcomes(direction, batch, upper.edited(batch.inputs, Tensor.detach))

    return np.concatenate([part for _, part in model.run(source, classify, "Classifying", device)])


def _effects(
    direction: Direction, model: ConceptModel, upper: UpperNetwork, source: Indexed
) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's label and prediction, and the direction's effect in each."""
    device, outputs = direction.extractor.engine.device, direction.extractor.classes.outputs
    affected = _affected_output(direction)

    def measure(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        watch = Watch()
        with own_torch_state(device):
            logits = upper.edited(batch.inputs, watch)
            lead = logits[:, affected] - logits[:, outputs].mean(1)
            (gradients,) = torch.autograd.grad(lead.sum(), watch.values)
            effects = direction.effects(gradients)
        return _outcomes(direction, batch, logits), effects.cpu().numpy()

    parts = [part for _, part in model.run(source, measure, "Comparing", device)]
    outcomes, effects = map(np.concatenate, zip(*parts, strict=True))
    return outcomes, effects


def _share_in_mask(direction: Direction, model: ConceptModel, source: Indexed, mask: Any) -> float:
    """The share of the affected class's positive relevance that lies in the mask."""
    affected = _affected_output(direction)

    def positive_relevance(batch: Batch) -> np.ndarray:
        with model.propagation(batch.inputs, []) as propagation:
            return propagation.heatmap(affected, {}).relu().cpu().numpy()

    mask = host_array(mask) > 0
    some = source.sampled(_HEATMAPS, np.random.default_rng(0))
    device = direction.extractor.engine.device
    inside, total = 0.0, 0.0
    for batch, heatmaps in model.run(some, positive_relevance, "Computing heatmaps", device):
        shape = heatmaps.shape[1:]
        if mask.shape not in (shape, (len(source.dataset), *shape)):
            raise DataError(
                f"mask needs the shape {shape}, once or for each sample, not {mask.shape}."
            )
        inside += (heatmaps * (mask if mask.shape == shape else mask[batch.indices])).sum()
        total += heatmaps.sum()
    return inside / total if total else 0.0
