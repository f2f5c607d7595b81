"""The prototypes that are built into a case-based model."""

import torch
from torch import Tensor

from pcx.casebased import CaseBasedModel, ProtoTree
from pcx.casebased.inspection.localise import localise, require_localisation
from pcx.casebased.parts.tree import END
from pcx.errors import ModelError
from pcx.interpretation.method import Method, Response, Targets


class Patches(Method):
    """The predicted class's prototypes by their points; for a tree, those present on the path."""

    model: CaseBasedModel

    def __init__(self, model: CaseBasedModel, localisation: str = "upsampling") -> None:
        if not isinstance(model, CaseBasedModel):
            raise ModelError("Patches needs a model of pcx.casebased. For others, use Concepts.")
        require_localisation(localisation)
        super().__init__(model, "extractor")
        self.localisation, self.is_noise = localisation, localisation == "random"

    def fields(self, layers: list[Tensor], logits: Tensor) -> list[Tensor]:
        return [self.model.similarity.maps(layers[0])]

    def members(self) -> Tensor:
        return self.model.members.cpu()

    @torch.no_grad()
    def weights(self, x: Tensor, response: Response, labels: Tensor) -> Tensor:
        model = self.model
        with model.evaluating():
            scores = model.score(response.layers[0])
        if not isinstance(model, ProtoTree):
            return model.support(scores, labels) * model.members.T[labels]
        path = model.head.paths[model.leaf_taken(scores)]
        present = ((path != END) & (path % 2 == 1)).to(scores.dtype)
        return scores * torch.zeros_like(scores).scatter_add_(1, path.clamp_min(0) // 2, present)

    def maps(self, x: Tensor, response: Response, targets: Targets) -> Tensor:
        where, noise = (targets.units, targets.cells), torch.Generator().manual_seed(self.seed(x))
        return localise(self.model, x, *where, self.localisation, response.layers[0], noise)
