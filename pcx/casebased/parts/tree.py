"""A soft decision tree, held as a table of paths so that it runs as a few tensor operations."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcx.errors import ModelError
from pcx.relevance.redirect import nonzero, redirect

END = -1
Inference = Literal["soft", "sample_max", "greedy"]


class TreeHead(nn.Module):
    """Prototype scores are the probabilities of "present". Returns log-probabilities of classes.

    Row `l` of `paths` lists the edges from the root to leaf `l`, padded with `END`. The edge
    `2 * j` means that prototype `j` is absent, and `2 * j + 1` that it is present.
    """

    paths: Tensor
    leaves: Tensor  # (leaves, classes), before the softmax

    def __init__(self, classes: int, depth: int) -> None:
        super().__init__()
        leaf = torch.arange(2**depth)[:, None]
        level = torch.arange(depth)
        present = (leaf >> (depth - 1 - level)) & 1
        steps = torch.where(present == 1, 2 ** (depth - 1 - level), 1)  # branches in pre-order
        self.register_buffer("paths", 2 * (steps.cumsum(1) - steps) + present)
        self.register_buffer("leaves", torch.zeros(2**depth, classes))

    def edges(self, scores: Tensor) -> Tensor:
        """The log-probability of every edge, and last a zero for `END`."""
        present = scores.float().clamp(1e-37, 1 - 2**-24)
        both = torch.stack([torch.log1p(-present), present.log()], 2)
        return functional.pad(both.flatten(1), (0, 1))

    def arrivals(self, scores: Tensor) -> Tensor:
        """The log-probability of reaching each leaf, `(samples, leaves)`."""
        return _pick(self.edges(scores), self.paths).sum(2)

    def mix(self, arrivals: Tensor) -> Tensor:
        """Weigh the leaves' class distributions by `arrivals`, and take the logarithm."""
        with torch.autocast(arrivals.device.type, enabled=False):
            return (arrivals.exp() @ self.leaves.softmax(1)).clamp_min(1e-37).log()

    def forward(self, scores: Tensor) -> Tensor:
        """Turn scores `(samples, prototypes)` into log-probabilities `(samples, classes)`."""
        return self.mix(self.arrivals(scores))

    def leaf_taken(self, scores: Tensor, inference: Inference, label: int | None = None) -> Tensor:
        """Find each sample's likeliest leaf, or the leaf that adds most to the class `label`."""
        if inference == "greedy":
            scores = (scores > 0.5).float()
        arrivals = self.arrivals(scores)
        if label is not None and inference == "soft":
            arrivals = arrivals + self.leaves.log_softmax(1)[:, label]
        return arrivals.argmax(1)

    def with_relevance(self, scores: Tensor, output: Tensor, leaf: Tensor) -> Tensor:
        """`output`, whose relevance is the class's probability, divided along the path to `leaf`.

        Each prototype gets its share of the path's log-probability.
        """

        def pullback(signal: Tensor) -> Tensor:
            values = scores.detach().float()
            path = self.paths[leaf]
            edges = self.edges(values)
            terms = edges.gather(1, path % edges.shape[1])
            parts = terms / nonzero(terms.sum(1, keepdim=True))
            shares = torch.zeros_like(values).scatter_add_(1, path.clamp_min(0) // 2, parts)
            return (signal * output.exp()).sum(1, keepdim=True) * shares / nonzero(values)

        return redirect(scores, output, pullback)

    def leaf_gains(self, arrivals: Tensor, output: Tensor, labels: Tensor) -> Tensor:
        """Each leaf's part in the correct classes' probabilities, summed over the batch."""
        weights = (arrivals - output.gather(1, labels[:, None])).exp()
        gains = torch.zeros_like(self.leaves).index_add_(1, labels, weights.T)
        return gains * self.leaves.softmax(1)

    def members_of(self, prototypes: int) -> Tensor:
        """A prototype stands for the top classes of the leaves below it."""
        members = self.leaves.new_zeros(prototypes, self.leaves.shape[1], dtype=torch.bool)
        leaf, level = (self.paths != END).nonzero().T
        members[self.paths[leaf, level] // 2, self.leaves.argmax(1)[leaf]] = True
        return members

    def prune(self, threshold: float) -> Tensor:
        """Drop the leaves that are no surer than this. Returns the prototypes that still decide."""
        sure = self.leaves.softmax(1).amax(1) > threshold
        if sure.sum() < 2:
            raise ModelError(
                f"Fewer than two leaves are surer of a class than {threshold:.3g}, so pruning "
                "would leave no tree. Train for longer, or lower prune_below."
            )
        paths = self.paths[sure]
        # A branch still decides only if its other edge is in use too. The rest are cut out.
        both_ways = torch.isin(paths ^ 1, paths) & (paths != END)
        order = (~both_ways).int().argsort(dim=1, stable=True)
        paths = paths.masked_fill(~both_ways, END).gather(1, order)
        depth = int(both_ways.sum(1).max())
        self.paths = paths[:, :depth]
        self.leaves = self.leaves[sure]
        return (paths[paths != END] // 2).unique()

    def keep(self, ids: Tensor) -> None:
        """Renumber the edges for a model that has only the prototypes `ids` left."""
        renumbered = 2 * torch.searchsorted(ids, self.paths // 2) + self.paths % 2
        self.paths = torch.where(self.paths == END, END, renumbered)


def _pick(edges: Tensor, paths: Tensor) -> Tensor:
    """`edges[:, paths]`, with a backward pass that is faster and repeats exactly."""
    return edges.index_select(1, paths.flatten() % edges.shape[1]).unflatten(1, paths.shape)
