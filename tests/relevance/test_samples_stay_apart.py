"""Each row belongs to its own sample and model, whatever the model does with its batch."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import pcx
from pcx import PCX, ConceptModel
from pcx.data.batches import Batch
from pcx.errors import DataError, MismatchError, ModelError, UnsupportedOperationError
from pcx.model.cache import WeightCache
from pcx.relevance.private import own_torch_state
from tests import reference as ref


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(10, 3, 6, 6) + torch.randn(10, 3, 1, 1)


def cnn(forward):
    torch.manual_seed(1)
    body = nn.Sequential(ref.conv(3), nn.ReLU(), ref.conv(4, 5), nn.ReLU())
    return ref.Net(forward, body=body, fc=nn.Linear(5, 3, bias=False)).eval()


def plain(net, x):
    return net.fc(net.body(x).mean((2, 3)))


def all_columns(model, x):
    source = ConceptModel(model).open(x)
    extractor = ConceptModel(model, "body").adapted(source, False).extractor(x, keep_outputs=True)
    found = ConceptModel(model, progress=False).run(
        source, lambda batch: extractor.columns(batch, "prediction"), None, extractor.engine.device
    )
    parts = [columns for _, columns in found]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


PICKS = {
    "tensor": lambda x, rows: x[rows],
    "list": lambda x, rows: x[rows.tolist()],
    "index_select": lambda x, rows: x.index_select(0, rows),
    "gather": lambda x, rows: x.flatten(1).gather(0, rows[:, None].expand_as(x.flatten(1))),
    "loop": lambda x, rows: torch.stack([x[row] for row in rows.tolist()]),
    "second axis": lambda x, rows: x.transpose(0, 1)[:, rows].transpose(0, 1),
    "scatter": lambda x, rows: torch.zeros_like(x).index_copy(0, rows.argsort(), x),
}


def sorting(pick):
    def forward(net, x):
        rows = x.mean((1, 2, 3)).argsort()
        logits = plain(net, pick(x, rows).reshape(x.shape))
        return pick(logits, rows.argsort())

    return forward


def flipping(net, x):
    return plain(net, x.flip(0)).flip(0)


@pytest.mark.parametrize("forward", [*map(sorting, PICKS.values()), flipping], ids=[*PICKS, "flip"])
def test_a_model_that_reorders_its_batch_has_the_columns_of_one_that_does_not(x, forward):
    found, expected = all_columns(cnn(forward), x), all_columns(cnn(plain), x)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-4, err_msg=name)


def test_a_whole_reordered_batch_is_recorded_in_the_order_of_its_samples(x):
    results = []
    for net in (cnn(sorting(PICKS["tensor"])), cnn(plain)):
        with ConceptModel(net).propagation(x, ["body"]) as propagation:
            activation = propagation.activation(propagation.layers["body"]).detach()
            results.append((activation, propagation.conditional({"y": [0], "body": [1, 2]})))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(results[0][0], net.body(x).detach())


def test_picking_one_position_of_each_sample_keeps_the_batch_whole(x):
    def forward(net, x):
        positions = net.body(x).flatten(2).mT
        return net.fc(positions[torch.arange(len(x)), x[:, 0].flatten(1).argmax(1)])

    model = ConceptModel(cnn(forward))
    extractor = model.adapted(model.open(x), False).extractor(x)
    with own_torch_state(extractor.engine.device):
        columns = extractor.columns(Batch(x, None, np.arange(len(x))), "prediction")
    assert len(columns["samples/index"]) == len(x)


class Packed(nn.Module):
    def __init__(self, reads):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(20, 4), nn.LSTM(4, 6, batch_first=True)
        self.fc, self.reads = nn.Linear(6, 3, bias=False), reads

    def features(self, x, lengths):
        lengths, rows = lengths.sort(descending=True)
        outputs, (states, _) = self.rnn(pack_padded_sequence(self.embed(x[rows]), lengths, True))
        if self.reads == "state":
            return states[-1][rows.argsort()]
        return pad_packed_sequence(outputs, True)[0].sum(1)[rows.argsort()]

    def forward(self, x, lengths):
        return self.fc(self.features(x, lengths))


@pytest.fixture
def texts():
    torch.manual_seed(0)
    return {"x": torch.randint(20, (12, 7)), "lengths": torch.randint(1, 8, (12,))}


@pytest.mark.parametrize(("reads", "layer"), [("state", "rnn[h_n]"), ("outputs", "fc[input]")])
def test_sorted_and_packed_sequences(texts, reads, layer):
    net = Packed(reads).eval()
    with torch.no_grad():
        relevance = net.features(**texts) * net.fc.weight[net(**texts).argmax(1)]
    found = np.concatenate([rows.relevance for rows in ConceptModel(net).rows(texts)])
    np.testing.assert_allclose(found, relevance / relevance.abs().sum(1, True), atol=1e-5)
    table = pcx.check(net, texts).set_index("layer")
    assert "embed" not in table.index
    assert table.loc[layer, "default"] and table.loc[layer, "share"] == pytest.approx(1, abs=1e-4)


def test_a_layer_below_an_lstm_is_refused_without_advice_on_rules(texts):
    with pytest.raises(UnsupportedOperationError, match="recurrent layer") as error:
        list(ConceptModel(Packed("state"), "embed").rows(texts))
    assert "register_rule" not in str(error.value)


def test_a_loop_over_samples_is_explained_where_they_are_joined(x):
    looping = cnn(lambda n, x: n.fc(torch.stack([n.body(each).mean((1, 2)) for each in x])))
    found, expected = (
        np.concatenate([rows.relevance for rows in ConceptModel(net).rows(x)])
        for net in (looping, cnn(plain))
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    "prepare", [lambda x: (x - x.mean()) / x.std(), lambda x: x / x.max(), lambda x: x - x.mean(0)]
)
def test_a_model_that_mixes_samples_is_refused(x, prepare):
    with pytest.raises(ModelError, match="other samples of its batch"):
        pcx.extract(cnn(lambda net, x: plain(net, prepare(x))), x)


def test_a_model_that_cuts_its_batch_to_the_longest_text_is_accepted():
    def forward(net, x):
        return net.fc(net.embed(x[:, : (x != 0).sum(1).max()]).mean(1))

    net = ref.Net(forward, embed=nn.Embedding(9, 4), fc=nn.Linear(4, 2))
    tokens = torch.tensor([[1, 2, 3, 4, 5, 0], [6, 7, 8, 0, 0, 0]])
    assert "embed" in pcx.check(net, tokens)["layer"].tolist()


def test_a_quantised_model_is_called_that(x):
    with warnings.catch_warnings(action="ignore"):  # torch has deprecated this
        quantised = torch.ao.quantization.quantize_dynamic(cnn(plain), {nn.Linear})
    with pytest.raises(ModelError, match="quantised"):
        pcx.check(quantised, x)


def test_an_input_with_nan_has_no_heatmap(x):
    x[0, 0, 0, 0] = torch.nan
    with pytest.raises(DataError, match="NaN"):
        pcx.CRP(cnn(plain)).heatmaps(x[:1], {"y": [0]})


@pytest.fixture
def table():
    torch.manual_seed(0)
    return torch.randn(80, 4)


def test_a_store_of_other_behaviour_with_the_same_weights_is_refused(table, tmp_path):
    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    other = copy.deepcopy(net)
    other[1] = nn.LeakyReLU(0.2)
    run = PCX(net, "1", n_prototypes=1).fit(table)
    run.save(tmp_path / "run.h5")
    new = table[5:] * 2
    ours, theirs = (pcx.extract(each, new, "1") for each in (net, other))
    for each in (run, PCX.load(tmp_path / "run.h5")):
        np.testing.assert_allclose(each.transform(ours), run.transform(new), atol=1e-5)
        with pytest.raises(MismatchError, match="computes something else"):
            each.predict(theirs)
    with pytest.raises(MismatchError, match="computes something else"):
        PCX(net, n_prototypes=1).fit(theirs)


def test_the_model_judges_a_store_of_another_input_size(x):
    net, other = cnn(plain), cnn(lambda net, x: plain(net, x.abs()))
    run = PCX(net, n_prototypes=1).fit(torch.randn(60, 3, 8, 8))
    assert len(run.transform(pcx.extract(net, x))) == len(x)
    with pytest.raises(MismatchError, match="computes something else"):
        run.predict(pcx.extract(other, x))


def test_predict_reads_the_weights_once(table, monkeypatch):
    class Two(nn.Sequential):
        def forward(self, x, shift):
            return super().forward(x + shift)

    inputs = {"x": table, "shift": table.flip(0)}
    run = PCX(Two(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), n_prototypes=1)
    run.fit(inputs)
    compare, calls = WeightCache._compare, []
    monkeypatch.setattr(WeightCache, "_compare", lambda *args: calls.append(compare(*args)))
    run.predict(inputs)
    run.predict(inputs)
    assert len(calls) == 2
