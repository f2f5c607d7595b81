"""Judging a corrected model by its predictions with the artifact and without it."""

import html
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pcx.artifacts.effects import Effect, effect_of
from pcx.artifacts.imitation import DONORS, Imitation
from pcx.artifacts.observer import Change, Observer, changed
from pcx.data.batches import Batch, map_tensors
from pcx.data.sources import Indexed
from pcx.errors import CorrectionError, DataError
from pcx.relevance.private import private_copy
from pcx.revise.outcomes import Numbers
from pcx.revise.pairs import Pairs

TO_REMOVE, MOST_LOSS = 0.8, 0.01
_MOST_VALIDATED, _FEW = 1000, 10
_FELT = 0.03  # a smaller rise in probability is too noisy to take a share of
_SMALLEST_SHIFT = 0.1
_UNSEEN_BY_THE_CORRECTION = "training samples; for accuracy on new data, give validation samples"


class Measures(NamedTuple):
    """The outputs of one model."""

    without: Tensor  # of the held-out samples
    with_it: Tensor
    control: Tensor  # with all that a transplant brings but the artifact; often just `without`
    real: Tensor | None  # the lead of marked samples, and of their class with and without a copy


class Attempt(NamedTuple):
    """How one corrected model fares."""

    method: str
    model: nn.Module
    effect: float
    removed: float
    accuracy: float
    marked_accuracy: float
    loss: float  # of accuracy
    loss_error: float  # its standard error
    changed: float  # the share of clean predictions

    @property
    def passes(self) -> bool:
        """Whether enough is removed, at a loss within the limit.

        A few hundred samples measure the loss only roughly, so changed predictions add to it.
        """
        likely_loss = self.loss + self.changed / 6 - self.loss_error / 2
        return self.removed >= TO_REMOVE and likely_loss <= MOST_LOSS

    @property
    def cost(self) -> float:
        """What is left, and what is damaged. A changed prediction is a risk even if right."""
        left = 1 - min(self.removed, 0.95) + (1 - self.marked_accuracy) / 2
        return left + 3 * self.loss + 2 * self.changed

    @property
    def leaves_little_to_gain(self) -> bool:
        """Whether it passes with room to spare."""
        return self.removed >= 0.9 and self.loss <= MOST_LOSS / 2 and self.changed <= 0.06


