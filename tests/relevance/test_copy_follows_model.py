"""The private copy follows the model, however that is changed or trained."""

import copy
import subprocess
import sys
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import pcx
from pcx.errors import MismatchError, ModelError
from pcx.relevance import checksums
from pcx.relevance.private import private_copy
from tests import reference as ref

pytestmark = pytest.mark.filterwarnings("ignore:.*too few to flag")


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(6, 3, 6, 6)


def pooled(net, x):
    return net.body(x).mean((2, 3))


def classify(net, x):
    return net.head(pooled(net, x))


def cnn(forward=classify):
    torch.manual_seed(1)
    layers = ref.conv(3), nn.BatchNorm2d(4), nn.SiLU(), ref.conv(bias=True), nn.BatchNorm2d(4)
    body = nn.Sequential(*layers, nn.ReLU())
    return ref.with_statistics(ref.Net(forward, body=body, head=nn.Linear(4, 20)))


def heatmap(model, x):
    return pcx.CRP(model).heatmaps(x[:1], [{"y": [0]}])


def assert_explained_alike(model, plain, x):
    for layer in ("body.0", "body.3"):
        assert ref.l1(ref.vectors(model, x, layer), ref.vectors(plain, x, layer)) < 1e-4
    expected = heatmap(plain, x)
    np.testing.assert_allclose(heatmap(model, x), expected, atol=1e-4 * np.abs(expected).max())


def configurable():
    def forward(net, x):
        scale = net.scaling["a"] * net.config.scale * net.mask * len(net.active) * net.factor
        return net.head(pooled(net, x) * scale)

    model = cnn(forward)
    model.scaling, model.config = {"a": 1.0}, SimpleNamespace(scale=1)
    model.mask, model.active = torch.ones(4), ["a"]
    model.register_buffer("factor", torch.tensor(1))
    return model


