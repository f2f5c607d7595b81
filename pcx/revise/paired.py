"""Corrections that learn from pairs: the same samples with an artifact and without it.

Each gives a corrected copy, or None if it does not fit the model.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcx.data.batches import Batch
from pcx.revise.checking import class_logits
from pcx.revise.copies import attach_shift, copy_of
from pcx.revise.erasing import Eraser
from pcx.revise.pairs import Pairs
from pcx.revise.reading import Reading
from pcx.revise.training import Schedule, trained, weights_above

_BATCH = 16
_LARGE = 1_000_000  # weights


def last_layer(reading: Reading, schedule: Schedule) -> nn.Module | None:
    """Erase the artifact from the last features, and fold that into the last layer."""
    if reading.features is None:
        return None
    eraser = Eraser()
    eraser.add(*reading.features)
    (matrix, offset, _), (weight, bias) = eraser.solve(), reading.head_weights()
    return reading.with_head(weight @ matrix, bias + weight @ offset)


def balanced(reading: Reading, schedule: Schedule) -> nn.Module | None:
    """Refit the last layer with every class as often with the artifact as without it.

    This is deep feature reweighting (Kirichenko et al. 2023), with a pull to the old weights.
    """
    observer = reading.pairs.observer
    if observer.has_margins or observer.engine.network.head is not None:
        return None  # the last layer does not choose among classes
    if reading.features is None or len(reading.head_weights()[0]) != observer.engine.n_outputs:
        return None
    (weight, bias), outputs = reading.head_weights(), observer.extractor.classes.outputs
    features, labels = reading.features.flatten(0, 1), reading.labels.repeat(2)
    centre, scale = features.mean(0), features.std(0).mean().clamp_min(1e-12)
    standard = functional.pad((features - centre) / scale, (0, 1), value=1)
    logits = (features @ weight.T + bias)[:, outputs]
    balance = 1 / torch.bincount(labels, minlength=len(outputs)).clamp_min(1)
    change = torch.zeros(len(outputs), standard.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS([change], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = functional.cross_entropy(logits + standard @ change.T, labels, balance)
        value = value + 0.02 * change[:, :-1].square().sum()
        value.backward()
        return value

    with torch.enable_grad():
        optimiser.step(loss)
    step = change.detach()[:, :-1] / scale
    weight, bias = weight.clone(), bias.clone()
    weight[outputs] += step
    bias[outputs] += change.detach()[:, -1] - step @ centre
    return reading.with_head(weight, bias)


def positions(reading: Reading, schedule: Schedule) -> nn.Module | None:
    """Erase the artifact at each position of the layer that separates it best."""
    solved = {layer: eraser.solve() for layer, eraser in reading.erasers.items() if eraser}
    if not solved:
        return None
    layer = max(solved, key=lambda layer: solved[layer][2])
    observer, (matrix, offset, _) = reading.pairs.observer, solved[layer]
    corrected = copy_of(observer.model.module)
    attach_shift(corrected, observer.engine, layer, {"matrix": matrix, "offset": offset})
    return corrected


def gated(reading: Reading, schedule: Schedule) -> nn.Module | None:
    """Erase the artifact only from inputs in which a classifier finds it. Others stay exact."""
    erasers = {layer: eraser for layer, eraser in reading.erasers.items() if eraser}
    if not erasers:
        return None
    gates = {layer: eraser.gate() for layer, eraser in erasers.items()}
    best, order = (
        max(accuracy for _, accuracy in gates.values()),
        list(reading.pairs.observer.engine.layers.all),
    )
    # The later the layer, the less can make the artifact count again.
    good = [layer for layer, (_, accuracy) in gates.items() if accuracy >= best - 0.02]
    layer = max(good, key=lambda layer: order.index(layer.site))
    matrix, offset, _ = erasers[layer].solve(is_gated=True)
    corrected = copy_of(reading.pairs.observer.model.module)
    numbers = {"matrix": matrix, "offset": offset, "gate": gates[layer][0]}
    attach_shift(corrected, reading.pairs.observer.engine, layer, numbers)
    return corrected


def fine_tune(reading: Reading, schedule: Schedule) -> nn.Module:
    """Train the model to give, with the artifact or without, what it gave without."""
    pairs, observer = reading.pairs, reading.pairs.observer
    example = observer.source.example(2)
    is_large = sum(weight.numel() for weight in reading.model.parameters()) > _LARGE
    # The early layers of a large model cost most of the time, and hold what it knows in general.
    layer = pairs.layer or (observer.layers[-1].name if is_large and observer.layers else None)
    upper = observer.model.above(example, layer)
    batches = _endless(pairs)

    def loss() -> Tensor:
        batch = next(batches)
        clean = batch.inputs
        for change in pairs.renewal if pairs.rng.random() < 0.7 else ():
            clean = change(clean, pairs.rng)
        with torch.no_grad():
            target = class_logits(reading.model, observer, clean)
        both = (
            class_logits(upper.model, observer, x)
            for x in (clean, pairs.to_learn(clean, pairs.rng))
        )
        return torch.stack([pairs.outcomes.distance(x, target) for x in both]).sum()

    with observer.model.running_on(observer.engine.device):
        weights = weights_above(upper, observer.engine, example, everywhere=layer is None)
        layers = sum(weight.ndim > 1 for weight in weights.values())
        schedule = schedule.by_default(160 if is_large else 400, 0.06 / layers)
        return copy_of(observer.model.module, trained(weights, loss, schedule))


def _endless(pairs: Pairs) -> Iterator[Batch]:
    while True:
        chosen = pairs.rng.permutation(pairs.fitting)[:_BATCH]
        yield from pairs.observer.source.load_by_size(chosen)


METHODS: dict[str, Callable[[Reading, Schedule], nn.Module | None]] = {
    "last-layer": last_layer,
    "balanced": balanced,
    "positions": positions,
    "gated": gated,
    "fine-tune": fine_tune,
}
