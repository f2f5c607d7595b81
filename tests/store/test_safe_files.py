"""Foreign files, modes, links, locks and checksums."""

import errno
import fcntl
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image

import pcx
from pcx import PCX
from pcx.casebased import load_checkpoint
from pcx.errors import StoreError
from pcx.store import checksums
from pcx.support import tables
from pcx.support.files import only_writer
from pcx.support.signed import FIGURE, write_figure
from pcx.views import style

FORMATS = Path(__file__).parents[1] / "formats"
SCORES = pd.DataFrame(
    {"model": ["a"], "detector": ["b"], "mean": [1.5], "95% interval": ["1 to 2"]}
)


def test_save_spares_a_foreign_hdf5_file(saved, tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"] = np.arange(10)
    before = (tmp_path / "data.h5").read_bytes()
    with pytest.raises(StoreError, match="does not recognise"):
        PCX.load(saved).save(tmp_path / "data.h5", overwrite=True)
    assert (tmp_path / "data.h5").read_bytes() == before


@pytest.mark.parametrize(
    "name",
    [
        "a.csv",
        "a.md",
        "a.tex",
        "a.png",
        "a.pdf",
        "a.svg",
        "a.jpg",
        "a.safetensors",
        "a.html",
        "crp/RelMax_sum_normed/0_rf.npy",
    ],
)
def test_each_writer_replaces_its_own_output_and_no_other(name, fitted, tiny, tmp_path):
    path = tmp_path / name

    def write():
        if path.suffix == ".csv":
            fitted().predict(tiny[2]).to_csv(path)
        elif path.suffix in (".md", ".tex"):
            tables.write_table(SCORES, path, tables.OOD_SCORES)
        elif path.suffix == ".safetensors":
            load_checkpoint(FORMATS / "protopnet-v1.safetensors").save(path)
        elif path.suffix == ".html":
            fitted().report(path)
        elif path.suffix == ".npy":
            pcx.export_crp(fitted().store_, tmp_path / "crp")
            assert np.load(path).shape == (40, 24)
        else:
            write_figure(Figure((1, 1)), path)

    write()
    write()
    path.write_text("mine")
    with pytest.raises(StoreError, match="left as it is"):
        write()
    assert path.read_text() == "mine"
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("name", ["paper.md", "paper.tex"])
def test_a_table_with_the_users_text_is_theirs(name, tmp_path):
    tables.write_table(SCORES, tmp_path / name, tables.OOD_SCORES)
    with (tmp_path / name).open("a") as file:
        file.write("My conclusions.\n")
    with pytest.raises(StoreError, match="left as it is"):
        tables.write_table(SCORES, tmp_path / name, tables.OOD_SCORES)


def test_saving_keeps_mode_and_links(saved, tmp_path):
    saved.chmod(0o600)
    (soft := tmp_path / "latest.h5").symlink_to(saved.name)
    PCX.load(soft).mark(0, 0, "valid").save(soft)
    (hard := tmp_path / "other.h5").hardlink_to(saved)
    PCX.load(saved).mark(1, 0, "valid").save(saved)
    assert soft.is_symlink() and hard.samefile(saved) and saved.stat().st_mode & 0o777 == 0o600
    assert len(PCX.load(hard).fit_.notes.marks) == 2
    assert sorted(os.listdir(tmp_path)) == ["latest.h5", "other.h5", "run.h5"]


def test_deleting_locks_never_admits_two_writers(tmp_path):
    inside, counts = [], []

    def work(_):
        for _ in range(200):
            try:
                with only_writer(tmp_path / "a"):
                    inside.append(1)
                    time.sleep(0)
                    counts.append(len(inside))
                    inside.pop()
            except StoreError:
                continue

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert set(counts) == {1} and not os.listdir(tmp_path)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_a_file_system_without_locks_works(code, tiny, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    with only_writer(tmp_path / "s.h5"), pytest.raises(StoreError, match="Another process"):
        pcx.extract(*tiny[:2], path=tmp_path / "s.h5")
    assert len(pcx.extract(*tiny[:2], path=tmp_path / "s.h5")) == 300
    assert os.listdir(tmp_path) == ["s.h5"]


def test_replacing_waits_for_a_reader_as_on_windows(saved, monkeypatch):
    refusals, replace = [PermissionError(errno.EACCES, "in use")], Path.replace

    def reluctant(self, target):
        if refusals:
            raise refusals.pop()
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", reluctant)
    PCX.load(saved).mark(0, 0, "valid").save(saved)
    assert not refusals and PCX.load(saved).fit_.notes.marks


def test_a_run_that_the_user_has_open(saved):
    with h5py.File(saved) as file:
        run = PCX.load(saved)
        np.testing.assert_array_equal(run.store_.vectors(), file["layers/0/vectors"])
        run.mark(0, 0, "valid").save(saved)
    assert PCX.load(saved).fit_.notes.marks


def damage(path, name, byte=0):
    with h5py.File(path) as file:
        place = file[name].id.get_offset() + byte
    content = bytearray(Path(path).read_bytes())
    content[place] ^= 1
    Path(path).write_bytes(content)


def test_damage_to_any_data_set_is_refused_by_name(saved, tmp_path):
    names = []
    with h5py.File(saved) as file:
        file.visititems(lambda name, x: names.append(name) if getattr(x, "size", 0) else None)
    assert "run/classes/0/means" in names
    for name in names:
        damage(copy := shutil.copy(saved, tmp_path / "copy.h5"), name)
        column = re.escape(name.removeprefix("checksums/"))
        with pytest.raises(StoreError, match=f"copy.h5.*{column}"):
            PCX.load(copy).store_.columns_between(0, 300)


def test_only_the_rows_that_are_read_are_checked(saved):
    store = pcx.RelevanceStore.open(saved)
    good = store.vectors()
    damage(saved, "layers/0/vectors", 150 * good[0].nbytes)
    np.testing.assert_array_equal(store.vectors(rows=[299, 0]), good[[299, 0]])
    for rows in ([0, 150], slice(140, 160), slice(0, None, 50)):
        with pytest.raises(StoreError, match="checksum"):
            store.vectors(rows=rows)


@pytest.mark.parametrize("shape", [(5000,), (5000, 100), (500, 2000)])
def test_checked_rows_are_those_of_numpy(shape, tmp_path):
    values = np.random.default_rng(0).random(shape, np.float32)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = values
        checksums.seal_columns(file, ["a"])
    scattered = np.array([0, 1, 77, 300, len(values) - 1])
    with h5py.File(tmp_path / "a.h5") as file:
        for rows in (scattered, scattered[:0], slice(33, 401), slice(5, None, 90), slice(-3, None)):
            np.testing.assert_array_equal(checksums.read_column(file, "a", rows), values[rows])


def test_a_run_of_version_1_gains_checksums_when_it_is_saved(tmp_path):
    PCX.load(FORMATS / "run-v1.h5").save(tmp_path / "run.h5")
    damage(tmp_path / "run.h5", "samples/logit")
    with pytest.raises(StoreError, match="checksum"):
        pcx.RelevanceStore.open(tmp_path / "run.h5").read("samples/logit")


@pytest.mark.parametrize("heading", ["reviewer", ""])
@pytest.mark.parametrize(
    ("kind", "columns"),
    [
        (tables.PREDICTIONS, "index,label,outlier_score,is_outlier"),
        (tables.AUDITED_SAMPLES, "index,p_value,finding,suggested"),
        (tables.PROTOTYPE_SCORES, "composite,layer,sparseness"),
        (tables.OOD_SCORES, "model,detector,ood_set,auroc,auroc_low,auroc_high"),
        (tables.OOD_SCORES, "model,detector,digits,mean,95% interval"),
        (tables.EXPLANATION_SCORES, "method,accuracy,deletion,jpeg_score_change"),
        (tables.EVALUATED_SAMPLES, "method,index,label,prediction,file,part_iou:left wing"),
    ],
)
def test_a_table_with_an_added_column_is_the_users(kind, columns, heading, tmp_path):
    table, path = pd.DataFrame(1, [0], columns.split(",")), tmp_path / "a.csv"
    for _ in range(2):
        tables.write_csv(table, path, kind)
    table.assign(**{heading: "keep"}).to_csv(path, index=False, encoding="utf-8-sig")
    with pytest.raises(StoreError, match="left as it is"):
        tables.write_csv(table, path, kind)


@pytest.mark.parametrize("name", ["a.png", "a.pdf", "a.svg", "a.jpg"])
def test_a_figure_that_the_user_saved_is_an_earlier_output(name, tmp_path):
    figure, _ = style.grid([1], [1], (0, 0))
    figure.savefig(tmp_path / name)
    plt.close(figure)
    assert FIGURE.recognises(tmp_path / name)


def test_unsigned_figures_are_known_and_photos_are_not(tmp_path):
    for name, dpi in (("a.png", 150), ("b.png", 200), ("a.pdf", 200), ("a.svg", 200)):
        Figure((1, 1)).savefig(tmp_path / name, dpi=dpi)
        assert FIGURE.recognises(tmp_path / name), name
    plt.imsave(tmp_path / "photo.png", np.eye(4))
    Image.new("RGB", (4, 4)).save(tmp_path / "scan.png", dpi=(200, 200))
    assert not any(FIGURE.recognises(tmp_path / name) for name in ("photo.png", "scan.png"))


def test_what_the_user_adds_to_a_run_is_kept(saved, fitted, tiny, tmp_path):
    with h5py.File(saved, "a") as file:
        file["mine/notes"], file["count"], file.attrs["author"] = [1, 2], 3, "me"
        file["far"] = h5py.ExternalLink("missing.h5", "x")
    fitted().save(saved)
    PCX.load(saved).mark(0, 0, "valid").save(saved)
    PCX.load(saved).save(tmp_path / "copy.h5")
    assert not PCX.load(saved).store_.has("mine/notes")
    with pytest.warns(UserWarning, match="starting over"):
        pcx.extract(*tiny[:2], path=saved, overwrite=True)
    for path in (saved, tmp_path / "copy.h5"):
        with h5py.File(path) as file:
            assert list(file["mine/notes"]) == [1, 2] and file["count"][()] == 3
            assert file.attrs["author"] == "me"
            assert file.get("far", getlink=True).filename == "missing.h5"