CHANGES = {
    "one weight": lambda m: m.body[3].weight.data[1, 2, 1, 1].add_(5),
    "last bias": lambda m: m.head.bias.data[19].add_(5),
    "statistics": lambda m: m.body[1].running_mean.data[2].add_(1),
    "integer buffer": lambda m: m.factor.data.add_(1),
    "module": lambda m: m.body.__setitem__(2, nn.Tanh()),
    "attribute": lambda m: setattr(m.body[0], "padding", (2, 2)),
    "dict": lambda m: m.scaling.update(a=2.0),
    "list": lambda m: m.active.append("b"),
    "configuration": lambda m: setattr(m.config, "scale", 2),
    "plain tensor": lambda m: m.mask.data.mul_(2),
    "hook": lambda m: m.body.register_forward_hook(lambda _, __, y: 2 * y),
    "late logit": lambda m: m.register_forward_hook(lambda _, __, y: y + 9 * torch.eye(20)[19]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed_and_a_fitted_run_refuses_it(name, x):
    model = configurable()
    run = pcx.PCX(model, progress=False).fit(x)
    wrapped = pcx.ConceptModel(model, "body", progress=False)
    before = ref.extract(wrapped, x).logits
    CHANGES[name](model)
    after = ref.extract(wrapped, x).logits
    assert not np.allclose(after, before)
    np.testing.assert_allclose(after, model(x).amax(1).detach(), atol=1e-5)
    with pytest.raises(MismatchError, match="made with"):
        run.predict(x)


@pytest.mark.parametrize("form", ["dict", "tokens", "tokens and mask", "bytes"])
def test_a_store_refuses_another_adapter_whatever_the_inputs(form, tmp_path):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.hidden = nn.Embedding(9, 4), nn.Linear(4, 5)
            self.heads, self.active = nn.ModuleList([nn.Linear(5, 3), nn.Linear(5, 3)]), 0

        def forward(self, x, mask=None):
            x = self.embedding(x).mean(1) if x.dtype == torch.int64 else x.float()
            return self.heads[self.active](self.hidden(x).relu())

    torch.manual_seed(0)
    model, tokens = Adapted(), torch.randint(9, (6, 4))
    data = {
        "dict": {"x": torch.randn(6, 4)},
        "tokens": tokens,
        "tokens and mask": {"x": tokens, "mask": torch.ones(6, 4, dtype=torch.bool)},
        "bytes": tokens.byte(),
    }[form]
    extract = partial(ref.extract, model, data, "hidden", path=tmp_path / "store.h5")
    first = extract()
    model.active = 1
    with pytest.raises(MismatchError, match="another adapter"):
        extract()
    model.active = 0
    assert extract().id == first.id


def test_an_interrupted_store_is_not_continued_with_another_adapter(x, tmp_path):
    def interrupted():
        yield from (x, x, x)
        raise KeyboardInterrupt

    model, path = configurable(), tmp_path / "store.h5"
    with pytest.raises(KeyboardInterrupt):
        ref.extract(model, interrupted(), path=path)
    model.scaling["a"] = 2.0
    with pytest.raises(MismatchError, match="another adapter"):
        ref.extract(model, iter([x] * 4), path=path)


def test_what_forward_writes_costs_no_new_copy(x):
    def forward(net, x):
        net.features = pooled(net, x)
        net.calls += 1
        net.history.append({"features": net.features})
        net.level.copy_(net.features.detach().mean())
        return net.head(net.features * net.scale)

    model = cnn(forward)
    model.calls, model.history, model.scale = 0, [], 1
    model.register_buffer("level", torch.zeros(()))
    model(x)
    run = pcx.PCX(model, progress=False).fit(x)
    expected, engine = run.transform(x), run.concept_model_.engine(x)
    for count in (2, 3):
        model(x[:count])
        np.testing.assert_array_equal(run.transform(x), expected)
    model.train()
    assert run.concept_model_.engine(x) is engine
    assert model.calls == len(model.history) == 3
    model.scale = 2
    with pytest.raises(MismatchError):
        run.predict(x)


def test_sums_on_a_device_show_values_that_moved_or_changed_sign():
    values = torch.randn(5000)
    sums = checksums._sums([values.view(torch.int32)])
    for changed in (values.roll(1), values.roll(1021), -values):
        assert not torch.equal(checksums._sums([changed.view(torch.int32)]), sums)


class MaskedConv(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight * (self.weight > 0), self.bias)


REPARAMETRISATIONS = {
    "prune": lambda conv: prune.l1_unstructured(conv, "weight", 0.3),
    "old weight_norm": nn.utils.weight_norm,
    "old spectral_norm": nn.utils.spectral_norm,
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "by hand": lambda conv: setattr(conv, "__class__", MaskedConv),
}


@pytest.mark.parametrize("name", REPARAMETRISATIONS)
def test_reparametrised_convolutions_fold_like_plain_ones(name, x):
    model, plain = cnn(), cnn()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        for i in (0, 3):
            REPARAMETRISATIONS[name](model.body[i])
    model.body.train()[0](x)  # a spectral norm starts from random vectors
    model.body[3](torch.ones(1, 4, 3, 3))
    expected, keys = model.eval()(x), list(model.state_dict())
    for i in (0, 3):
        weight = model.body[i].weight.detach()
        plain.body[i].weight.data = weight.relu() if name == "by hand" else weight.clone()
    assert_explained_alike(model, plain, x)
    assert torch.equal(model(x), expected) and list(model.state_dict()) == keys


def within(context):
    def forward(net, x):
        with context():
            features = pooled(net, x)
        return net.head(features.float().clone())

    return forward


def watched(net, x):
    features = pooled(net, x)
    net.logged = features.detach().cpu().numpy()
    features.retain_grad()
    features.register_hook(torch.zeros_like)
    return net.head(features)


def partly_detached(net, x):
    features = pooled(net, x)
    return net.head(torch.cat([features[:, :2].detach(), features[:, 2:]], 1))


FORWARDS = {
    "checkpoint": lambda n, x: n.head(checkpoint(pooled, n, x, use_reentrant=False)),
    "reentrant checkpoint": lambda n, x: n.head(checkpoint(pooled, n, x, use_reentrant=True)),
    "detach": lambda n, x: n.head(pooled(n, x).detach()),
    "data": lambda n, x: n.head(pooled(n, x).data.requires_grad_(False)),
    "partly detached": partly_detached,
    "inference_mode": within(torch.inference_mode),
    "autocast": within(partial(torch.autocast, "cpu", torch.bfloat16)),
    "cast": lambda n, x: classify(n, x.to(torch.bfloat16).half()),
    "gradient hook": watched,
}


@pytest.mark.parametrize("name", FORWARDS)
def test_ways_of_training_do_not_change_the_explanation(name, x):
    assert_explained_alike(cnn(FORWARDS[name]), cnn(), x)
    assert "apply" not in vars(torch.utils.checkpoint.CheckpointFunction)


def test_a_straight_through_estimator_hands_relevance_to_its_input(x):
    def forward(net, x):
        z = pooled(net, x)
        return net.head(z + ((64 * z).round() / 64 - z).detach())

    model = cnn(forward)
    expected = ref.shares(ref.gradient_times_activation(model, x, "body"))
    assert ref.l1(ref.vectors(model, x, "body"), expected) < 1e-4


@pytest.mark.parametrize("form", ["closure", "default", "partial", "global", "container"])
def test_the_models_hooks_work_on_the_copy(form, x):
    def forward(net, x):
        net.body(x)
        return net.head(net.kept["map"].mean((2, 3)))

    model = cnn(forward)
    model.kept = kept = {}
    hooks = {
        "closure": lambda _, __, y: model.kept.update(map=y),
        "default": lambda _, __, y, net=model: net.kept.update(map=y),
        "partial": partial(lambda write, _, __, y: write(map=y), kept.update),
        "global": eval("lambda _, __, y: net.kept.update(map=y)", {"net": model}),
        "container": lambda _, __, y: kept.update(map=y),
    }
    model.body.register_forward_hook(hooks[form])
    model.body.register_full_backward_hook(lambda _, given, __: (0 * given[0],))
    model(x)
    before = kept["map"]
    assert_explained_alike(model, cnn(), x)
    assert kept["map"] is before


def test_a_replaced_forward_runs_the_copys_modules(x):
    model = cnn()
    original = model.body.forward
    model.body.forward = lambda x: original(x)
    assert_explained_alike(model, cnn(), x)


def test_no_room_for_the_copy_is_named():
    class Full:
        def __deepcopy__(self, memo):
            raise RuntimeError("MPS backend out of memory")

    model = cnn()
    model.extra = Full()
    with pytest.raises(ModelError, match="no room"):
        private_copy(model, None)


def test_composites_share_their_weights(x):
    model = cnn()
    wrapped = pcx.ConceptModel(model)
    networks = [wrapped.engine(x, name).network for name in ("epsilon", "epsilon_plus_flat")]

    def addresses(network):
        folded = [fold.weight for fold in network.folds._active.values()]
        return [weight.data_ptr() for weight in (network.model.head.weight, *folded)]

    assert addresses(networks[0]) == addresses(networks[1])
    assert len(addresses(networks[0])) == 3
    assert model.head.weight.data_ptr() not in addresses(networks[0])


TF32 = """
import torch
from pcx.relevance.private import own_torch_state
cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
torch.set_float32_matmul_precision("high")
with own_torch_state(torch.device("cuda")):
    with own_torch_state(torch.device("cuda")), cudnn.flags(enabled=False):
        pass
    assert not cudnn.allow_tf32 and not matmul.allow_tf32
    assert not hasattr(cudnn, "rnn") or cudnn.rnn.fp32_precision != "tf32"
assert cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "high"
"""


def test_tf32_is_off_and_its_flags_stay_readable():
    subprocess.run([sys.executable, "-c", TF32], check=True)  # the flags are the whole process's


def with_head(head, pool=lambda z: z.mean((2, 3))):
    model = cnn(lambda net, x: head(pool(net.body(x)), net.centres))
    model.centres = nn.Parameter(torch.rand(30, 4))
    return model


def assert_relevance(model, x, formula):
    """`formula` takes the feature map and the predicted class's centre."""
    with torch.no_grad():
        expected = formula(model.body(x), model.centres[model(x).argmax(1)])
    store = ref.extract(model, x)  # the head counts as a layer, so the default is the one below it
    assert store.layers == ["body.4"]
    assert ref.l1(store.vectors(), ref.shares(expected)) < 1e-3
    np.testing.assert_allclose(store.totals(), expected.sum(1), rtol=1e-3, atol=1e-5)
    assert np.isfinite(heatmap(model, x)).all()


def test_a_cosine_is_shared_among_its_products(x):
    model = with_head(lambda z, c: F.cosine_similarity(z[:, None], c[None], dim=-1))
    assert_relevance(model, x, lambda z, c: F.normalize(z.mean((2, 3))) * F.normalize(c))


def test_the_cosine_of_two_activations_conserves_relevance(x):
    model = with_head(lambda z, c: nn.CosineSimilarity(-1)(z[:, None] * c, z[:, None]))
    ref.assert_conserved(ref.extract(model, x, "body"))


DISTANCES = {
    "cdist": torch.cdist,
    "cdist, directly": partial(torch.cdist, compute_mode="donot_use_mm_for_euclid_dist"),
    "pairwise": lambda z, c: F.pairwise_distance(z[:, None], c, eps=0),
    "norm": lambda z, c: (z[:, None] - c).norm(dim=-1),
    "linalg": lambda z, c: torch.linalg.norm(c - z[:, None], dim=-1),
    "power": lambda z, c: ((z[:, None] - c) ** 2).sum(-1) ** 0.5,
    "square": lambda z, c: (z[:, None] - c).square_().sum(-1).sqrt(),
}


@pytest.mark.parametrize("name", DISTANCES)
def test_every_spelling_of_a_distance_has_one_rule(name, x):
    def formula(z, centre):
        z = z.mean((2, 3))
        return z * (centre - z)

    assert_relevance(with_head(lambda z, c: -(DISTANCES[name](z, c) ** 2)), x, formula)


POWER_MEANS = {
    "gem": lambda z: F.avg_pool2d(z.clamp(min=1e-6).pow(torch.tensor([3.0])), 6).pow(1 / 3),
    "lp_pool": lambda z: F.lp_pool2d(z, 3, 6),
    "windows of zeros": lambda z: F.lp_pool2d(F.lp_pool2d(z, 3, 1), 3, 6),
}


@pytest.mark.parametrize("name", POWER_MEANS)
def test_a_power_mean_is_shared_by_powers(name, x):
    pool = POWER_MEANS[name]
    model = with_head(F.linear, lambda z: pool(z).flatten(1))
    assert_relevance(model, x, lambda z, c: pool(z).flatten(1) * c)
    wrapped = pcx.ConceptModel(copy.deepcopy(model), heatmap_composite="epsilon")
    with wrapped.propagation(x, ["body"]) as propagation:
        layer = propagation.layers["body"]
        z = propagation.activation(layer)
        (signal,) = torch.autograd.grad(propagation.trace.logits[:, 0].sum(), z)
    shares = (z**3 / (z**3).sum((2, 3), keepdim=True)).nan_to_num()
    expected = shares * pool(z) * model.centres[0, :, None, None]
    torch.testing.assert_close(z * signal, expected, atol=1e-5, rtol=1e-3)
