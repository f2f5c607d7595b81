"""Building a model with as many classes as a weights file has."""

from collections.abc import Callable

from torch import nn

from pcx.model.checkpoints import Checkpoint
from pcx.model.weights import weights_for


def classifier_for(
    checkpoint: Checkpoint | None, build: Callable[[dict[str, int]], nn.Module]
) -> nn.Module:
    """`build` takes `{"num_classes": count}`, or `{}` for the head that the name implies."""
    if checkpoint is None:
        return build({})
    # A fine-tuned head has its own number of classes: most often that of the last matrix.
    matrices = [tensor for tensor in checkpoint.largest.values() if tensor.ndim > 1]
    model = build({"num_classes": len(matrices[-1])} if matrices else {})
    sizes = other_head_size(model, checkpoint)
    return model if sizes is None else build({"num_classes": sizes[1]})


def other_head_size(model: nn.Module, checkpoint: Checkpoint) -> tuple[int, int] | None:
    """Find the last layer that differs only in its outputs: how many it has, and the saved one."""
    state = weights_for(model, checkpoint).state
    for key, tensor in reversed(model.state_dict().items()):
        saved = state.get(key, tensor)
        if tensor.ndim > 1 and saved.shape[1:] == tensor.shape[1:] and len(saved) != len(tensor):
            return len(tensor), len(saved)
    return None
