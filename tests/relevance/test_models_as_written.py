"""The ways in which people write and call models."""

import copy
import gc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from zennit import composites, rules, types

import pcx
from pcx.errors import DataError, ModelError, UnsupportedOperationError
from pcx.relevance import operations
from tests import reference as ref


@pytest.fixture
def x():
    return torch.randn(4, 3, 6, 6)


FOLDS = {
    "plain": lambda n, x: n.norm(n.conv(x)),
    "second reader": lambda n, x: n.norm(y := n.conv(x)) + y,
    "earlier reader": lambda n, x: (y := n.conv(x)).relu() + n.norm(y),
    "shared convolution": lambda n, x: n.conv(n.norm(n.conv(x))),
    "shared norm": lambda n, x: n.norm(n.norm(n.conv(x)).relu()),
    "two norms": lambda n, x: n.norm(n.conv(x)) + n.other(n.conv(x)),
    "norm first": lambda n, x: n.conv(n.norm(x.relu())),
    "transposed": lambda n, x: n.norm(n.up(x)),
    "only for some batches": lambda n, x: n.norm(n.conv(x)) if len(x) < 3 else n.conv(x),
}


@pytest.mark.parametrize("name", FOLDS)
def test_folding_follows_the_data_flow(name, x):
    modules = {"norm": nn.BatchNorm2d(4), "other": nn.BatchNorm2d(4), "conv": ref.conv(bias=True)}
    model = ref.with_statistics(
        ref.small(FOLDS[name], up=nn.ConvTranspose2d(4, 4, 2, groups=2), **modules)
    )
    store = ref.extract(model, x, "first")
    np.testing.assert_allclose(store.logits, model(x).amax(1).detach(), atol=1e-5)
    assert (
        ref.l1(store.vectors(), ref.shares(ref.gradient_times_activation(model, x, "first"))) < 1e-4
    )


def silu_by_hand(x):
    return x * torch.sigmoid(x)


@pytest.mark.parametrize(
    "forms",
    [
        [nn.ReLU(), nn.ReLU(inplace=True), F.relu, torch.relu_, lambda x: x.clamp(min=0)],
        [nn.SiLU(), nn.SiLU(inplace=True), silu_by_hand, lambda x: x.mul_(x.sigmoid())],
        [nn.SiLU(), lambda x: x / (1 + (-x).exp())],
        [nn.GELU(), lambda x: 0.5 * x * (1 + torch.erf(x / 2**0.5))],
        [nn.Hardswish(), nn.Hardswish(inplace=True), lambda x: x * F.relu6(x + 3) / 6],
        [nn.ELU(), F.elu_, lambda x: F.elu(x, inplace=True)],
        [nn.Sigmoid(), lambda x: x.sigmoid_()],
    ],
)
def test_every_spelling_of_an_activation_is_the_pass_rule(forms, x):
    template = ref.small(lambda n, x: n.act(x), act=forms[0])
    reference = ref.zennit_composite("epsilon")
    plain = nn.Sequential(
        template.first, forms[0], template.last, nn.ReLU(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), template.head
    )  # fmt: skip
    expected = ref.shares(ref.zennit_relevance(plain, reference, x, ["0"])[0])
    for form in forms:
        model = copy.deepcopy(template)
        del model.act
        model.act = form
        assert ref.l1(ref.vectors(model, x, "first"), expected) < 1e-3


def test_a_gate_takes_no_relevance(x):
    def excite(net, x):
        x = F.silu(x)
        return x * net.gate(x.mean((2, 3), keepdim=True)).sigmoid().expand_as(x)

    model = ref.small(excite, gate=ref.conv())
    ref.assert_conserved(ref.extract(model, x, "first"))
    with pytest.raises(ModelError, match="only a gate"):
        ref.vectors(model, x, "gate")


def test_factors_of_equal_standing_share_the_relevance(x):
    model = ref.small(lambda n, x: n.a(x) * n.b(x), a=ref.conv(), b=ref.conv())
    store = ref.extract(model, x, "a")  # `b` is then computed without gradients
    np.testing.assert_allclose(store.totals(), store.logits / 2, rtol=1e-3)


