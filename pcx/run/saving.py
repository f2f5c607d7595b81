"""Saving a run over an earlier one, without losing the names, marks and calibration in the file.

A fit remembers what each file held when it was last loaded or saved. What differs from that now is
another writer's work, or an earlier script's, and is merged into the fit.
"""

import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pcx.errors import MismatchError, StoreError
from pcx.run.factors import KeptFactors
from pcx.run.fit import Fit
from pcx.run.members import same_samples
from pcx.run.notes import SAMPLE_NOTES, Notes
from pcx.store.files import PCX_FILE
from pcx.store.printed import AUDIT_TEXT
from pcx.store.reader import RelevanceStore
from pcx.store.runs import BY_CLASS, Tree, holds_run, read_run, write_run
from pcx.support.files import PATIENCE, only_writer, side_file
from pcx.support.outputs import holds_something, require_replaceable

_CONCEPT_IDENTITY = ("weights", "concepts")  # with the layers, these say what a concept is


class Seen(NamedTuple):
    """What a run file held when a fit last read or wrote it."""

    store_id: str
    notes: Notes
    calibration: Tree


def remember(fit: Fit, path: Path, store: RelevanceStore, state: Tree) -> None:
    """Note that `fit` knows the `state` in the file, so that a later difference is a change."""
    notes = Notes.from_state(state["notes"])
    fit.seen[path.resolve()] = Seen(store.id, notes, _calibration_of(state))


def save_run(
    path: Path,
    store: RelevanceStore,
    fit: Fit,
    settings: Tree,
    overwrite: bool,
    audit_text: str | None = None,
) -> None:
    """Write the run. Afterwards `fit` has the same notes and calibration as the file."""
    state = fit.state()
    said: list[str] = []
    calibration, own = state["calibration"], state
    with fit.moving_to(path):
        require_replaceable(path, PCX_FILE)
        with only_writer(path, PATIENCE):
            if holds_something(path) and holds_run(path):
                state, said = _merged(path, store, fit, state, overwrite)
            elif holds_something(path) and not overwrite:
                _require_same_vectors(path, store)
            # An audit speaks of names and marks, so those of another writer outdate it.
            notes, own_notes = (vars(Notes.from_state(each["notes"])) for each in (state, own))
            is_current = notes == own_notes and bool(state["naming"]) == bool(own["naming"])
            printed = {AUDIT_TEXT: audit_text} if audit_text and is_current else {}
            write_run(path, store, state | printed | {"settings": settings})
    fit.notes = Notes.from_state(state["notes"])
    if state["calibration"] is not calibration:
        _adopt_calibration(fit, state, store)
    remember(fit, path, store, state)
    for sentence in said:
        warnings.warn(sentence, stacklevel=3)


def _require_same_vectors(path: Path, store: RelevanceStore) -> None:
    earlier = RelevanceStore(path)
    if earlier.id == store.id or store.path == side_file(path):
        return
    is_same_data = np.array_equal(earlier.checksums, store.checksums)
    if earlier.fingerprint != store.fingerprint or not is_same_data:
        raise StoreError(
            f"{path} is a store of other concept vectors, not an earlier run. Use another path, "
            "or replace it with save(path, overwrite=True)."
        )


def _merged(
    path: Path, store: RelevanceStore, fit: Fit, state: Tree, overwrite: bool
) -> tuple[Tree, list[str]]:
    """The state to write, and what the user must be told about it."""
    try:
        merge = _Merge(path, store, fit, state)
        merge.take_factors()
        merge.take_search()
        merge.take_notes()
        merge.take_calibration()
    except StoreError as error:
        if not overwrite:
            raise
        return state, [f"The earlier run could not be read, and is replaced: {error}"]
    said = [f"In {path}, {what} is replaced by this run's." for what in merge.replaced]
    if merge.lost and not overwrite:
        raise MismatchError(
            f"{path} holds {_listed(merge.lost)}, made for other prototypes than these. Use "
            "another path, or drop that: save(path, overwrite=True), or `pcx fit --overwrite`."
        )
    if merge.lost or merge.outdated:
        dropped = _listed(merge.lost + merge.outdated)
        said.append(f"The prototypes have changed, so {path} no longer holds {dropped}.")
    return merge.state, said


