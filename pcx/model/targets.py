"""From a task's targets to the backward passes that explain them."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from pcx.errors import PCXError
from pcx.model.tasks import Regression, Targets, Task
from pcx.relevance import graph
from pcx.relevance.network import Trace
from pcx.relevance.outputs import Candidates

_PROBED_SAMPLES = 64


def outputs_for(task: Task, trace: Trace, scores: Tensor, columns: np.ndarray) -> Any:
    """What a task reads: these `columns` of the `scores`, or a detector's candidates."""
    if trace.candidates is not None:
        height, width = trace.source.shape[-2:]
        boxes = trace.candidates.boxes.float() / scores.new_tensor([width, height] * 2)
        return Candidates(boxes, scores, trace.candidates.confidence)
    if scores.ndim > 2:
        return scores
    outputs = scores[:, columns]
    if isinstance(task, Regression):  # the number is what the model returns, after any sigmoid
        returned = trace.returned.detach().float().reshape(len(scores), -1)
        returned = returned if returned.shape[1] == 1 else returned[:, columns]
        return outputs - outputs.detach() + returned
    return outputs


def checked_targets(task: Task, outputs: Any, labels: Tensor | None, classes: int) -> Targets:
    """The task's targets in the order of their samples, refused if they break its contract."""
    name = f"{type(task).__name__}.targets"
    targets = task.targets(outputs, labels)
    if not isinstance(targets, Targets):
        raise PCXError(f"{name} must return pcx.Targets, not {type(targets).__name__}.")
    logits = outputs.logits if isinstance(outputs, Candidates) else outputs
    _require_contract(targets, name, len(logits), classes)
    return _reordered(targets, targets.sample.to(logits.device).argsort(stable=True))


def behaviour_of(task: Task, n_outputs: int, n_classes: int) -> str:
    """A checksum of the task's targets for fixed logits, which changes when its code does."""
    with torch.inference_mode(False), torch.enable_grad():
        sizes = torch.logspace(-1, 1.5, _PROBED_SAMPLES, dtype=torch.float64)[:, None]
        waves = torch.arange(_PROBED_SAMPLES * n_outputs, dtype=torch.float64).square().sin()
        logits = (sizes * waves.view(_PROBED_SAMPLES, n_outputs)).float().requires_grad_()
        found = checked_targets(task, logits, None, n_classes)
        digest = xxhash.xxh3_64(repr((found.sample.tolist(), found.label.tolist())).encode())
        for _, weights in backward_passes(logits, found.sample, found.score):
            digest.update((1024 * weights).round().long().numpy().tobytes())
        for parity in (0, 1):
            some = found.score[found.sample % 2 == parity].sum()
            if torch.autograd.grad(some, logits, retain_graph=True)[0][1 - parity :: 2].any():
                raise PCXError(
                    f"{type(task).__name__}.targets computes a sample's score from the outputs of "
                    "others, so verdicts would depend on the batch. Axis 0 of `outputs` is the "
                    "samples, and axis 1 the classes."
                )
    return digest.hexdigest()[:8]


def _require_contract(targets: Targets, name: str, samples: int, classes: int) -> None:
    given = {"sample": targets.sample, "label": targets.label, "score": targets.score}
    if targets.correct is not None:
        given["correct"] = targets.correct
    if not isinstance(targets.truth, Targets | None):
        raise PCXError(f"{name} must give `truth` as pcx.Targets. For a mask, use `correct`.")
    shapes = {
        field: tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        for field, values in given.items()
    }
    if len(set(shapes.values())) > 1 or getattr(targets.sample, "ndim", 0) != 1:
        raise PCXError(
            f"{name} must give tensors of the one shape (rows,), but gave {shapes}. Remember that "
            "`labels` is None in predict."
        )
    if targets.correct is not None and targets.correct.dtype != torch.bool:
        raise PCXError(f"{name} must give `correct` as True or False, not {targets.correct.dtype}.")
    for field, limit in (("sample", samples), ("label", classes)):
        values = given[field]
        is_whole = not values.is_floating_point() and values.dtype != torch.bool
        if not is_whole or ((values < 0) | (values >= limit)).any():
            remedy = " For other classes, give the task class_names." if field == "label" else ""
            raise PCXError(
                f"{name} must give whole numbers from 0 to {limit - 1} as `{field}`, but gave "
                f"{values.unique().tolist()[:20]}.{remedy}"
            )
    if not targets.score.requires_grad:
        raise PCXError(f"{name} must compute `score` from `outputs`, with no detach() or item().")
    if targets.score.grad_fn is not None:
        for node in graph.below(targets.score.grad_fn):
            if graph.lacks_rule(node):
                raise PCXError(
                    f"{name} computes `score` with {node.name()}, which relevance cannot pass. "
                    "Use the logits, or sums and differences of them, not probabilities."
                )


def _reordered(targets: Targets, order: Tensor) -> Targets:
    given = {field.name: getattr(targets, field.name) for field in fields(targets)}
    ordered = {
        name: x.to(order.device)[order] for name, x in given.items() if isinstance(x, Tensor)
    }
    ordered |= {name: ordered[name].long() for name in ("sample", "label")}
    truth = None if targets.truth is None else _reordered(targets.truth, order)
    return replace(targets, **ordered, truth=truth)  # type: ignore[arg-type]


def backward_passes(
    logits: Tensor, samples: Tensor, scores: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each pass's rows, and the weight that their scores give each logit.

    One pass serves one row of every sample, so there are as many as a sample has targets.
    `samples` is ascending.
    """
    on_cpu = samples.cpu()
    turn = torch.arange(len(on_cpu)) - torch.searchsorted(on_cpu, on_cpu)
    for number in range(int(turn.max()) + 1 if len(turn) else 1):
        rows = (turn == number).nonzero()[:, 0].to(logits.device)
        (weights,) = torch.autograd.grad(scores[rows].sum(), logits, retain_graph=True)
        yield rows, weights
