"""`PCX`, the front of the library."""

import copy
import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import ClassifierTags, Tags
from torch import nn
from zennit.core import Composite

from pcx.artifacts.inspection import Inspection
from pcx.audit.auditor import FALSE_DISCOVERY_RATE, Auditor
from pcx.audit.findings import Audit
from pcx.audit.samples import sample_table
from pcx.concepts.explain import Explanation, explain
from pcx.concepts.explorer import Explorer
from pcx.concepts.inputs import subject_of
from pcx.concepts.strategies import Strategies
from pcx.data.classes import (
    NO_CLASS,
    Classes,
    class_names_of,
    label_problem,
    require_matching_labels,
)
from pcx.data.rows import Rows
from pcx.data.sources import Indexed, Source
from pcx.errors import DataError, MismatchError, PCXError
from pcx.explore import showing
from pcx.explore.content import Content
from pcx.explore.report import write_report
from pcx.explore.session import Session
from pcx.extraction.filling import Extraction, Overwrite
from pcx.extraction.update import classes_after_growth, has_other_folders
from pcx.model.concept_model import ConceptModel
from pcx.model.loading import is_hub_name
from pcx.model.origin import REFIT
from pcx.model.stored import held_out_rows, model_of_store, rows_of, stored_task
from pcx.model.tasks import Task
from pcx.model.tasks.names import restored_task, settings_of
from pcx.prototypes.class_prototypes import ClassPrototypes, NotFittedError
from pcx.prototypes.matching import POWER
from pcx.prototypes.scores.catalogue import is_default, score_of
from pcx.prototypes.scores.protocol import Score
from pcx.prototypes.selection import by_label
from pcx.relevance.bases import ConceptBasis
from pcx.results import Prediction
from pcx.run import risk as risks
from pcx.run.drift import Drift, drift
from pcx.run.fit import Fit
from pcx.run.held_out import checked_groups, errors_of, require_held_out
from pcx.run.members import same_samples
from pcx.run.parameters import plain_parameters, restored_parameters
from pcx.run.saving import remember, save_run
from pcx.run.scoring import ChosenScore
from pcx.run.summary import Summary, summarise
from pcx.run.verdict import check_rate
from pcx.store.files import require_match
from pcx.store.reader import RelevanceStore
from pcx.store.runs import read_run
from pcx.support.cluster import open_pool
from pcx.support.files import side_file
from pcx.support.illustrated import Illustrator, Table
from pcx.support.pool import Pool
from pcx.views.pages import page_path
from pcx.views.sheets import Sheet

if TYPE_CHECKING:
    from pcx.concepts.figures import Figures
    from pcx.explore.widget import Widget

_MODEL_SETTINGS = (
    "task",
    "basis",
    "concept",
    "composite",
    "heatmap_composite",
    "classes",
    "class_names",
    "concept_axis",
    "output",
    "preprocessing",
    "tokenizer",
    "device",
    "precision",
    "progress",
)
_MIXTURE_SETTINGS = ("n_prototypes", "covariance_type", "reg_covar", "power", "random_state")


