"""Names, marks and a held-out calibration survive a second writer and a rerun."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pcx
from pcx import PCX
from pcx.errors import StoreError
from pcx.run import fit, saving

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The network seems to have")


def marks(path):
    return PCX.load(path).fit_.notes.marks


def test_two_writers_keep_what_each_has_added_and_removed(saved, tiny):
    PCX.load(saved).mark(2, 0, "valid").mark(2, 1, "valid").save(saved)
    slow, quick = PCX.load(saved), PCX.load(saved, tiny[0])
    quick.mark(0, 0, "spurious").mark(2, 0, "").name_concept(1, "a").calibrate(tiny[2]).save(saved)
    for _ in range(2):
        slow.mark(1, 0, "valid", "b").mark(2, 1, "").save(saved)
    merged = PCX.load(saved, tiny[0])
    assert merged.fit_.notes.marks == {(0, 0): "spurious", (1, 0): "valid"}
    assert merged.fit_.notes.concept_names == {1: "a"}
    assert merged.fit_.notes == slow.fit_.notes
    np.testing.assert_array_equal(merged.predict(tiny[2]).p_value, quick.predict(tiny[2]).p_value)


def test_writers_at_the_same_moment_wait_for_each_other(saved):
    runs = [PCX.load(saved).mark(label, 0, "valid") for label in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda run: run.save(saved), runs))
    assert len(marks(saved)) == 3


def test_the_later_of_two_marks_wins_and_says_so(saved):
    slow = PCX.load(saved).mark(0, 0, "valid")
    PCX.load(saved).mark(0, 0, "spurious").save(saved)
    with pytest.warns(UserWarning, match="'spurious' on prototype 0"):
        slow.save(saved)
    assert marks(saved) == {(0, 0): "valid"}


def test_a_copy_without_marks_removes_none(saved, tmp_path):
    older = shutil.copy(saved, tmp_path / "older.h5")
    PCX.load(saved).mark(0, 0, "valid").save(saved)
    PCX.load(saved).save(older)
    assert marks(older) == {(0, 0): "valid"}


@pytest.mark.parametrize("setting", ["plain", "store", "score", "large"])
def test_a_rerun_keeps_marks_and_calibration(setting, fitted, tiny, tmp_path, monkeypatch):
    path = tmp_path / "run.h5"
    options = {"store": {"store": path}, "score": {"score": "Energy"}}.get(setting, {})
    if setting == "large":
        monkeypatch.setattr(fit, "IN_MEMORY_VALUES", 0)
    first = fitted(**options).calibrate(tiny[2]).mark(0, 1, "spurious")
    first.save(path)
    expected = first.predict(tiny[2]).p_value
    (again := fitted(**options)).save(path)
    for run in (again, PCX.load(path, tiny[0])):
        assert run.calibration_ == "held-out" and run.fit_.notes.marks == {(0, 1): "spurious"}
        np.testing.assert_allclose(run.predict(tiny[2]).p_value, expected)


def test_other_prototypes_drop_nothing_unless_asked(saved, fitted):
    PCX.load(saved).mark(0, 1, "spurious").name_concept(2, "a").save(saved)
    before, other = saved.read_bytes(), fitted(n_prototypes=1)
    with pytest.raises(StoreError, match="'spurious' on prototype 1"):
        other.save(saved)
    assert saved.read_bytes() == before
    with pytest.warns(UserWarning, match="no longer holds 'spurious'"):
        other.save(saved, overwrite=True)
    assert marks(saved) == {} and PCX.load(saved).fit_.notes.concept_names == {2: "a"}


@pytest.mark.parametrize("change", [{"n_prototypes": 1}, {"reg_covar": 0.1}, {"score": "Energy"}])
def test_a_calibration_is_not_given_to_other_scores(change, saved, fitted, tiny):
    PCX.load(saved, tiny[0]).calibrate(tiny[2]).save(saved)
    other = fitted(**change)
    with pytest.raises(StoreError, match="held-out calibration"):
        other.save(saved)
    other.calibrate(tiny[2]).save(saved)


def test_an_update_says_that_the_calibration_goes(saved, tiny):
    model, (x, y), held_out = tiny
    PCX.load(saved, model).calibrate(held_out).save(saved)
    with pytest.warns(UserWarning, match="no longer holds the held-out"):
        PCX.load(saved, model).update((x[:250], y[:250])).save(saved)


def test_starting_a_store_over_says_what_goes(saved, fitted):
    PCX.load(saved).mark(0, 0, "valid").save(saved)
    with pytest.warns(UserWarning, match="starting over drops"):
        fitted(store=saved, overwrite=True)


def test_a_run_does_not_replace_a_store_of_other_vectors(fitted, tiny, tmp_path):
    model, (x, y), _ = tiny
    store = pcx.extract(model, (x[:100], y[:100]), path=tmp_path / "store.h5")
    with pytest.raises(StoreError, match="other concept vectors"):
        fitted().save(store.path)
    assert len(store.vectors()) == 100


def test_a_run_of_version_1_is_merged_too(tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "formats" / "run-v1.h5", tmp_path)
    slow, quick = PCX.load(path), PCX.load(path)
    quick.mark(0, 0, name="a").save(path)
    slow.mark(1, 0, name="b").save(path)
    assert {"a", "b"} <= set(PCX.load(path).fit_.notes.prototype_names.values())


def test_every_key_with_calibration_moves_with_it():
    ours = {"calibration": 1, "old_calibration": 2, "samples": {"a": 3, "calibration_b": 4}}
    theirs = {"calibration": 5, "by_class_calibration": 6, "samples": {"a": 7, "calibration_b": 8}}
    assert saving._with_calibration(ours, saving._calibration_of(theirs)) == {
        "calibration": 5,
        "by_class_calibration": 6,
        "samples": {"a": 3, "calibration_b": 8},
    }
