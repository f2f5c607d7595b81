"""The default layers carry the whole decision, and axes are found, not assumed."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import pcx
from pcx import PCX
from pcx.errors import DataError, ModelError
from tests import reference as ref


def dense(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def body(channels=3):
    return nn.Sequential(ref.conv(channels), nn.ReLU(), ref.conv(4, 5), nn.ReLU())


def cnn(channels=3):
    return ref.Net(lambda n, x: n.fc(n.body(x).mean((2, 3))), body=body(channels), fc=dense(5, 3))


def mlp(inputs):
    return nn.Sequential(nn.Flatten(), dense(inputs, 16), nn.ReLU(), dense(16, 3))


def after(prepare, inner):
    return ref.Net(lambda n, x: n.inner(prepare(x)), inner=inner)


def assert_carries_all(store):
    totals = sum(store.totals(layer) for layer in store.layers)
    np.testing.assert_allclose(totals, store.logits, atol=1e-3 * np.abs(store.logits).max())


def heatmap(model, x):
    return pcx.CRP(model).heatmaps(x[:1], {"y": [0]})


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.rand(12, 3, 6, 7)


@pytest.mark.parametrize("front", [nn.Identity(), nn.AvgPool2d(1), nn.BatchNorm2d(3).eval()])
def test_preprocessing_is_not_the_default_layer(front, x):
    inner = mlp(126)
    assert ref.l1(ref.vectors(nn.Sequential(front, inner), x), ref.vectors(inner, front(x))) < 1e-4


@pytest.mark.parametrize(
    ("members", "layers"),
    [
        (lambda: [cnn(), cnn()], ["members.0.body.2", "members.1.body.2"]),
        (lambda: [mlp(126), cnn(), mlp(126)], ["members.0.1", "members.1.body.2", "members.2.1"]),
        (lambda: [cnn()] * 2, ["members.0.body.2@0", "members.0.body.2@1"]),
    ],
)
def test_an_ensemble_is_explained_by_all_its_members(members, layers, x):
    def vote(net, x):
        x = net.front(x)
        return torch.stack([member(x) for member in net.members]).mean(0)

    model = ref.Net(vote, front=nn.Identity(), members=nn.ModuleList(members()))
    store = ref.extract(model, x)
    assert store.layers == layers
    assert_carries_all(store)
    table = pcx.check(model, x)
    assert table[table["default"]]["layer"].tolist() == layers


class ImageAndTable(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.body, self.table, self.fc = body(), table, dense(9, 3)

    def forward(self, img, meta=None):
        meta = torch.zeros(len(img), 4) if meta is None else meta
        row = meta if self.table is None else self.table(meta)
        return self.fc(torch.cat([self.body(img).mean((2, 3)), row], 1))


@pytest.mark.parametrize(
    ("table", "meta", "layers"),
    [
        (dense(4, 4), torch.rand(12, 4), ["table", "body.2"]),
        (nn.Embedding(12, 4), torch.arange(12), ["table", "body.2"]),
        (None, torch.rand(12, 4), ["fc[input]"]),
    ],
)
def test_every_input_is_followed_in_any_order(table, meta, layers, x, tmp_path):
    model = ImageAndTable(table)
    for batch in ({"img": x, "meta": meta}, {"meta": meta, "img": x}):
        store = ref.extract(model, batch)
        assert store.layers == layers
        assert_carries_all(store)
    PCX(model, progress=False).fit(batch).save(tmp_path / "run.h5")
    run = PCX.load(tmp_path / "run.h5", model)
    assert run.heatmaps({"meta": meta[:1], "img": x[:1]}, [0]).shape == (1, 6, 7)


def test_ignored_inputs_are_refused_but_metadata_is_not(x):
    model, meta = ImageAndTable(dense(4, 4)), torch.rand(12, 4)
    batch = {"id": torch.arange(12), "file": ["a.png"] * 12, "img": x, "meta": meta}
    run = PCX(model, progress=False).fit(batch)
    np.testing.assert_array_equal(ref.extract(run, batch).predictions, model(x, meta).argmax(1))
    with pytest.raises(DataError, match="ignores the key 'metadata'"):
        run.predict({"img": x, "metadata": meta})


@pytest.mark.parametrize("key", ["attention_mask", "valid"])
def test_weights_of_a_pooling_take_no_relevance(key):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.fc = nn.Embedding(9, 4), dense(4, 3)

        def forward(self, input_ids, **others):
            tokens = self.embed(input_ids)
            return self.fc((tokens * others[key][..., None].expand(tokens.shape)).sum(1))

    batch = {key: torch.rand(5, 6).round(), "input_ids": torch.randint(9, (5, 6))}
    ref.assert_conserved(ref.extract(Pooled(), batch))


@pytest.mark.parametrize("scale", [1e-10, 0])
def test_vanished_relevance_is_refused(scale):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    model[2].weight.data *= scale
    with pytest.raises(ModelError, match="vanishes"):
        PCX(model, progress=False).fit(torch.rand(30, 4))


def final_state(returned):
    return returned[1][0] if isinstance(returned[1], tuple) else returned[1]


@pytest.mark.parametrize(
    ("kind", "batch_first", "layers", "directions"),
    [
        (nn.LSTM, True, 1, 1),
        (nn.LSTM, False, 2, 2),
        (nn.GRU, True, 1, 2),
        (nn.GRU, False, 1, 1),
        (nn.RNN, True, 2, 1),
    ],
)
@pytest.mark.parametrize("reads", ["output", "state"])
def test_the_concepts_of_a_recurrent_layer_are_its_units(
    kind, batch_first, layers, directions, reads
):
    def features(net, x):
        x = net.embed(x)
        returned = net.rnn(x if batch_first else x.transpose(0, 1))
        if reads == "state":
            return torch.cat(list(final_state(returned)[-directions:]), 1)
        return returned[0].mean(1 if batch_first else 0)

    rnn = kind(4, 5, layers, batch_first=batch_first, bidirectional=directions == 2)
    modules = {"embed": dense(3, 4), "rnn": rnn, "fc": dense(5 * directions, 3)}
    model = ref.Net(lambda n, x: n.fc(features(n, x)), **modules)
    x = torch.randn(4, 2, 3)  # two steps are easily taken for two samples
    expected = features(model, x) * model.fc.weight[model(x).argmax(1)]
    assert ref.l1(ref.vectors(model, x), ref.shares(expected)) < 1e-4


def shuffled(x):
    return x.view(len(x), 2, 2, 4, 4).transpose(1, 2).reshape(x.shape)


@pytest.mark.parametrize(
    ("move", "axis"),
    [
        (lambda x: x.flatten(1).view(-1, 4, 4, 4), 1),
        (lambda x: x.transpose(1, 2).flatten(1).view(-1, 4, 4, 4), 2),
        (lambda x: x.permute(0, 2, 3, 1).reshape(len(x), -1).relu().view(-1, 16, 4), 2),
        (shuffled, 1),
        (lambda x: torch.ones(16, 16).triu() @ x.flatten(2).mT, 2),
        (lambda x: x.transpose(1, 3).mean(1), 2),
        (lambda x: torch.stack(x.unbind(3), 1), 2),
        (lambda x: torch.einsum("bchw->bhwc", x * 2), 3),
        (lambda x: x.flatten(1, 2), None),
        (lambda x: x.flatten(1)[:, torch.arange(64)].view(-1, 4, 4, 4), None),
    ],
)
def test_channels_are_traced_or_asked_for(move, axis):
    x, first = torch.randn(3, 3, 4, 4), ref.conv(3)  # every axis has the same length
    model = ref.Net(
        lambda n, x: n.head(n.moved(move(n.first(x))).flatten(1)),
        first=first,
        moved=nn.Identity(),
        head=dense(move(first(x))[0].numel(), 3),
    )
    if axis is None:
        with pytest.raises(ModelError, match="concept_axis"):
            ref.vectors(model, x, "moved")
    else:
        expected = ref.gradient_times_activation(model, x, "moved").movedim(axis, 1)
        assert ref.l1(ref.vectors(model, x, "moved"), ref.shares(expected)) < 1e-4


def video_model(frames_first):
    def forward(net, x):
        frames = x.transpose(0, 1) if frames_first else x
        pooled = net.body(frames.flatten(0, 1)).mean((2, 3)).view(*frames.shape[:2], 5)
        return net.fc(pooled.mean(0 if frames_first else 1))

    return ref.Net(forward, body=body(), fc=dense(5, 3))


@pytest.mark.parametrize("frames_first", [False, True])
def test_frames_in_the_batch_axis_are_positions(frames_first, tmp_path):
    model, clips = video_model(frames_first), torch.rand(12, 4, 3, 6, 7)
    clips[0] = 0  # the sample that pcx studies the model on tells nothing
    run = PCX(model, progress=False).fit(clips)
    for some in (clips[1:], clips[1:, :3]):
        pooled = torch.stack([model.body(clip).mean((0, 2, 3)) for clip in some])
        expected = ref.shares(pooled * model.fc.weight[model(some).argmax(1)])
        assert ref.l1(ref.vectors(run, some), expected) < 1e-4
    assert run.heatmaps(clips[1], [0]).shape == (1, 4, 6, 7)
    upper = run.concept_model_.above(clips[1:3])
    np.testing.assert_allclose(
        upper.edited(clips, lambda values: 2 * values).detach(), 2 * model(clips).detach(), 1e-3
    )


def as_floats(x):
    return x if x.is_floating_point() else x / 255


LAYOUTS = {
    "channels last": (3, lambda x: x.permute(0, 2, 3, 1), lambda x: x.permute(0, 3, 1, 2)),
    "grey, channels last": (1, lambda x: x.permute(0, 2, 3, 1), lambda x: x.permute(0, 3, 1, 2)),
    "six bands last": (6, lambda x: x.permute(0, 2, 3, 1), lambda x: x.movedim(-1, 1)),
    "no channels": (1, lambda x: x[:, 0], lambda x: x[:, None]),
    "bytes": (3, lambda x: (x * 255).round().byte(), lambda x: x.float() / 255),
    "bytes, scaled as such": (3, lambda x: (x * 255).round().byte(), as_floats),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_heatmaps_and_pictures_follow_the_layout_of_the_input(name, tmp_path):
    channels, store_as, prepare = LAYOUTS[name]
    x, inner = torch.randint(256, (12, channels, 6, 7)) / 255, cnn(channels)
    model, stored = after(prepare, inner), store_as(x).contiguous()
    np.testing.assert_allclose(heatmap(model, stored), heatmap(inner, x), atol=1e-6)
    PCX(model, progress=False).fit(stored).save(tmp_path / "run.h5")
    found = PCX.load(tmp_path / "run.h5", model, stored, progress=False).concepts
    expected = PCX(inner, progress=False).fit(x).concepts
    np.testing.assert_allclose(
        found.training.pictures([0]), expected.training.pictures([0]), atol=1e-5
    )


def test_an_image_that_is_read_row_by_row_keeps_its_rows(x):
    model = nn.Sequential(dense(7, 4), nn.ReLU(), nn.Flatten(), dense(72, 3))
    assert heatmap(model, x).shape == (1, 6, 7)


def test_clamped_tokens_have_heatmaps():
    inner = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), dense(20, 3))
    tokens = torch.randint(9, (1, 5))
    found = heatmap(after(lambda ids: ids.clamp(max=8), inner), tokens)
    np.testing.assert_allclose(found.sum(), inner(tokens)[0, 0].item(), atol=1e-5)


class ZeroShot(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.text = body(), nn.Embedding(5, 5)

    def forward(self, pixel_values, input_ids):
        return self.body(pixel_values).mean((2, 3)) @ self.text(input_ids).mean(1).T


@pytest.mark.parametrize("count", [5, 12])
@pytest.mark.parametrize("form", ["dict", "loader", "stream"])
def test_prompts_are_not_samples(count, form, x):
    model, x, prompts = ZeroShot(), x[:count], torch.arange(5)[:, None].repeat(1, 3)

    def batch(images):
        return {"input_ids": prompts, "pixel_values": torch.stack(list(images))}

    forms = {
        "dict": batch(x),
        "loader": DataLoader(x, 5, collate_fn=batch),
        "stream": map(batch, x.split(5)),
    }
    store = ref.extract(model, forms[form])
    np.testing.assert_allclose(store.logits, model(x, prompts).amax(1).detach(), atol=1e-6)
    ref.assert_conserved(store)


def test_a_report_comes_without_heatmaps_where_there_are_none(tmp_path):
    model = ref.Net(
        lambda n, x: n.fc(n.rnn(x)[0][:, -1]), rnn=nn.GRU(3, 6, batch_first=True), fc=dense(6, 1)
    )
    run = PCX(model, progress=False).fit(torch.randn(20, 9, 3))
    assert run.concepts.training.pictures([0])[0].shape == (3, 9)
    assert "data:image" in run.report(tmp_path / "report.html").read_text()


def test_crops_of_samples_of_several_sizes():
    images = [torch.rand(3, 6 + i % 3, 7) for i in range(12)]
    run = PCX(cnn(), progress=False).fit(DataLoader(images, 1))
    concept = int(np.abs(run.store_.vectors()).min(0).argmax())
    assert len(run.concepts.crops([concept], count=6)[concept]) == 6


def test_a_mask_may_be_an_array_of_doubles_or_a_tensor(x):
    crp, mask = pcx.CRP(cnn()), F.pad(torch.ones(3, 7), (0, 0, 0, 3))
    forms = mask.double().numpy(), mask.bool(), mask.clone().requires_grad_()
    found = [crp.local_relevance(x[:1], form, "body", 0, [1])["relevance"][0] for form in forms]
    inside = crp.heatmaps(x[:1], {"y": [0], "body": [1]})[0, :3].sum()
    np.testing.assert_allclose(found, inside, atol=1e-7)
