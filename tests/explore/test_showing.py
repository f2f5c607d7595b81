import gc
import pickle

import numpy as np
import pytest
import torch
from sklearn.metrics.pairwise import cosine_similarity

import pcx
from tests.explore.conftest import HOSTILE


def test_results_show_their_pictures_and_users_text_stays_text(loaded, test):
    audit, images = loaded.audit(), test[0][:5]
    results = loaded, audit, audit[0], audit.findings.iloc[0], loaded.predict(images)
    results += loaded.factors(0), loaded.factors(0).iloc[0], loaded.neighbours(images[0])
    for result in (*results, loaded.show([0, 5]), loaded.show(loaded.sample_table().head(3))):
        shown = result._repr_html_()
        assert "data:image/png" in shown and "<img src=x" not in shown
    assert audit.findings["kind"]._repr_html_() is None
    for result in (audit, results[4]):  # neither takes the run along
        assert "data:image" not in pickle.loads(pickle.dumps(result))._repr_html_()


def test_show_draws_the_samples_that_are_asked_for(loaded, mislabelled):
    ((_, shown),) = loaded.show([7, 3]).sections
    np.testing.assert_allclose([x.picture[..., 0] for x in shown], mislabelled[0][0][[7, 3], 0])
    finding = loaded.audit().findings.query("kind == 'mislabelled'").iloc[0]
    assert f"{HOSTILE}, predicted bag" in repr(loaded.show(finding))
    assert sum(bool(ax.images) for ax in loaded.show(range(10)).plot().axes) == 10
    for wrong, message in ([999], "index 999"), ("cat", "neither a class"), ([0.5], "indices"):
        with pytest.raises(pcx.DataError, match=message):
            loaded.show(wrong)


def test_a_result_keeps_no_run_alive(model, train):
    result = (
        pcx.PCX(model, n_prototypes=1).fit(train[0][:200], train[1][:200]).predict(train[0][:2])
    )
    gc.collect()
    assert "data:image" not in result._repr_html_()


def test_neighbours_are_the_nearest_in_the_last_features(loaded, model, mislabelled, test):
    with torch.no_grad():
        stored, new = (
            model.features(x).mean((2, 3)).sqrt() for x in (mislabelled[0][0], test[0][:1])
        )
    cosines = cosine_similarity(new - stored.mean(0), stored - stored.mean(0))[0]
    found = loaded.neighbours(test[0][0], count=5)
    np.testing.assert_array_equal(found["index"], np.argsort(-cosines)[:5])
    np.testing.assert_allclose(found["similarity"], np.sort(cosines)[:-6:-1], atol=1e-4)
    assert 7 not in loaded.neighbours(7)["index"].tolist()


def test_notes_on_samples_outlast_a_new_fit_and_follow_their_files(model, folder, tmp_path):
    run = pcx.PCX(model, n_prototypes=1).fit(folder)
    file = run.sample_table()["file"][150]
    run.mark_samples([150], "spurious", label=2).save(tmp_path / "run.h5")
    pcx.PCX(model, n_prototypes=1).fit(folder).save(tmp_path / "run.h5")
    run = pcx.PCX.load(tmp_path / "run.h5", model)
    (folder / "0_T-shirt/new.png").write_bytes((folder / file).read_bytes())
    noted = run.update(folder).sample_table().query("mark == 'spurious'")
    assert noted[["index", "file", "new_label"]].values.tolist() == [[151, file, "2_pullover"]]
    assert not len(run.mark_samples([151], "").marked_samples())
    with pytest.raises(pcx.PCXError, match="A mark is one of"):
        run.mark_samples([1], "odd")