class PCX(BaseEstimator):
    """Prototypes of a model's strategies, and a verdict on each new prediction.

    Parameters
    ----------
    model : nn.Module, str, ConceptModel or fitted PCX
        Any PyTorch model, or its name for `load_model`. It is never changed.
    layer : str or list of str, optional
        A name from `named_modules()`; by default the last feature map. The concepts of several
        layers form one vector.
    n_prototypes : int, dict or "auto", default "auto"
        For each class: a number, or a mapping from labels or names to numbers.
    score : str, tuple or Score, default "pcx"
        What gives the verdict: any score that `ood_benchmark` takes by name, or your own.
    false_alarm_rate : float, default 0.05
        The share of ordinary samples to flag.
    unlabelled : bool, default False
        Ignore any labels, and fit by predicted class.
    covariance_type, reg_covar, power, random_state
        As for `ClassPrototypes`. The paper has "full", a number such as 1e-6, and a power of 1.
    store : str or Path, optional
        An HDF5 file for the concept vectors, from which an interrupted fit resumes.
    overwrite : bool, default False
        Replace a `store` that was made with other settings, instead of refusing it.
    backend : {"local", "ray"}, default "local"
        "ray" shares extraction and fitting among the workers of a Ray cluster.
    address : str, optional
        That cluster. By default a new one on this machine.
    task, basis, concept, composite, heatmap_composite, classes, class_names : optional
        As for `ConceptModel`. By default those of `model`, or else the defaults there.
    concept_axis, output, preprocessing, tokenizer, device, precision, progress : optional
        Likewise.

    Attributes
    ----------
    layer_ : str or list of str
        The layer; a list if there are several. `layers_` is always a list.
    task_ : str
        The task's name, such as "detection".
    classes_ : ndarray of shape (classes,)
        The labels.
    class_names_ : list of str
    mixtures_ : mapping
        A `PrototypeMixture` for each position in `classes_`.
    store_ : RelevanceStore
        The concept vectors of the training samples.

    Examples
    --------
    >>> from torch import nn
    >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    >>> X = torch.randn(200, 4)
    >>> run = PCX(model).fit(X, model(X).argmax(1))
    >>> run.layer_
    '0'
    >>> run.predict(1000 * X[:2]).is_outlier
    array([ True,  True])
    """

    _kept_audit: tuple[tuple[Any, ...], Audit] | None  # with the state that it is true of

    def __init__(
        self,
        model: Any,
        layer: str | Sequence[str] | None = None,
        *,
        n_prototypes: int | Mapping[Any, int] | Literal["auto"] = "auto",
        score: str | tuple[str, Mapping[str, Any]] | Score = "pcx",
        false_alarm_rate: float = 0.05,
        unlabelled: bool = False,
        covariance_type: str = "tied",
        reg_covar: float | str = "auto",
        power: float = POWER,
        random_state: int | None = 0,
        store: str | Path | None = None,
        overwrite: bool = False,
        backend: Literal["local", "ray"] = "local",
        address: str | None = None,
        task: str | Task | None = None,
        basis: ConceptBasis | Mapping[str, ConceptBasis] | None = None,
        concept: Any = None,
        composite: str | Composite | None = None,
        heatmap_composite: str | Composite | None = None,
        classes: Classes = None,
        class_names: Sequence[str] | str | Path | None = None,
        concept_axis: int | Mapping[str, int] | None = None,
        output: int | str | None = None,
        preprocessing: Callable[..., Any] | None = None,
        tokenizer: Any = None,
        device: str | torch.device | None = None,
        precision: str | None = None,
        progress: bool | None = None,
    ) -> None:
        self.model = model
        self.layer = layer
        self.n_prototypes = n_prototypes
        self.score = score
        self.false_alarm_rate = false_alarm_rate
        self.unlabelled = unlabelled
        self.covariance_type = covariance_type
        self.reg_covar = reg_covar
        self.power = power
        self.random_state = random_state
        self.store = store
        self.overwrite = overwrite
        self.backend = backend
        self.address = address
        self.task = task
        self.basis = basis
        self.concept = concept
        self.composite = composite
        self.heatmap_composite = heatmap_composite
        self.classes = classes
        self.class_names = class_names
        self.concept_axis = concept_axis
        self.output = output
        self.preprocessing = preprocessing
        self.tokenizer = tokenizer
        self.device = device
        self.precision = precision
        self.progress = progress

    def fit(self, data: Any, y: Any = None, *, groups: Any = None) -> Self:
        """Find the prototypes of each class, and calibrate the verdicts.

        Parameters
        ----------
        data : tensor, array, tuple, Dataset, DataLoader, path or RelevanceStore
            The training samples: inputs, `(inputs, labels)`, a folder of class folders, a label
            list, or their stored concept vectors.
        y : array of shape (samples, ...), list or path, optional
            The labels, if `data` has none: classes, rows of 0 and 1, numbers, boxes or masks, or
            the path of annotations. Without any, classes are the model's predictions.
        groups : array of shape (samples,), optional
            What ties samples that are not independent, such as their patient or video. New samples
            are then expected to come from new groups. Near duplicates are found without it.

        Returns
        -------
        self
        """
        self._check_parameters()
        with open_pool(self.backend, self.address) as pool:
            if isinstance(data, RelevanceStore):
                if y is not None:
                    raise DataError("A store brings its own labels. Leave y out.")
                store = self._as_asked(data)
                model = model_of_store(self.model, store, **self._model_settings())
                groups = checked_groups(groups, store.sample_indices)
                self._fit_on(store, model, None, groups, pool)
            else:
                model = ConceptModel.of(self._given_model(), **self._model_settings())
                source = model.open_training(data, labelled=not self.unlabelled and y is None)
                source = source if y is None else model.with_labels(source, y)
                self._fit_on_data(model, source, self.store, self.overwrite, None, groups, pool)
        return self

    def update(self, data: Any, classes: Classes = None, *, groups: Any = None) -> Self:
        """Fit on data that has grown, and extract only the samples that are new or changed.

        The calibration starts anew.

        Parameters
        ----------
        data : Dataset, DataLoader, tuple or path
            All the data: a folder, or a data set with the new samples at its end.
        classes : list or dict, optional
            The model output of every class. It is needed if there are new classes, unless they
            are WordNet ids.
        groups : array of shape (samples,), optional
            As for `fit`. It is needed if the earlier fit had it.

        Returns
        -------
        self
        """
        self._check_parameters()
        earlier_model, earlier_store, earlier_fit = self.concept_model_, self.store_, self.fit_
        if earlier_fit.has_groups and groups is None:
            raise DataError("The run was fitted with groups. Pass groups= for all the samples.")
        source = earlier_model.open_training(data, labelled=False)
        earlier_model.engine(source.example())  # refuses a model that has changed
        model = ConceptModel.of(earlier_model)
        if earlier_store.task_name in ("classification", "custom"):
            if classes is None:
                classes = classes_after_growth(self.classes, earlier_store, source)
            model.classes, model.class_names, model.class_map = classes, None, None
        elif classes is not None or has_other_folders(earlier_store, source):
            raise DataError(f"A run for {earlier_store.task_name} keeps its classes. Fit anew.")
        path = side_file(Path(self.store)) if self.store else None
        with open_pool(self.backend, self.address) as pool:
            self._fit_on_data(model, source, path, "if different", earlier_store, groups, pool)
        self.fit_.adopt_notes(earlier_fit, earlier_store.classes.labels_in(self.store_.classes))
        self.fit_.notes.take_sample_notes(
            earlier_fit.notes, same_samples(earlier_store, self.store_)
        )
        return self

    def calibrate(self, data: Any, y: Any = None) -> Self:
        """Reset the p-values from ordinary samples that neither model nor prototypes have seen.

        A new sample like them is then flagged with probability at most `false_alarm_rate`, and
        every test counts in full. With labels, `p_error` is fitted to their errors too.

        Parameters
        ----------
        data : tensor, tuple, Dataset, DataLoader, path or RelevanceStore
            Several hundred samples, or more. Training samples are refused.
        y : array of shape (samples,), optional
            Their labels, if `data` has none.

        Returns
        -------
        self
        """
        check_rate(self.false_alarm_rate)
        rows, problem = self._held_out_rows(data, y)
        if 1 / (len(rows) + 1) > self.false_alarm_rate:
            raise DataError(
                f"{len(rows)} samples are too few to flag anything at a false-alarm "
                f"rate of {self.false_alarm_rate}. Give at least "
                f"{int(np.ceil(1 / self.false_alarm_rate)) - 1}, and better several hundred."
            )
        if problem:
            warnings.warn(f"The labels are not used for p_error. {problem}", stacklevel=2)
        self.fit_.calibrate(rows, use_labels=problem is None)
        return self

    def predict(self, data: Any) -> Prediction:
        """Give the model's predictions, and say whether each is an ordinary one.

        Parameters
        ----------
        data : tensor, array, Dataset, DataLoader, path, list of paths or RelevanceStore
            One input, or any number of them.

        Returns
        -------
        Prediction
            A row for each sample. As an array it is the predicted labels.
        """
        result = self.concepts.judge(data, self.false_alarm_rate)
        labels = self.store_.classes.in_data_labels(result.label)
        return replace(result, label=labels, illustrator=Illustrator(self, keeps_it_alive=False))

    def transform(self, data: Any) -> np.ndarray:
        """Give the concept vectors that explain the predictions.

        Parameters
        ----------
        data
            As for `predict`.

        Returns
        -------
        ndarray of shape (samples, concepts)
            Each concept's share of the relevance.
        """
        return rows_of(self.concept_model_, data)[0].relevance

    def score_samples(self, data: Any) -> np.ndarray:
        """Give the score behind the verdict, with scikit-learn's sign.

        Parameters
        ----------
        data
            As for `predict`.

        Returns
        -------
        ndarray of shape (samples,)
            Minus `outlier_score`: higher is more normal.
        """
        return -self.predict(data).outlier_score

    def drift(self, data: Any) -> Drift:
        """Say whether many new samples are, as a whole, unlike the ordinary ones.

        They are compared with the held-out samples of `calibrate`, or else with the training set.

        Parameters
        ----------
        data : Prediction, list of Prediction, or anything that `predict` takes
            Some hundred independent samples, or more.

        Returns
        -------
        Drift
            One `p_value`, and a `table` of the tests, classes and prototypes that have moved.
        """
        self._require_fitted()
        results = list(data) if isinstance(data, list | tuple) else [data]
        if not (results and all(isinstance(result, Prediction) for result in results)):
            results = [self.predict(data)]
        return drift(results, self.fit_, self.store_.classes)

    def risk_coverage(self, data: Any = None, y: Any = None) -> pd.DataFrame:
        """Measure how often accepted predictions are wrong, for each threshold on `p_error`.

        Parameters
        ----------
        data, y : optional
            Held-out samples with labels, as for `calibrate`. By default those of the calibration.

        Returns
        -------
        DataFrame
            A row for each `threshold`: the share of samples with at most that `p_error`
            (`coverage`), their error rate (`risk`), and its upper 95 % bound (`risk_at_most`).
        """
        self._require_fitted()
        if data is None:
            return risks.of_calibration(self.fit_.risk_coverage)
        rows, problem = self._held_out_rows(data, y)
        if problem:
            raise DataError(problem)
        p_error = self.fit_.error_model(rows, self.fit_.assess(rows).scores)
        return risks.risk_coverage(p_error, errors_of(rows))

    def error_threshold(self, risk: float, data: Any = None, y: Any = None) -> float:
        """Find the largest `p_error` to accept, so that few accepted predictions are wrong.

        Parameters
        ----------
        risk : float
            The error rate to stay under, such as 0.02.
        data, y : optional
            As for `risk_coverage`.

        Returns
        -------
        float
            Accept the predictions whose `p_error` is at most this.
        """
        return risks.threshold_for(self.risk_coverage(data, y), risk)

    def summary(self) -> Summary:
        """Describe the fit.

        Returns
        -------
        Summary
            A few `lines`, and the table `classes` with a row for each class.
        """
        self._require_fitted()
        return summarise(self.store_, self.fit_, self.false_alarm_rate, self.n_prototypes)

    def factors(self, label: int | str) -> pd.DataFrame:
        """Split a class's evidence into a few parts that can be seen and named.

        They are fitted on a sample of the class when first asked for, and `save` keeps them.

        Parameters
        ----------
        label : int or str
            A class, by its label or its name.

        Returns
        -------
        DataFrame
            A row for each factor, the largest first: its number (`factor`), its `share` of the
            class's relevance, its `name`, who named it (`named_by`), and its share in each
            prototype. After `describe`, `is_context` says whether it shows something other than the
            class, and `context_share` how much of its relevance lies there. `attrs` has the
            `remainder`, the `layer` and a `sentence`.
        """
        return self.concepts.factors.table(label).illustrated_by(self)

    def factor_maps(
        self, x: Any, label: int | str | None = None, *, target: int | None = None
    ) -> np.ndarray:
        """Show where each factor counts in one input.

        Parameters
        ----------
        x, target
            As for `explain`.
        label : int or str, optional
            The class. By default the prediction.

        Returns
        -------
        ndarray of shape (factors, *positions of the input)
        """
        inputs, focus = subject_of(self.concepts, x, label, target)
        return self.concepts.factors.maps(inputs, self.concepts.target(inputs, focus).focus)

    def prototypes(self, label: int | str) -> pd.DataFrame:
        """List the ways in which the model recognises a class.

        Parameters
        ----------
        label : int or str
            A class, by its label or its name.

        Returns
        -------
        DataFrame
            A row for each `prototype`: its `share` of the samples, a `description` by the factors
            that set it apart, and your `name` and `mark`.
        """
        return self.concepts.factors.prototypes(label)

    def describe(self, encoder: Any = None, words: Sequence[str] = ()) -> Self:
        """Name the factors and findings of a run on images. It needs the extra `names`.

        Parameters
        ----------
        encoder : str or Encoder, optional
            A CLIP or SigLIP model by its hub name, or your own. By default OpenAI's ViT-B/32.
        words : list of str, optional
            Names to consider besides pcx's vocabulary.

        Returns
        -------
        self
        """
        self.concepts.names.describe(encoder, words, lambda: self.audit().findings)
        return self

    def search(self, query: Any, encoder: Any = None) -> pd.DataFrame:
        """Find the factors that show something. It calls `describe` if that is still to do.

        Parameters
        ----------
        query : str, image or Path
            Words, or a picture of the thing.
        encoder : Encoder, optional
            Your own, if the run was described with it and has been loaded since.

        Returns
        -------
        DataFrame
            A row for each factor, the best first: `label`, `class_name`, `factor`, `score` (a
            cosine), `name` and `share`.
        """
        found = self.concepts.names.search(query, encoder, lambda: self.audit().findings)
        return Table(found).illustrated_by(self)

    def explain(
        self,
        x: Any,
        label: int | str | None = None,
        prototype: int | None = None,
        *,
        target: int | None = None,
    ) -> Explanation:
        """Say what one prediction rests on, and how that differs from its nearest prototype.

        Parameters
        ----------
        x : tensor, image, path, text, int or Prediction
            One input; a training sample by its index, file name or row in `sample_table`; or a
            row of a result, such as `result[3]`.
        label : int or str, optional
            Compare with this class instead of the predicted one: why not that one? Where an input
            has several targets, this picks those of a class.
        prototype : int, optional
            Compare with this prototype instead of the nearest.
        target : int, optional
            Which of the input's labels, outputs, boxes or regions, counted from 0 in the order of
            `predict`; with `label`, among those of that class. By default the first.

        Returns
        -------
        Explanation
        """
        inputs, focus = subject_of(self.concepts, x, label, target)
        return explain(self.concepts, inputs, focus, prototype, self.false_alarm_rate)

    def heatmaps(
        self,
        x: Any,
        concepts: Sequence[Any],
        label: int | str | None = None,
        *,
        target: int | None = None,
    ) -> np.ndarray:
        """Show where concepts count in one input.

        Parameters
        ----------
        x, target
            As for `explain`.
        concepts : list
            Each entry is a concept, a list of them, or a zennit-crp condition dictionary.
        label : int or str, optional
            The class to explain. By default the prediction.

        Returns
        -------
        ndarray of shape (entries, *positions of the input)
        """
        inputs, focus = subject_of(self.concepts, x, label, target)
        return self.concepts.heatmaps(inputs, concepts, focus)

    def audit(
        self,
        min_score: float = 0.0,
        *,
        test: Any = None,
        false_discovery_rate: float = FALSE_DISCOVERY_RATE,
    ) -> Audit:
        """Look for shortcuts, wrong labels, duplicates, foreign groups and weak slices.

        The search for artifacts needs the model and the training samples. It is made once, and
        `save` keeps it.

        Parameters
        ----------
        min_score : float, default 0
            Leave out findings that can harm less than this percentage of the samples.
        test : anything that `predict` takes, optional
            A test set, to find the training samples that have a copy in it.
        false_discovery_rate : float, default 0.05
            The share of each kind's findings that may be due to chance.

        Returns
        -------
        Audit
            The findings, the most harmful first, and what was checked.
        """
        is_usual = test is None and false_discovery_rate == FALSE_DISCOVERY_RATE
        audit = self._current_audit() if is_usual else None
        if audit is None:
            audit = self._new_audit(test, false_discovery_rate)
            if is_usual:
                self._kept_audit = self._audited_state(), audit
        audit = copy.deepcopy(audit)
        findings = audit.findings[audit.findings["score"] >= min_score].reset_index(drop=True)
        return replace(audit, findings=Table(findings).illustrated_by(self))

    def search_artifacts(self) -> Self:
        """Make the audit's search for artifacts now, so that a saved run needs no model for it.

        Returns
        -------
        self
        """
        self._inspection().search()
        return self

    def correct(self, finding: Any = None, *, artifact: Any = None, **options: Any) -> nn.Module:
        """Make a copy of the model that ignores an artifact, and check that it does.

        Parameters
        ----------
        finding : row of `audit().findings`, or list of int, optional
            The training samples with the artifact. By default those of the prototypes that are
            marked "spurious".
        artifact : callable, optional
            Takes a batch of inputs, and returns it with the artifact added.
        **options
            Further parameters of `pcx.revise.correct`, such as `layer` and `validation`.

        Returns
        -------
        nn.Module
            The corrected model. Its attribute `correction` says what the check has found.

        Raises
        ------
        CorrectionError
            If no method removes the artifact and keeps the accuracy.
        """
        from pcx import revise  # only this needs it, and it is slow to import

        samples = self if finding is None and artifact is None else finding
        layer, source = options.pop("layer", None), self.concepts.training.source
        return revise.correct(self, layer, source, samples, artifact=artifact, **options)

    def report(self, path: str | Path = "report.html") -> Path:
        """Write an HTML report that opens from disk.

        Parameters
        ----------
        path : str or Path, default "report.html"
            A page, or a folder for it.

        Returns
        -------
        Path
            The page.
        """
        return write_report(page_path(Path(path)), self._content())

    def explore(self, data: Any = None, *, path: str | Path | None = None) -> "Widget":
        """Look through the run by clicking, in a notebook. It needs the extra `explore`.

        Parameters
        ----------
        data : anything that `predict` takes, optional
            New samples to review, the riskiest first.
        path : str or Path, optional
            A run file, in which each mark is saved at once. Otherwise `save` keeps them.

        Returns
        -------
        Widget
            Its `selection` is the data set indices of the selected samples.
        """
        from pcx.explore.widget import Widget  # anywidget is optional

        return Widget(self._session(data, path))

    def show(self, thing: Any, count: int = 24) -> Sheet:
        """Show samples as pictures, or as text.

        Parameters
        ----------
        thing : list of int, finding, Audit, Prediction or DataFrame
            Training samples by their indices, class name or file, or as rows of `sample_table` or
            `neighbours`; a finding; rows of `factors` or `search`; or predictions, riskiest first.
        count : int, default 24
            The most to show.

        Returns
        -------
        Sheet
            A notebook shows it. Its `plot()` is a matplotlib figure.
        """
        return showing.show(self.concepts, thing, count)

    def neighbours(self, x: Any, count: int = 8) -> pd.DataFrame:
        """Find the training samples that the model sees as most like one input.

        Parameters
        ----------
        x
            As for `explain`. A training sample, named by its index, is not its own neighbour.
        count : int, default 8

        Returns
        -------
        DataFrame
            A row for each, the nearest first: `index`, `label`, `class_name`, `similarity` (the
            cosine of the centred last features) and any `file`. A notebook adds their pictures.
        """
        return Table(showing.neighbours(self.concepts, x, count)).illustrated_by(self)

    def sample_table(self, findings: Audit | None = None) -> pd.DataFrame:
        """List every training sample with its prototype, its p-value and its findings.

        Parameters
        ----------
        findings : Audit, optional
            By default a new audit.

        Returns
        -------
        DataFrame
            A row for each sample.
        """
        findings = self.audit() if findings is None else findings
        return sample_table(self.store_, self.fit_, findings, self.false_alarm_rate)

    def mark(
        self, label: int | str, prototype: int, mark: str | None = None, name: str | None = None
    ) -> Self:
        """Mark or name a prototype. `save` keeps both, and `predict` reports them.

        Parameters
        ----------
        label : int or str
            The prototype's class.
        prototype : int
        mark : {"valid", "spurious", "mislabelled", ""}, optional
        name : str, optional
            For both, "" removes the earlier value and None leaves it.

        Returns
        -------
        self
        """
        members = self.concepts.members(label)
        key = members.label, members.require_prototype(prototype)
        self.fit_.notes.set_prototype(key, mark, name)
        return self

    def mark_samples(
        self,
        samples: Any,
        mark: str | None = None,
        name: str | None = None,
        label: int | str | None = None,
    ) -> Self:
        """Mark, name or relabel training samples. `save` keeps that, and `sample_table` lists it.

        Parameters
        ----------
        samples : list of int
            Data set indices.
        mark : {"valid", "spurious", "mislabelled", ""}, optional
        name : str, optional
        label : int or str, optional
            The class that they belong to. It is only noted: neither data nor fit is changed. For
            all three, "" removes the earlier value and None leaves it.

        Returns
        -------
        self
        """
        self._require_fitted()
        classes, indices = (
            self.store_.classes,
            showing.checked_indices(self.store_.indices, samples),
        )
        new_label = label if label is None or label == "" else classes.names[classes.label(label)]
        self.fit_.notes.set_samples(indices.tolist(), mark, name, new_label)
        return self

    def marked_samples(self, mark: str = "spurious") -> np.ndarray:
        """Find the training samples with a mark: their own, or else their prototype's.

        Parameters
        ----------
        mark : {"valid", "spurious", "mislabelled"}, default "spurious"

        Returns
        -------
        ndarray of int
            Their data set indices.
        """
        self._require_fitted()
        marks = self.fit_.notes.of_samples(self.store_.predictions, self.fit_.prototype)[1]
        own, indices = self.fit_.notes.sample_marks, self.store_.indices
        by_prototype = (
            (marks == mark) & self.fit_.usable(self.store_) & ~np.isin(indices, list(own))
        )
        return np.union1d(indices[by_prototype], np.array([i for i in own if own[i] == mark], int))

    def name_concept(self, concept: int, name: str) -> Self:
        """Name a concept, for all figures and sentences. `save` keeps the name.

        Parameters
        ----------
        concept : int
        name : str
            "" removes the name.

        Returns
        -------
        self
        """
        (concept,) = self.concepts.ids([concept])
        self.fit_.notes.set_concept(concept, name)
        return self

    def name_factor(self, label: int | str, factor: int, name: str) -> Self:
        """Name a factor, in place of any machine's name. `save` keeps it.

        Parameters
        ----------
        label : int or str
            The factor's class.
        factor : int
        name : str
            "" removes the name.

        Returns
        -------
        self
        """
        label = self.concepts.members(label).label
        self.fit_.notes.set_factor((label, self.concepts.factors.require(label, factor)), name)
        return self

    @property
    def strategies(self) -> Strategies:
        """Comparisons of prototypes, classes and data sets, and SpRAy."""
        return Strategies(self.concepts, self.false_alarm_rate)

    @property
    def concepts(self) -> Explorer:
        """Reference samples and inverse search."""
        self._require_fitted()
        if self.progress is not None:  # it may have been set since the fit
            self._explorer.model.progress = self.progress
        return self._explorer

    @property
    def plot(self) -> "Figures":
        """The figures, as in `run.plot.prototypes("shirt")`."""
        from pcx.concepts.figures import Figures  # matplotlib is slow to import

        return Figures(self.concepts)

    @property
    def concept_model_(self) -> ConceptModel:
        """The model with the settings of the fit."""
        return self.concepts.model

    @property
    def score_(self) -> Score:
        """The fitted copy of `score`."""
        self._require_fitted()
        return self.fit_.tests if self.fit_.score is None else self.fit_.score.fitted

    @property
    def calibration_(self) -> str:
        """What the p-values rest on: "held-out" or "cross-fitted"."""
        self._require_fitted()
        return self.fit_.calibration.kind

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write vectors, prototypes, factors, calibration and parameters to one file.

        It holds no code. Factors that are still missing are fitted first, if the run was given its
        model and samples. Names, marks and a held-out calibration that the file already has for
        the same prototypes are kept, and this run takes them on.

        Parameters
        ----------
        path : str or Path
            An HDF5 file. It may be the run's `store`.
        overwrite : bool, default False
            Drop those that were made for other prototypes, instead of refusing.
        """
        self.concepts.factors.fit_for_saving()
        path, parameters = Path(path), self.get_params(deep=False)
        del parameters["model"]
        settings = plain_parameters(parameters | self._inherited_settings())
        settings["model_name"] = self.model_name_
        audit = self._current_audit()
        text = None if audit is None or self.fit_.search is None else repr(audit)
        save_run(path, self.store_, self.fit_, settings, overwrite, text)
        if self.store_.path == side_file(path):
            self.store_.path = path.absolute()
            side_file(path).unlink()

    @classmethod
    def load(cls, path: str | Path, model: Any = None, data: Any = None, **options: Any) -> Self:
        """Open a saved run, with the parameters that it had.

        Parameters
        ----------
        path : str or Path
        model : nn.Module or ConceptModel, optional
            A model from a hub is remembered, and loaded when it is first needed. Without any
            model, all works that needs only the stored vectors.
        data : Dataset, DataLoader, tuple or path, optional
            The training data, for figures. An image folder is remembered.
        **options
            Parameters to change, such as `device`, and those that a file cannot hold: a `task`,
            `basis`, `concept`, `score` or `composite` of your own.

        Returns
        -------
        PCX
        """
        store, state = read_run(Path(path))
        model_name = state["settings"].pop("model_name")
        saved = restored_parameters(state["settings"], store)
        if "task" not in saved and (task := stored_task(store)) is not None:
            saved["task"] = restored_task(settings_of(task) or {}, {})
        run = cls(model, **{"layer": state["layer"], **saved, **options})
        score = run.score if "score" in saved or "score" in options else None
        fit = Fit.from_state(state, store, score)
        remember(fit, Path(path), store, state)
        if fit.score is None and not is_default(run.score):
            raise MismatchError(
                f"{path} was calibrated for the default score. For another, fit again: "
                "PCX(model, score=...).fit(data)."
            )
        if "layer" in options:
            require_match(
                {"layer": fit.layers}, {"layer": store.layer_names(run.layer)}, path, REFIT
            )
        if model is None and is_hub_name(model_name):
            model = model_name
        # The store has settled these, and an update may have added classes since they were given.
        settled = {"layers": fit.layers, "classes": options.get("classes"), "class_names": None}
        run._adopt(
            store, model_of_store(model, store, **run._model_settings() | settled), fit, data
        )
        run.model_name_ = model_name
        if "score" in options:
            _ = run.score_  # refuses another score now, not at the first prediction
        if data is not None:
            _ = run.concepts.training.source  # refuses other data now, not in a figure
        return run

    def _held_out_rows(self, data: Any, y: Any) -> tuple[Rows, str | None]:
        """The rows of held-out data, and why their labels cannot be used, if so."""
        model = self.concept_model_
        rows, problems = held_out_rows(model, data, self.fit_.score is not None, y)
        require_held_out(rows, self.store_.rows(self.layers_))
        labels = rows.table.labels[rows.positions]
        return rows, problems[0] if problems else label_problem(labels, rows.prediction)

    def _new_audit(self, test: Any, rate: float) -> Audit:
        model = self.concept_model_
        auditor = Auditor(self.store_, self.fit_, rate, model.progress)
        if test is not None:
            auditor.test = held_out_rows(model, test, keep_outputs=False)[0]
        inspection = self._inspection()
        auditor.why_no_search = inspection.search()
        auditor.context = inspection.context()
        return auditor.run()

    def _audited_state(self) -> tuple[Any, ...]:
        """All that an audit reads, and that can change after the fit."""
        fit = self.fit_
        has_context = fit.naming or self.store_.has("samples/box")
        factors = fit.factors.labels() if has_context else None
        return copy.deepcopy(vars(fit.notes)), pickle.dumps(fit.naming), factors, fit.search is None

    def _current_audit(self) -> Audit | None:
        self._require_fitted()
        state, audit = self._kept_audit or (None, None)
        return audit if audit is not None and state == self._audited_state() else None

    def _content(self) -> Content:
        model = self.concept_model_.model
        name = self.model_name_ or ("the model" if model is None else type(model).__name__)
        return Content(self.concepts, self.summary(), self.audit(), name)

    def _session(self, data: Any, path: str | Path | None) -> Session:
        session = Session(self, self._content(), None if path is None else Path(path))
        if data is not None:
            session.review(data)
        return session

    def _inspection(self) -> Inspection:
        training = self.concepts.training
        source = (lambda: training.source) if training.are_at_hand else None
        return Inspection(self.concept_model_, self.store_, self.fit_, source)

    def _given_model(self) -> Any:
        """A run that was loaded without a model may remember one of a hub."""
        remembered = getattr(self, "model_name_", None)
        return remembered if self.model is None and is_hub_name(remembered) else self.model

    def _model_settings(self) -> dict[str, Any]:
        return {"layers": self.layer} | {name: getattr(self, name) for name in _MODEL_SETTINGS}

    def _inherited_settings(self) -> dict[str, Any]:
        """Those that came with a `ConceptModel`, and that the store does not hold."""
        if not isinstance(self.model, ConceptModel | PCX):
            return {}
        names = ("heatmap_composite", "preprocessing", "device", "progress")
        return {name: getattr(self.concept_model_, name) for name in names}

    def _prototypes(self) -> ClassPrototypes:
        return ClassPrototypes(**{name: getattr(self, name) for name in _MIXTURE_SETTINGS})

    def _check_parameters(self) -> None:
        """A mistake should not cost a pass."""
        check_rate(self.false_alarm_rate)
        self._prototypes().check_parameters()
        score_of(self.score)

    def _as_asked(self, store: RelevanceStore) -> RelevanceStore:
        """A given store, with these class names. Other settings must be the store's."""
        if self.unlabelled:
            require_match(store.fingerprint, {"target": "prediction"}, store.path, REFIT)
        names = class_names_of(self.class_names)
        return store if names is None else store.renamed(names)

    def _fit_on_data(
        self,
        model: ConceptModel,
        source: Source,
        path: str | Path | None,
        overwrite: Overwrite,
        earlier: RelevanceStore | None,
        groups: Any,
        pool: Pool,
    ) -> None:
        target: Literal["label", "prediction"] = "prediction" if self.unlabelled else "label"
        if isinstance(source, Indexed):  # a mistake should not cost a pass
            checked_groups(groups, source.indices, len(source.dataset))
        extraction = Extraction(model, source, target, not is_default(self.score), earlier)
        source = extraction.source
        by_label(self.n_prototypes, extraction.extractor.classes)  # refuses unknown classes now
        store = extraction.fill(path, overwrite=overwrite, pool=pool)
        bound = model_of_store(extraction.model, store)
        assert bound.expectations is not None
        # A transform that the file cannot hold still serves this run.
        bound.expectations = replace(bound.expectations, transform=source.file_transform)
        size = len(source.dataset) if isinstance(source, Indexed) else None
        self._fit_on(store, bound, source, checked_groups(groups, store.sample_indices, size), pool)

    def _fit_on(
        self,
        store: RelevanceStore,
        model: ConceptModel,
        data: Any,
        groups: np.ndarray | None,
        pool: Pool,
    ) -> None:
        if store.fingerprint["target"] == "label":
            require_matching_labels(store.labels, store.predictions)
        prototypes = self._prototypes()
        prototypes.set_params(n_prototypes=by_label(self.n_prototypes, store.classes))
        score = None if is_default(self.score) else ChosenScore(self.score)
        layers = store.layer_names(model.layers)
        by_row = None if groups is None else groups[store.indices]
        fit = Fit.of(store, layers, prototypes, score, by_row, pool, model.progress)
        self._adopt(store, model, fit, data)

    def _adopt(self, store: RelevanceStore, model: ConceptModel, fit: Fit, data: Any) -> None:
        self.store_, self.fit_ = store, fit
        self._kept_audit = None
        self.layers_ = fit.layers
        self.layer_ = fit.layers[0] if len(fit.layers) == 1 else fit.layers
        self.task_ = store.task_name
        self.class_names_ = [name for name in store.classes.names if name != NO_CLASS]
        self.classes_ = store.classes.in_data_labels(np.arange(len(self.class_names_)))
        self.mixtures_ = fit.prototypes.mixtures_
        name = model.model if isinstance(model.model, str) else None
        self.model_name_: str | None = getattr(model.model, "hub_name", name)
        self._explorer = Explorer(model, store, fit, data)

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError("This PCX is not fitted yet. Call fit(data) or PCX.load(path).")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_")

    def __sklearn_clone__(self) -> Self:
        return type(self)(**self.get_params(deep=False))  # pcx changes none, so none is copied

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        return tags

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        if self.__sklearn_is_fitted__():
            return repr(self.summary())
        return f"PCX({type(self.model).__name__}, layer={self.layer!r}), not fitted"

    def _repr_html_(self) -> str | None:
        if not self.__sklearn_is_fitted__():
            return None
        try:
            has_pictures = self.concepts.training.has_pictures
        except PCXError:  # the samples have moved
            has_pictures = False
        pictures = showing.classes(self.concepts)._repr_html_() if has_pictures else ""
        return self.summary()._repr_html_() + pictures

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        return {}  # scikit-learn's diagram would hide the summary