def test_a_module_that_runs_twice_or_never(x):
    model = ref.small(lambda n, x: n.twice(n.twice(x).relu()), twice=ref.conv(), idle=ref.conv())
    with pytest.raises(ModelError, match=r"runs 2 times.*twice@1"):
        ref.vectors(model, x, "twice")
    with pytest.raises(ModelError, match="never runs"):
        ref.vectors(model, x, "idle")
    with pytest.raises(ModelError, match="Did you mean 'first'"):
        ref.vectors(model, x, "frist")
    store = ref.extract(model, x, ["twice@0", "twice@1"])
    assert ref.l1(store.vectors("twice@0"), store.vectors("twice@1")) > 0.1
    ref.assert_conserved(store, "twice@1")


ENDS = {
    "dict": lambda z: {"other": z * 2, "logits": z},
    "object": lambda z: SimpleNamespace(logits=z, loss=None),
    "tuple": lambda z: (z, z.argmax(1), None),
    "with probabilities": lambda z: (z, z.softmax(1)),
    "softmax": lambda z: z.softmax(1),
    "log-softmax": lambda z: F.log_softmax(z, 1),
    "log of softmax": lambda z: z.softmax(1).log(),
    "squeezed": lambda z: z[..., None, None].squeeze(),
}


@pytest.mark.parametrize("name", ENDS)
def test_logits_are_found_in_any_output(name, x):
    plain, wrapped = ref.small(), ref.small(end=ENDS[name])
    wrapped.load_state_dict(plain.state_dict())
    for batch in (x, x[:1]):
        expected, store = ref.extract(plain, batch, "first"), ref.extract(wrapped, batch, "first")
        np.testing.assert_allclose(store.logits, expected.logits, atol=1e-6)
        assert ref.l1(store.vectors(), expected.vectors()) < 1e-5


def test_ambiguous_outputs_and_layers_show_how_to_select(x):
    model = ref.small(end=lambda z: (z * 2, z * 3))
    with pytest.raises(ModelError, match="output=0"):
        ref.vectors(model, x)
    np.testing.assert_allclose(
        ref.extract(model, x, output=1).logits, model(x)[1].amax(1).detach(), atol=1e-6
    )

    pair = ref.Net(lambda n, x: (x.relu(), x * 2))
    model = ref.small(lambda n, x: sum(n.pair(x)), pair=pair)
    with pytest.raises(ModelError, match=r"pair\[0\]"):
        ref.vectors(model, x, "pair")
    store = ref.extract(model, x, ["pair[0]", "pair[1]"])
    np.testing.assert_allclose(
        store.totals("pair[0]") + store.totals("pair[1]"), store.logits, atol=1e-5
    )


@pytest.mark.parametrize("end", [lambda z: z, lambda z: z[:, 0], lambda z: z.sigmoid().squeeze(1)])
def test_one_logit_is_two_classes(end, x):
    model = ref.small(end=end, outputs=1)
    logit = model.head(model.last(model.first(x).relu()).relu().mean((2, 3)))[:, 0].detach()
    for sign in (1, -1):
        model.head.weight.data *= sign
        store = ref.extract(model, x, "last")
        np.testing.assert_array_equal(store.predictions, sign * logit > 0)
        np.testing.assert_allclose(store.totals(), logit.abs(), rtol=1e-4)


def test_the_concept_axis_follows_the_channels_and_can_be_overridden():
    model = ref.Net(
        lambda n, x: n.head(n.moved(n.first(x).permute(0, 2, 3, 1)).relu().flatten(1)),
        first=ref.conv(3), moved=nn.Identity(), head=nn.Linear(64, 3),
    )  # fmt: skip
    x = torch.randn(4, 3, 4, 4)  # every axis has the same length
    relevance = ref.gradient_times_activation(model, x, "moved")
    assert ref.l1(ref.vectors(model, x, "moved"), ref.shares(relevance.movedim(3, 1))) < 1e-4
    assert ref.l1(ref.vectors(model, x, "moved", concept_axis=1), ref.shares(relevance)) < 1e-4


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize(
    ("operation", "name"),
    [
        (torch.sin, "sin"),
        (Sine.apply, "sine"),
        (lambda x: x[:, :].sin_(), "sin"),
        (lambda x: x.softmax(1), "softmax"),
    ],
)
def test_an_operation_without_a_rule_is_named(operation, name, x):
    model = ref.small(lambda n, x: operation(x))
    with pytest.raises(UnsupportedOperationError, match=f"register_rule..{name}'"):
        ref.vectors(model, x, "first")
    ref.assert_conserved(ref.extract(model, x, "last"))  # it lies below this layer


