"""The composite for heatmaps of transformers."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from zennit import types
from zennit.composites import LayerMapComposite
from zennit.core import BasicHook

from pcx.relevance.redirect import Pullback, nonzero


class SignedGamma(BasicHook):
    """The gamma rule for signed inputs: contributions that agree with the output count more.

    The positive part of `x * w` is `(x * w + |x| * |w|) / 2`, so two passes do the work of the
    four in zennit's `Gamma`, which before release 0.5 assumes positive inputs.
    """

    def __init__(self, gamma: float) -> None:
        self.extra = extra = gamma / (2 + gamma)

        def share(relevance: Tensor, outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
            agreeing = extra * outputs[0].sign()
            ratio = (relevance / (outputs[0] + agreeing * outputs[1])).nan_to_num(0.0, 0.0, 0.0)
            return ratio, ratio * agreeing

        super().__init__(
            input_modifiers=[lambda x: x, torch.abs],
            param_modifiers=[lambda weight, _: weight, lambda weight, _: weight.abs()],
            output_modifiers=[lambda y: y] * 2,
            gradient_mapper=share,
            reducer=lambda inputs, gradients: inputs[0] * gradients[0] + inputs[1] * gradients[1],
        )

    def through_dense(self, x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Pullback:
        """The same rule for `y = linear(x)`: one product to prepare, and two for each signal."""
        sizes = weight.abs()
        agreeing = y.sign().mul_(self.extra)
        magnitude = functional.linear(x.abs(), sizes, None if bias is None else bias.abs())
        kept = nonzero(y).div(magnitude.mul_(agreeing).add_(y)).nan_to_num_(0.0, 0.0, 0.0)
        signs = x.sign()

        def pullback(gradient: Tensor) -> Tensor:
            ratio = gradient * kept
            return (ratio @ weight).mul_(signs).add_(ratio.mul_(agreeing) @ sizes).mul_(signs)

        return pullback


class SignedGammaComposite(LayerMapComposite):
    def __init__(self, convolution: float = 100.0, dense: float = 0.25) -> None:
        super().__init__(
            [(types.Convolution, SignedGamma(convolution)), (nn.Linear, SignedGamma(dense))]
        )


def heatmap_composite(model: nn.Module) -> str:
    """Choose the composite for a model's heatmaps.

    Epsilon-plus-flat suits CNNs, but ignores the sign that LayerNorm gives activations.
    """
    kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    transformer_parts = ("LayerNorm", "RMSNorm", "MultiheadAttention")
    if any(part in kind for kind in kinds for part in transformer_parts):
        return "signed_gamma"
    return "epsilon_plus_flat" if "_ConvNd" in kinds else "epsilon"
