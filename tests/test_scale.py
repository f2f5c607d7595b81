"""Classes on disk, growing data, little memory, and kills."""

import gc
import pickle
import random
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from pcx import PCX, PCXError, demo
from pcx.model.extractor import Extractor
from pcx.prototypes import fitting, mixtures
from pcx.run import fit
from pcx.store.runs import SavedClasses
from tests.reference import contents


@pytest.fixture
def on_disk(monkeypatch):
    monkeypatch.setattr(fit, "IN_MEMORY_VALUES", 0)
    monkeypatch.setattr(mixtures, "WHOLE_BYTES", 0)


@pytest.fixture
def extracted(monkeypatch):
    """The indices of the samples that have been extracted."""
    seen, columns = [], Extractor.columns
    monkeypatch.setattr(
        Extractor, "columns", lambda s, b, target: seen.extend(b.indices) or columns(s, b, target)
    )
    return seen


def test_a_fit_on_disk_resumes_by_class_and_equals_one_in_memory(
    run, model, train, test, on_disk, monkeypatch, tmp_path
):
    jobs, run_job = [], fitting.run_job

    def fail_once(job):
        jobs.append(job)
        if len(jobs) == 7:
            raise KeyboardInterrupt
        return run_job(job)

    monkeypatch.setattr(fitting, "run_job", fail_once)
    large = PCX(model, n_prototypes=2, store=tmp_path / "run.h5")
    with pytest.raises(KeyboardInterrupt):
        large.fit(train)
    before, done = len(jobs), len(list(tmp_path.glob("run.h5.classes-*/*.h5")))
    large.fit(train)
    assert done >= 5 and len(jobs) - before == 10 - done
    large.save(tmp_path / "run.h5")
    assert not list(tmp_path.glob("*classes*"))
    np.testing.assert_array_equal(
        large.predict(test).outlier_score, run.predict(test).outlier_score
    )


def test_predict_reads_only_the_classes_that_it_meets(
    run, model, test, on_disk, monkeypatch, tmp_path
):
    run.save(tmp_path / "run.h5")
    labels, read = [], SavedClasses.read
    monkeypatch.setattr(
        SavedClasses, "read", lambda s, c, *a: labels.append(int(c)) or read(s, c, *a)
    )
    loaded = PCX.load(tmp_path / "run.h5", model)
    assert labels == []
    assert sorted(set(loaded.predict(test[0][:3]).label)) == labels
    PCX(model, n_prototypes=1).fit(run.store_).save(tmp_path / "run.h5")
    with pytest.raises(PCXError, match="fitted anew"):
        loaded.predict(test)


def test_the_number_of_threads_changes_no_bit(run):
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(3 - min(before, 2))
        other = PCX(None, n_prototypes=2).fit(run.store_)
        assert torch.get_num_threads() == 3 - min(before, 2)
    finally:
        torch.set_num_threads(before)
    np.testing.assert_array_equal(other.fit_.outlier_score, run.fit_.outlier_score)


def test_update_extracts_only_new_samples(run, model, train, extracted):
    grown = PCX(model, n_prototypes=2).fit((train[0][:1400], train[1][:1400]))
    extracted.clear()
    grown.update(train)
    assert extracted == [0, *range(1400, 1500)]  # one old sample checks the preprocessing
    np.testing.assert_allclose(grown.fit_.outlier_score, run.fit_.outlier_score, atol=1e-3)
    with pytest.raises(PCXError, match="none of the samples"):
        grown.update((train[0] + 1, train[1]))


def test_update_of_a_folder_with_a_new_class_and_changed_files(model, folder, tmp_path, extracted):
    shutil.move(folder / "1_trouser", tmp_path)
    known = PCX(model, classes=[0, *range(2, 10)]).fit(folder).mark("8_bag", 0, "valid")
    known.name_concept(3, "heel").save(tmp_path / "run.h5")
    shutil.move(tmp_path / "1_trouser", folder)
    first, second = sorted((folder / "9_ankle boot").iterdir())[:2]
    first.unlink()
    Image.open(second).rotate(5).save(second)
    grown = PCX.load(tmp_path / "run.h5", model)
    with pytest.raises(PCXError, match="new classes"):
        grown.update(folder)
    extracted.clear()
    grown.update(folder, classes=range(10))
    assert len(extracted) == len(list((folder / "1_trouser").iterdir())) + 2  # changed, checked
    fresh = PCX(model).fit(folder).store_
    for name in ("indices", "labels", "targets", "checksums", "files"):
        np.testing.assert_array_equal(getattr(grown.store_, name), getattr(fresh, name))
    same = np.flatnonzero(fresh.predictions == grown.store_.predictions)
    assert len(same) >= len(fresh) - 3
    ours, theirs = (store.rows()[same].relevance for store in (grown.store_, fresh))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert grown.fit_.notes.marks == {(8, 0): "valid"} and "heel" in grown.fit_.notes.concept(3)


