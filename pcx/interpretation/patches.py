"""The prototypes that are built into a case-based model."""

from typing import Any, cast

import torch
from torch import Tensor

from pcx.casebased import CaseBasedModel, ProtoTree
from pcx.casebased.inspection.localise import localise, require_localisation
from pcx.casebased.parts.tree import END
from pcx.errors import ModelError
from pcx.interpretation.method import Method
from pcx.interpretation.response import Response, Targets


class Patches(Method):
    """The predicted class's prototypes by their points; for a tree, those present on the path.

    Parameters
    ----------
    model : CaseBasedModel, or a ConceptModel or fitted PCX of one
        Its settings are inherited, but for the layer: prototypes lie on the extractor's output.
    localisation : {"upsampling", "backprop", "smoothgrad", "prp", "random"}, default "upsampling"
        How a prototype's map is drawn.
    progress : bool, optional
        As for `Method`. By default as for `model`.
    """

    model: CaseBasedModel

    def __init__(
        self, model: Any, localisation: str = "upsampling", *, progress: bool | None = None
    ) -> None:
        super().__init__(model, "extractor", progress=progress)
        if not isinstance(self.model, CaseBasedModel):
            raise ModelError("Patches needs a model of pcx.casebased. For others, use Concepts.")
        require_localisation(localisation)
        self.localisation, self.is_noise = localisation, localisation == "random"

    def fields(self, layers: list[Tensor], logits: Tensor) -> list[Tensor]:
        """Give the similarities, as one field `(samples, prototypes, height, width)`."""
        return [self._on_device().similarity.maps(layers[0])]

    def members(self) -> Tensor:
        """Say which classes each prototype stands for, `(prototypes, classes)`."""
        members = self.model.members.cpu()
        class_map = self.concept_model.class_map
        return members if class_map is None else members[:, class_map.outputs]

    @torch.no_grad()
    def weights(self, x: Tensor, response: Response, labels: Tensor) -> Tensor:
        """Give each prototype's points, or in a tree its score, `(samples, prototypes)`."""
        model = self._on_device()
        outputs = labels.new_tensor(self.class_map(x).outputs)
        with model.evaluating():
            scores = model.score(response.layers[0])
        if not isinstance(model, ProtoTree):
            return model.support(scores, outputs[labels]) * model.members.T[outputs[labels]]
        if len(outputs) < model.members.shape[1]:
            raise ModelError(
                "A tree's path may end in a class that classes= leaves out, and then does not "
                "explain the prediction. Give Patches the tree with all its classes."
            )
        path = model.head.paths[model.leaf_taken(scores)]
        present = ((path != END) & (path % 2 == 1)).to(scores.dtype)
        return scores * torch.zeros_like(scores).scatter_add_(1, path.clamp_min(0) // 2, present)

    def maps(self, x: Tensor, response: Response, targets: Targets) -> Tensor:
        """Localise the prototypes, `(samples, k, height, width)`."""
        noise = torch.Generator().manual_seed(self.seed(x))
        where = targets.units, targets.cells
        return localise(self._on_device(), x, *where, self.localisation, response.layers[0], noise)

    def _on_device(self) -> CaseBasedModel:
        if self.concept_model.device is None:
            return self.model
        return cast(CaseBasedModel, self._plain_copy())
