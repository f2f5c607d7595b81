"""The composite for heatmaps of transformers."""

import torch
from torch import Tensor, nn
from zennit import types
from zennit.composites import LayerMapComposite
from zennit.core import BasicHook


class SignedGamma(BasicHook):
    """The gamma rule for signed inputs: contributions that agree with the output count more.

    The positive part of `x * w` is `(x * w + |x| * |w|) / 2`, so two passes do the work of the
    four in zennit's `Gamma`, which before release 0.5 assumes positive inputs.
    """

    def __init__(self, gamma: float) -> None:
        extra = gamma / (2 + gamma)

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
