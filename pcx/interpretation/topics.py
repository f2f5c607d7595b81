"""Topic-based interpretation (Yeh et al. 2020): a few directions that suffice to classify."""

from typing import Any, Self

import torch
from sklearn.cluster import kmeans_plusplus
from torch import Tensor, nn
from torch.nn import functional

from pcx.data.batches import main_input
from pcx.data.classes import Classes
from pcx.errors import DataError, ModelError
from pcx.interpretation.method import Method
from pcx.interpretation.response import Response
from pcx.relevance.upper import UpperNetwork
from pcx.support.devices import seeded
from pcx.support.progress import progress_bar

_BATCH = 32
_NEAREST = 2  # the patches of a batch that each topic is drawn to
_COHERENCE = 10.0
_OVERLAP = 10.0


class Topics(Method):
    """Learned directions at a layer, from whose scores the layer is rebuilt.

    Parameters
    ----------
    model : nn.Module, ConceptModel or fitted PCX
        The classifier, whose settings are inherited.
    layer, classes : optional
        As for `Method`. By default those of `model`. Nothing may bypass the layer.
    n_topics : int, default 40
        The number of directions.
    threshold : float, default 0.0
        A patch counts for a topic where their cosine exceeds this.
    steps : int, default 600
        The number of training steps.
    random_state : int, default 0
        Seeds the training.
    progress : bool, optional
        As for `Method`. By default as for `model`.
    """

    needs_fit = True

    def __init__(
        self,
        model: Any,
        layer: str | None = None,
        classes: Classes = None,
        *,
        n_topics: int = 40,
        threshold: float = 0.0,
        steps: int = 600,
        random_state: int = 0,
        progress: bool | None = None,
    ) -> None:
        super().__init__(model, layer, classes, progress=progress)
        self.n_topics, self.threshold, self.steps = n_topics, threshold, steps
        self.random_state = random_state

    def fit(self, data: Any) -> Self:
        """Learn the topics, and how to rebuild the layer from them.

        Parameters
        ----------
        data : tensor, tuple, Dataset, DataLoader or path
            Training images that can be read by index. Without labels, predictions serve.

        Returns
        -------
        self
        """
        with self._fitting(data) as source:
            values, labels = self.training_maps(source, self.random_state)
            most = min(len(values), 100) * values[0, 0].numel()
            if not 0 < self.n_topics <= most:
                raise DataError(f"n_topics must lie between 1 and {most} for this data.")
            with self.concept_model.running_on(values.device), seeded(self.random_state):
                self._initialise(values)
                self._train(main_input(source.example()), values, labels)
        return self

    def _initialise(self, values: Tensor) -> None:
        patches = functional.normalize(values[:: len(values) // 200 + 1]).movedim(1, -1)
        start, _ = kmeans_plusplus(
            patches.flatten(0, -2).cpu().numpy(), self.n_topics, random_state=self.random_state
        )
        self.topics_ = nn.Parameter(values.new_tensor(start))
        self._rebuild = nn.Sequential(
            nn.Linear(self.n_topics, 500, bias=False),
            nn.ReLU(),
            nn.Linear(500, values.shape[1], bias=False),
        ).to(values.device)

    def _train(self, x: Tensor, values: Tensor, labels: Tensor) -> None:
        optimiser = torch.optim.Adam([self.topics_, *self._rebuild.parameters()], 3e-3)
        for _ in progress_bar("Learning topics", self.concept_model.progress, range(self.steps)):
            rows = torch.randperm(len(values))[:_BATCH]
            optimiser.zero_grad()
            self._loss(x, values[rows], labels[rows]).backward()
            optimiser.step()
        self.topics_.requires_grad_(False)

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

    def _upper(self, x: Tensor) -> UpperNetwork:
        engine, (layer,) = self.engine(x)
        settings = self._with_true_gradients()
        upper = settings.cached(
            ("above", engine, layer, x.shape[1:]),
            lambda: settings.above(x, self.choose_layers(engine)[0]),
        )
        if not upper.stands_alone or len(layer.shape) != 4:
            raise ModelError(
                f"Topics need a feature map from which alone the logits follow, and {layer.name!r} "
                "is none. Choose a layer that nothing bypasses; pcx.check lists them."
            )
        return upper

    def _logits(self, x: Tensor, shares: Tensor) -> Tensor:
        rebuilt = self._rebuild(shares.movedim(1, -1)).movedim(-1, 1)
        return self._upper(x)(rebuilt)[:, self.class_map(x).outputs]

    def fields(self, layers: list[Tensor], logits: Tensor) -> list[Tensor]:
        """Give the topics' scores, as one field `(samples, topics, height, width)`."""
        return [self._scores(layers[0])]

    def weights(self, x: Tensor, response: Response, labels: Tensor) -> Tensor:
        """Give gradient times input of the class's lead over the mean, `(samples, topics)`."""
        with self.concept_model.running_on(labels.device):
            shares = self._shares(response.layers[0]).requires_grad_()
            logits = self._logits(x, shares)
            lead = logits.gather(1, labels[:, None])[:, 0] - logits.mean(1)
            return (torch.autograd.grad(lead.sum(), shares)[0] * shares).sum((2, 3))

    def completeness(self, data: Any) -> float:
        """Measure how much of the model's accuracy is kept through the topics.

        Parameters
        ----------
        data : tuple, Dataset, DataLoader or path
            Labelled images.

        Returns
        -------
        float
            The accuracy, on a scale from chance (0) to the model's own (1).
        """
        self.require_fitted()
        source = self.open(data)
        x = main_input(source.example())
        hits = []
        for response, labels in self.passes(source, labelled=True):
            with self.concept_model.running_on(labels.device), torch.no_grad():
                rebuilt = self._logits(x, self._shares(response.layers[0]))
            hits.append(torch.stack([rebuilt.argmax(1), response.logits.argmax(1)]) == labels)
        chance = 1 / len(self.class_map(x))
        through_topics, of_model = (torch.cat(hits, 1).float().mean(1) - chance).tolist()
        if of_model <= 0:
            raise DataError("The model is no better than chance on this data. Check its labels.")
        return through_topics / of_model
