"""Moving each prototype onto a real training patch."""

import warnings
from collections.abc import Iterator
from itertools import chain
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

Patch = tuple[int, int]  # the row of an image, and a cell in its feature map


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
    ids = torch.arange(model.n_prototypes)
    if distinct:
        rows, cells = _distinct_patches(model, feed, distances, found.cells)
    else:
        rows = distances.argmin(0)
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


def _distinct_patches(
    model: PrototypeNetwork, feed: Feed, distances: Tensor, cells: Tensor
) -> tuple[Tensor, Tensor]:
    """Give each prototype's row and cell. The nearest prototypes choose first.

    Neighbouring patches look alike, so each image's nearest patch is tried before any other.
    """
    least, chosen_rows = distances.min(0)
    chosen_cells = cells[chosen_rows, torch.arange(model.n_prototypes)]
    taken: set[Patch] = set()
    n_sharing = 0
    for j in least.argsort(stable=True).tolist():
        n_candidates = int(distances[:, j].isfinite().sum())
        if not n_candidates:
            continue
        rows = distances[:, j].argsort(stable=True)[:n_candidates]
        nearest = zip(rows.tolist(), cells[rows, j].tolist(), strict=True)
        patches = chain(nearest, _all_patches(model, feed, j, rows.sort().values.numpy()))
        free = next((patch for patch in patches if patch not in taken), None)
        if free is None:
            n_sharing += 1
        else:
            chosen_rows[j], chosen_cells[j] = free
            taken.add(free)
    if n_sharing:
        warnings.warn(
            f"{n_sharing} prototypes share a patch with another, since their classes have too few "
            "patches. Add images, or use fewer prototypes.",
            stacklevel=3,
        )
    return chosen_rows, chosen_cells


def _all_patches(
    model: PrototypeNetwork, feed: Feed, prototype: int, rows: np.ndarray
) -> Iterator[Patch]:
    """Yield all patches of some images, from the nearest to the prototype to the farthest."""
    maps = [model.similarity.distances(z)[:, prototype].cpu() for z, _ in feed.features(rows)]
    distances = torch.cat(maps).flatten(1)
    for place in distances.flatten().argsort(stable=True).tolist():
        image, cell = divmod(place, distances.shape[1])
        yield int(rows[image]), cell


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
