"""Refusing a model whose output for one sample depends on the others in its batch."""

import torch
from torch import Tensor

from pcx.data.batches import Inputs, is_mask, main_input, sample_keys
from pcx.errors import ModelError
from pcx.relevance.network import Network
from pcx.relevance.outputs import largest_change
from pcx.relevance.signature import MODEL_FAULTS
from pcx.support.devices import is_out_of_memory


def require_independent(network: Network, pair: Inputs, output: object) -> None:
    """Change the samples of `pair` one after the other. Each time, the other's output must stay.

    `output` is the model's output for `pair`.
    """
    expected = network.returned_in(output)
    for changed, kept in ((0, 1), (1, 0)):
        pair = _with_changed(pair, changed)
        try:
            found = network.returned_in(network.plain_output(pair))
        except (*MODEL_FAULTS, ValueError) as error:
            if is_out_of_memory(error):
                raise
            return  # the model refuses the made-up sample, which tells nothing
        difference = largest_change(network.kind, found[kept, None], expected[kept, None])
        if difference > 1e-4 * float(expected[kept].abs().max()) + 1e-6:
            raise ModelError(
                f"The model's output for one sample changes by {difference:.3g} with the other "
                "samples of its batch, so no sample can be explained alone. Look for statistics "
                "over the batch, such as x.mean() without dim=, or for attention with the wrong "
                "batch_first."
            )
        expected = found


def _with_changed(pair: Inputs, row: int) -> Inputs:
    """Lengths and masks stay, since a model may pad its batch to the longest sample."""
    if isinstance(pair, Tensor):
        return _changed(pair, row)
    changed = dict(pair)
    for key in sample_keys(pair):
        x = pair[key]
        has_values = x.is_floating_point() and x.ndim > 1 and not is_mask(key, x)
        if has_values or x is main_input(pair):
            changed[key] = _changed(x, row)
    return changed


def _changed(x: Tensor, row: int) -> Tensor:
    """Other values in one row. They stay in the range of the data, and padding stays padding."""
    x = x.detach().clone(memory_format=torch.contiguous_format)
    values = x[row].view(-1)
    if x.is_floating_point():
        values /= 4
    else:
        is_content = (values != 0) & (values != values[0]) & (values != values[-1])
        if is_content.any():
            values.masked_fill_(is_content, int(values[is_content][0]))
    return x
