"""Moving each prototype onto a real training patch."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pcx.casebased.network import PrototypeNetwork
from pcx.casebased.parts.similarity import vectors_at
from pcx.casebased.parts.sources import NO_SOURCE, SourcePatches
from pcx.casebased.training.feed import Feed
from pcx.data.batches import main_input
from pcx.data.display import Display


class Scan(NamedTuple):
    """Each plain image's nearest patch to each prototype."""

    distances: Tensor  # (images, prototypes)
    cells: Tensor
    labels: Tensor


@torch.no_grad()
def scan(model: PrototypeNetwork, feed: Feed) -> Scan:
    """Compare every prototype with every plain training image."""
    parts = [(*model.similarity.nearest(z), labels) for z, labels in feed.features()]
    return Scan(*(torch.cat(part).cpu() for part in zip(*parts, strict=True)))


@torch.no_grad()
def project(model: PrototypeNetwork, feed: Feed, move: bool = True, distinct: bool = False) -> None:
    """Find each prototype's nearest patch in images of its classes. Earlier images win ties."""
    found = scan(model, feed)
    members = model.members.cpu()
    distances = found.distances.masked_fill_(~members.T[found.labels], torch.inf)
    rows = _distinct_rows(distances, found.cells) if distinct else distances.argmin(0)
    ids = torch.arange(model.n_prototypes)
    cells = found.cells[rows, ids]
    has_source = distances[rows, ids].isfinite()
    used_rows, image = rows.unique(return_inverse=True)
    if move:
        start = 0
        for z, _ in feed.features(used_rows.numpy()):
            in_batch = ids[has_source & (image >= start) & (image < start + len(z))]
            vectors = vectors_at(z[image[in_batch] - start], cells[in_batch, None].to(z.device))
            model.similarity.prototypes[in_batch] = vectors[:, 0]
            start += len(z)
    indices = torch.from_numpy(feed.plain.indices.astype(np.int64))
    images, display = _source_images(feed, indices[used_rows].numpy())
    model.sources = SourcePatches(
        index=indices[rows].masked_fill(~has_source, NO_SOURCE),
        label=found.labels[rows],
        cell=cells,
        image=image,
        images=images,
        black=torch.tensor(display.black).float(),
        white=torch.tensor(display.white).float(),
    )
    lacks_source = ~has_source & members.any(1)
    if lacks_source.any():
        warnings.warn(
            f"{int(lacks_source.sum())} prototypes have no source patch, since the data has no "
            "image of their classes. Add such images, or lower n_classes.",
            stacklevel=2,
        )


def _distinct_rows(distances: Tensor, cells: Tensor) -> Tensor:
    """The nearest prototypes choose first. One that finds every patch taken shares its nearest."""
    least, rows = distances.min(0)
    taken: set[tuple[int, int]] = set()
    for j in least.argsort(stable=True).tolist():
        n_candidates = int(distances[:, j].isfinite().sum())
        order = distances[:, j].argsort(stable=True)[:n_candidates]
        patches = zip(order.tolist(), cells[order, j].tolist(), strict=True)
        free = next((patch for patch in patches if patch not in taken), None)
        if free is not None:
            rows[j] = free[0]
            taken.add(free)
    return rows


def _source_images(feed: Feed, indices: np.ndarray) -> tuple[Tensor, Display]:
    """Read images in 8 bits, with the map between those and the model's inputs."""
    batches = [main_input(b.inputs).cpu() for b in feed.plain.batches_of(indices, feed.device)]
    extremes = []
    for x in batches:
        extremes += [x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)]
    display = Display.of(torch.cat(extremes), feed.plain.normalisation)
    return torch.cat([display.to_pixels(x).byte() for x in batches]), display


def collapsed_classes(model: PrototypeNetwork) -> list[int]:
    """The classes with several prototypes that all lie on one patch."""
    assert model.sources is not None
    patches = torch.stack([model.sources.index, model.sources.cell], 1)
    members = model.members.cpu() & (model.sources.index != NO_SOURCE)[:, None]
    return [
        label
        for label, in_class in enumerate(members.T)
        if in_class.sum() > 1 and len(patches[in_class].unique(dim=0)) == 1
    ]
