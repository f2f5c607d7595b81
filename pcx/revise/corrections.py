"""`correct`: trying the methods, and returning only a model that passes the check."""

import logging
import re
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import nn

from pcx.errors import CorrectionError, PCXError
from pcx.model.concept_model import ConceptModel
from pcx.revise import clarc, paired
from pcx.revise.checking import Attempt, Check, Correction
from pcx.revise.direction import Direction, find_direction
from pcx.revise.pairs import Pairs
from pcx.revise.reading import Reading
from pcx.revise.training import Schedule

METHODS = ("auto", *paired.METHODS, *clarc.METHODS)
logger = logging.getLogger(__name__)


def correct(
    model: Any,
    layer: str | None,
    data: Any,
    samples: Any = None,
    *,
    artifact: Callable[[Any], Any] | None = None,
    validation: Any = None,
    method: str = "auto",
    steps: int | None = None,
    rate: float | None = None,
    penalty: float = 1.0,
    random_state: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> nn.Module:
    """Make a copy of a model that ignores an artifact, and check that it does.

    The check compares predictions on held-out samples with the artifact and without it. To pass,
    a correction must remove 80 % of its effect, for at most 1 point of accuracy.

    Parameters
    ----------
    model : nn.Module, ConceptModel or fitted PCX
        A classifier, an embedding, a multi-label model or a regression. It is left as it is.
    layer : str or None
        Where to work. None takes the layer that separates the artifact best.
    data : tensor, tuple, Dataset, DataLoader or path
        The training data, which must be readable by index.
    samples : row of an audit's findings, list of int, Direction or fitted PCX, optional
        The samples with the artifact. Those of a run belong to prototypes marked "spurious".
    artifact : callable, optional
        Takes a batch of inputs, and returns it with the artifact added. Without it, pcx imitates
        the artifact of `samples`.
    validation : tuple, Dataset, DataLoader or path, optional
        Labelled samples without the artifact that the model has not seen, for the check. By
        default a part of `data` is held out from the correction.
    method : str, default "auto"
        "auto" tries "last-layer", "balanced", "positions" and "gated", then "fine-tune" if those
        leave something to gain, and keeps the best. You can also name one of these, or one that
        works along a `Direction`: "oblique", "p-clarc", "reactive", "a-clarc" or "rr-clarc". A
        named method that fails the check gives a warning instead of an error.
    steps, rate : optional
        For methods that train: the number of steps, and the learning rate relative to the size of
        each layer's weights. By default 500 and 0.1, and for "fine-tune" by the model's size.
    penalty : float, default 1
        The weight of the penalty in "rr-clarc".
    random_state : int, default 0
        The seed for choosing samples, and for training.
    progress : bool, optional
        Whether long work shows a progress bar. By default as for `model`.
    **options
        Further parameters of `find_direction`.

    Returns
    -------
    nn.Module
        The corrected model, of the same class and in evaluation mode. Its attribute `correction`
        is the `Correction` that says what the check has found.

    Raises
    ------
    CorrectionError
        If no method passes the check, or the artifact can be neither imitated nor checked.

    Examples
    --------
    >>> model = nn.Sequential(nn.Identity(), nn.Linear(3, 2, bias=False))
    >>> model[1].weight.data = torch.tensor([[1.0, 0, 0], [0, 1, 1]])  # column 2 speaks for class 1
    >>> y = torch.arange(200) % 2
    >>> X = 0.1 * torch.randn(200, 3) + torch.eye(3)[y]
    >>> corrected = correct(model, None, (X, y), artifact=lambda x: x + torch.tensor([0, 0, 5]))
    >>> marked = torch.tensor([[1.0, 0, 5]])
    >>> model(marked).argmax().item(), corrected(marked).argmax().item()
    (1, 0)
    """
    method = _method_name(method)
    if not all(value is None or value > 0 for value in (steps, rate, penalty)):
        raise PCXError("steps, rate and penalty must be positive.")
    run = model if hasattr(model, "fit_") else None
    model = ConceptModel.of(model, progress=progress)
    direction = samples if isinstance(samples, Direction) else None
    if direction is not None:
        _require_same_settings(direction, model, layer, options)
        settings = ConceptModel.of(direction.concept_model, progress=progress)
        settings.progress = settings.progress and (model.progress or bool(progress))
        data, samples = direction.source, direction.source.indices[direction.given]
    elif method in clarc.METHODS or options.keys() - {"classes", "device"}:
        direction = find_direction(model, layer, data, samples, **options)
        settings, data = direction.concept_model, direction.source
    else:
        settings = ConceptModel.of(model, layers=layer, **options)
    schedule = Schedule(steps or 0, rate or 0, random_state, settings.progress)
    reading = cache(lambda: Reading(pairs))

    def made_by(name: str) -> nn.Module | None:
        if name in paired.METHODS:
            return paired.METHODS[name](reading(), schedule)
        assert direction is not None
        return clarc.along(model.module, direction, name, schedule, penalty)

    with torch.inference_mode(False):
        try:
            pairs = Pairs(settings, layer, data, samples, artifact, run, random_state)
            check = Check(pairs, validation)
        except CorrectionError as error:
            if method not in clarc.METHODS:
                raise
            warnings.warn(f"The correction is not checked. {error}", stacklevel=2)
            unchecked = made_by(method)
            assert unchecked is not None
            vars(unchecked)["correction"] = None
            return unchecked
        names = ["oblique"] * (direction is not None) + list(paired.METHODS)
        attempts = list(_attempts(names if method == "auto" else [method], made_by, check))
    return _best_of(attempts, check, may_fail=method != "auto")


def _attempts(
    names: list[str], made_by: Callable[[str], nn.Module | None], check: Check
) -> Iterator[Attempt]:
    is_good = False
    for name in names:
        if name == "fine-tune" and is_good:  # it takes far longer than the others
            return
        if (corrected := made_by(name)) is not None:
            attempt = check(name, corrected)
            is_good = is_good or attempt.leaves_little_to_gain
            yield attempt


def _best_of(attempts: list[Attempt], check: Check, may_fail: bool) -> nn.Module:
    if not attempts:
        raise CorrectionError("That method does not fit this model or layer. Use method='auto'.")
    best = min(attempts, key=lambda attempt: (not attempt.passes, attempt.cost))
    correction = Correction.of(best, attempts, check)
    if not best.passes and not may_fail:
        raise CorrectionError(
            f"{correction}\nTry more steps=, or give the artifact as a function. Otherwise, train "
            "the model again with the artifact on samples of all classes, or on none."
        )
    if not best.passes:
        warnings.warn(f"{correction.sentence} Try method='auto'.", stacklevel=3)
    logger.info("%s", correction.sentence)
    vars(best.model)["correction"] = correction
    return best.model


def _method_name(method: str) -> str:
    """The entry of `METHODS` for a spelling such as the papers' "P-ClArC"."""
    names = {name.replace("-", ""): name for name in METHODS} | {"reactivepclarc": "reactive"}
    letters = re.sub(r"[\W_]", "", str(method)).lower()
    if letters not in names:
        raise PCXError(f"method must be one of {', '.join(METHODS)}, not {method!r}.")
    return names[letters]


def _require_same_settings(
    direction: Direction, model: ConceptModel, layer: str | None, options: dict[str, Any]
) -> None:
    direction.require_weights(model)
    if layer not in (None, direction.layer.name):
        raise PCXError(f"The direction lies in {direction.layer.name!r}. Give that layer, or None.")
    if options:
        raise PCXError(f"The direction is found already. Give {list(options)} to find_direction.")
