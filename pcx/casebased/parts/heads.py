"""Heads that add up weighted prototype scores."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class LinearHead(nn.Module):
    """Weights start at 1 between a class and its inputs, and at `other_weight` elsewhere."""

    own: Tensor  # the paper's class identity `(inputs, classes)`; checkpoints fix this name
    bias: nn.Parameter | None

    def __init__(self, classes: int, inputs_per_class: int, other_weight: float) -> None:
        super().__init__()
        identity = torch.eye(classes, dtype=torch.bool).repeat_interleave(inputs_per_class, 0)
        self.register_buffer("own", identity)
        self.register_parameter("bias", None)
        self.weight = nn.Parameter(torch.where(identity.T, 1.0, other_weight).contiguous())

    def forward(self, scores: Tensor) -> Tensor:
        """Turn scores `(samples, prototypes)` into class scores `(samples, classes)`."""
        return functional.linear(scores, self.weights(), self.bias)

    def weights(self) -> Tensor:
        """What each prototype's score is multiplied by, `(classes, prototypes)`."""
        return self.weight

    @property
    def members(self) -> Tensor:
        """Which classes each prototype stands for, `(prototypes, classes)`."""
        return self.own

    def foreign_weight(self) -> Tensor:
        """The L1 norm of the weights from other classes' inputs."""
        return (self.weight.abs() * ~self.own.T).sum()

    def keep(self, ids: Tensor) -> None:
        """Remove all prototypes but `ids`."""
        self.own = self.own[ids]
        self.weight = nn.Parameter(self.weight.detach()[:, ids])


class SlotHead(LinearHead):
    """Each class has slots, and each slot draws one prototype from a shared pool."""

    def __init__(self, classes: int, slots: int, prototypes: int) -> None:
        super().__init__(classes, slots, 0.0)
        self.choice = nn.Parameter(nn.init.xavier_normal_(torch.empty(classes, prototypes, slots)))

    def hard_choice(self) -> Tensor:
        """Mark each slot's favourite prototype with a one, `(classes, prototypes, slots)`."""
        best = self.choice.argmax(1, keepdim=True)
        return torch.zeros_like(self.choice).scatter_(1, best, 1)

    def weights(self) -> Tensor:
        """Add up the weights of the slots that hold each prototype, `(classes, prototypes)`."""
        pooled = self.weight.new_zeros(self.choice.shape[:2])
        return pooled.index_add(1, self.choice.argmax(1).flatten(), self.weight)

    @property
    def members(self) -> Tensor:
        """A prototype stands for the classes that have it in a slot."""
        return self.hard_choice().any(2).T

    def keep(self, ids: Tensor) -> None:
        """Remove all prototypes but `ids`."""
        self.choice = nn.Parameter(self.choice.detach()[:, ids])


class SparseHead(LinearHead):
    """Weights are never negative, and training drives most of them to zero."""

    def __init__(self, classes: int, prototypes: int, bias: bool) -> None:
        super().__init__(classes, 0, 0.0)
        self.weight = nn.Parameter(1 + 0.1 * torch.randn(classes, prototypes))
        if bias:
            self.bias = nn.Parameter(torch.zeros(classes))

    def weights(self) -> Tensor:
        """Return the weights, cut off at zero, `(classes, prototypes)`."""
        return self.weight.relu()

    @property
    def members(self) -> Tensor:
        """A prototype stands for the classes to which it still has a weight."""
        return self.weight.T > 1e-3