def test_batches_shrink_when_memory_runs_out(run, model, train, test):
    class Cramped(demo.SmallCNN):
        room = 50

        def forward(self, x):
            if len(x) > self.room:
                raise torch.OutOfMemoryError
            return super().forward(x)

    (cramped := Cramped()).load_state_dict(model.state_dict())
    fitted = PCX(cramped, n_prototypes=2).fit(train)
    np.testing.assert_allclose(
        fitted.predict(test).outlier_score, run.predict(test).outlier_score, atol=1e-2
    )
    Cramped.room = 0
    with pytest.raises(PCXError, match="too little memory for one sample"):
        fitted.predict(test[0][:4])


def test_kills_at_random_moments_end_with_the_same_run(model, folder, tmp_path):
    (tmp_path / "net.py").write_text("from pcx.demo import SmallCNN\n")
    torch.save(model.state_dict(), tmp_path / "w.pt")
    words = (
        f"-m pcx fit --model net.py:SmallCNN --weights w.pt --data {folder} --size 96 --unlabelled"
    )
    command = [sys.executable, *words.split(), "--device", "cpu", "--out"]
    subprocess.run([*command, "run.h5"], cwd=tmp_path, check=True)
    (tmp_path / "run.h5").rename(tmp_path / "whole.h5")
    rng, lock = random.Random(0), tmp_path / ".run.h5.lock"
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # background jobs ignore it
    for ending in (signal.SIGINT, signal.SIGKILL, signal.SIGKILL):
        lock.unlink(missing_ok=True)
        with subprocess.Popen(
            [*command, "run.h5"], cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=heed
        ) as process:
            while not lock.exists() and process.poll() is None:  # past the imports
                time.sleep(0.01)
            time.sleep(rng.uniform(0.05, 0.5))
            process.send_signal(ending)
            assert ending == signal.SIGKILL or "resume" in process.stderr.read()
    subprocess.run([*command, "run.h5"], cwd=tmp_path, check=True)
    np.testing.assert_equal(contents(tmp_path / "run.h5"), contents(tmp_path / "whole.h5"))


def test_update_leaves_the_saved_run_and_keeps_notes(model, train, on_disk, tmp_path):
    path, some = tmp_path / "run.h5", (train[0][:400], train[1][:400])
    label = int(train[1][400] + 1) % 10
    PCX(model, store=path).fit(some).mark(label, 0, "valid").save(path)
    grown = PCX.load(path, model, store=path).update((train[0][:401], train[1][:401]))
    assert len(PCX.load(path).store_) == 400 and grown.fit_.notes.marks == {(label, 0): "valid"}
    grown.save(path)
    assert len(grown.store_.vectors()) == len(PCX.load(path).store_) == 401
    assert [file.name for file in tmp_path.iterdir()] == ["run.h5"]


def test_update_refuses_folders_that_have_shifted(model, folder):
    known = PCX(model).fit(folder)
    (folder / "3_dress").rename(folder / "4_frock")
    with pytest.raises(PCXError, match="Pass classes="):
        known.update(folder)


def test_large_fits_and_their_copies_do_not_depend_on_each_other(
    model, train, test, on_disk, tmp_path
):
    first = PCX(model, n_prototypes=1, store=tmp_path / "store.h5").fit(train)
    others = PCX(model, n_prototypes=1).fit(first.store_), pickle.loads(pickle.dumps(first))
    first.save(tmp_path / "run.h5")
    for other in others:
        np.testing.assert_array_equal(other.predict(test).p_value, first.predict(test).p_value)
    PCX(model, n_prototypes=2).fit(first.store_)
    gc.collect()
    assert not list(tmp_path.glob("*classes*"))
