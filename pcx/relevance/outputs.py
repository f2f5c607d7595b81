"""What a model returns: one row of logits, the logits of boxes, or maps of logits."""

from typing import Any, Literal, NamedTuple

from torch import Tensor

from pcx.errors import ModelError
from pcx.relevance.signature import Squash, is_flat, parts_of, select_logits, unsquashed, with_twin

Kind = Literal["flat", "boxes", "maps"]


class Candidates(NamedTuple):
    """The boxes that a detector considers, with their class scores.

    To explain any detector, wrap it in a module whose `forward` returns this. Only `logits`
    carries relevance, so any operation may compute `boxes` and `confidence`.

    Attributes
    ----------
    boxes : Tensor
        `(samples, candidates, 4)`, or `(samples, candidates, classes, 4)` with a box for each
        class. The corners x1, y1, x2, y2, in pixels of the input tensor.
    logits : Tensor
        `(samples, candidates, classes)`. The scores to explain, before any sigmoid or softmax.
    confidence : Tensor, optional
        `(samples, candidates, classes)`. The model's own probabilities, with 0 for what it
        suppresses. By default they are the sigmoid of `logits`, and pcx suppresses overlapping
        boxes.

    Examples
    --------
    >>> import torch, pcx
    >>> class Adapter(torch.nn.Module):
    ...     def __init__(self, detector):
    ...         super().__init__()
    ...         self.detector = detector
    ...
    ...     def forward(self, images):
    ...         raw = self.detector(images)  # (samples, candidates, 4 + classes)
    ...         return pcx.Candidates(raw[..., :4], raw[..., 4:])
    """

    boxes: Tensor
    logits: Tensor
    confidence: Tensor | None = None


def select_scores(
    output: Any, key: int | str | None, samples: int
) -> tuple[Kind, int | str, Tensor]:
    """Find the scores in a model's output. Return their kind, their key and themselves."""
    if isinstance(output, Candidates):
        if key not in (None, "logits"):
            raise ModelError(f"A detector is explained by its logits. Leave out output={key!r}.")
        _require_shapes(output, samples)
        return "boxes", "logits", output.logits
    parts = parts_of(output)
    name = _key_of_maps(parts, key, samples)
    if name is not None:
        return "maps", name, parts[name]
    return "flat", *select_logits(output, key, samples)


def _key_of_maps(
    parts: dict[int | str, Tensor], key: int | str | None, samples: int
) -> int | str | None:
    maps = [
        name
        for name, part in parts.items()
        if part.ndim == 4 and len(part) == samples and not is_flat(part, samples)
    ]
    if key is not None:
        return key if key in maps else None
    if "logits" in maps:
        return "logits"
    if any(is_flat(part, samples) for part in parts.values()):
        return None  # a classifier that also returns feature maps
    if "out" in maps:
        return "out"
    return 0 if maps == [0] else None


def _require_shapes(candidates: Candidates, samples: int) -> None:
    for name, part in candidates._asdict().items():
        if not isinstance(part, Tensor) and (name, part) != ("confidence", None):
            raise ModelError(f"Candidates.{name} must be a tensor, not {type(part).__name__}.")
    boxes, logits, confidence = candidates
    shape = tuple(logits.shape)
    if len(shape) != 3 or shape[0] != samples or 0 in shape or not logits.is_floating_point():
        raise ModelError(
            "Candidates.logits must be floats of the shape (samples, candidates, classes), with at "
            f"least one candidate. For {samples} samples, it is {shape} ({logits.dtype})."
        )
    if boxes.shape not in ((*shape[:2], 4), (*shape, 4)):
        raise ModelError(
            f"For logits of the shape {shape}, Candidates.boxes must have the shape "
            f"{(*shape[:2], 4)} or {(*shape, 4)}, not {tuple(boxes.shape)}."
        )
    if confidence is not None and confidence.shape != shape:
        raise ModelError(
            f"Candidates.confidence must have the shape of the logits, {shape}, not "
            f"{tuple(confidence.shape)}."
        )


def with_constant_boxes(candidates: Candidates) -> Candidates:
    """Detach all but the logits."""
    boxes, logits, confidence = candidates
    if confidence is not None:
        confidence = confidence.detach().float()
    return Candidates(boxes.detach().float(), logits, confidence)


def map_scores(output: Tensor, squashed: list[Squash], layers_run: int) -> Tensor:
    """Return logits `(samples, classes, height, width)`, as `class_scores` does for a row."""
    return with_twin(unsquashed(output, squashed, layers_run))


def summary(kind: Kind, scores: Tensor) -> Tensor:
    """Each class's highest score, as `(samples, classes)`."""
    return scores if kind == "flat" else scores.amax(1 if kind == "boxes" else (2, 3))


def largest_change(kind: Kind, found: Tensor, expected: Tensor) -> float:
    """How far the scores of two runs on the same samples lie apart."""
    change = (found.detach() - expected).abs().max() if found.shape == expected.shape else None
    if kind == "boxes":
        # Where a detector picks its candidates, rounding reorders them and replaces a few.
        ranked = (scores.detach().sort(1, descending=True).values for scores in (found, expected))
        first, second = (each[:, : min(found.shape[1], expected.shape[1])] for each in ranked)
        if change is None or change.isfinite():
            change = (first - second).abs().flatten(1).median(1).values.max()
    return float("inf" if change is None else change)
