"""Before and after: does a model still rely on the artifact?"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from pcx.data.batches import NO_LABEL, label_array
from pcx.data.classes import require_same_numbering
from pcx.data.opening import open_source
from pcx.data.preprocessing import require_normalisation
from pcx.data.sources import Source
from pcx.errors import DataError
from pcx.model.crp import CRP
from pcx.relevance.private import own_torch_state, private_copy
from pcx.relevance.upper import UpperNetwork
from pcx.revise.direction import Direction
from pcx.support.progress import progress_bar

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEATMAPS = 100
_NO_EFFECT = 0.01  # logits for a whole artifact


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """`table` has a row for each model, in percent but for `logit_effect`.

    clean_accuracy, artifact_accuracy : on the two sets
    tcav : of the samples with the artifact, those in which a step along the direction raises the
        affected class's lead. No effect counts half, so 50 means no reliance.
    logit_effect : by how much a whole artifact's step raises that lead, on average
    artifact_relevance : the share of the positive relevance for that class that lies in the mask
    """

    table: pd.DataFrame

    def __repr__(self) -> str:
        return self.table.round(1).to_string()

    def _repr_html_(self) -> str:
        return self.table.round(1).to_html()

    def plot(self) -> "Figure":
        from pcx.views.scores import plot_bars

        return plot_bars(self.table.rename(columns=lambda name: name.replace("_", " ")))


@torch.inference_mode(False)
def compare(
    direction: Direction,
    corrected: nn.Module | Mapping[str, nn.Module],
    clean: Any,
    marked: Any,
    mask: Any = None,
    progress: bool = True,
) -> Comparison:
    """The direction's own model beside one or more corrected ones, on labelled test data.

    Every sample of `marked` carries the artifact. `mask` says where, for all or for each of them.
    """
    models = {"corrected": corrected} if isinstance(corrected, nn.Module) else dict(corrected)
    rows = {}
    for name, model in {"original": direction.model, **models}.items():
        sources = [
            open_source(data, model, direction.source.file_transform) for data in (clean, marked)
        ]
        if any(source.size is None for source in sources):
            raise DataError("The test data is read for each model, so it cannot be a stream.")
        for source in sources:
            require_normalisation(direction.source.normalisation, source.normalisation)
            require_same_numbering(direction.source.class_names, source.class_names)
        (correct, _), (despite, effects) = (_read(direction, model, s, progress) for s in sources)
        rows[name] = {
            "clean_accuracy": 100 * correct.mean(),
            "artifact_accuracy": 100 * despite.mean(),
            "tcav": 50 + 50 * (np.sign(effects) * (np.abs(effects) > _NO_EFFECT)).mean(),
            "logit_effect": effects.mean(),
        }
        if mask is not None:
            rows[name]["artifact_relevance"] = 100 * _relevance_in(
                direction, model, sources[1], mask
            )
    return Comparison(pd.DataFrame(rows).T.rename_axis("model"))


def _affected(direction: Direction) -> int:
    return int(np.bincount(direction.labels[direction.given]).argmax())


def _read(
    direction: Direction, model: nn.Module, source: Source, progress: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Which samples are classified correctly, and the direction's effect in each."""
    engine, classes = direction.extractor.engine, direction.extractor.classes
    upper = UpperNetwork(
        private_copy(model, engine.device), engine, direction.layer, source.example(2)
    )
    upper.before_own_hooks = True  # a correction at this layer belongs to what is measured
    parts, seen = [], [torch.empty(0)]

    def watched(values: torch.Tensor) -> torch.Tensor:
        seen[0] = values.detach().requires_grad_()
        return seen[0]

    with own_torch_state(engine.device):
        for batch in progress_bar("Comparing", progress, source.batches(engine.device)):
            classes.require_known(labels := label_array(batch), batch.indices)
            if (labels == NO_LABEL).any():
                raise DataError(
                    "The test data needs labels. Pass (inputs, labels) or class folders."
                )
            logits = upper.edited(batch.inputs, watched)[:, classes.outputs]
            lead = logits[:, _affected(direction)] - logits.mean(1)
            (slopes,) = torch.autograd.grad(lead.sum(), seen[0])
            effects = direction.effects(slopes)
            parts.append((logits.argmax(1).cpu().numpy() == labels, effects.cpu().numpy()))
    correct, rises = map(np.concatenate, zip(*parts, strict=True))
    return correct, rises


def _relevance_in(direction: Direction, model: nn.Module, source: Any, mask: Any) -> float:
    crp = CRP(model, device=direction.extractor.engine.device)
    condition = {"y": [direction.extractor.classes.outputs[_affected(direction)]]}
    masks, inside, total = np.asarray(mask) > 0, 0.0, 0.0
    for index in source.sampled(_HEATMAPS, np.random.default_rng(0)).indices:
        heat = crp.heatmaps(source.load([index]).inputs, condition)[0].clip(0)
        if masks.shape not in (heat.shape, (len(source.dataset), *heat.shape)):
            raise DataError(
                f"mask needs the shape {heat.shape}, once or for each sample, not {masks.shape}."
            )
        inside += heat[masks if masks.shape == heat.shape else masks[index]].sum()
        total += heat.sum()
    return inside / total if total else 0.0
