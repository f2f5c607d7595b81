"""Moving each prototype onto a real training patch."""

import warnings
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcx.casebased.parts.similarity import vectors_at
from pcx.casebased.parts.sources import NO_SOURCE, SourcePatches
from pcx.casebased.training.feed import Feed
from pcx.data.batches import main_input
from pcx.data.display import Display

if TYPE_CHECKING:
    from pcx.casebased.model import CaseBasedModel


class Scan(NamedTuple):
    """Each plain image's nearest patch to each prototype."""

    distances: Tensor  # (images, prototypes)
    cells: Tensor
    labels: Tensor


@torch.no_grad()
def scan(model: "CaseBasedModel", feed: Feed) -> Scan:
    parts = [(*model.similarity.nearest(z), labels) for z, labels in feed.features()]
    return Scan(*(torch.cat(part).cpu() for part in zip(*parts, strict=True)))


@torch.no_grad()
def project(model: "CaseBasedModel", feed: Feed, move: bool = True, distinct: bool = False) -> None:
    """Find each prototype's nearest patch in images of its classes. Earlier images win ties."""
    found = scan(model, feed)
    distances = found.distances.masked_fill_(~model.members.cpu().T[found.labels], torch.inf)
    rows = _distinct_rows(distances, found.cells) if distinct else distances.argmin(0)
    ids = torch.arange(model.n_prototypes)
    cells, reached = found.cells[rows, ids], distances[rows, ids].isfinite()
    used, image = rows.unique(return_inverse=True)
    if move:
        done, prototypes = 0, model.similarity.prototypes
        for z, _ in feed.features(used.numpy()):
            own = ids[reached & (image >= done) & (image < done + len(z))]
            vectors = vectors_at(z[image[own] - done], cells[own, None].to(z.device))
            prototypes[own], done = vectors[:, 0], done + len(z)
    indices = torch.from_numpy(feed.plain.indices.astype(np.int64))
    model.sources = SourcePatches(
        indices[rows].masked_fill(~reached, NO_SOURCE), found.labels[rows], cells, image,
        *_pictures(feed, indices[used].numpy()),
    )  # fmt: skip
    if (unreached := ~reached & model.members.cpu().any(1)).any():
        warnings.warn(
            f"{int(unreached.sum())} prototypes have no source patch, since the data has no image "
            "of their classes. Add such images, or lower n_classes.",
            stacklevel=2,
        )


def _distinct_rows(distances: Tensor, cells: Tensor) -> Tensor:
    """The nearest prototypes choose first. One that finds every patch taken shares its nearest."""
    least, rows = distances.min(0)
    taken: set[tuple[int, int]] = set()
    for j in least.argsort(stable=True).tolist():
        order = distances[:, j].argsort(stable=True)[: int(distances[:, j].isfinite().sum())]
        patches = zip(order.tolist(), cells[order, j].tolist(), strict=True)
        if free := next((patch for patch in patches if patch not in taken), None):
            rows[j] = free[0]
            taken.add(free)
    return rows


def _pictures(feed: Feed, indices: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    batches = [main_input(b.inputs).cpu() for b in feed.plain.batches_of(indices, feed.device)]
    extremes = torch.cat([f(x, (2, 3), True) for x in batches for f in (torch.amin, torch.amax)])
    known = feed.plain.normalisation
    display = Display.known(*known) if known else Display.estimated(extremes)
    images = torch.cat([display.to_pixels(x).byte() for x in batches])
    return images, torch.tensor(display.black).float(), torch.tensor(display.white).float()


def collapsed_classes(model: "CaseBasedModel") -> list[int]:
    """The classes with several prototypes that all lie on one patch."""
    assert model.sources is not None
    patches = torch.stack([model.sources.index, model.sources.cell], 1)
    members = model.members.cpu() & (model.sources.index != NO_SOURCE)[:, None]
    return [
        label
        for label, own in enumerate(members.T)
        if own.sum() > 1 and len(patches[own].unique(dim=0)) == 1
    ]
