"""The main calls on a second device, compared with the CPU. `test_pretend.py` starts this."""

import copy
import gc
import pickle
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

from pcx import CRP, PCX, PCXError, revise
from pcx.casebased import ProtoPNet
from pcx.evaluation import explanation_benchmark, ood_benchmark, prototype_quality
from pcx.extraction.workers import StoreRows
from pcx.interpretation import VEBI, Attribution, Topics
from pcx.support.pool import Pool
from tests.devices import pretend
from tests.devices.pretend import NAME, State

pretend.install()
DEVICES = NAME, "cpu"
Y = torch.arange(36) % 2
X = torch.rand(36, 3, 12, 12, generator=torch.Generator().manual_seed(0))
X[:, 0] += Y.view(-1, 1, 1)
X[:6, 1, :4, :4] += 2  # an artifact
DATA = X, Y
MASK = torch.zeros(12, 12)
MASK[:4, :4] = 1
ONE_EPOCH_EACH = {"warm_up_epochs": 1, "joint_epochs": 1, "head_epochs": 1, "passes": 1}


def assert_close(found, expected, atol=1e-4):
    assert np.any(np.asarray(expected) != 0)
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=atol)


def is_channels_last(value):
    is_image = isinstance(value, torch.Tensor) and value.ndim == 4
    if not is_image or value.is_contiguous():
        return False
    return value.is_contiguous(memory_format=torch.channels_last)


@pytest.fixture(autouse=True)
def _layouts_and_generator_are_watched():
    with_channels_last = set()

    def watch(operation, args):
        if operation is pretend.aten.convolution_backward.default:
            args = args[1:]  # its gradient arrives in the layout of whatever reads the output
        is_layer = any(kind in str(operation) for kind in ("convolution", "pool", "batch_norm"))
        if is_layer and any(map(is_channels_last, args)):
            with_channels_last.add(str(operation))

    State.watch = watch
    before = State.generator.manual_seed(123).get_state()
    yield
    assert not with_channels_last
    assert torch.equal(State.generator.get_state(), before)


@contextmanager
def little_memory(spare_bytes):
    gc.collect()
    State.limit, State.refusals = State.used + spare_bytes, 0
    try:
        yield
    finally:
        State.limit = float("inf")
    assert State.refusals


@pytest.fixture(scope="module")
def nets():
    """One network on each device."""
    torch.default_generator.manual_seed(0)
    net = nn.Sequential(
        *(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.AvgPool2d(3, 1, 1)),
        *(nn.Conv2d(6, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)),
    )
    optimiser = torch.optim.Adam(net.parameters(), 0.02)
    for _ in range(40):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(X), Y).backward()
        optimiser.step()
    optimiser.zero_grad()
    return [copy.deepcopy(net).eval().to(device) for device in DEVICES]


@pytest.fixture(scope="module")
def runs(nets):
    return [PCX(net, n_prototypes=1, progress=False).fit(DATA) for net in nets]


def test_fit_and_predict(runs):
    assert runs[0].concept_model_.engine(X[:2]).device.type == NAME
    assert_close(*(run.store_.vectors() for run in runs))
    assert_close(runs[0].predict(X.to(NAME)).outlier_score, runs[1].predict(X).outlier_score, 1e-2)


def test_heatmaps_and_an_explanation(runs):
    assert_close(*(run.heatmaps(X[0], [0, 1, 2, 3]) for run in runs), 1e-6)
    assert runs[0].explain(X[0].to(NAME)).plot().axes


def test_audit_and_report(runs, tmp_path):
    tables = (run.sample_table().select_dtypes("number").astype(float).fillna(-1) for run in runs)
    assert_close(*tables, 1e-2)
    for method in ("balanced", "gated", "fine-tune"):
        options = {"artifact": lambda x: 3 * x + 1, "method": method, "steps": 2}
        assert_close(*(run.correct(**options).correction.table["effect"] for run in runs), 0.1)
    assert "<html" in runs[0].report(tmp_path / "report.html").read_text("utf-8")


def test_a_saved_run_opens_on_either_device(runs, nets, tmp_path):
    runs[0].save(tmp_path / "run.h5")
    for net in nets:
        assert_close(PCX.load(tmp_path / "run.h5", net).transform(X), runs[1].transform(X))


def test_a_model_in_channels_last_is_copied_without_it(nets):
    net = copy.deepcopy(nets[1]).to(memory_format=torch.channels_last)
    assert_close(*(CRP(net, device=d).heatmaps(X[:1], {"y": [0]}) for d in DEVICES), 1e-6)


@pytest.mark.parametrize("method", ["oblique", "rr-clarc"])
def test_revise_with_samples_and_mask_on_the_device(nets, method):
    tables = []
    for net, device in zip(nets, DEVICES, strict=True):
        direction = revise.find_direction(net, "2", DATA, torch.arange(6).to(device))
        corrected = revise.correct(net, None, DATA, direction, method=method, steps=2)
        comparison = revise.compare(direction, corrected, DATA, (X[:6], Y[:6]), MASK.to(device))
        tables.append(comparison.table)
    assert_close(*tables, 1e-2)


