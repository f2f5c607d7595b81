"""A whole data set into a store: fingerprint, resume, check the labels, publish."""

import warnings
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from pcx.data import images, preprocessing
from pcx.data.batches import main_input
from pcx.data.classes import label_problem, sign_problem
from pcx.data.collating import loader_faults
from pcx.data.sources import Indexed, Source
from pcx.data.table import Columns, baseline_column
from pcx.errors import DataError, MismatchError, ModelError
from pcx.extraction.confirmation import confirmation_problem
from pcx.extraction.update import can_reuse_rows, updated_rows
from pcx.extraction.workers import StoreRows
from pcx.model.concept_model import ConceptModel
from pcx.model.extractor import Target
from pcx.model.origin import Origin, describe_concepts, describe_task, require_probe
from pcx.model.tasks import Classification, Embedding
from pcx.model.tasks.names import learned_by, settings_of
from pcx.model.vanishing import require_relevance
from pcx.relevance.composites import ACTIVATION_SCORES
from pcx.relevance.probe import Probe, probe_of
from pcx.store.files import require_match
from pcx.store.metadata import TASK_COLUMNS, Description, Fingerprint
from pcx.store.reader import RelevanceStore, temporary_store
from pcx.store.writer import START_OVER, StoreWriter
from pcx.support.files import ScratchFolder, only_writer
from pcx.support.outputs import holds_something
from pcx.support.pool import Pool
from pcx.support.progress import progress_bar

Overwrite = bool | Literal["if different"]


