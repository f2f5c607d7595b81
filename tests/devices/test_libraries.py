"""Where pcx depends on what its libraries happen to do."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from pcx import PCXError, demo, revise
from pcx.casebased import ProtoPNet
from pcx.cli.main import app
from pcx.evaluation.explanations.overlap import pointing_game
from pcx.interpretation import Attribution, Topics
from pcx.model.inference import fast_inference
from pcx.relevance import kernels
from pcx.revise.derivatives import twice_differentiable
from pcx.support.devices import host_array, is_out_of_memory

NO_TRAINING = {"warm_up_epochs": 0, "joint_epochs": 0, "head_epochs": 0, "prune": False}


def small_net(*middle):
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), *middle, *head).eval()


@pytest.fixture
def _untried_operators():
    kernels._packing_works.cache_clear()
    yield
    kernels._packing_works.cache_clear()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.usefixtures("_untried_operators")
def test_this_torchs_packed_convolution_passes_the_self_test_without_a_random_draw():
    before = torch.get_rng_state()
    assert kernels._packing_works()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "convolution",
    [
        None,
        SimpleNamespace(default=lambda x, weight: x),
        SimpleNamespace(default=lambda x, w, b, pad, *rest: torch.conv2d(x, w, b, pad, *rest[:3])),
        SimpleNamespace(
            default=lambda x, w, b, p, s, d, g, *_: torch.conv2d(x, w, None, s, p, d, g)
        ),
    ],
    ids=["gone", "other signature", "other order", "other values"],
)
@pytest.mark.usefixtures("_untried_operators")
def test_changed_private_operators_are_not_used(convolution, monkeypatch):
    operators = SimpleNamespace(
        _reorder_convolution_weight=lambda weight, *_: weight, _convolution_pointwise=convolution
    )
    monkeypatch.setattr(kernels, "_ONEDNN", operators)
    net, x = small_net(), torch.rand(2, 3, 8, 8)
    torch.testing.assert_close(fast_inference(net)(x), net(x))


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError(), True),
        (RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB)"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), True),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), False),
        (KeyError("out of memory"), False),
    ],
)
def test_lack_of_memory_is_told_from_other_errors(error, expected):
    assert is_out_of_memory(error) is expected


def test_the_cpus_own_refusal_counts_as_lack_of_memory():
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(refusal.value)


def test_tensors_of_any_kind_serve_as_arrays():
    values = torch.eye(2, requires_grad=True)
    for given in (values, values.bfloat16(), list(values), [list(row) for row in values]):
        np.testing.assert_equal(host_array(given), np.eye(2))
    assert pointing_game([values], [values]).tolist() == [1]


def test_work_on_the_cpu_seeds_no_accelerator(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    net, x, y = small_net(), torch.rand(4, 3, 8, 8), torch.arange(4) % 2
    model = ProtoPNet(net[:2], 2, prototypes_per_class=1)
    before = torch.get_rng_state()
    demo.train(torch.ones(4, 1, 28, 28), y, epochs=1)
    Topics(net, n_topics=2, steps=1).fit(x)
    Attribution(net, "random").explain(x)
    model.fit((x, y), **NO_TRAINING)
    assert not seeds
    assert torch.equal(torch.get_rng_state(), before)


def test_typer_and_click_agree_on_help_and_on_missing_options():
    assert "--model" in CliRunner().invoke(app, ["fit", "--help"]).output
    assert "Missing option" in CliRunner().invoke(app, ["fit"]).output


class Attention(nn.Module):
    def forward(self, x):
        tokens = x.flatten(2).mT[:, None].contiguous()
        mixed = nn.functional.scaled_dot_product_attention(tokens, tokens, tokens)
        return mixed[:, 0].mT.reshape(x.shape)


@pytest.mark.parametrize(
    "module", [Attention(), nn.Hardsigmoid(), nn.Hardsigmoid(True), nn.MaxPool2d(3, 2, 1)], ids=str
)
def test_rr_clarc_trains_through_fused_kernels(module):
    net, x = small_net(nn.Conv2d(4, 4, 1), module), torch.rand(8, 3, 6, 6)
    with twice_differentiable():
        plain = net(x)
    torch.testing.assert_close(plain, net(x))
    x[:2] += 1
    data = x, net(x).argmax(1)
    corrected = revise.correct(net, "1", data, [0, 1], method="rr-clarc", steps=20, penalty=1e6)
    direction = revise.find_direction(net, "1", data, [0, 1])
    effects = revise.compare(direction, corrected, data, data).table["logit_effect"].abs()
    assert effects["corrected"] < effects["original"] / 2


def test_a_missing_derivative_names_the_remedy():
    class Warp(nn.Module):
        def forward(self, x):
            return torch.special.zeta(x.abs() + 2, 1)

    net, x = small_net(nn.Conv2d(4, 4, 1), Warp()), torch.rand(8, 3, 6, 6)
    with pytest.raises(PCXError, match="later layer, or another method"):
        revise.correct(net, "1", (x, net(x).argmax(1)), [0], method="rr-clarc", steps=1)


def test_distinct_prototypes_take_further_patches_of_their_few_images():
    x, y = torch.rand(4, 3, 4, 4), torch.arange(4) % 2
    untrained = ProtoPNet(small_net()[:1], 2, prototypes_per_class=6, add_on=[])
    model = copy.deepcopy(untrained).fit((x, y), start="random", distinct=True, **NO_TRAINING)
    table = model.prototype_table()
    assert not table.duplicated(["source_index", "source_cell"]).any()
    assert table["source_label"].tolist() == [0] * 6 + [1] * 6
    patches = model.extractor(x).flatten(2).mT
    sources = patches[table["source_index"].tolist(), table["source_cell"].tolist()]
    torch.testing.assert_close(model.similarity.prototypes, sources)


def test_equal_prototypes_take_the_nearest_patches_of_one_image():
    x, y = torch.rand(2, 3, 4, 4), torch.arange(2)
    model = ProtoPNet(small_net()[:1], 2, prototypes_per_class=5, add_on=[])
    model.similarity.prototypes.data[:] = 0.5
    nearest = (model.extractor(x) - 0.5).square().sum(1).flatten(1).argsort(1)[:, :5]
    model.fit((x, y), start="random", distinct=True, **NO_TRAINING)
    assert model.prototype_table()["source_cell"].tolist() == nearest.flatten().tolist()


def test_too_few_patches_for_distinct_prototypes_are_reported():
    model = ProtoPNet(small_net()[:1], 2, prototypes_per_class=5, add_on=[])
    with pytest.warns(UserWarning, match="2 prototypes share a patch"):
        model.fit((torch.rand(2, 3, 2, 2), torch.arange(2)), distinct=True, **NO_TRAINING)