class Check:
    """The paired test, on samples that no correction has learned from."""

    def __init__(self, pairs: Pairs, validation: Any) -> None:
        self._pairs, self.is_validated = pairs, validation is not None
        if validation is None:
            self._observer, self._indices, self._first = (
                pairs.observer,
                pairs.held_out,
                pairs.renewal,
            )
        else:
            source = pairs.observer.model.open(validation, labelled=True)
            if not isinstance(source, Indexed):
                raise DataError("validation= is read for each method, so it cannot be a stream.")
            if next(source.labels(), None) is None:
                raise DataError("validation= needs labels: (inputs, labels), or class folders.")
            self._observer, self._first = Observer(pairs.observer.model, source), ()
            self._indices = source.sampled(_MOST_VALIDATED, pairs.rng).indices
        self.outcomes = pairs.outcomes
        self._truth = self.outcomes.truth(self._observer, self._indices)
        self._labels = self.outcomes.labels(self._truth)
        self.size = len(self._indices)
        self.label = int(np.bincount(pairs.labels(pairs.marked[:200]), minlength=1).argmax())
        self._before = self._measured(pairs.observer.model.module)
        if pairs.observer.has_margins:
            self.label = 1
        elif not len(pairs.marked):
            rises = self._before.with_it.softmax(1) - self._before.without.softmax(1)
            self.label = int(rises.mean(0).argmax())
        class_name = self.outcomes.name(pairs.observer, self.label)
        if not 0 < (self._labels == self.label).sum() < self.size - 1:
            raise CorrectionError(
                f"The check needs samples of {class_name} that lack the artifact, and samples "
                "of other classes. Pass some as validation=."
            )
        # Every class counts alike, or giving up a class with few clean samples would cost nothing.
        sizes = torch.bincount(self._labels)
        self._weights = (1 / sizes.clamp_min(_FEW) / (sizes / sizes.clamp_min(_FEW)).sum())[
            self._labels
        ].double()
        self.effect = self._effect(self._before)
        self.accuracy = float(self._is_right(self._before) @ self._weights)
        self.marked_accuracy = self._marked_accuracy(self._before)
        if self.effect.probability < _FELT and self.effect.shift < _SMALLEST_SHIFT:
            raise CorrectionError(
                f"Adding the artifact {self.pull}, and hardly raises its logit, so there is "
                "nothing to remove."
                + (" Do the validation samples have it already?" if self.is_validated else "")
            )

    @property
    def pull(self) -> str:
        """What the artifact does to the original model, in words."""
        share = f"{max(self.effect.flips, 0):.0%}"
        return self.outcomes.pull(self._pairs.observer, self.label, share)

    def __call__(self, method: str, model: nn.Module) -> Attempt:
        """Judge a corrected model."""
        before, after = self._before, self._measured(model)
        effect = self._effect(after)
        left = [effect.shift / self.effect.shift] if self.effect.shift >= _SMALLEST_SHIFT else []
        if self.effect.probability >= _FELT:
            # Hiding evidence pulls all logits together, so here only a part of the shift counts.
            left = [effect.probability / self.effect.probability, *(x - 0.3 for x in left)]
        if self.effect.flips >= 0.1:
            left.append(abs(effect.flips) / self.effect.flips)
        if isinstance(self.outcomes, Numbers):  # any move of a number is an error, either way
            left = [abs(self._rise(after) / self._rise(before))]
        left.append(self._turned_against(after))
        removed = float(np.clip(1 - max(left), 0, 1)) * self._on_real_samples(after)
        losses = self._is_right(before) - self._is_right(after)
        return Attempt(
            method,
            model,
            effect.flips,
            removed,
            float(self._is_right(after) @ self._weights),
            self._marked_accuracy(after),
            float(losses @ self._weights),
            float(((losses - losses.mean()) * self._weights).norm()),
            float(self.outcomes.has_changed(before.without, after.without).double().mean()),
        )

    def _marked_accuracy(self, measures: Measures) -> float:
        return float(self.outcomes.is_right(measures.with_it, self._truth) @ self._weights)

    def _turned_against(self, after: Measures) -> float:
        """How much more its own class suffers from the artifact than others do, beyond noise."""
        lost = self._is_right(after) - self.outcomes.is_right(after.with_it, self._truth)
        own, others = lost[self._labels == self.label], lost[self._labels != self.label]
        return float(own.mean() - others.mean() - own.std().nan_to_num(1) / len(own) ** 0.5)

    def _on_real_samples(self, after: Measures) -> float:
        """Below 1 if a correction acts on the imitation, but far less on the real artifact."""
        if after.real is None or self._before.real is None:
            return 1.0
        real, imitated, clean = (self._before.real - after.real).tolist()
        return (
            float(np.clip((real - clean) / (imitated - clean) / 0.7, 0, 1))
            if imitated > clean
            else 1.0
        )

    def _effect(self, measures: Measures) -> Effect:
        return effect_of(*self._pair_of_others(measures), self.label)

    def _rise(self, measures: Measures) -> float:
        control, with_it = self._pair_of_others(measures)
        return float((with_it - control)[:, self.label].mean())

    def _pair_of_others(self, measures: Measures) -> tuple[Tensor, Tensor]:
        logits, is_other = self.outcomes.logits, self._labels != self.label
        return logits(measures.control[is_other]), logits(measures.with_it[is_other])

    def _is_right(self, measures: Measures) -> Tensor:
        return self.outcomes.is_right(measures.without, self._truth)

    def _measured(self, module: nn.Module) -> Measures:
        pairs, first = self._pairs, self._first
        model = private_copy(module, pairs.observer.engine.device)
        without = _logits(model, self._observer, self._indices, first)
        with_it = _logits(model, self._observer, self._indices, (*first, pairs.to_check))
        if not isinstance(pairs.to_check, Imitation):
            return Measures(without, with_it, without, None)
        control, sham = without, pairs.to_check.control()
        if sham is not None:
            control = _logits(model, self._observer, self._indices, (*first, sham))
        unmarked = np.r_[pairs.held_out, pairs.fitting]
        alike = unmarked[pairs.labels(unmarked) == self.label][:DONORS]
        if not len(alike):
            return Measures(without, with_it, control, None)
        groups = (pairs.marked[-DONORS:], ()), (alike, (pairs.to_check,)), (alike, ())
        logits = (self.outcomes.logits(_logits(model, pairs.observer, *group)) for group in groups)
        leads = [(x[:, self.label] - x.mean(1)).mean() for x in logits]
        return Measures(without, with_it, control, torch.stack(leads))


