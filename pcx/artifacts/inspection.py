"""The part of a run's audit that needs its model and its training samples."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from pcx.artifacts.context import context_factors, context_paste
from pcx.artifacts.observer import Observer
from pcx.artifacts.search import ArtifactSearch
from pcx.data.sources import Indexed
from pcx.model.concept_model import ConceptModel
from pcx.run.artifacts import Artifact
from pcx.run.fit import Fit
from pcx.store.reader import RelevanceStore

_CONTEXT_FACTORS = 5


class Inspection:
    """Searches once, and keeps the result in the fit."""

    def __init__(
        self, model: ConceptModel, store: RelevanceStore, fit: Fit, source: Callable[[], Indexed]
    ) -> None:
        self._model, self._store, self._fit, self._source = model, store, fit, source

    @cached_property
    def observer(self) -> Observer:
        return Observer(self._model, self._source())

    def search(self) -> str | None:
        """Fill `fit.search`, or say why that cannot be done."""
        if self._store.fingerprint.get("task"):
            return "They are sought only for classifiers."
        if self.observer.are_tokens:
            return "In text, look at the factors: they show the words that the model relies on."
        if self._fit.search is None:
            with self._model.unchanged():
                self._fit.search = ArtifactSearch(self.observer, self._store).run()
        return None

    def context(self) -> list[Artifact]:
        """The largest context factors, each tested like an artifact."""
        store, fit, found = self._store, self._fit, []
        search = ArtifactSearch(self.observer, store)
        for label, factor, _ in context_factors(store, fit)[:_CONTEXT_FACTORS]:
            if not len(search.recipients(label)):
                continue
            samples, imitation = context_paste(self.observer, store, fit, label, factor)
            tested = search.tested(Artifact(label, samples, "", 1.0, factor=factor), imitation)
            name = fit.notes.factor_names.get((label, factor))
            name = name or (fit.factors[label].names or [""] * (factor + 1))[factor]
            what = f"factor {factor}" + (f" ({name})" if name else "")
            found.append(replace(tested, what=what, p_value=tested.p_effect))
        return found
