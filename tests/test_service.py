"""A fitted run inside a service: threads, invalid inputs and pickles."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from pcx import PCX, DataError


def test_threads_get_the_serial_answers(run, model, test, tmp_path):
    batches = test[0][:96].split(4)

    def answer(fitted, number):
        x = batches[number]
        if number % 6 == 0:
            return fitted.heatmaps(x[0], [3])
        return fitted.predict(x).outlier_score

    serial = [answer(run, number) for number in range(len(batches))]
    run.save(tmp_path / "run.h5")
    loaded = PCX.load(tmp_path / "run.h5", model)  # its first calls race to copy the model
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda number: answer(loaded, number), range(len(batches))))
    for ours, expected in zip(found, serial, strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 3e38])
@pytest.mark.parametrize("score", ["pcx", "Mahalanobis"])
def test_an_invalid_sample_is_flagged_and_spares_the_others(
    value, score, model, train, test, tmp_path
):
    squashed = nn.Sequential(model, nn.Softmax(1))
    run = PCX(squashed, n_prototypes=1, score=score).fit(train[0][:200])
    run.save(tmp_path / "run.h5")
    x, bad = test[0][:9].clone(), [0, 5]
    expected = run.predict(x)
    x[bad, :, 10:20] = value
    loaded = PCX.load(tmp_path / "run.h5", squashed)
    result, good = loaded.predict(x), ~np.isin(np.arange(9), bad)
    assert result.index.tolist() == list(range(9)) and result.is_outlier[bad].all()
    np.testing.assert_allclose(result.outlier_score[good], expected.outlier_score[good], atol=1e-3)
    if not np.isfinite(value):
        assert set(result.reason[bad]) == {"the input gives NaN or infinite values"}
        assert result.label[bad].tolist() == [-1, -1]
        assert np.isnan(loaded.transform(x)[bad]).all()
        with pytest.raises(DataError, match="NaN"):
            loaded.explain(x[0])
        with pytest.raises(DataError, match="Sample 0 gives NaN"):
            PCX(model).fit(x)


def test_a_pickle_holds_no_training_data_and_outlives_its_original(model, train, test):
    x, y = train
    run = PCX(model, n_prototypes=1).fit(x[:200], y[:200])
    crop = run.concepts.crops([3], "activation", count=1)[3][0]
    expected, table, blob = run.predict(test[0][:20]), run.sample_table(), pickle.dumps(run)
    assert not any(x[row].numpy().tobytes() in blob for row in (0, 7, 199, 1000))
    assert crop.tobytes() not in blob
    assert copy.deepcopy(run).plot.prototypes(1).axes
    del run
    gc.collect()
    again = pickle.loads(blob)
    np.testing.assert_array_equal(again.predict(test[0][:20]).p_value, expected.p_value)
    assert again.sample_table().equals(table)
