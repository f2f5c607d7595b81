"""Calling a model as it was written, and finding the logits in what it returns."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pcx.data.batches import Inputs, main_input
from pcx.errors import ModelError
from pcx.relevance import graph

MODEL_FAULTS = (RuntimeError, TypeError, IndexError, AssertionError)  # for input that does not fit
STATES = ("h_n", "c_n")


def call_model(model: nn.Module, inputs: Tensor | Mapping[str, Any]) -> Any:
    if isinstance(inputs, Tensor):
        return model(inputs)
    parameters = inspect.signature(model.forward).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return model(**inputs)
    if named := {key: value for key, value in inputs.items() if key in parameters}:
        return model(**named)
    first = next(iter(parameters.values()))
    tensors = [value for value in inputs.values() if isinstance(value, Tensor)]
    if len(tensors) > 1:  # a single number for each sample is its id, not an input
        tensors = [value for value in tensors if value.ndim > 1]
    wants_dict = first.name == "batch" or "dict" in str(first.annotation).lower()
    return model(tensors[0] if len(tensors) == 1 and not wants_dict else inputs)


def parts_of(output: Any) -> dict[int | str, Tensor]:
    """Find the floating-point tensors in a tuple, a mapping or an object, by position or name."""
    items: Iterable[tuple[int | str, object]]
    if isinstance(output, Tensor):
        items = [(0, output)]
    elif isinstance(output, tuple | list):
        items = zip(getattr(output, "_fields", range(len(output))), output, strict=True)
    elif isinstance(output, Mapping):
        items = output.items()
    else:
        items = {**getattr(output, "__dict__", {}), "logits": getattr(output, "logits", 0)}.items()
    return {
        name: value
        for name, value in items
        if isinstance(value, Tensor) and value.is_floating_point()
    }


def module_parts(output: Any) -> dict[int | str, Tensor]:
    """Find the tensors that a module returns, with the pair of states that an LSTM nests."""
    parts = parts_of(output)
    if type(output) is tuple and len(output) == 2 and type(output[1]) is tuple:
        states = parts_of(output[1])
        if len(states) == len(output[1]) == 2:
            parts.update(zip(STATES, states.values(), strict=True))
    return parts


def is_flat(part: Tensor, samples: int) -> bool:
    """Say whether a tensor has one row for each sample."""
    return part.shape[:1] == (samples,) and sum(length != 1 for length in part.shape[1:]) <= 1


def select_logits(output: Any, key: int | str | None, samples: int) -> tuple[int | str, Tensor]:
    """Find the part of the output that holds the class scores. Return its key and the scores."""
    parts = parts_of(output)
    if samples == 1:  # a model that ends in squeeze() drops the batch axis
        parts = {
            name: part if part.shape[:1] == (1,) else part[None] for name, part in parts.items()
        }
    shapes = (
        ", ".join(f"{name!r}: {tuple(part.shape)}" for name, part in parts.items()) or "no tensor"
    )
    if key is not None and key not in parts:
        raise ModelError(f"The model has no output {key!r}. It returns {shapes}.")
    fitting = {
        name: part for name, part in parts.items() if key in (None, name) and is_flat(part, samples)
    }
    if not fitting:
        raise ModelError(
            f"pcx explains classifiers, whose output has the shape (samples, classes). For "
            f"{samples} samples, this model returns {shapes}. A segmenter returns (samples, "
            "classes, height, width), which output= selects among several; a detector needs a "
            "module around it that returns pcx.Candidates."
        )
    if "logits" in fitting:
        return "logits", fitting["logits"]
    if len(fitting) > 1:
        matrices = {name: part for name, part in fitting.items() if part.ndim > 1}
        fitting = _final(matrices or fitting)
    if len(fitting) > 1:
        raise ModelError(
            f"The model returns several tensors that could be its logits ({shapes}). "
            f"Select one, as in output={next(iter(fitting))!r}."
        )
    return next(iter(fitting.items()))


def plain_logits(
    model: nn.Module, inputs: Inputs, key: int | str | None, samples: int = 0
) -> Tensor:
    """Compute class scores in an ordinary, differentiable pass. Probabilities become logarithms."""
    output = call_model(model, inputs)
    _, scores = select_logits(output, key, samples or len(main_input(inputs)))
    scores = scores.reshape(len(scores), -1)
    if scores.shape[1] > 1 and scores.min() >= 0 and ((scores.sum(1) - 1).abs() < 1e-4).all():
        return scores.clamp_min(1e-37).log()
    return class_scores(scores, [], 0)


def _final(parts: dict[int | str, Tensor]) -> dict[int | str, Tensor]:
    """Drop the parts that others are computed from, such as features returned beside logits."""
    feeding = {
        node
        for part in parts.values()
        if part.grad_fn is not None
        for node in graph.below(part.grad_fn)
        if node is not part.grad_fn
    }
    return {key: part for key, part in parts.items() if part.grad_fn not in feeding}


class Squash(NamedTuple):
    """A softmax or a sigmoid, with the number of layers that ran before it."""

    before: Tensor
    after: Tensor
    layers_run: int


def class_scores(output: Tensor, squashed: list[Squash], layers_run: int) -> Tensor:
    """Return logits `(samples, classes)`. A final softmax is undone, and one logit becomes two."""
    return with_twin(unsquashed(output, squashed, layers_run).reshape(len(output), -1))


def with_twin(logits: Tensor) -> Tensor:
    """A single logit speaks for one class and against another."""
    return torch.cat([-logits, logits], 1) if logits.shape[1] == 1 else logits


def unsquashed(output: Tensor, squashed: list[Squash], layers_run: int) -> Tensor:
    """Return the scores before a final softmax or sigmoid, or else `output` itself."""
    for before, after, _ in reversed(squashed):
        if after.numel() == output.numel():
            values = output.detach().flatten()
            after = after.detach().flatten().to(output.dtype)
            if torch.equal(values, after) or torch.allclose(values.exp(), after, atol=1e-5):
                output = before.reshape(output.shape)
        elif _is_slice_of_sigmoid(output, before, after):
            places = torch.arange(after.numel(), device=after.device)
            places = places.as_strided(output.shape, output.stride(), output.storage_offset())
            output = before.flatten()[places]
    final = {squash.after.grad_fn for squash in squashed if squash.layers_run == layers_run}
    if final and output.grad_fn is not None and final & graph.below(output.grad_fn).keys():
        raise ModelError(
            "The model's output is computed from probabilities, so its logits cannot be found. "
            "Wrap it in a module that returns the scores before the softmax or sigmoid."
        )
    return output


def _is_slice_of_sigmoid(output: Tensor, before: Tensor, after: Tensor) -> bool:
    """Such as one label of a multi-label model. A slice of a softmax depends on the rest too."""
    if output.untyped_storage().nbytes() != after.numel() * output.element_size():
        return False
    whole = output.detach().as_strided([after.numel()], [1], 0)  # what the output is a view of
    probabilities = before.detach().sigmoid().flatten().to(output.dtype)
    return torch.allclose(whole, probabilities, atol=0)