def test_registered_rules(x, monkeypatch):
    class Wave(nn.Module):
        def forward(self, x):
            return Sine.apply(x)

    monkeypatch.setitem(operations.RULES, "sin", None)
    pcx.register_rule(torch.sin, "pass")
    pcx.register_rule(Wave, "pass")
    try:
        for model in (ref.small(lambda n, x: x.sin()), ref.small(lambda n, x: n.w(x), w=Wave())):
            ref.assert_conserved(ref.extract(model, x, "first"))
    finally:
        operations.MODULE_RULES.clear()


def frozen_backbone(model):
    def forward(net, x):
        with torch.no_grad():
            x = net.last(net.norm(net.first(x)).relu()).relu()
        return net.head(x.mean((2, 3)))

    model.function = forward
    return model


STATES = {
    "training": lambda model: model.train(),
    "frozen": lambda model: model.requires_grad_(False),
    "parallel": nn.DataParallel,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "half": lambda model: model.half(),
    "double": lambda model: model.double(),
    "no_grad inside": frozen_backbone,
}


@pytest.mark.parametrize("name", STATES)
def test_the_state_of_the_model_does_not_matter(name, x):
    model = ref.with_statistics(ref.small(lambda n, x: n.norm(x).relu(), norm=nn.BatchNorm2d(4)))
    changed = STATES[name](copy.deepcopy(model))
    before = snapshot(changed)
    error = ref.l1(ref.vectors(changed, x.double(), "first"), ref.vectors(model, x, "first"))
    assert error < (2e-2 if name == "half" else 1e-5)
    assert snapshot(changed) == before


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_context_does_not_matter(context, x):
    def state():
        flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return *flags, torch.is_autocast_enabled("cpu"), torch.get_rng_state().tolist()

    model = ref.small()
    expected = ref.vectors(model, x, "first")
    with context():
        before = state()
        found = ref.vectors(copy.deepcopy(model), x.clone(), "first")
        assert state() == before
    assert ref.l1(found, expected) < 1e-6