def test_masks_and_classes_on_the_device_or_in_float64(nets):
    expected = CRP(nets[1]).local_relevance(X[:1], MASK, "5", 0)["relevance"]
    for mask in (MASK.to(NAME), MASK.double().numpy()):
        assert_close(CRP(nets[0]).local_relevance(X[:1], mask, "5", 0)["relevance"], expected)
    swapped = PCX(nets[0], n_prototypes=1, classes=torch.tensor([1, 0]).to(NAME)).fit(X, 1 - Y)
    np.testing.assert_equal(swapped.predict(X).label, 1 - Y.numpy())


def test_a_float64_model_runs_in_float32_and_stays_as_it_is(nets, runs):
    net = copy.deepcopy(nets[1]).double()
    run = PCX(net, n_prototypes=1, device=NAME).fit(DATA)
    network = run.concept_model_.engine(X[:2]).network
    assert (network.device.type, network.dtype) == (NAME, torch.float32)
    assert_close(run.store_.vectors(), runs[1].store_.vectors())
    assert all(weight.is_cpu and weight.dtype == torch.float64 for weight in net.parameters())


def test_at_most_two_copies_of_the_weights_stay_on_the_device(runs):
    """`runs` has already made the constants that all models share."""
    torch.default_generator.manual_seed(0)
    net = nn.Sequential(
        *(nn.Conv2d(3, 96, 3), nn.BatchNorm2d(96), nn.ReLU()),
        *(nn.Conv2d(96, 96, 9), nn.BatchNorm2d(96), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, 2)),
    )
    net.eval().to(NAME)
    weights = sum(tensor.nbytes for tensor in net.state_dict().values())
    gc.collect()
    with_the_users = State.used

    def copies():
        gc.collect()
        return (State.used - with_the_users) / weights

    run = PCX(net, n_prototypes=1, unlabelled=True).fit(X)
    assert 1 <= copies() < 2.05
    run.heatmaps(X[0], [0])
    assert 1 <= copies() < 2.05


def test_ood_benchmark_with_a_detector_that_does_not_move_its_inputs(nets, monkeypatch):
    detector = pytest.importorskip("pytorch_ood.detector")
    monkeypatch.setattr(State, "has_float64", True)  # the detector needs it
    scores = []
    for net in nets:
        detectors = {"pcx": "pcx", "DICE": detector.DICE(net[:8], net[8].weight, net[8].bias, 0.5)}
        results = ood_benchmark(net, DATA, X, {"dark": X / 4}, detectors=detectors, resamples=0)
        scores.append([each[0] for each in results.scores.values()])
    assert_close(*scores, 1e-2)


def test_prototype_quality(nets):
    tables = (prototype_quality(net, DATA, DATA, composites=["epsilon"]) for net in nets)
    assert_close(*(table.select_dtypes("number") for table in tables), 1e-2)


def test_methods_that_draw_at_random(nets):
    assert_close(
        *(Topics(net, n_topics=3, steps=2).fit(DATA).explain(X[:2]).maps for net in nets), 1e-2
    )
    assert_close(*(Attribution(net, "rise", samples=8).explain(X[:2]).maps for net in nets), 1e-2)


def test_explanation_benchmark_with_annotations_on_the_device(nets):
    tables = []
    for net, device in zip(nets, DEVICES, strict=True):
        masks = MASK.repeat(4, 1, 1).to(device)
        methods = {"VEBI": VEBI(net, filters=4)}
        results = explanation_benchmark(methods, X[:4], masks, train=DATA, metrics="pointing")
        tables.append(results.samples.select_dtypes("number"))
    assert_close(*tables, 1e-2)


def test_a_case_based_model_trains_and_predicts_in_little_memory(nets):
    untrained = ProtoPNet(nets[1][:6], 2, prototypes_per_class=2)
    models = [copy.deepcopy(untrained).to(d).fit(DATA, **ONE_EPOCH_EACH) for d in DEVICES]
    expected = models[1].predict(X).class_scores
    assert_close(models[0].predict(X).class_scores, expected, 0.05)
    assert_close(*(each.explain(X[0], top=1, localisation="prp").maps for each in models), 0.05)
    with little_memory(600_000):
        assert_close(models[0].predict(X).class_scores, expected, 0.05)


@pytest.mark.filterwarnings("ignore:The prototypes were fitted on inputs of shape")
def test_batches_shrink_after_a_plain_runtime_error(runs, nets):
    run = PCX(nets[0], n_prototypes=1).fit(DATA)
    with little_memory(100_000):
        assert_close(run.transform(X), runs[1].transform(X))
    # There is room to compare the weights with their copy, but not for one large image.
    large = torch.rand(2, 3, 128, 128, generator=torch.Generator().manual_seed(0))
    with little_memory(100_000), pytest.raises(PCXError, match="too little memory for one sample"):
        run.predict(large)


def test_no_room_for_the_copy_is_called_that(nets):
    with little_memory(1_000), pytest.raises(PCXError, match="no room for it"):
        PCX(nets[0]).fit(DATA)


def test_ray_workers_are_sent_a_model_on_the_cpu(nets, runs):
    class Elsewhere(Pool):
        is_local = False

        def map(self, function, items, on_gpus=False):
            function = pickle.loads(pickle.dumps(function))
            assert all(weight.is_cpu for weight in function._rows.model.module.parameters())
            return map(function, items)

    model = runs[0].concept_model_
    rows = StoreRows(model, model.open(DATA), "label", keep_outputs=False)
    found, expected = (list(rows.extracted(pool=pool)) for pool in (Elsewhere(), None))
    np.testing.assert_equal(found, expected)
    assert next(nets[0].parameters()).device.type == NAME
