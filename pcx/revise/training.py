"""Training the layers above one layer."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pcx.data.batches import Inputs
from pcx.errors import ModelError
from pcx.relevance.engine import Engine
from pcx.relevance.upper import UpperNetwork
from pcx.support.progress import progress_bar


class Schedule(NamedTuple):
    """How long and how fast to train. The `rate` is relative to the size of a layer's weights."""

    steps: int
    rate: float
    seed: int
    progress: bool

    def by_default(self, steps: int, rate: float) -> Self:
        """Fill in what the user has left open, which is given as 0."""
        return self._replace(steps=self.steps or steps, rate=self.rate or rate)


def trained(
    weights: dict[str, Tensor], loss: Callable[[], Tensor], schedule: Schedule
) -> dict[str, Tensor]:
    """Lower the `loss`, which draws a batch each time, and give the changed weights."""
    optimiser = _relative_adam(weights, schedule.rate)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, schedule.steps)
    for _ in progress_bar("Correcting", schedule.progress, range(schedule.steps)):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
        decay.step()
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise ModelError("The weights became NaN or infinite. Lower rate or penalty.")
    return {name: weight.detach() for name, weight in weights.items()}


def weights_above(
    upper: UpperNetwork, engine: Engine, example: Inputs, everywhere: bool = False
) -> dict[str, Tensor]:
    """Unfreeze the dense and convolutional layers that read the layer's values. Norms stay."""
    model = upper.model.requires_grad_()
    weights = dict(model.named_parameters())
    logits = upper.edited(example, Tensor.clone if everywhere else Tensor.detach)
    used = []
    if logits.requires_grad:
        gradients = torch.autograd.grad(logits.sum(), list(weights.values()), allow_unused=True)
        pairs = zip(weights, gradients, strict=True)
        used = [name for name, gradient in pairs if gradient is not None]
    running_order = {site.module: place for place, site in enumerate(engine.layers.all)}
    start = -1 if everywhere else running_order[upper.layer.site.module]
    modules = {_module_of(name) for name in used if weights[name].ndim > 1}
    modules = {module for module in modules if running_order.get(module, -1) > start}
    if not modules:
        raise ModelError("No weights lie above this layer. Choose an earlier one, or p-clarc.")
    model.requires_grad_(False)
    return {
        name: weight.requires_grad_()
        for name, weight in weights.items()
        if _module_of(name) in modules
    }


def _relative_adam(weights: dict[str, Tensor], rate: float) -> torch.optim.Adam:
    """Adam, with each module's learning rate in proportion to the size of its weights."""
    sizes = {
        _module_of(name): float(weight.detach().square().mean().sqrt())
        for name, weight in weights.items()
        if weight.ndim > 1
    }
    groups = [
        {"params": weight, "lr": rate * sizes[_module_of(name)]} for name, weight in weights.items()
    ]
    return torch.optim.Adam(groups)


def _module_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]