def snapshot(model):
    tensors = [*model.parameters(), *model.buffers()]
    return (
        [(t.tolist(), t.requires_grad, t.grad is None, t.stride()) for t in tensors],
        [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
    )


def test_failures_and_many_runs_leave_nothing_behind(x):
    def fragile(net, x):
        if len(x) == 3:
            raise KeyError("mid-run")
        return x.relu()

    def live_tensors():
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    model = ref.small(fragile)
    before = snapshot(model)
    run = pcx.PCX(model, "first", composite="epsilon_plus_flat").fit(x)
    expected, count = run.transform(x), live_tensors()
    for _ in range(100):
        with pytest.raises(KeyError):
            run.predict(x[:3])
        np.testing.assert_array_equal(run.transform(x), expected)
    assert live_tensors() <= count
    assert snapshot(model) == before


def test_the_input_is_left_alone_and_nan_is_refused(x):
    inner, original = ref.small(), x.clone()
    ref.vectors(ref.Net(lambda n, x: n.inner(x.sub_(1)), inner=inner), x)
    assert torch.equal(x, original)
    x[2, 0, 0, 0] = torch.nan
    with pytest.raises(DataError, match="Sample 2"):
        ref.vectors(inner, x)


def test_a_model_that_is_not_deterministic_is_refused(x):
    with pytest.raises(ModelError, match="deterministic"):
        ref.vectors(ref.small(lambda n, x: F.dropout(x)), x)


def test_gamma_with_a_cancelling_branch_stays_finite_and_reports_its_share(x):
    model = ref.small(lambda n, x: x - n.branch(x), branch=ref.conv())
    nn.init.dirac_(model.branch.weight)
    gamma = composites.LayerMapComposite([(types.Linear, rules.Gamma())])
    assert not ref.vectors(model, x, "first", composite=gamma).any()
    model.branch.weight.data *= 1.001
    table = pcx.check(model, x, composite=gamma).set_index("layer")
    assert np.isfinite(table["share"]).all()
    assert table["bypassed"].to_dict() == {
        "first": False,
        "branch": True,
        "last": False,
        "head": False,
    }


def test_bfloat16_is_close(model, test):
    error = np.abs(
        ref.vectors(model, test[0][:32], precision="bfloat16") - ref.vectors(model, test[0][:32])
    )
    assert 0 < np.median(error.sum(1)) < 0.05


def add_in_place(x, y):
    x += y
    return x


STEPS = [
    lambda m, x: m[0](x),
    lambda m, x: m[1](m[0](x)),
    lambda m, x: x + m[0](x).relu(),
    lambda m, x: add_in_place(m[0](x).relu(), x),
    lambda m, x: add_in_place(x, m[1](m[0](x))),
    lambda m, x: torch.cat([m[0](x)[:, :2], x[:, 2:]], 1),
    lambda m, x: x * m[0](x).mean((2, 3), keepdim=True).sigmoid(),
    lambda m, x: F.leaky_relu_(x, 0.2),
    lambda m, x: F.silu(x, inplace=True),
    lambda m, x: F.gelu(F.conv2d(x, m[0].weight, padding=1)),
    lambda m, x: F.layer_norm(x.permute(0, 2, 3, 1), [4]).permute(0, 3, 1, 2),
    lambda m, x: F.max_pool2d(x, 3, 1, 1) - F.avg_pool2d(x, 3, 1, 1),
    lambda m, x: x.contiguous().view(len(x), -1).view_as(x) if x.abs().sum() > 0 else x.flip(2),
]


# How a batch of images is stored, and how the model turns that into frames, channels first.
LAYOUTS = [
    (lambda x: x, lambda x: x),
    (lambda x: x.permute(0, 2, 3, 1), lambda x: x.permute(0, 3, 1, 2)),
    (lambda x: x[:, 0], lambda x: x[:, None].expand(-1, 3, -1, -1)),
    (lambda x: (x.sigmoid() * 255).byte(), lambda x: x.float() / 255),
    (lambda x: torch.stack([x, x.flip(2)], 1), lambda x: x.flatten(0, 1)),
]
REPARAMETRISATIONS = [
    lambda conv: conv,
    parametrizations.weight_norm,
    parametrizations.spectral_norm,
    lambda conv: prune.l1_unstructured(conv, "weight", 0.3),
]


class Member(nn.Module):
    """Random steps between two convolutions, then a mean or a recurrent layer over positions."""

    def __init__(self, steps, order, reparametrise, recurrent):
        super().__init__()
        self.steps, self.first, self.last = steps, ref.conv(3), ref.conv(4, 5)
        for i in order:
            self.add_module(f"m{i}", nn.ModuleList([reparametrise(ref.conv()), nn.BatchNorm2d(4)]))
        self.rnn = recurrent and recurrent(5, 5)
        self.head = nn.Linear(5, 3)

    def forward(self, frames, samples):
        x = self.first(frames)
        for step, shared in self.steps:
            x = step(self.get_submodule(f"m{shared}"), x)
        x = self.last(x).relu().mean(3).unflatten(0, (samples, -1)).mean(1)
        return self.head(self.rnn(x.permute(2, 0, 1))[0][-1] if self.rnn else x.mean(2))


class Ensemble(nn.Module):
    def __init__(self, members, prepare):
        super().__init__()
        self.members, self.prepare = nn.ModuleList(members), prepare
        self.table = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 3))

    def forward(self, images, rows=None):
        logits = sum(member(self.prepare(images), len(images)) for member in self.members)
        return logits if rows is None else logits + self.table(rows)


