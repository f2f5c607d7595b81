"""Topic-based interpretation (Yeh et al. 2020): a few directions that suffice to classify."""

from typing import Any, Self

import torch
from sklearn.cluster import kmeans_plusplus
from torch import Tensor, nn
from torch.nn import functional

from pcx.data.batches import main_input
from pcx.data.classes import Classes
from pcx.errors import DataError, ModelError
from pcx.interpretation.method import Method, Response
from pcx.relevance.private import own_torch_state, private_copy
from pcx.relevance.upper import UpperNetwork
from pcx.support.progress import progress_bar

_BATCH, _NEAREST, _COHERENCE, _OVERLAP = 32, 2, 10.0, 10.0


class Topics(Method):
    """Learns `n_topics` unit vectors at `layer`, from whose scores the layer is rebuilt.

    A patch counts for a topic where their cosine exceeds `threshold`.
    """

    needs_fit = True

    def __init__(
        self,
        model: nn.Module,
        layer: str | None = None,
        classes: Classes = None,
        *,
        n_topics: int = 40,
        threshold: float = 0.0,
        steps: int = 600,
        random_state: int = 0,
    ) -> None:
        super().__init__(model, layer, classes)
        self.n_topics, self.threshold, self.steps = n_topics, threshold, steps
        self.random_state = random_state

    def fit(self, data: Any) -> Self:
        values, labels = self.training_maps(source := self.open(data), self.random_state)
        x = main_input(source.example())
        if not 0 < self.n_topics <= (most := min(len(values), 100) * values[0, 0].numel()):
            raise DataError(f"n_topics must lie between 1 and {most} for this data.")
        with own_torch_state(values.device), torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.random_state)
            patches = functional.normalize(values[:: len(values) // 200 + 1]).movedim(1, -1)
            start = kmeans_plusplus(
                patches.flatten(0, -2).cpu().numpy(), self.n_topics, random_state=self.random_state
            )[0]
            self.topics_ = nn.Parameter(values.new_tensor(start))
            layers = (
                nn.Linear(self.n_topics, 500, False),
                nn.ReLU(),
                nn.Linear(500, values.shape[1], False),
            )
            self._rebuild = nn.Sequential(*layers).to(values.device)
            optimiser = torch.optim.Adam([self.topics_, *self._rebuild.parameters()], 3e-3)
            for _ in progress_bar("Learning topics", True, range(self.steps)):
                rows = torch.randperm(len(values))[:_BATCH]
                optimiser.zero_grad()
                self._loss(x, values[rows], labels[rows]).backward()
                optimiser.step()
        self.topics_.requires_grad_(False)
        self.needs_fit = False
        return self

    def _loss(self, x: Tensor, z: Tensor, labels: Tensor) -> Tensor:
        topics = functional.normalize(self.topics_)
        cosines = self._scores(functional.normalize(z)).transpose(0, 1).flatten(1)
        overlap = topics @ topics.T - torch.eye(len(topics), device=z.device)
        fit = functional.cross_entropy(self._logits(x, self._shares(z)), labels)
        return fit - _COHERENCE * cosines.topk(_NEAREST).values.mean() + _OVERLAP * overlap.mean()

    def _scores(self, z: Tensor) -> Tensor:
        return torch.conv2d(z, functional.normalize(self.topics_)[..., None, None])

    def _shares(self, z: Tensor) -> Tensor:
        scores = self._scores(z)
        scores = scores * (scores > self.threshold * z.norm(dim=1, keepdim=True))
        return scores / (scores.sum(1, keepdim=True) + 1e-3)

    def _logits(self, x: Tensor, shares: Tensor) -> Tensor:
        engine, (layer,) = self.engine(x)
        upper = self.made(
            "upper", lambda: UpperNetwork(private_copy(self.model, None), engine, layer, x)
        )
        if not upper.stands_alone or len(layer.shape) != 4:
            raise ModelError(
                f"Topics need a feature map from which alone the logits follow, and {layer.name!r} "
                "is none. Choose a layer that nothing bypasses; pcx.check lists them."
            )
        rebuilt = self._rebuild(shares.movedim(1, -1)).movedim(-1, 1)
        return upper(rebuilt)[:, self.class_map(x).outputs]

    def fields(self, layers: list[Tensor], logits: Tensor) -> list[Tensor]:
        return [self._scores(layers[0])]

    def weights(self, x: Tensor, response: Response, labels: Tensor) -> Tensor:
        """Gradient times input of the class's lead over the mean logit."""
        with own_torch_state(labels.device):
            shares = self._shares(response.layers[0]).requires_grad_()
            logits = self._logits(x, shares)
            lead = logits.gather(1, labels[:, None])[:, 0] - logits.mean(1)
            return (torch.autograd.grad(lead.sum(), shares)[0] * shares).sum((2, 3))

    @torch.no_grad()
    def completeness(self, data: Any) -> float:
        """The accuracy through the topics, from chance (0) to the model's own (1)."""
        self.require_fitted()
        source, hits = self.open(data), []
        x = main_input(source.example())
        for response, labels in self.passes(source, labelled=True):
            rebuilt = self._logits(x, self._shares(response.layers[0]))
            hits.append(torch.stack([rebuilt.argmax(1), response.logits.argmax(1)]) == labels)
        through_topics, own = (torch.cat(hits, 1).float().mean(1) - 1 / rebuilt.shape[1]).tolist()
        if own <= 0:
            raise DataError("The model is no better than chance on this data. Check its labels.")
        return through_topics / own