class _Merge:
    """Takes into a fit's `state` what has changed in the file since that fit last saw it."""

    def __init__(self, path: Path, store: RelevanceStore, fit: Fit, state: Tree) -> None:
        self.store, self.fit, self.state = store, fit, dict(state)
        self.saved_store, self.saved = read_run(path)
        seen = fit.seen.get(path.resolve())
        if seen is None or seen.store_id != self.saved_store.id:
            seen = Seen(self.saved_store.id, Notes(), {})
        self.seen: Seen = seen
        self.lost: list[str] = []  # what the file holds, and this fit cannot take
        self.outdated: list[str] = []  # the same, where `update` has dropped it on purpose
        self.replaced: list[str] = []  # where both have a value of their own
        self._same_factors: dict[int, int] = {}  # the label here, by that in the file

    def take_factors(self) -> None:
        """Keep the file's factors and a machine's names, where this fit has none of its own."""
        factors, saved = self.fit.factors, KeptFactors(self.saved["factors"])
        naming = self.saved.get("naming", {})
        for saved_label in saved.labels():
            label = self._our_label(saved_label)
            if label is None or not self._has_same_concepts():
                continue
            theirs = saved[saved_label]
            is_ours = label in factors and (factors[label].named_by or not theirs.named_by)
            if not is_ours and (label not in factors or factors[label].are_same_as(theirs)):
                factors[label] = theirs
                self.fit.naming = self.fit.naming or naming
            if factors[label].are_same_as(theirs):
                self._same_factors[saved_label] = label
        self.state |= {"factors": factors.state(), "naming": self.fit.naming}

    def take_search(self) -> None:
        """Keep the file's search for artifacts, if it was made on these very samples."""
        if "search" in self.saved and self.saved_store.id == self.store.id:
            self.state.setdefault("search", self.saved["search"])

    def take_notes(self) -> None:
        notes = Notes.from_state(self.state["notes"])
        for name, saved in vars(Notes.from_state(self.saved["notes"])).items():
            ours, seen = getattr(notes, name), getattr(self.seen.notes, name)
            for key in seen | saved:
                if saved.get(key) != seen.get(key):
                    self._take_note(name, ours, key, saved.get(key), seen.get(key))
        self.state["notes"] = notes.state()

    def _take_note(
        self, table: str, ours: dict[Any, str], key: Any, text: str | None, seen: str | None
    ) -> None:
        """The file has `text` in place of `seen`; None stands for no note."""
        our_key: int | tuple[int, int] | None
        if isinstance(key, tuple):
            kind = "factor" if table == "factor_names" else "prototype"
            label = self._same_factors.get(key[0]) if kind == "factor" else self._our_label(key[0])
            our_key = None if label is None else (label, key[1])
            what = f"{text!r} on {kind} {key[1]} of {self.saved_store.classes.names[key[0]]}"
        elif table in SAMPLE_NOTES:
            our_key, what = self._same_samples.get(key), f"{text!r} on sample {key}"
        else:
            our_key = key if self._has_same_concepts() else None
            what = f"{text!r} on concept {key}"
        if text is None:
            if ours.get(our_key) == seen:
                del ours[our_key]
        elif our_key is None:
            self.lost.append(what)
        elif ours.get(our_key) in (None, seen, text):
            ours[our_key] = text
        else:
            self.replaced.append(what)

    def take_calibration(self) -> None:
        if not _is_held_out(self.saved):
            return
        what = "the held-out calibration"
        saved, ours = _calibration_of(self.saved), _calibration_of(self.state)
        is_new_to_us = not _agree(saved, self.seen.calibration)
        if _is_held_out(self.state) and not _agree(ours, self.seen.calibration):
            if is_new_to_us and not _agree(saved, ours) and self._has_same_scores():
                self.replaced.append(what)
        elif _agree(saved, ours):
            return
        elif self._has_same_scores():
            self.state = _with_calibration(self.state, saved)
        elif is_new_to_us:
            self.lost.append(what)
        else:
            self.outdated.append(what)

    @cached_property
    def _same_samples(self) -> dict[int, int]:
        return same_samples(self.saved_store, self.store)

    def _our_label(self, saved_label: int) -> int | None:
        """The label here of a class in the file, if its prototypes are the same."""
        outputs, mixtures = self.store.classes.outputs, self.fit.prototypes.mixtures_
        output = self.saved_store.classes.outputs[saved_label]
        label = outputs.index(output) if output in outputs else None
        if label is None or label not in mixtures:
            return None
        saved_means = self.saved["classes"].read(str(saved_label), "means")
        return label if _agree(saved_means, mixtures.means(label)) else None

    def _has_same_concepts(self) -> bool:
        saved, ours = self.saved_store.fingerprint, self.store.fingerprint
        if self.saved["layer"] != self.state["layer"]:
            return False
        is_same_model = all(saved.get(key) == ours.get(key) for key in _CONCEPT_IDENTITY)
        return is_same_model or self._has_same_scores()

    def _has_same_scores(self) -> bool:
        """Whether this fit would give held-out samples the scores that the file's gave them."""
        saved, ours = self.saved, self.state
        scores = saved["samples"]["outlier_score"], ours["samples"]["outlier_score"]
        return (
            all(_agree(saved.get(key), ours.get(key)) for key in ("layer", "power", "score"))
            and _agree(saved["scale"], ours["scale"], tolerance=1e-3)
            and _agree(*scores, tolerance=1e-3)
            and all(self._our_label(label) == label for label in map(int, saved["classes"]))
        )


