"""Boxes around objects."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pcx.data.labels import CONTRADICTED, NO_LABEL
from pcx.errors import DataError
from pcx.model.tasks.annotated import Annotated, log_area
from pcx.model.tasks.protocol import Targets, require_share
from pcx.relevance.outputs import Candidates

_MATCH = 0.5  # the overlap with an annotation that confirms a box, as in PASCAL VOC
_MOST_BOXES = 300  # of an image


@dataclass(frozen=True, eq=False)
class Detection(Annotated):
    """One target for each box that the model finds: the logit of its class.

    An object that the model misses has no box, so it is never validated.

    Parameters
    ----------
    threshold : float, default 0.5
        The confidence above which a box counts. At most 300 of an image do.
    iou : float, default 0.7
        For an adapter whose `Candidates` have no `confidence`: of two boxes of one class that
        overlap by more, the less confident one is suppressed.
    """

    name = "detection"
    reads = "boxes"

    threshold: float = 0.5
    iou: float = 0.7

    def __post_init__(self) -> None:
        require_share("threshold", self.threshold)
        require_share("iou", self.iou)

    def targets(self, outputs: Candidates, labels: Tensor | None) -> Targets:
        """List each image's boxes, the surest first. All boxes are shares of the input."""
        logits = outputs.logits
        found = [self._boxes_of(outputs, sample) for sample in range(len(logits))]
        counts = torch.tensor([len(each[0]) for each in found], device=logits.device)
        sample = torch.repeat_interleave(counts)
        candidate, label, box, confidence = map(torch.cat, zip(*found, strict=True))
        truth = None
        if labels is not None:
            if labels.ndim != 3:
                raise DataError("A detector's labels are boxes. Pass annotations, or none.")
            true = torch.cat(
                [self._true_classes(x[2], x[1], y) for x, y in zip(found, labels, strict=True)]
            )
            truth = Targets(sample, true, logits[sample, candidate, true.clamp_min(0)])
        crowding = torch.cat([_overlap_with_surer(each[2]) for each in found])
        return Targets(
            sample,
            label,
            logits[sample, candidate, label],
            truth=truth,
            log_odds=confidence.logit(1e-7),
            cues=torch.column_stack([log_area(box), crowding]),
            box=box,
        )

    def _boxes_of(self, outputs: Candidates, sample: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The candidate, class, box and confidence of each of one image's detections."""
        is_final = outputs.confidence is not None  # the model has suppressed boxes itself
        every = (
            outputs.logits.detach().sigmoid() if outputs.confidence is None else outputs.confidence
        )
        candidate, label = (every[sample] > self.threshold).nonzero().T
        confidence, boxes = every[sample, candidate, label].float(), outputs.boxes[sample].float()
        boxes = boxes[candidate] if boxes.ndim == 2 else boxes[candidate, label]
        if is_final:
            order = confidence.argsort(descending=True, stable=True)
        else:
            from torchvision.ops import batched_nms  # slow to import

            order = batched_nms(boxes.cpu(), confidence.cpu(), label.cpu(), self.iou)
        kept = order[:_MOST_BOXES].to(label.device)
        return candidate[kept], label[kept], boxes[kept].clamp(0, 1), confidence[kept]

    def _true_classes(self, boxes: Tensor, classes: Tensor, annotations: Tensor) -> Tensor:
        """Match boxes one to one with an image's annotations, as COCO's evaluation does."""
        annotations = annotations[annotations[:, 4] >= 0]
        true, is_crowd = self.as_outputs(annotations[:, 4]), annotations[:, 5] > 0
        overlap, inside = overlaps(boxes, annotations[:, :4].float())
        is_same = classes[:, None] == true
        overlap = (overlap * (overlap >= _MATCH) * ~is_crowd * (true >= 0)).cpu()
        in_crowd = ((inside >= _MATCH) & is_crowd & is_same).any(1)
        result = torch.where(in_crowd | ~self.is_annotated(classes), NO_LABEL, CONTRADICTED).cpu()
        # What no box of its class has claimed may then be claimed by a box of another.
        for is_allowed in (is_same.cpu(), ~is_same.cpu() & (result == CONTRADICTED)[:, None]):
            for row in range(len(boxes) if len(true) else 0):
                best, place = (overlap[row] * is_allowed[row]).max(0)
                if best > 0:
                    result[row], overlap[row], overlap[:, place] = true[place].item(), 0, 0
        return result.to(classes.device)


def overlaps(boxes: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """For each pair, the intersection over the union, and over the area of the first box."""
    low = torch.maximum(boxes[:, None, :2], others[:, :2])
    high = torch.minimum(boxes[:, None, 2:], others[:, 2:])
    shared = (high - low).clamp_min(0).prod(2)
    own, other = ((x[:, 2:] - x[:, :2]).prod(1).clamp_min(1e-12) for x in (boxes, others))
    return shared / (own[:, None] + other - shared), shared / own[:, None]


def _overlap_with_surer(boxes: Tensor) -> Tensor:
    """A box that repeats a more confident one is most often wrong."""
    return overlaps(boxes, boxes)[0].tril(-1).amax(1) if len(boxes) else boxes[:, 0]
