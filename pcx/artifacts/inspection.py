"""The part of a run's audit that needs its model and its training samples."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from pcx.artifacts.context import context_factors, context_paste
from pcx.artifacts.numbers import residuals_of
from pcx.artifacts.observer import Observer
from pcx.artifacts.search import ArtifactSearch
from pcx.data.sources import Indexed
from pcx.errors import DataError
from pcx.model.concept_model import ConceptModel
from pcx.model.stored import can_explain
from pcx.model.tasks import Regression
from pcx.run.artifacts import Artifact, Search
from pcx.run.fit import Fit
from pcx.store.reader import RelevanceStore

_CONTEXT_FACTORS = 5


class Inspection:
    """Searches once, and keeps the result in the fit. `source` opens the training samples."""

    def __init__(
        self,
        model: ConceptModel,
        store: RelevanceStore,
        fit: Fit,
        source: Callable[[], Indexed] | None,
    ) -> None:
        self._model, self._store, self._fit, self._source = model, store, fit, source
        self._problem: str | None = None

    @cached_property
    def observer(self) -> Observer | None:
        if self._source is None or not can_explain(self._model):
            return None
        try:
            return Observer(self._model, self._source())
        except DataError as error:  # the rest of the audit needs no samples
            self._problem = str(error)
            return None

    def search(self) -> str | None:
        """Fill `fit.search` if model and samples are at hand. Give any problem with them."""
        if self._fit.search is not None:
            return None
        if self._store.task_name == "custom":
            self._fit.search = Search([], 0, "They are sought only for pcx's own tasks.")
        elif self.observer is not None and self.observer.are_tokens:
            reason = "In text, the factors show the words that the model relies on."
            self._fit.search = Search([], 0, reason)
        elif self.observer is not None:
            with self._model.unchanged():
                self._fit.search = ArtifactSearch(self.observer, self._store).run()
        if (
            self._fit.search
            and self.observer
            and isinstance(task := self.observer.extractor.task, Regression)
        ):
            residuals = residuals_of(self.observer.source, self._store, task)
            self._fit.search = replace(self._fit.search, residuals=residuals)
        return self._problem

    def context(self) -> list[Artifact] | None:
        """The largest context factors, each tested like an artifact. None if that cannot be."""
        store, fit, found = self._store, self._fit, []
        is_measured = store.has("samples/box")  # the context of boxes and regions needs no test
        if not fit.naming or is_measured or store.task_name == "custom" or self.observer is None:
            return None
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