def _is_held_out(state: Tree) -> bool:
    return state["calibration"]["kind"] == "held-out"


def _has_parts(key: str, value: Any) -> bool:
    return isinstance(value, dict) and key not in (*BY_CLASS, "settings")


def _calibration_of(state: Tree) -> Tree:
    """The branches of a state that have "calibration" in a key."""
    found = {}
    for key, value in state.items():
        if "calibration" in key:
            found[key] = dict(value) if isinstance(value, dict) else value
        elif _has_parts(key, value) and (inner := _calibration_of(value)):
            found[key] = inner
    return found


def _with_calibration(state: Tree, calibration: Tree) -> Tree:
    """A state with these branches in place of those that `_calibration_of` finds in it."""
    merged = dict(calibration)
    for key, value in state.items():
        if "calibration" in key:
            continue
        has_parts = _has_parts(key, value)
        merged[key] = _with_calibration(value, calibration.get(key, {})) if has_parts else value
    return merged


def _adopt_calibration(fit: Fit, state: Tree, store: RelevanceStore) -> None:
    """Rebuild the fit in place, since others refer to it. What was fitted stays the same object."""
    mixtures = fit.prototypes.mixtures_
    rebuilt = Fit.from_state(state | {"classes": mixtures.states}, store)
    rebuilt.prototypes.set_params(**fit.prototypes.get_params())
    rebuilt.prototypes.mixtures_, rebuilt.score, rebuilt.seen = mixtures, fit.score, fit.seen
    vars(fit).update(vars(rebuilt))


def _agree(first: Any, second: Any, tolerance: float = 1e-5) -> bool:
    """Whether two trees are the same, but for rounding."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        same_keys = first.keys() == second.keys()
        return same_keys and all(_agree(first[key], second[key], tolerance) for key in first)
    first, second = np.asarray(first), np.asarray(second)
    if first.shape == second.shape and first.dtype.kind == second.dtype.kind == "f":
        return np.allclose(first, second, rtol=tolerance, atol=tolerance, equal_nan=True)
    return np.array_equal(first, second)


def _listed(things: list[str], most: int = 5) -> str:
    shown = ", ".join(things[:most])
    return shown if len(things) <= most else f"{shown} and {len(things) - most} more"