class Extraction:
    """One model and one data set, ready to be written to a store.

    `earlier` is a store of the same data before it grew, whose rows are copied where they can be.
    """

    def __init__(
        self,
        model: ConceptModel,
        source: Source,
        target: Target,
        keep_outputs: bool = False,
        earlier: RelevanceStore | None = None,
        adapt: bool = True,
    ) -> None:
        if target not in ("label", "prediction"):
            raise DataError(f"target must be 'label' or 'prediction', not {target!r}.")
        source = model.with_labels(source) if target == "label" else source
        if target == "label" and isinstance(source, Indexed) and not source.annotation_kind:
            images.require_no_strays(source.dataset)
        self.source, self.target, self.earlier = source, target, earlier
        self.model = model.adapted(source, labelled=target == "label") if adapt else model
        if earlier is not None and self.model.class_map is not None:
            self.model.class_map = self.model.class_map.named_as(earlier.classes)
        self.rows = StoreRows(self.model, source, target, keep_outputs)
        self.extractor = self.rows.extractor
        engine = self.extractor.engine
        has_reference = engine.network.rules.is_lrp or engine.composite in ACTIVATION_SCORES
        if self.model.baselines is not None and not has_reference:
            raise ModelError(f"{engine.composite!r} has no reference value. Use an LRP composite.")
        self._aliases = model.aliases(self.extractor.engine)

    def fill(
        self,
        path: str | Path | None,
        *,
        overwrite: Overwrite = False,
        strict: bool = True,
        pool: Pool | None = None,
    ) -> RelevanceStore:
        """`strict` makes labels that do not match the model an error instead of a warning."""
        if path:
            return self._fill(Path(path), overwrite, strict, pool)
        folder = ScratchFolder()
        return temporary_store(
            self._fill(folder.path / "store.h5", False, strict, pool).path, folder
        )

    def _fill(
        self, path: Path, overwrite: Overwrite, strict: bool, pool: Pool | None
    ) -> RelevanceStore:
        fingerprint, can_start_over = self._fingerprint(), isinstance(self.source, Indexed)
        with only_writer(path):
            if holds_something(path) and overwrite is not True:
                try:
                    return self._reused(RelevanceStore(path), fingerprint)
                except MismatchError:
                    if not (overwrite and can_start_over):  # the check uses up a stream
                        raise
            probe = probe_of(self.extractor.engine, self.source.example())
            writer = StoreWriter(path, fingerprint, bool(overwrite), probe)
            if writer.samples:
                self._check_resumed(writer, bool(overwrite))
            if not writer.samples and strict:
                self._check_labels_early()
            if self.earlier is not None and can_reuse_rows(
                self.earlier, fingerprint, self.model.depths
            ):
                rows = updated_rows(self.rows, fingerprint, self.earlier, writer.samples, pool)
            else:
                rows = self.rows.extracted(writer.samples, pool)
            self._write(rows, writer)
            self._check_rows(writer, strict)
            self._check_relevance(writer)
            writer.publish(self._description(probe), self._files(writer), self._head())
        return RelevanceStore(path)

    def _reused(self, store: RelevanceStore, fingerprint: Fingerprint) -> RelevanceStore:
        require_match(store.fingerprint, fingerprint, store.path, START_OVER)
        Origin.of(store).require_behaviour(self.extractor.engine, START_OVER)
        _require_same_samples(self.source, store.checksums, store.path, whole=True)
        store = store.renamed(self.extractor.classes.names)
        store.description["root"] = self.source.root  # the folder may have moved
        return store

    def _check_resumed(self, writer: StoreWriter, overwrite: bool) -> None:
        try:
            require_probe(self.extractor.engine, writer.earlier_probe, writer.folder, START_OVER)
            _require_same_samples(self.source, writer.column(writer.checksum_column), writer.folder)
        except MismatchError:
            if overwrite:
                writer.discard()
            if not overwrite or not isinstance(self.source, Indexed):  # it has used up a stream
                raise

    def _write(self, rows: Iterator[Columns], writer: StoreWriter) -> None:
        size, show = self.source.size, self.model.progress
        bar = progress_bar("Extracting", show, total=size, initial=writer.samples)
        with loader_faults(), bar:  # torch may report a worker's death in the middle of a write
            try:
                for columns in rows:
                    writer.append(columns)
                    bar.update(len(columns[writer.checksum_column]))
            finally:
                writer.flush()

    def _check_labels_early(self) -> None:
        """Spare a long pass whose labels are plainly wrong."""
        source = self.source
        if self.target == "label" and isinstance(source, Indexed) and len(source.indices) > 5_000:
            some = replace(self.rows, source=source.sampled(200, np.random.default_rng(0)))
            pairs = [(x["samples/label"], x["samples/prediction"]) for x in some.extracted()]
            labels, predictions = np.concatenate(pairs, axis=1)
            problem = label_problem(labels, predictions)
            if problem and (labels == predictions)[labels >= 0].mean() < 0.2:
                raise DataError(problem)

    def _check_rows(self, writer: StoreWriter, strict: bool) -> None:
        labels, predictions = writer.column("samples/label"), writer.column("samples/prediction")
        problem = label_problem(labels, predictions) if self.target == "label" else None
        if self.target == "label" and not problem:
            task, classes = self.extractor.task, self.extractor.classes
            problem = confirmation_problem(task, classes, self.source, writer.column)
        has_classes = self.target == "label" and isinstance(self.extractor.task, Classification)
        if has_classes and (unclear := sign_problem(labels, self.extractor.classes)):
            problem, strict = unclear, True
        if not len(labels):
            problem = (
                f"The task {self.extractor.task!r:.80} finds no target in any sample. Check the "
                "weights and the preprocessing, or lower its threshold."
            )
            strict = True
        if problem and strict:
            writer.discard()  # the rows explain the wrong outputs
            raise DataError(problem)
        if problem and len(labels) >= 20:
            warnings.warn(problem, stacklevel=5)

    def _check_relevance(self, writer: StoreWriter) -> None:
        if self.extractor.engine.network.rules.is_lrp:
            try:
                require_relevance(self.extractor.layers, writer.column)
            except ModelError:
                writer.discard()
                raise

    def _head(self) -> Columns:
        """What belongs to no row: the last layer, and what the task has learned."""
        learned = {TASK_COLUMNS + name: x for name, x in learned_by(self.extractor.task).items()}
        usual = {baseline_column(name): x for name, x in (self.model.baselines or {}).items()}
        return self.extractor.head() | learned | usual

    def _files(self, writer: StoreWriter) -> list[str] | None:
        files = self.source.relative_files()
        if files is None or not isinstance(self.source, Indexed):
            return None
        return [files[i] for i in self.source.indices.searchsorted(writer.column("samples/index"))]

    def _fingerprint(self) -> Fingerprint:
        engine, layers, task = self.extractor.engine, self.extractor.layers, self.extractor.task
        concepts = {x.name: describe_concepts(self.model.definition(x.name)) for x in layers}
        return {
            "weights": self.model.digest(),
            "layers": [layer.name for layer in layers],
            "concept_axes": [layer.axis or 0 for layer in layers],
            "concepts": {name: text for name, text in concepts.items() if text} or None,
            "task": describe_task(task, self.extractor.classes),
            "centres": repr(task) if isinstance(task, Embedding) else None,
            "outputs": "logits, features and head" if self.extractor.keep_outputs else None,
            "composite": engine.composite,
            "precision": "bfloat16" if engine.dtype else "float32",
            "output": engine.network.output,
            "classes": self.extractor.classes.outputs,
            "labels": self.extractor.classes.values,
            "target": self.target,
            "preprocessing": preprocessing.describe(self.source.transform),
            "data or preprocessing": f"first sample {_first_sample(self.source)}",
        }

    def _description(self, probe: Probe | None) -> Description:
        source, expected = self.source, self.model.expectations
        assert expected is not None
        shape = list(main_input(source.example()).shape[1:])
        return {
            "value_range": [expected.display.black.tolist(), expected.display.white.tolist()],
            "channel_axis": expected.display.channel_axis,
            "class_names": self.extractor.classes.names,
            "task": settings_of(self.extractor.task),
            "folders": source.class_names if self.target == "label" else None,
            "columns": source.columns,
            "depths": self.model.depths,
            "aliases": self._aliases,
            "probe": probe,
            "input_shape": shape,
            "normalisation": source.normalisation,
            "preprocessing": asdict(source.preprocessing) if source.preprocessing else None,
            "random": source.is_random,
            "root": source.root,
            "has_files": bool(source.files),
        }


def _first_sample(source: Source) -> str:
    """A transform's text says nothing about a lambda in it, but its result does."""
    first = main_input(source.example())[0].detach().cpu().double()
    ramp = torch.linspace(-1, 1, first.numel()).double()  # tells the order of channels and pixels
    return f"{first.mean():.3g} +- {first.std():.3g}, pattern {first.flatten() @ ramp:.3g}"


def _require_same_samples(
    source: Source, stored: np.ndarray, path: Path, whole: bool = False
) -> None:
    now = source.first_checksums(len(stored) + 1 if whole else len(stored))
    if len(now) != len(stored):
        raise MismatchError(
            f"{path} was made with other data: it has {len(stored):,} samples, and this data has "
            f"{source.size or 'another number'}. {START_OVER}"
        )
    differs = now != stored
    if differs.any():
        raise MismatchError(
            f"{path} was made with other data: row {differs.argmax()} has another content, label "
            f"or preprocessing. {START_OVER}"
        )
