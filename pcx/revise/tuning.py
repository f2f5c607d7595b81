"""The corrections that train the layers above the direction: A-ClArC and RR-ClArC."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pcx.relevance.private import own_torch_state
from pcx.relevance.shift import shifted
from pcx.relevance.upper import Edit, Watch
from pcx.revise.derivatives import naming_missing_derivatives, twice_differentiable
from pcx.revise.direction import Direction
from pcx.revise.training import Schedule, trained, weights_above

_BATCH = 64


class FineTuning:
    """Trains what lies above the layer. What lies below has run already, if its values fit.

    With a `penalty` this is RR-ClArC, and without one A-ClArC.
    """

    def __init__(self, direction: Direction, penalty: float | None, seed: int) -> None:
        self.direction = direction
        self.penalty = penalty
        self.engine = direction.extractor.engine
        self.example = direction.source.example(2)
        self.upper = direction.concept_model.above(self.example)
        vector = torch.from_numpy(direction.vector)
        self.vector = vector.to(self.engine.device, self.engine.network.dtype)
        self.generator = torch.Generator().manual_seed(seed)

    def run(self, schedule: Schedule) -> dict[str, Tensor]:
        """Train, and give the weights that have changed."""
        loss = self._augmented_loss if self.penalty is None else self._penalised_loss
        count = len(self.direction.labels)

        def of_a_batch() -> Tensor:
            return loss(torch.randint(count, (_BATCH,), generator=self.generator).numpy())

        with own_torch_state(self.engine.device), naming_missing_derivatives():
            return trained(
                weights_above(self.upper, self.engine, self.example), of_a_batch, schedule
            )

    def _augmented_loss(self, rows: np.ndarray) -> Tensor:
        direction = self.direction
        # From below clean to beyond marked, so that the shift can be left out afterwards.
        amounts = 3 * torch.rand(len(rows), generator=self.generator).to(self.engine.device) - 1
        whole_artifact = direction.artifact_level - direction.clean_level
        levels = direction.clean_level + amounts * whole_artifact

        def add_artifact(values: Tensor) -> Tensor:
            return shifted(values, direction.pooling, self.vector, levels)

        return self._cross_entropy(self._logits(rows, add_artifact), rows)

    def _penalised_loss(self, rows: np.ndarray) -> Tensor:
        assert self.penalty is not None
        watch = Watch()
        with twice_differentiable():
            logits = self._logits(rows, watch)
        signs = torch.randint(2, logits.shape, generator=self.generator).to(logits) * 2 - 1
        (gradients,) = torch.autograd.grad((signs * logits).sum(), watch.values, create_graph=True)
        # In logits for a whole artifact, so that one penalty suits every layer and network.
        effects = self.direction.effects(gradients)
        penalty = self.penalty * effects.square().mean() / logits.shape[1]
        return self._cross_entropy(logits, rows) + penalty

    def _logits(self, rows: np.ndarray, edit: Edit) -> Tensor:
        direction = self.direction
        if direction.activations is not None and self.upper.stands_alone:
            logits = self.upper(edit(direction.activations[rows].to(self.vector)))
        else:
            inputs = direction.source.load(direction.source.indices[rows]).inputs
            logits = self.upper.edited(inputs, edit)
        return logits[:, direction.extractor.classes.outputs]

    def _cross_entropy(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        labels = torch.from_numpy(self.direction.labels[rows]).to(logits.device)
        return functional.cross_entropy(logits, labels)
