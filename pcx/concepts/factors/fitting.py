"""One class's factors, from a bounded sample of it."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from pcx.concepts.factors.context import clearest_users, context_shares
from pcx.concepts.factors.dictionary import (
    MAX_FACTORS,
    Dictionary,
    FactorBasis,
    Selection,
    fit_dictionary,
)
from pcx.concepts.factors.reading import Reader, Reading
from pcx.concepts.factors.reference import read_reference
from pcx.data.sources import Indexed
from pcx.errors import DataError
from pcx.model.focus import Focus
from pcx.model.grid import resized
from pcx.relevance.layers import Layer
from pcx.run.factors import ClassFactors
from pcx.run.members import Members
from pcx.store.reader import RelevanceStore

SAMPLES = 40  # of a class, and a few more where it has rare prototypes
_SAMPLES_A_PROTOTYPE = 6
_POSITIONS = 3_000
_BY_RELEVANCE = 0.7  # the other positions are drawn evenly, so that a mere artifact has a factor
_KEPT_VALUES = 50_000_000  # a larger sample is read twice instead
_STORED_SIDE = {1: 128, 2: 16, 3: 8}  # by the number of a map's axes
_REGION_SIDE = 32  # a box may be small
_SHARED_VALUES = 120_000_000  # of the classes that are read together


def draw_sample(members: Members) -> np.ndarray:
    """Draw places among the members, with enough of every prototype."""
    order, drawn = np.random.default_rng(0).permutation(len(members.rows)), []
    for prototype, share in enumerate(members.shares):
        count = max(_SAMPLES_A_PROTOTYPE, round(share * SAMPLES))
        drawn += order[members.prototype[order] == prototype][:count].tolist()
    return np.sort(drawn)


def fit_factors(
    reader: Reader, source: Indexed, store: RelevanceStore, classes: Iterable[Members]
) -> Iterator[tuple[int, ClassFactors]]:
    """Fit each class's factors. Classes that share samples are read in one pass over those."""
    layer = reader.find_layer(source.example())
    values = reader.activations(source.example()).numel() if store.has("samples/box") else 0
    values = values or math.prod(layer.shape) // 2
    budget = _SHARED_VALUES if store.fingerprint.get("task") else 0
    for group in _in_groups(classes, budget / values):
        rows = np.sort(np.concatenate([each.rows[draw_sample(each)] for each in group]))
        read = partial(_read_rows, reader, source, store, rows, f"Factors of {group[0].name}")
        kept = list(read()) if len(group) > 1 or len(rows) * values <= _KEPT_VALUES else None
        for members in group:
            readings = partial(_of_class, read if kept is None else kept.copy, members)
            yield members.label, _fit_class(reader, source, store, members, layer, readings)


def _in_groups(classes: Iterable[Members], most_rows: float) -> Iterator[list[Members]]:
    group: list[Members] = []
    for members in classes:
        if group and sum(len(draw_sample(each)) for each in [*group, members]) > most_rows:
            yield group
            group = []
        group.append(members)
    if group:
        yield group


def _read_rows(
    reader: Reader, source: Indexed, store: RelevanceStore, rows: np.ndarray, title: str
) -> Iterator[tuple[np.ndarray, Reading]]:
    stored = store.rows()[rows]
    boxes = [None] * len(rows) if stored.box is None else list(stored.box)
    foci = [Focus(int(label), box=box) for label, box in zip(stored.label, boxes, strict=True)]
    for places, reading in reader.of_targets(source, stored.index, foci, title):
        yield rows[places], reading


def _of_class(
    read: Callable[[], Iterable[tuple[np.ndarray, Reading]]], members: Members
) -> Iterator[tuple[np.ndarray, Reading]]:
    for rows, reading in read():
        places = np.flatnonzero(np.isin(rows, members.rows))
        if len(places):
            yield rows[places], reading if len(places) == len(rows) else reading.take(places)