MEMBERS = st.tuples(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 2)), min_size=1, max_size=6),
    st.permutations(range(3)),
    st.sampled_from(REPARAMETRISATIONS),
    st.sampled_from([None, None, nn.LSTM, nn.GRU]),
)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.lists(MEMBERS, min_size=1, max_size=2),
    st.sampled_from(LAYOUTS),
    st.sampled_from([["images"], ["images", "rows"], ["rows", "images"]]),
    st.integers(0, 1000),
)
def test_random_networks_conserve_relevance_and_stay_untouched(members, layout, keys, seed):
    torch.manual_seed(seed)
    store_as, prepare = layout
    model = Ensemble([Member(*member) for member in members], prepare)
    model = ref.without_constants(ref.with_statistics(model))
    inputs = {"images": store_as(torch.randn(3, 3, 5, 5)).contiguous(), "rows": torch.randn(3, 2)}
    batch = {key: inputs[key] for key in keys}
    with torch.no_grad():
        expected = model(**batch).amax(1)
    lowest = [
        f"members.{i}.{'rnn[0]' if member.rnn else 'first'}"
        for i, member in enumerate(model.members)
    ]
    widths = [5] * len(members)
    if "rows" in keys:
        lowest.append("table.0")
        widths.append(4)
    before = snapshot(model.train())
    by_default, at_lowest = ref.extract(model, batch), ref.extract(model, batch, lowest)
    assert [by_default.vectors(layer).shape[1] for layer in by_default.layers] == widths
    for store in (by_default, at_lowest):
        np.testing.assert_allclose(store.logits, expected, atol=1e-5)
        totals = sum(store.totals(layer) for layer in store.layers)
        np.testing.assert_allclose(totals, expected, atol=1e-3 * expected.abs().max())
    assert snapshot(model) == before


@pytest.mark.parametrize("end", [lambda z: z.softmax(1)[:, 1], lambda z: z.sigmoid().mean(1)])
def test_probabilities_are_never_taken_for_logits(end, x):
    with pytest.raises(ModelError, match="probabilities"):
        ref.vectors(ref.small(end=end), x, "last")


def test_dense_layers_written_as_matrix_products():
    plain = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3))

    def forward(net, x):
        x = net.hidden(x @ net.p[0].weight.T + net.p[0].bias)
        return (x @ net.p[2].weight.T + net.p[2].bias).relu() @ net.p[4].weight.T + net.p[4].bias

    x, by_hand = torch.randn(5, 4), ref.Net(forward, p=plain, hidden=nn.ReLU())
    assert ref.l1(ref.vectors(by_hand, x), ref.vectors(plain, x, "1")) < 1e-5


def test_bilinear_pooling(x):
    def pooled(net, x):
        return (x.flatten(2) @ x.flatten(2).mT).unsqueeze(-1)

    ref.assert_conserved(ref.extract(ref.small(pooled), x, "first"))


def test_aliases_that_are_changed_in_place(x):
    modules = {"drop": nn.Dropout(), "act": nn.ReLU(inplace=True), "branch": ref.conv()}
    model = ref.small(lambda n, x: x + n.branch(n.act(n.drop(x))), **modules)
    ref.assert_conserved(ref.extract(model, x, "first"))
    table = pcx.check(model, x).set_index("layer")
    np.testing.assert_allclose(table["share"][["first", "last"]], 1, rtol=1e-3)


@pytest.mark.parametrize("columns", [1, slice(1, 3)])
def test_some_columns_of_a_sigmoid_are_explained_by_their_logits(columns):
    class Labels(nn.Module):
        def __init__(self, inner, squash):
            super().__init__()
            self.inner, self.squash = inner, squash

        def forward(self, x):
            return self.squash(self.inner(x))[:, columns]

    torch.manual_seed(0)
    inner, x = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 4)), torch.randn(20, 5)
    found, expected = (
        pcx.extract(Labels(inner, squash), x, target="prediction")
        for squash in (nn.Sigmoid(), nn.Identity())
    )
    np.testing.assert_allclose(found.vectors(), expected.vectors(), atol=1e-6)
    np.testing.assert_allclose(found.logits, expected.logits, atol=1e-6)
    with pytest.raises(pcx.ModelError, match="computed from probabilities"):
        pcx.extract(Labels(inner, nn.Softmax(1)), x, target="prediction")