def _logits(
    model: nn.Module, observer: Observer, indices: np.ndarray, changes: tuple[Change, ...]
) -> Tensor:
    def classify(batch: Batch) -> Tensor:
        with observer.model.running_on(observer.engine.device), torch.no_grad():
            return class_logits(model, observer, changed(batch, changes)).float().cpu()

    return torch.cat(observer.run(indices, classify))


def class_logits(model: nn.Module, observer: Observer, inputs: Any) -> Tensor:
    """The logits of the data's classes, in an ordinary pass of a model on the engine's device."""
    network = observer.engine.network
    placed = map_tensors(inputs, lambda x: network.place(x, fast=False))
    return network.plain_logits(model, placed)[:, observer.extractor.classes.outputs]


@dataclass(frozen=True, repr=False, eq=False)
class Correction:
    """What the check of a correction has found. A corrected model has it as `correction`.

    Attributes
    ----------
    method : str
        The one that was kept.
    removed : float
        The share of the artifact's effect that is gone, by the least favourable of: predictions,
        probabilities, logits, and the real samples with the artifact.
    passed : bool
    sentence : str
    table : DataFrame
        A row for the original model and for each method: the `effect` (the share of other classes'
        samples that the artifact turns into its class) and the share `removed`; without the
        artifact, the balanced `accuracy` and the share of predictions that has `changed`; the
        `marked_accuracy` with it; and whether it has `passed`.
    """

    method: str
    removed: float
    passed: bool
    sentence: str
    table: pd.DataFrame

    @classmethod
    def of(cls, best: Attempt, attempts: list[Attempt], check: Check) -> Self:
        """Sum up the attempts."""
        original = check.effect.flips, 0.0, check.accuracy, check.marked_accuracy, 0.0, False
        rows = {"original": original} | {
            x.method: (x.effect, x.removed, x.accuracy, x.marked_accuracy, x.changed, x.passes)
            for x in attempts
        }
        columns = ["effect", "removed", "accuracy", "marked_accuracy", "changed", "passed"]
        table = pd.DataFrame(rows.values(), list(rows), columns).rename_axis("model")
        verdict = f"Corrected by {best.method!r}"
        if not best.passes:
            fault = "removes too little" if best.removed < TO_REMOVE else "costs too much accuracy"
            verdict = f"The check has failed, since {best.method!r} {fault}"
        kind = "validation samples" if check.is_validated else _UNSEEN_BY_THE_CORRECTION
        sentence = (
            f"{verdict}: {best.removed:.0%} of the artifact's effect is gone. "
            f"In the original it {check.pull}, and now {max(best.effect, 0):.0%}. "
            f"{check.outcomes.accuracy} without it goes "
            f"from {check.accuracy:.1%} to {best.accuracy:.1%}, on {check.size:,} {kind}."
        )
        return cls(best.method, best.removed, best.passes, sentence, table)

    def __repr__(self) -> str:
        return f"{self.sentence}\n{self.table.round(3).to_string()}"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self.sentence)}</p>{self.table.round(3).to_html()}"