def _fit_class(
    reader: Reader,
    source: Indexed,
    store: RelevanceStore,
    members: Members,
    layer: Layer,
    readings: Callable[[], Iterable[tuple[np.ndarray, Reading]]],
) -> ClassFactors:
    """Fit the factors, and measure how the class's sample uses them."""
    sample = draw_sample(members)
    reference = read_reference(reader, source, store, members.label)
    if layer.basis is None:
        seen = chain(
            (reading for _, reading in readings()), reference.readings if reference else ()
        )
        positions = draw_positions(seen, _POSITIONS // len(sample))
        if positions is None:
            raise DataError(f"No relevance for {members.name!r} reaches {layer.name!r}.")
        arrays = vars(fit_dictionary(*positions))
    else:
        sizes = np.abs(store.vectors(layer.name, members.rows)[:, :-1].mean(0))
        arrays = {"concepts": np.argsort(-sizes, kind="stable")[:MAX_FACTORS]}
    factors = ClassFactors(layer.name, sample, *np.empty((3, 0)), **arrays)

    basis, shares, relevance, likeness = basis_of(factors, layer), [], [], []
    baseline = reference.baseline(basis) if reference else None
    for _, reading in readings():
        use = reading.use(basis, baseline)
        shares.append(use.shares.numpy())
        relevance += _without_padding(use.relevance, reading.is_real)
        likeness += _without_padding(use.likeness, reading.is_real)
    is_text = reading.is_real is not None
    side = _REGION_SIDE if reading.is_local else None
    factors = replace(
        factors,
        shares=np.concatenate(shares),
        relevance=_stacked(relevance, is_text, side),
        presence=_stacked(presence_of(likeness), is_text, side),
        baseline=baseline,
    )
    if reading.is_local:
        chosen = members.rows[sample[clearest_users(factors.shares[:, :-1])]]
        targets = (
            (store.rows()[rows[place]], reading.take(np.array([place])))
            for rows, reading in readings()
            for place in np.flatnonzero(np.isin(rows, chosen))
        )
        outside = context_shares(reader, source, basis, targets)
        factors = replace(factors, context_shares=outside, is_context=(outside > 0.5).tolist())
    return factors.largest_first(members)


def basis_of(factors: ClassFactors, layer: Layer) -> FactorBasis:
    """Rebuild the basis whose concepts are these factors."""
    if factors.concepts is None:
        assert factors.directions is not None and factors.emphasis is not None
        return Dictionary(factors.directions, factors.emphasis)
    assert layer.basis is not None
    return Selection(layer.basis, factors.concepts.tolist(), layer.concepts - 1)


def draw_positions(readings: Iterable[Reading], each: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Draw activations and gradients at `each` positions of a sample, most by their relevance."""
    generator, drawn = torch.Generator().manual_seed(0), []
    for reading in readings:
        skipped = reading.grid.skipped if reading.grid else 0
        for pair in torch.stack([reading.activations, reading.gradients], 1)[..., skipped:].cpu():
            pair = pair[..., pair.any(1).all(0)]  # padding has no gradient
            relevance = pair.prod(0).sum(0).abs()
            if relevance.any():
                evenly = (1 - _BY_RELEVANCE) / len(relevance)
                chances = _BY_RELEVANCE * relevance / relevance.sum() + evenly
                count = min(max(1, each), 4 * len(chances))
                drawn.append(
                    pair[..., torch.multinomial(chances, count, True, generator=generator)]
                )
    if not drawn:
        return None
    activations, gradients = torch.cat(drawn, 2).transpose(1, 2).contiguous().numpy()
    return activations, gradients


def presence_of(likeness: list[np.ndarray]) -> list[np.ndarray]:
    """Rescale each sample's (factors, *grid): 0 up to a factor's median, and 1 at its largest."""
    flat = np.hstack([each.reshape(len(each), -1) for each in likeness])
    low = np.median(flat, axis=1)
    span = (flat.max(1) - low).clip(1e-30)
    return [((each.T - low) / span).T.clip(0) for each in likeness]


def _without_padding(maps: Tensor, is_real: Tensor | None) -> list[np.ndarray]:
    if is_real is None:
        return list(maps.numpy())
    return [each[:, real].numpy() for each, real in zip(maps, is_real.cpu(), strict=True)]


def _stacked(maps: list[np.ndarray], is_text: bool, longest_side: int | None) -> np.ndarray:
    """Bring the samples' maps to one small shape."""
    if is_text:
        longest = max(each.shape[1] for each in maps)
        maps = [np.pad(each, [(0, 0), (0, longest - each.shape[1])]) for each in maps]
    elif maps[0].ndim > 1:
        longest_side = longest_side or _STORED_SIDE[maps[0].ndim - 1]
        shape = tuple(min(side, longest_side) for side in maps[0].shape[1:])
        maps = [resized(each, shape) for each in maps]
    return np.stack(maps).astype(np.float16)
