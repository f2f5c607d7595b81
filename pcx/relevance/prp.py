"""The rules of Prototypical Relevance Propagation (Gautam et al. 2023) below the prototypes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from zennit import types
from zennit.composites import SpecialFirstLayerMapComposite
from zennit.core import BasicHook, Composite


def _without_bias(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor, str], Tensor]:
    return lambda values, name: torch.zeros_like(values) if name == "bias" else change(values)


class _SumOfTerms(BasicHook):
    """Divides relevance in proportion to a sum of terms, each a changed input and weight."""

    def __init__(self, *terms: tuple[Any, Any]) -> None:
        def share(relevance: Tensor, outputs: list[Tensor]) -> list[Tensor]:
            return [(relevance / sum(outputs)).nan_to_num(0.0, 0.0, 0.0)] * len(outputs)

        super().__init__(
            input_modifiers=[on_input for on_input, _ in terms],
            param_modifiers=[_without_bias(on_weight) for _, on_weight in terms],
            output_modifiers=[lambda y: y] * len(terms),
            gradient_mapper=share,
            reducer=lambda xs, gradients: sum(x * g for x, g in zip(xs, gradients, strict=True)),
        )


def _positive(x: Tensor) -> Tensor:
    return x.clamp(min=0)


def _negative(x: Tensor) -> Tensor:
    return x.clamp(max=0)


class PositiveShares(_SumOfTerms):
    """The rule with alpha 1 and beta 0, without the biases that zennit before 0.5 keeps."""

    def __init__(self) -> None:
        super().__init__((_positive, _positive), (_negative, _negative))


def prp_composite(low: float, high: float) -> Composite:
    """Build PRP's composite, with the z-box rule for pixels between `low` and `high`."""
    box = _SumOfTerms((lambda x: x - low, _positive), (lambda x: x - high, _negative))
    return SpecialFirstLayerMapComposite([(types.Linear, PositiveShares())], [(types.Linear, box)])
